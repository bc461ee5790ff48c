"""What the members of a streamed chunk mean."""

import json
from typing import Any, NoReturn

VISIBLE_DELTAS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "function_call")
FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(name)


_decode = json.JSONDecoder(parse_constant=_reject_constant).decode


def parse_object(text: str) -> dict[str, Any] | None:
    """The JSON object that the text is, or None. NaN and Infinity are not JSON."""
    try:
        value = _decode(text)
    except (ValueError, RecursionError):
        return None
    return value if type(value) is dict else None


def is_visible(delta: object) -> bool:
    """Whether a chat delta carries generated output. A role or an empty text does not."""
    return isinstance(delta, dict) and any(map(delta.get, VISIBLE_DELTAS))


def is_error(chunk: dict[str, Any]) -> bool:
    return chunk.get("error") is not None or chunk.get("object") == "error"


def cached_counts(usage: dict[str, Any]) -> list[Any]:
    """Servers give cached tokens in either of two places, or in neither."""
    details = usage.get("prompt_tokens_details")
    counts = details.get("cached_tokens") if isinstance(details, dict) else details, usage.get("cached_tokens")
    return [count for count in counts if count is not None]
