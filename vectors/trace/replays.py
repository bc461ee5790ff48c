"""Scripted server responses for testing a replayer, each with the rules that it breaks.

The requests have no text and are sent one at a time. `catches` is the replayer's mistake that a vector tests for.
"""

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
        "busy": ("status", "ignoring a refused request", _exchange("{}", status=503)),
        "stalled": ("in-time", "waiting for ever", _exchange(tokens, ends=False)),
        "broken-json": ("chunks", "skipping a bad chunk", _exchange('data: {"id"\n\n', text, end)),
        "error-chunk": ("no-error", "trusting HTTP 200", _exchange(tokens, _event(error={"message": "full"}))),
        "error-field": ("no-error", "trusting the [DONE]", _exchange(text, "error: full\n\n", end)),
        "two-ids": ("one-response", "ignoring ids", _exchange(_text("a"), _text("b", id="cmpl-2"), finish, end)),
        "cut": ("done", "passing a stream without [DONE]", _exchange(text, _usage())),
        "unended-done": ("done", "accepting [DONE] without its blank line", _exchange(text, end[:-1])),
        "no-finish": ("finish", "not requiring a finish reason", _exchange(tokens, end)),
        "no-usage": ("usage", "not requiring usage", _exchange(text, _DONE)),
        "uncached-only": ("prompt-tokens", "adding the hits back", _exchange(text, _usage(16, cached=16), _DONE)),
        "one-bos": ("prompt-tokens", "allowing a BOS on some requests only", _exchange(text, _usage(49), _DONE)),
        "short": ("completion-tokens", "allowing it", _exchange(_text("a"), finish, _usage(completion=1), _DONE)),
        "extra-event": ("visible-events", "not counting events", _exchange(_text("a"), text, end)),
        "wrong-total": ("total-tokens", "not checking the total", _exchange(text, _usage(total_tokens=48), _DONE)),
        "false-hit": (
            "cached-tokens",
            "allowing a hit on a block that follows another prefix",
            _exchange(text, _usage(cached=32), _DONE, blocks=(1, 4, 3)),
        ),
        "no-text": ("text", "not noticing a reply without text", _exchange(finish, end)),
        "plain-text": ("http", "ignoring the header", _exchange(text, end, content_type="text/plain")),
    }
    for id_, (name, catches, exchange) in second_ones.items():
        rule = f"trace.replay.{name}"
        yield Vector(id_, (rule,), catches, {"exchanges": [plain, exchange]}, {"broken": [[], [rule]]})

    silent = _exchange(finish, _usage(completion=64), _DONE, output_length=64)
    for id_, name, catches, exchange in (
        ("warm", "cached-tokens", "allowing an early hit", _exchange(text, _usage(cached=16), _DONE)),
        ("bos", "no-bos", "failing a server that adds a BOS", _exchange(text, _usage(49), _DONE)),
        ("silent", "any-text", "trusting counts without any text", silent),
    ):
        rule = f"trace.replay.{name}"
        yield Vector(id_, (rule,), catches, {"exchanges": [exchange]}, {"broken": [[rule]]})

    miss = _exchange(text, _usage(10 * _BLOCK), _DONE, blocks=range(10))
    rule = "trace.replay.cache-hits"
    yield Vector(
        "no-hits", (rule,), "passing a cache that is off", {"exchanges": [miss, miss]}, {"broken": [[], [rule]]}
    )
    warmed_up = {"exchanges": [_exchange(text, _usage(cached=8), _DONE)]}
    catches = "failing a server whose warm-up prompt is still cached"
    yield Vector("warm-up", ("trace.replay.cached-tokens",), catches, warmed_up, {"broken": [[]]})

    hit = _exchange(text, _usage(cached=32), _DONE, blocks=(1, 2, 4))
    terse = _exchange(f": hello\n\n{_text('ab', 'length')}{end}".replace("data: ", "data:").replace("\n", "\r\n"))
    rules = ("trace.replay.cached-tokens", "trace.replay.chunks")
    yield Vector("legal", rules, "failing a legal stream", {"exchanges": [plain, hit, terse]}, {"broken": [[], [], []]})
