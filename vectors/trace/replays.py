"""Responses to requests without text, sent one at a time, and the rules that each breaks."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from servecheck.vectors.store import Vector

_DONE = "data: [DONE]\n\n"
_BLOCK = 16


def _event(**chunk: Any) -> str:
    return f"data: {json.dumps({'id': 'cmpl-1', **chunk})}\n\n"


def _text(text: str, finish: str | None = None, **chunk: Any) -> str:
    return _event(choices=[{"index": 0, "text": text, "finish_reason": finish}], **chunk)


def _usage(prompt: int = 48, completion: int = 2, cached: int = 0, **others: int) -> str:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return _event(choices=[], usage={**counts, "prompt_tokens_details": {"cached_tokens": cached}, **others})


def _exchange(*events: str, blocks: Sequence[int] = (1, 2, 3), **others: Any) -> dict[str, Any]:
    request = {"blocks": list(blocks), "input_length": _BLOCK * len(blocks), "output_length": 2}
    return (
        request | {"status": 200, "content_type": "text/event-stream", "body": "".join(events), "ends": True} | others
    )


def replays() -> Iterator[Vector]:
    tokens, finish = _text("a") + _text("b"), _text("", "length")
    text, end = tokens + finish, _usage() + _DONE
    plain = _exchange(text, end)
    second_ones: dict[str, tuple[str, str, dict[str, Any]]] = {
        "busy": ("status", "a refusal that is left out of the count", _exchange("{}", status=503)),
        "stalled": ("in-time", "a wait without end", _exchange(tokens, ends=False)),
        "broken-json": ("chunks", "a bad chunk that is skipped", _exchange('data: {"id"\n\n', text, end)),
        "error-chunk": ("no-error", "an error inside a 200", _exchange(tokens, _event(error={"message": "full"}))),
        "error-field": ("no-error", "an error that [DONE] hides", _exchange(text, "error: full\n\n", end)),
        "two-ids": ("one-response", "crossed streams", _exchange(_text("a"), _text("b", id="cmpl-2"), finish, end)),
        "cut": ("done", "a cut stream as a success", _exchange(text, _usage())),
        "unended-done": ("done", "an event that the end of the stream completes", _exchange(text, end[:-1])),
        "no-finish": ("finish", "a response that never finished", _exchange(tokens, end)),
        "no-usage": ("usage", "counts that the client makes up", _exchange(text, _DONE)),
        "uncached-only": ("prompt-tokens", "a prompt without its hits", _exchange(text, _usage(16, cached=16), _DONE)),
        "one-bos": ("prompt-tokens", "a BOS on some requests only", _exchange(text, _usage(49), _DONE)),
        "short": ("completion-tokens", "an early stop", _exchange(_text("a"), finish, _usage(completion=1), _DONE)),
        "extra-event": ("visible-events", "a repeated token", _exchange(_text("a"), text, end)),
        "wrong-total": ("total-tokens", "an unread total", _exchange(text, _usage(total_tokens=48), _DONE)),
        "false-hit": (
            "cached-tokens",
            "a hit on a block that follows another prefix",
            _exchange(text, _usage(cached=32), _DONE, blocks=(1, 4, 3)),
        ),
        "no-text": ("text", "a first token that never came", _exchange(finish, end)),
        "plain-text": ("http", "an unread content type", _exchange(text, end, content_type="text/plain")),
    }
    for id_, (name, catches, exchange) in second_ones.items():
        rule = f"trace.replay.{name}"
        yield Vector(id_, (rule,), catches, {"exchanges": [plain, exchange]}, {"broken": [[], [rule]]})

    silent = _exchange(finish, _usage(completion=64), _DONE, output_length=64)
    for id_, name, catches, exchange in (
        ("warm", "cached-tokens", "a hit on the first request", _exchange(text, _usage(cached=16), _DONE)),
        ("bos", "no-bos", "a BOS that fails a server", _exchange(text, _usage(49), _DONE)),
        ("silent", "any-text", "counts with no text behind them", silent),
    ):
        rule = f"trace.replay.{name}"
        yield Vector(id_, (rule,), catches, {"exchanges": [exchange]}, {"broken": [[rule]]})

    hit = _exchange(text, _usage(cached=32), _DONE, blocks=(1, 2, 4))
    terse = _exchange(f": hello\n\n{_text('ab', 'length')}{end}".replace("data: ", "data:").replace("\n", "\r\n"))
    rules = ("trace.replay.cached-tokens", "trace.replay.chunks")
    yield Vector(
        "legal", rules, "a legal form that fails", {"exchanges": [plain, hit, terse]}, {"broken": [[], [], []]}
    )
