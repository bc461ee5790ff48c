"""A request for generated text, described in the same way for the completions and the chat endpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from servecheck.reference.openai.address import CHAT, COMPLETIONS

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or the messages of a chat. On the chat endpoint, text becomes one message from the user."""


@dataclass(frozen=True)
class Request:
    """A field that is None, False or empty is left out of the body."""

    prompt: Prompt
    chat: bool = False
    stream: bool = False
    model: str | None = None
    """None means the client's model."""
    max_tokens: int | None = 16
    limit_field: str = "max_tokens"
    """The name under which `max_tokens` is sent."""
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop: str | Sequence[str] = ()
    n: int = 1
    temperature: float = 0
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    logprobs: int | None = None
    """How many of the likeliest candidates to report with each token."""
    token_ids: bool = False
    echo: bool = False
    salt: str | None = None
    include_usage: bool = True
    """Whether a stream is asked for its usage."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """More members of the body. They replace those above, and None removes one."""

    # The rest say when to send the request and when to hang up. They are not part of the body.
    wait_for: int | None = None
    """The index of an earlier request of the same `send_all`. This one leaves when that one has text or has ended."""
    delay: float = 0
    """Seconds to wait before sending, after `wait_for`."""
    cancel_after_events: int | None = None
    """Hang up after this many events with text."""
    cancel_after_seconds: float | None = None

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return replace(self, **changes)

    @property
    def path(self) -> str:
        return CHAT if self.chat else COMPLETIONS

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def prompt_members(self) -> dict[str, Any]:
        if not self.chat:
            return {"prompt": self.prompt}
        return {"messages": [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt}

    def body(self, model: str, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The JSON body. `defaults` fill the members that this request leaves unset."""
        members = {
            "model": self.model or model or None,
            **self.prompt_members,
            self.limit_field: self.max_tokens,
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos or None,
            "stop": self.stop or None,
            "n": self.n if self.n > 1 else None,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "seed": self.seed,
            "logprobs": True if self.chat and self.logprobs is not None else self.logprobs,
            "top_logprobs": self.logprobs if self.chat else None,
            "return_token_ids": self.token_ids or None,
            "echo": self.echo or None,
            "cache_salt": self.salt,
            "stream": self.stream or None,
            "stream_options": {"include_usage": True} if self.stream and self.include_usage else None,
        }
        members |= {name: value for name, value in (defaults or {}).items() if members.get(name) is None}
        return {name: value for name, value in {**members, **self.extra}.items() if value is not None}
