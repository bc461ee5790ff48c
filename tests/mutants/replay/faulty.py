"""Servers that break a rule of the replay: the stand-in with one quirk."""

import json
from typing import NamedTuple

from tests.mutants.replay.stand_in import DONE, event

ERROR = {"error": {"message": "out of memory", "code": 500}}


class Fault(NamedTuple):
    rule: str
    settings: dict


def put(index, *parts):
    """Inserts parts. Index -1 is before `[DONE]`, -2 before the usage and -3 before the finish reason."""
    return lambda answer: answer.parts.__setitem__(slice(index, index), parts)


def drop(index):
    return lambda answer: answer.parts.pop(index)


def stop_after(count, *parts, ending="tidy"):
    return lambda answer: vars(answer).update(parts=[*answer.parts[:count], *parts], ending=ending)


def choice(index, /, **members):
    return lambda answer: answer.chunks[index]["choices"][0].update(members)


def usage(**members):
    return lambda answer: answer.usage.update(members)


def miscount(name, change):
    """Changes one count in the usage. Unless it is the total, the total changes with it."""

    def quirk(answer):
        answer.usage[name] += (amount := change(answer) if callable(change) else change)
        answer.usage["total_tokens"] += amount * (name != "total_tokens")

    return quirk


def rewritten(change):
    return lambda answer: setattr(answer, "parts", [change(answer.wire())])


def once(quirk):
    return lambda answer: answer.serial == 17 and quirk(answer)


def under_overlap(quirk):
    return lambda answer: answer.overlaps and quirk(answer)


def _silent(answer):
    answer.parts = answer.parts[-3:]


def _cut_without_chunking(answer):
    answer.chunked, answer.parts = False, answer.parts[:4]


_BY_RULE = {
    "status": {
        "busy-once": once(lambda answer: answer.refuse(503, "busy")),
        "rate-limit-under-overlap": under_overlap(lambda answer: answer.refuse(429, "slow down")),
        "always-500": lambda answer: answer.refuse(500, "broken"),
        "accepted": once(lambda answer: setattr(answer, "status", 202)),
        "redirect": once(lambda answer: answer.refuse(307, "elsewhere")),
        "hangs-up": once(lambda answer: vars(answer).update(status=0, parts=[], ending="cut")),
        "not-http": once(lambda answer: vars(answer).update(status=0, chunked=False)),
    },
    "in-time": {
        "never-answers": once(lambda answer: vars(answer).update(status=0, parts=[], ending="hang")),
        "stalls": once(stop_after(3, ending="hang")),
        "comments-for-ever": once(stop_after(3, *[b": wait\n\n", 0.05] * 1000)),
    },
    "chunks": {
        "half-a-chunk": once(put(2, b'data: {"choices": [{"te\n\n')),
        "a-list": once(put(2, b"data: []\n\n")),
        "not-a-number": once(put(2, b'data: {"created": NaN}\n\n')),
        "no-blank-line": once(put(2, event({"choices": []})[:-1])),
        "second-choice": once(choice(1, index=1)),
        "text-is-a-number": once(choice(1, text=7)),
        "deep": once(put(2, b"data: " + b"[" * 100_000 + b"\n\n")),
    },
    "no-error": {
        "error-chunk": once(stop_after(3, ERROR)),
        "error-chunk-then-whole": once(put(2, ERROR)),
        "error-field": once(put(-1, b"error: out of memory\n\n")),
        "error-event": under_overlap(put(-1, b"event: error\ndata: {}\n\n")),
        "error-object": once(put(2, {"object": "error", "message": "no"})),
        "bare-error": once(put(-1, json.dumps(ERROR).encode() + b"\n\n")),
        "unfinished-error": once(stop_after(3, event(ERROR)[:-2])),
        "error-after-done": once(lambda answer: answer.parts.append(ERROR)),
    },
    "one-response": {"crossed-streams": under_overlap(lambda answer: answer.chunks[1].update(id="another"))},
    "done": {
        "no-done": once(drop(-1)),
        "done-without-blank-line": once(rewritten(lambda data: data[:-1])),
        "done-without-line-end": rewritten(lambda data: data[:-2]),
        "early-done": once(put(2, DONE)),
        "done-twice": once(put(-1, DONE)),
        "cut": once(stop_after(4, ending="cut")),
        "cut-in-an-event": once(stop_after(4, b'data: {"id', ending="cut")),
        "cut-without-chunking": once(_cut_without_chunking),
        "reset-under-overlap": under_overlap(stop_after(4, 0.01, ending="reset")),
        "empty-body": once(stop_after(0)),
        "unstreamed": lambda answer: answer.unstream(),
    },
    "finish": {
        "no-finish": once(drop(-3)),
        "two-finishes": once(lambda answer: answer.parts.insert(-3, answer.parts[-3])),
        "text-after-finish": once(lambda answer: answer.parts.insert(-2, answer.parts.pop(1))),
        "aborted": under_overlap(choice(-2, finish_reason="abort")),
    },
    "usage": {
        "no-usage": once(drop(-2)),
        "no-total": lambda answer: answer.usage.pop("total_tokens"),
        "count-as-text": once(usage(completion_tokens="8")),
        "negative-cached": once(lambda answer: answer.claim(-16)),
        "cached-is-true": once(lambda answer: answer.claim(True)),
    },
    "prompt-tokens": {
        "leaves-out-cached": miscount("prompt_tokens", lambda answer: -answer.cached),
        "counts-cached-twice": miscount("prompt_tokens", lambda answer: answer.cached),
        "bos-once": once(miscount("prompt_tokens", 1)),
        "bos-but-once": miscount("prompt_tokens", lambda answer: answer.serial != 17),
        "two-more": miscount("prompt_tokens", 2),
        "truncates": once(miscount("prompt_tokens", -1)),
    },
    "completion-tokens": {
        "counts-the-end": miscount("completion_tokens", 1),
        "stops-early": once(lambda answer: (drop(1)(answer), miscount("completion_tokens", -1)(answer))),
    },
    "visible-events": {"repeats-a-token": once(lambda answer: answer.parts.insert(1, answer.parts[1]))},
    "total-tokens": {"total-is-off": under_overlap(miscount("total_tokens", 1))},
    "cached-tokens": {
        "a-block-too-many": once(lambda answer: answer.claim(answer.cached + 16)),
        "counts-itself": lambda answer: answer.claim(answer.usage["prompt_tokens"] - 1),
        "more-than-the-prompt": once(lambda answer: answer.claim(answer.usage["prompt_tokens"] + 1)),
        "hit-at-the-start": lambda answer: answer.claim(answer.cached or 1),
        "in-the-other-place": once(usage(cached_tokens=10_000)),
        "doubles-under-overlap": under_overlap(lambda answer: answer.claim(2 * answer.cached)),
    },
    "any-text": {"silent": _silent},
}
FAULTS = {
    name: Fault(f"trace.replay.{rule}", {"quirk": quirk})
    for rule, quirks in _BY_RULE.items()
    for name, quirk in quirks.items()
}
