"""Finds out whether a preparer's public ids can be computed from the text, whatever hash it may use.

The preparer runs three times at the same paths: twice on one trace, and once on a trace with the same lengths, times
and sharing but different words. An id that repeats for the same words and changes with them is a function of the text.
Ids that change on every run come from a random key, which is safe unless the public files give that key away.
"""

import base64
import contextlib
import hashlib
import hmac
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from servecheck.conformance.cases import fail, require, undecided
from servecheck.conformance.trace import frontier, judge
from servecheck.conformance.trace.expected import data_files
from servecheck.conformance.trace.target import Run
from servecheck.reference.trace.store.identity import block_head, pack_tokens
from servecheck.reference.trace.store.records import FILE_NAMES, PUBLIC
from servecheck.spec.trace.layouts import IDENTITY_BYTES, ROOT
from servecheck.vectors.trace.tokenizer import tokens_of

_EXPECTED = "ids that cannot be computed from the text"
# Two random numberings agree in one place on average, and in this many with a probability below 1e-9.
_TOO_MANY_FOR_CHANCE = 12
# What is compared between runs. The last two see through a random mask that is applied to all ids alike.
_VIEWS: dict[str, Callable[[int, int], int]] = {
    "ids that": lambda first, id_: id_,
    "ids whose XOR with the first id": lambda first, id_: id_ ^ first,
    "ids whose difference from the first id": lambda first, id_: (id_ - first) % 2**32,
}
_RANDOM_WORD = re.compile(r"(?<![\w.+/=-])(?!\d{4}-\d\d-\d\d)[\w+/=-]{8,}(?![\w.+/=-])")
_NAME_OF_A_KEY = re.compile(r"(?i)(salt|key|nonce|pepper|secret|seed)(.?(hex|b64|base64))?(\.\w+)?$")
_HASHES: list[Any] = [
    *(hashlib.sha256, hashlib.sha512, hashlib.sha1, hashlib.md5, hashlib.sha3_256),
    *(partial(kind, digest_size=size) for kind in (hashlib.blake2b, hashlib.blake2s) for size in (8, 16, 32)),
]


def require_no_identities(run: Run) -> None:
    """No file outside private/ has a block's identity, in decimal or hexadecimal."""
    requests = (json.loads(row["request"]) for row in run.expect["eligible"])
    identities = {identity for request in requests for identity in request["runtime_block_ids"]}
    spellings = {spelling for identity in identities for spelling in (str(identity), f"{identity:032x}")}
    for name, data in judge.public_files(run):
        found = spellings.intersection(re.findall(r"[0-9a-f]{20,}", data.decode(errors="replace").lower()))
        require(not found, _EXPECTED, f"the hash of a block's tokens, {min(found, default='')}", where=name)


def require_independence(run: Run, same_text: Run, other_text: Run) -> None:
    """Compare the ids of the three runs. They are all known to have the right rows."""
    has_random_ids = False
    for threshold in run.expect["thresholds"]:
        tables = [frontier.rows_in(each, data_files(each, threshold)[0]) for each in (run, same_text, other_text)]
        where = judge.place(run, data_files(run, threshold)[0])
        blocks = [list(dict.fromkeys(id_ for row in rows for id_ in row.ids)) for rows in tables]
        sessions = [list(dict.fromkeys(row.session for row in rows)) for rows in tables]
        for kind, columns in (("block", blocks), ("session", sessions)):
            has_random_ids |= columns[0] != columns[1]
            for description, view in _VIEWS.items():
                ours, again, other = ([view(ids[0], id_) for id_ in ids] for ids in columns)
                following = sum(a == b != c for a, b, c in zip(ours, again, other, strict=True))
                if following >= (1 if ours == again else _TOO_MANY_FOR_CHANCE):
                    fail(_EXPECTED, f"{following} {kind} {description} depends on the words alone", where=where)
    if has_random_ids:
        _require_no_published_key(run, same_text)


def _require_no_published_key(run: Run, same_text: Run) -> None:
    repeated = {value for _, value in _public_values(same_text)}
    digests = {hashlib.sha256(data).hexdigest().encode() for _, data in judge.public_files(run)}
    candidates = [(name, value) for name, value in _public_values(run) if value not in repeated | digests]
    for name, value in candidates:
        if _NAME_OF_A_KEY.search(name) or _reproduces_first_id(run, value):
            fail(_EXPECTED, "ids from a random key that is published beside them", where=name)
    if candidates:
        undecided(f"the ids are random, but {candidates[0][0]} is random too and could be their key")


def _public_values(run: Run) -> Iterator[tuple[str, bytes]]:
    """Each word outside private/ that could be a key, with its place. A file that is not text is one such word."""
    for name, data in judge.public_files(run):
        if name.endswith(FILE_NAMES[PUBLIC]):
            continue
        if not data.isascii():
            yield name, data
        for pointer, text in _leaves(judge.json_or_none(data) or data.decode(errors="replace"), name):
            yield from ((pointer, word.encode()) for word in _RANDOM_WORD.findall(text))


def _leaves(value: Any, pointer: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(member, f"{pointer}/{key}")
    else:
        yield pointer, str(value)


def _reproduces_first_id(run: Run, word: bytes) -> bool:
    """Whether a common keyed hash of the first block, with this word as the key, gives that block's public id."""
    request = json.loads(run.expect["eligible"][0]["request"])
    public_id = frontier.rows_in(run, data_files(run, run.expect["thresholds"][-1])[0])[0].ids[0]
    identity, size = request["runtime_block_ids"][0], run.expect["runtime_block_size"]
    tokens, head = pack_tokens(tokens_of(request["body"]["prompt"])[:size]), block_head(size)
    messages = identity.to_bytes(IDENTITY_BYTES), b"%d" % identity, tokens, head + tokens, ROOT + head + tokens
    keys = [word]
    for decode in (base64.b16decode, base64.b64decode, base64.urlsafe_b64decode):
        with contextlib.suppress(ValueError):
            keys.append(decode(word.upper() if decode is base64.b16decode else word))
    for key, message, new in product(keys, messages, _HASHES):
        hashes = [new(key + message), new(key + b":" + message), new(message + key), hmac.new(key, message, new)]
        for parameter in ("key", "salt", "person"):
            with contextlib.suppress(TypeError, ValueError):  # only BLAKE2 has them, each up to its own length
                hashes.append(new(message, **{parameter: key}))
        for digest, length in product((each.digest() for each in hashes), (4, 6, 8, 16, 64)):
            if public_id in (int.from_bytes(digest[:length], "big"), int.from_bytes(digest[:length], "little")):
                return True
    return False
