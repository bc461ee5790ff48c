"""What the members of a streamed chunk mean."""

from typing import Any

VISIBLE_DELTAS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "function_call")
FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")


def is_visible(delta: object) -> bool:
    """A role or an empty text is no token."""
    return isinstance(delta, dict) and any(map(delta.get, VISIBLE_DELTAS))


def is_error(chunk: dict[str, Any]) -> bool:
    return chunk.get("error") is not None or chunk.get("object") == "error"


def cached_counts(usage: dict[str, Any]) -> list[Any]:
    """Servers give cached tokens in either of two places, or in neither."""
    details = usage.get("prompt_tokens_details")
    counts = details.get("cached_tokens") if isinstance(details, dict) else details, usage.get("cached_tokens")
    return [count for count in counts if count is not None]
