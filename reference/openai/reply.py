"""Reads one streamed choice for timing, and stops at the first thing that is wrong with it. It does no I/O."""

import contextlib
from typing import Any, NamedTuple

from servecheck.reference.openai.chunks import FINISH_REASONS, cached_counts, is_error, is_visible, parse_object
from servecheck.reference.openai.events import DONE, ERROR, Event, EventReader
from servecheck.reference.openai.response import Aspect as Aspect
from servecheck.reference.openai.response import Flaw as Flaw
from servecheck.reference.openai.response import Response

MAX_COUNT = 1 << 53
"""Above this, JSON readers no longer agree on a whole number."""
COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int | None


class Reply(Response):
    def __init__(self, max_tokens: int, prompt: str = "", *, keep_stream: bool = False) -> None:
        """`prompt` is needed only to remove it from quoted error messages."""
        super().__init__(max_tokens, prompt)
        self.model = self.finish_reason = ""
        self.usage: Usage | None = None
        """Set only if the response arrived whole."""
        self.raw_usage: Any = None
        self.pieces: list[str] = []
        self.stream = bytearray()
        self.event_times: list[float] = []
        """Like `stream`, filled only with `keep_stream`."""
        self.id: Any = None
        self.created: Any = None
        self._keep_stream, self._reader = keep_stream, EventReader()

    def feed(self, data: bytes, now: float) -> None:
        self._count_bytes(data)
        if self._keep_stream:
            self.stream += data
        for event in self._reader.feed(data):
            self._take(event, now)

    def close(self, now: float, cut: Flaw | None = None) -> None:
        ending = f"the response's end {self.progress}"
        # Clients discard a last event that lacks its blank line, so it can add a flaw but cannot complete the stream.
        for event in self._reader.close():
            if self.done or _is_error(event, parse_object(event.data)):
                self._take(event, now)
            elif event.data == DONE:
                ending = "one without the blank line that ends an event"
        if not self.done:
            if self.finish_reason and (not cut or cut.aspect is Aspect.DONE):
                with contextlib.suppress(Flaw):  # the missing [DONE] is the flaw to report
                    self.usage = parse_usage(self.raw_usage)
            raise cut or Flaw(Aspect.DONE, f"a last event {DONE}", ending)
        if not self.finish_reason:
            raise Flaw(Aspect.FINISH, "a finish reason", "none")
        self.usage = parse_usage(self.raw_usage)

    @property
    def arrived_whole(self) -> bool:
        """Whether all the text and the finish reason came, so that the times are true. [DONE] or usage may be wrong."""
        return bool(self.finish_reason) and (not self.flaw or self.flaw.aspect in (Aspect.DONE, Aspect.USAGE))

    def _take(self, event: Event, now: float) -> None:
        if self._keep_stream:
            self.event_times.append(now)
        chunk = parse_object(event.data)
        if _is_error(event, chunk):
            raise Flaw(Aspect.NO_ERROR, "no error", f'the error "{self.quote(event.data)}" {self.progress}')
        if self.done:
            raise Flaw(Aspect.DONE, f"no event after {DONE}", f"one on line {event.line}")
        if event.data == DONE:
            self.done, self.ended = True, now
            return
        if chunk is None:
            raise Flaw(Aspect.CHUNKS, "one JSON object in each event", f"something else on line {event.line}")
        if (id_ := chunk.get("id")) and id_ != self.id:
            if self.id:
                raise Flaw(Aspect.ONE_RESPONSE, "one id in all chunks", f"another on line {event.line}")
            self.id, self.created = id_, chunk.get("created")
        if not self.model and type(chunk.get("model")) is str:
            self.model = chunk["model"]
        if (usage := chunk.get("usage")) is not None:
            self.raw_usage = usage
        if (choices := chunk.get("choices")) not in (None, []):
            self._take_choice(choices, event.line, now)

    def _take_choice(self, choices: Any, line: int, now: float) -> None:
        if type(choices) is not list or len(choices) != 1 or type(choices[0]) is not dict or choices[0].get("index"):
            raise Flaw(Aspect.CHUNKS, "choices with one object, of index 0", f"others on line {line}")
        text, delta, reason = choices[0].get("text"), choices[0].get("delta"), choices[0].get("finish_reason")
        if text is None and delta is not None:
            text = delta.get("content") if type(delta) is dict else False
        if text is not None and type(text) is not str:
            raise Flaw(Aspect.CHUNKS, "a text or null as a choice's content", f"another type on line {line}")
        if text or is_visible(delta):
            if self.finish_reason:
                raise Flaw(Aspect.FINISH, "no content after the finish reason", f"some on line {line}")
            self._count_visible_event(now)
            self.pieces.append(text or "")
        if reason not in (None, ""):
            if self.finish_reason:
                raise Flaw(Aspect.FINISH, "one finish reason", f"a second on line {line}")
            if reason not in FINISH_REASONS:
                raise Flaw(Aspect.FINISH, f"one of {', '.join(FINISH_REASONS)}", f'"{self.quote(str(reason))}"')
            self.finish_reason = reason


def _is_error(event: Event, chunk: dict[str, Any] | None) -> bool:
    return event.kind == ERROR or bool(chunk and is_error(chunk))


def parse_usage(usage: Any) -> Usage:
    """Raises Flaw if a count is missing or is no whole number."""
    if type(usage) is not dict:
        raise Flaw(Aspect.USAGE, "a chunk with usage, as stream_options.include_usage asks", "none")
    prompt, completion, total = (_count(name, usage.get(name)) for name in COUNTS)
    cached = [_count("cached_tokens", count) for count in cached_counts(usage)]
    return Usage(prompt, completion, total, max(cached, default=None))


def _count(name: str, value: Any) -> int:
    is_number = type(value) in (int, float)
    if is_number and 0 <= value <= MAX_COUNT and value == int(value):
        return int(value)
    actual = str(value)[:40] if is_number else "none" if value is None else "another type"
    raise Flaw(Aspect.USAGE, f"a whole number, 0 or more, as {name}", actual)
