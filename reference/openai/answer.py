"""A server's answer to a `Request`, in one shape whether it came whole or streamed, from completions or from chat.

Reading is tolerant: whatever can be understood is kept, and the server suite judges the form from `documents`.
"""

import asyncio
import contextlib
import json
import shlex
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from servecheck.reference.openai.chunks import is_error, is_visible, parse_object
from servecheck.reference.openai.events import DONE, ERROR, Event, EventReader
from servecheck.reference.openai.quoting import KEY_VARIABLE, api_key
from servecheck.reference.openai.reply import Usage, parse_usage
from servecheck.reference.openai.request import Request
from servecheck.reference.openai.response import Aspect, Flaw, Response
from servecheck.reference.openai.tokens import Token, as_list, objects, read_tokens

STOP, LENGTH = "stop", "length"
_OTHER_NAMES = {"eos_token": STOP, "eos": STOP, "stop_sequence": STOP}
"""Finish reasons of TGI and of some hosted services, with OpenAI's name for each."""


@dataclass
class Choice:
    pieces: list[str] = field(default_factory=list)
    """The text as it arrived: one piece for each event that had any."""
    reasoning: str = ""
    tokens: list[Token] = field(default_factory=list)
    """Empty without logprobs. With `echo`, the prompt's tokens come first."""
    token_ids: list[int] = field(default_factory=list)
    """Empty unless the server lists ids, by themselves or in its logprobs."""
    finish_reasons: list[str] = field(default_factory=list)
    """As the server wrote them. There should be exactly one."""
    text_after_finish: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def finish_reason(self) -> str:
        """OpenAI's name for the last finish reason, or an empty string if there was none."""
        return _OTHER_NAMES.get(self.finish_reasons[-1], self.finish_reasons[-1]) if self.finish_reasons else ""


class Answer(Response):
    def __init__(self, request: Request, url: str, body: dict[str, Any]) -> None:
        super().__init__((request.max_tokens or 0) * request.n)
        self.request, self.url, self.body = request, url, body
        self.documents: list[dict[str, Any] | str] = []
        """The whole body, or the data of each event except `[DONE]`. One that is no JSON object stays text."""
        self.by_index: dict[int, Choice] = {}
        self.usage: Usage | None = None
        self.raw_usage: Any = None
        self.prompt_token_ids: list[int] = []
        self.events_after_done = 0
        self.cancelled = False
        """Whether this client hung up, as the request asked it to."""
        self.started = asyncio.Event()
        """Set at the first text, or at the end if there is none."""
        self._reader, self._whole = EventReader(), bytearray()

    @property
    def ok(self) -> bool:
        """Whether the server answered to the end with HTTP 200 and no error."""
        return self.status == HTTPStatus.OK and not self.flaw and not self.cancelled

    @property
    def is_refusal(self) -> bool:
        """Whether the server said no, by its status or by an error before any text, rather than hang or hang up."""
        if self.status != HTTPStatus.OK:
            return self.status >= HTTPStatus.BAD_REQUEST
        return bool(self.flaw and self.flaw.aspect is Aspect.NO_ERROR and not self.visible_events)

    @property
    def is_lost(self) -> bool:
        """Whether the server hung or broke the connection, rather than answer or report an error."""
        is_error_event = self.flaw and self.flaw.aspect is Aspect.NO_ERROR
        return bool(self.flaw) and self.status <= HTTPStatus.OK and not is_error_event

    @property
    def timed_out(self) -> bool:
        return bool(self.flaw and self.flaw.aspect is Aspect.IN_TIME)

    @property
    def objects(self) -> list[dict[str, Any]]:
        """The documents that are JSON objects."""
        return objects(self.documents)

    @property
    def error(self) -> str:
        return self.flaw.actual if self.flaw else ""

    @property
    def choices(self) -> list[Choice]:
        return [self.by_index[index] for index in sorted(self.by_index)]

    @property
    def first(self) -> Choice:
        """The first choice, or an empty one if there is none."""
        return self.by_index[min(self.by_index)] if self.by_index else Choice()

    @property
    def text(self) -> str:
        return self.first.text

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    def curl(self) -> str:
        """A shell command that sends the same request. It names the key's variable, never the key."""
        key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if api_key() else ""
        url, body = shlex.quote(self.url), shlex.quote(json.dumps(self.body))
        return f"curl -sN {url} -H 'Content-Type: application/json'{key} -d {body}"

    def feed(self, data: bytes, now: float) -> None:
        self._count_bytes(data)
        if not self.request.stream:
            self._whole += data
            return
        for event in self._reader.feed(data):
            self._take_event(event, now)
            if self.visible_events == self.request.cancel_after_events:
                self.cancelled = True
                raise Flaw(Aspect.DONE, "the whole stream", "a stream that this client cancelled")

    def close(self, now: float, cut: Flaw | None = None) -> None:
        if cut and not self.done:
            raise cut
        if self.request.stream:
            for event in self._reader.close():
                self._take_event(event, now)
        else:
            self._take_document(self._whole.decode(errors="replace"), now)
        self.ended = self.ended or now
        with contextlib.suppress(Flaw):
            self.usage = parse_usage(self.raw_usage)

    def _take_event(self, event: Event, now: float) -> None:
        if self.done:
            self.events_after_done += 1
        if event.data == DONE:
            self.done, self.ended = True, now
        else:
            self._take_document(event.data, now, is_error_event=event.kind == ERROR)

    def _take_document(self, text: str, now: float, *, is_error_event: bool = False) -> None:
        document = parse_object(text)
        if is_error_event or (document and is_error(document)):
            raise Flaw(Aspect.NO_ERROR, "no error", f'the error "{self.quote(text)}" {self.progress}')
        self.documents.append(text if document is None else document)
        if document is None:
            return
        if document.get("usage") is not None:
            self.raw_usage = document["usage"]
        choices = objects(document.get("choices"))
        for holder in (document, *choices):
            self.prompt_token_ids = self.prompt_token_ids or as_list(holder.get("prompt_token_ids"))
        for choice in choices:
            self._take_choice(choice, now)

    def _take_choice(self, members: dict[str, Any], now: float) -> None:
        index = members.get("index")
        choice = self.by_index.setdefault(index if type(index) is int else 0, Choice())
        message = members.get("delta" if self.request.stream else "message")
        message = message if isinstance(message, dict) else {}
        text = message.get("content") if self.request.chat else members.get("text")
        if isinstance(text, str) and text:
            choice.pieces.append(text)
        if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str):
            choice.reasoning += reasoning
        if text or is_visible(message):
            choice.text_after_finish |= bool(choice.finish_reasons)
            self._count_visible_event(now)
            self.started.set()
        tokens = read_tokens(members.get("logprobs"))
        choice.tokens += tokens
        ids = as_list(members.get("token_ids")) if self.request.token_ids else []
        choice.token_ids += ids or [token.id for token in tokens if token.id is not None]
        if reason := members.get("finish_reason"):
            choice.finish_reasons.append(str(reason))
