"""Servers that use a freedom which the rules leave them. Each is the stand-in's settings."""

from tests.mutants.replay.faulty import choice, drop, once, put, rewritten, usage


def _usage_on_every_chunk(answer):
    for count, chunk in enumerate(answer.chunks[:-2], 1):
        total = answer.usage["prompt_tokens"] + count
        chunk["usage"] = answer.usage | {"completion_tokens": count, "total_tokens": total}


def _all_on_the_last_token(answer):
    last, _, counts = answer.chunks[-3:]
    last["choices"][0]["finish_reason"], last["usage"] = "length", counts["usage"]
    del answer.parts[-3:-1]


def _split(answer):
    choice(0, text="é€😀\u2028")(answer)
    data = answer.wire().replace(b"\n", b"\r\n")
    answer.parts = [part for at in range(0, len(data), 37) for part in (data[at : at + 37], 0)]


_QUIRKS = {
    "crlf": rewritten(lambda data: data.replace(b"\n", b"\r\n")),
    "cr": rewritten(lambda data: data.replace(b"\n", b"\r")),
    "bom": rewritten(lambda data: b"\xef\xbb\xbf" + data),
    "no-space": rewritten(lambda data: data.replace(b"data: ", b"data:")),
    "data-in-lines": rewritten(lambda data: data.replace(b', "choices"', b',\ndata: "choices"')),
    "split-anywhere": _split,
    "comments-and-fields": put(2, b": error: none\n\nid: 4\nretry: 10\n\nevent: ping\ndata: alive\n\n"),
    "empty-first-chunk": put(0, {"id": "", "choices": [{"index": 0, "text": "", "finish_reason": None}]}),
    "nulls": lambda answer: [chunk.update(usage=None, error=None) for chunk in answer.chunks[:-1]],
    "usage-on-every-chunk": _usage_on_every_chunk,
    "all-on-the-last-token": _all_on_the_last_token,
    "token-without-event": drop(1),
    "text-that-looks-like-the-end": choice(0, text='data: [DONE]\n\n{"error": 1}'),
    "finishes-with-stop": choice(-2, finish_reason="stop"),
    "no-cached-tokens": usage(prompt_tokens_details=None),
    "cached-in-the-other-place": lambda answer: usage(cached_tokens=answer.cached, prompt_tokens_details={})(answer),
    "evicts": once(lambda answer: answer.claim(0)),
    "closes-to-end": lambda answer: setattr(answer, "chunked", False),
    "charset": lambda answer: setattr(answer, "content_type", "text/event-stream; charset=utf-8"),
}
LEGAL = {name: {"quirk": quirk} for name, quirk in _QUIRKS.items()} | {
    "plain": {},
    "no-list-of-models": {"models": ()},
    "salts": {"honours_salt": True},
    "counts-in-metrics": {"reports_hits_in": "metrics"},
    "needs-max-completion-tokens": {"refuses": ("max_tokens",)},
    "big-blocks": {"block": 64},
    "exact-to-the-token": {"block": 1},
    "caches-replies": {"block": 1, "caches_replies": True},
    "caches-replies-in-blocks": {"caches_replies": True},
    "bos": {"bos": True, "block": 1, "caches_replies": True},
}
