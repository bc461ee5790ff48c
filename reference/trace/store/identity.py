"""Block identities. A block's identity is the hash of the previous block's identity and of its own tokens."""

import hashlib
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from servecheck.reference.trace.store.collisions import CollisionFinder
from servecheck.reference.trace.store.memo import BoundedCache
from servecheck.spec.layout import fields, struct_of
from servecheck.spec.trace.layouts import (
    BLOCK_HEAD,
    BLOCK_TOKEN,
    DEFAULT_RUNTIME_BLOCK_SIZE,
    IDENTITY_BYTES,
    MAX_BLOCK_SIZE,
    ROOT,
)

(_TOKEN,) = fields(BLOCK_TOKEN)
TOKEN_BYTES = _TOKEN.size
_MEMO_BYTES = 16 << 20


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}{_TOKEN.code}", *tokens)


@cache
def block_head(count: int) -> bytes:
    return struct_of(BLOCK_HEAD).pack(0, count)


def blake2b_128(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=IDENTITY_BYTES).digest()


class Span(NamedTuple):
    """The runtime blocks within one source block."""

    digests: bytes
    """Their identities, one after another."""
    decimal: str
    """The same as decimal numbers, joined by `|`."""


def joined(spans: list[Span]) -> Span:
    return Span(b"".join([span.digests for span in spans]), "|".join([span.decimal for span in spans]))


class Chain:
    """Computes the identities of prompts. Recent source blocks are cached, so a repeated prefix is hashed once."""

    def __init__(self, source_size: int, runtime_size: int, hash_of: Callable[[bytes], bytes] = blake2b_128) -> None:
        self.collisions = CollisionFinder()
        self._span_bytes, self._block_bytes = source_size * TOKEN_BYTES, runtime_size * TOKEN_BYTES
        self._hash_of = hash_of
        self._memo: BoundedCache[bytes, Span] = BoundedCache(_MEMO_BYTES)

    def spans(self, tokens: bytes, line: int) -> list[Span]:
        """The identities of a prompt, whose `tokens` come from `pack_tokens`. `line` is reported if two collide."""
        recent, older, step = self._memo.recent, self._memo.older, self._span_bytes
        known, parent, spans = len(recent), ROOT, []
        for start in range(0, len(tokens), step):
            payload = tokens[start : start + step]
            key = parent + payload
            if (span := recent.get(key)) is None:
                span = recent[key] = older.get(key) or self._hash_span(parent, payload, line)
            spans.append(span)
            parent = span.digests[-IDENTITY_BYTES:]
        added = len(recent) - known
        self._memo.charge(2 * added, added * (step + 56 * step // self._block_bytes))
        return spans

    def _hash_span(self, parent: bytes, payload: bytes, line: int) -> Span:
        blocks = [payload[start : start + self._block_bytes] for start in range(0, len(payload), self._block_bytes)]
        return self.link(parent, [block_head(len(block) // TOKEN_BYTES) + block for block in blocks], line)

    def link(self, parent: bytes, blocks: Iterable[bytes], line: int) -> Span:
        """Hash each block, given with its head, together with the identity of the block before it."""
        digests, fingerprints = [], array("q")
        for block in blocks:
            digests.append(parent := self._hash_of(hashed := parent + block))
            fingerprints.append(hash(hashed))
        self.collisions.add(line, b"".join(digests), fingerprints)
        return Span(b"".join(digests), "|".join(map(str, map(int.from_bytes, digests))))


def block_identities(tokens: Sequence[int], block_size: int = DEFAULT_RUNTIME_BLOCK_SIZE) -> list[int]:
    """Return the identity of each block of a prompt, as the private half of a bundle has it.

    `tokens` are the prompt's token ids, which are cut into blocks of `block_size`. The last block may be shorter. Each
    identity is a 128-bit number. Raises ValueError if the block size is not from 1 to 65535.
    """
    if not 0 < block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"the block size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size}")
    return [int(span.decimal) for span in Chain(block_size, block_size).spans(pack_tokens(tokens), 0)]
