"""From a model's tokens, stop strings and a limit to the text, finish reason and count of a reply."""

from servecheck.vectors.store import Vector

CUT, KEPT, STOP_REASON = "server.stop.cut", "server.stop.nothing-lost", "server.stop.reason"
LIMIT, REASON, CHARACTERS = "server.limit.max-tokens", "server.limit.reason", "server.stream.characters"
COUNT = "server.usage.completion"
END = None


def _reply(
    name: str,
    rule: str,
    catches: str,
    tokens: list[str | bytes | None],
    stop: list[str],
    expect: tuple[str, str, int],
    limit: int = 16,
) -> Vector:
    """`expect` is the text, the finish reason, and how many tokens the reply takes from the model."""
    encoded = [each.encode() if isinstance(each, str) else each for each in tokens]
    given = {"tokens": [None if each is None else each.hex() for each in encoded], "stop": stop, "max_tokens": limit}
    expected = dict(zip(("text", "finish_reason", "tokens_taken"), expect, strict=True))
    return Vector(name, (rule, COUNT), catches, given, expected)


_TIME: list[str | bytes | None] = ["a", " ti", "me", ",", " there", " was", END]
_TRAIN: list[str | bytes | None] = ["go", b" \xf0\x9f", b"\x9a", b"\x82", "!", END]

REPLIES = [
    _reply(
        "end-token",
        REASON,
        "An end token that has text or does not end the reply.",
        _TIME,
        [],
        ("a time, there was", "stop", 7),
    ),
    _reply("limit", LIMIT, "A limit that is off by one.", _TIME, [], ("a time", "length", 3), 3),
    _reply(
        "limit-of-one", LIMIT, "A limit that is first checked after the second token.", _TIME, [], ("a", "length", 1), 1
    ),
    _reply(
        "end-token-at-the-limit",
        "server.limit.end-token",
        "The limit is checked before the end token.",
        _TIME,
        [],
        ("a time, there was", "stop", 7),
        7,
    ),
    _reply("end-token-first", REASON, "An empty reply has no finish reason.", [END], [], ("", "stop", 1)),
    _reply("stop-is-a-token", CUT, "The stop string stays in the text.", _TIME, [","], ("a time", "stop", 4)),
    _reply(
        "stop-inside-a-token",
        KEPT,
        "The whole token is dropped with the stop string.",
        _TIME,
        ["her"],
        ("a time, t", "stop", 5),
    ),
    _reply("stop-across-two-tokens", CUT, "Only the newest token is searched.", _TIME, ["ime"], ("a t", "stop", 3)),
    _reply("stop-across-four-tokens", CUT, "The search goes back too little.", _TIME, ["ime, t"], ("a t", "stop", 5)),
    _reply("stop-at-the-start", CUT, "A match at position 0 is taken for none.", _TIME, ["a"], ("", "stop", 1)),
    _reply(
        "stop-at-the-limit",
        STOP_REASON,
        "The limit is checked before the stop strings.",
        _TIME,
        ["ime"],
        ("a t", "stop", 3),
        3,
    ),
    _reply("stop-is-a-line-end", CUT, "Stop strings are trimmed.", ["a", "\n", "\nb", END], ["\n\n"], ("a", "stop", 3)),
    _reply(
        "later-in-the-list",
        CUT,
        "The list's order decides between two matches in one token.",
        _TIME,
        ["re", "th"],
        ("a time, ", "stop", 5),
    ),
    _reply("twice-in-one-token", CUT, "The last match is taken.", _TIME[3:], ["e"], (", th", "stop", 2)),
    _reply(
        "match-restarts",
        CUT,
        "A failed partial match hides one that began inside it.",
        ["a", "a", "a", "b", END],
        ["aab"],
        ("a", "stop", 4),
    ),
    _reply(
        "near-miss",
        KEPT,
        "Text that was held back is dropped when the match fails.",
        _TIME,
        ["time!"],
        ("a time, there was", "stop", 7),
    ),
    _reply(
        "held-at-the-limit",
        KEPT,
        "Text that was held back is lost at the limit.",
        _TIME,
        ["ime"],
        ("a ti", "length", 2),
        2,
    ),
    _reply(
        "held-at-the-end-token",
        KEPT,
        "Text that was held back is lost at an end token.",
        _TIME,
        ["was not"],
        ("a time, there was", "stop", 7),
    ),
    _reply(
        "not-a-pattern",
        KEPT,
        "A stop string is read as a regular expression, or without its case.",
        _TIME,
        ["t.me", "TIME", "(a"],
        ("a time, there was", "stop", 7),
    ),
    _reply(
        "character-in-three-tokens",
        CHARACTERS,
        "Each token is decoded by itself.",
        _TRAIN,
        [],
        ("go \U0001f682!", "stop", 6),
    ),
    _reply(
        "stop-is-a-split-character",
        CUT,
        "A stop string is not found in a character that several tokens spell.",
        _TRAIN,
        ["\U0001f682"],
        ("go ", "stop", 4),
    ),
    _reply(
        "stop-after-a-split-character",
        KEPT,
        "Bytes and characters are confused in the position of the cut.",
        _TRAIN,
        ["!"],
        ("go \U0001f682", "stop", 5),
    ),
]
