"""Responses as they come over the wire, each with the rules that it breaks."""

import json
from typing import Any

from servecheck.vectors.store import Vector

Json = dict[str, Any]
DONE = "data: [DONE]\n\n"
_HEAD = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "m"}


def _usage(prompt: int = 3, completion: int = 2, **more: Any) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion, **more}


def _choice(text: Any, finish: str | None = None, index: int = 0, **more: Any) -> Json:
    return {"index": index, "text": text, "finish_reason": finish, **more}


def _document(*choices: Json, **more: Any) -> str:
    return json.dumps({**_HEAD, "choices": choices, **more})


def _event(*choices: Json, **more: Any) -> str:
    return f"data: {_document(*choices, **more)}\n\n"


def _whole(*choices: Json, **usage: Any) -> str:
    return _document(*choices, usage=_usage(**usage))


def _listed(*tokens: str) -> Json:
    return {"tokens": tokens, "token_logprobs": [-1.0] * len(tokens)}


def _chat(message: Json, **usage: Any) -> str:
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "length"}
    return _document(choice, object="chat.completion", usage=_usage(**usage))


def _response(name: str, rule: str, catches: str, body: str, *, legal: bool = False, **request: Any) -> Vector:
    """A response that breaks exactly `rule`, or with `legal` one that a careless checker might think breaks it."""
    request = {"prompt": "Once upon", "max_tokens": 2, "stream": not body.startswith("{"), **request}
    rule = f"server.{rule}"
    return Vector(name, (rule,), catches, {"request": request, "body": body}, {"broken": [] if legal else [rule]})


_A, _TIME, _END = _event(_choice(" a")), _event(_choice(" time", "length")), _event(usage=_usage()) + DONE
_PLAIN, _SECOND = _choice(" a time", "length"), _choice(" a day", "length", 1)
_SPLIT = {"content": [{"token": "", "logprob": -1.0, "bytes": [byte]} for byte in "é".encode()]}

_LEGAL = [
    ("whole", "stream.schema", "A plain response is refused.", _whole(_PLAIN)),
    ("stream", "stream.schema", "A plain stream is refused.", _A + _TIME + _END),
    (
        "crlf-and-comments",
        "stream.schema",
        "Only LF ends a line.",
        f": ping\n\n{_A}{_TIME}{_END}".replace("\n", "\r\n"),
    ),
    ("one-chunk", "stream.finish", "The usage must have a chunk of its own.", _event(_PLAIN, usage=_usage()) + DONE),
    (
        "running-usage",
        "usage.completion",
        "The first usage is taken.",
        _event(_choice(" a"), usage=_usage(3, 1)) + _TIME + _END,
    ),
    (
        "end-token-unlisted",
        "usage.completion",
        "An end token must be listed.",
        _whole(_choice(" a", "stop", logprobs=_listed(" a"))),
    ),
    (
        "character-in-two-tokens",
        "stream.characters",
        "Token labels are compared as text.",
        _whole(_choice("é", "length", logprobs=_SPLIT)),
    ),
]
_BROKEN = [
    ("event-is-not-json", "stream.schema", "An event that is cut short.", _A[:30] + "\n\n" + _TIME + _END),
    ("text-is-a-list", "stream.schema", "A member of the wrong type.", _whole(_choice([" a time"], "length"))),
    (
        "nan",
        "stream.schema",
        "NaN as a logprob.",
        _whole(_PLAIN | {"logprobs": _listed(" a", " time")}).replace("-1.0", "NaN"),
    ),
    (
        "error-event",
        "stream.answered",
        "An error in the middle of a stream.",
        _A + 'data: {"error": "out of memory"}\n\n' + DONE,
    ),
    ("no-finish-reason", "stream.finish", "A stream that just ends.", _A + _event(_choice(" time")) + _END),
    ("text-after-finish", "stream.finish", "Chunks out of order.", _TIME + _A + _END),
    ("event-after-done", "stream.finish", "The usage comes too late.", _A + _TIME + DONE + _event(usage=_usage())),
    (
        "new-id",
        "stream.one-response",
        "Each chunk gets an id of its own.",
        _A + _TIME.replace("cmpl-1", "cmpl-2") + _END,
    ),
    ("no-done", "stream.done", "A missing last event.", _A + _TIME + _event(usage=_usage())),
    ("other-finish-name", "stream.labels", "A finish reason under another name.", _whole(_choice(" a", "eos_token"))),
    (
        "broken-character",
        "stream.characters",
        "Decoding token by token.",
        _whole(_choice("\ufffd\ufffd", "length", logprobs=_SPLIT)),
    ),
    (
        "token-without-text",
        "stream.tokens",
        "A token is listed but not sent.",
        _whole(_choice(" a", "length", logprobs=_listed(" a", " time"))),
    ),
    ("over-the-limit", "limit.max-tokens", "One token too many.", _whole(_choice(" a time,", "length"), completion=3)),
    (
        "length-too-early",
        "limit.reason",
        "The finish reason is length, though the limit was not reached.",
        _whole(_choice(" a", "length"), completion=1),
    ),
    ("aborted", "limit.reason", "An aborted reply that looks like an answer.", _whole(_choice(" a", "abort"))),
    ("no-usage", "usage.present", "include_usage is ignored.", _A + _TIME + DONE),
    ("wrong-total", "usage.total", "A total that is not the sum.", _whole(_PLAIN, total_tokens=6)),
    (
        "more-cached-than-read",
        "usage.cached",
        "Hits rounded up to a block.",
        _whole(_PLAIN, prompt_tokens_details={"cached_tokens": 16}),
    ),
    (
        "chunks-counted",
        "usage.completion",
        "Chunks are counted, not tokens.",
        _whole(_PLAIN | {"logprobs": _listed(" a", " time")}, completion=1),
    ),
]

RESPONSES = [
    *(_response(*row, legal=True) for row in _LEGAL),
    *(_response(*row) for row in _BROKEN),
    _response(
        "two-choices",
        "stream.choices",
        "The limit is applied to the sum.",
        _whole(_PLAIN, _SECOND, completion=4),
        legal=True,
        n=2,
    ),
    _response(
        "same-index-twice", "stream.choices", "Every choice has index 0.", _whole(_PLAIN, _PLAIN, completion=4), n=2
    ),
    _response(
        "one-choice-counted", "usage.completion", "Only the first choice is counted.", _whole(_PLAIN, _SECOND), n=2
    ),
    _response(
        "prompt-counted-twice",
        "usage.prompt",
        "The prompt is counted for each choice.",
        _whole(_PLAIN, _SECOND, prompt=6, completion=4),
        n=2,
        prompt=[5, 6, 7],
    ),
    _response(
        "stop-left-in",
        "stop.cut",
        "The stop string stays in the text.",
        _whole(_choice(" a time", "stop")),
        stop=["ime"],
    ),
    _response(
        "newer-limit-ignored",
        "limit.max-completion-tokens",
        "Only max_tokens is read.",
        _chat({"content": "a time, there"}, completion=4),
        chat=True,
        limit_field="max_completion_tokens",
    ),
    _response(
        "reasoning-not-counted",
        "usage.reasoning",
        "Reasoning is left out of the count.",
        _chat({"content": "a time", "reasoning_content": "I see"}, completion_tokens_details={"reasoning_tokens": 5}),
        chat=True,
    ),
]
