"""Block identities: each is the hash of the one before it and of its block's tokens."""

import hashlib
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from servecheck.reference.trace.store.ledger import Ledger
from servecheck.reference.trace.store.memo import Memo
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
_MEMO_BYTES = 96 << 20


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


class Chain:
    """Gives prompts their identities, and hashes a source block again only if it has not met it lately."""

    def __init__(self, source_size: int, runtime_size: int, hash_of: Callable[[bytes], bytes] = blake2b_128) -> None:
        self.ledger = Ledger()
        self._span_bytes, self._block_bytes = source_size * TOKEN_BYTES, runtime_size * TOKEN_BYTES
        self._hash_of = hash_of
        self._memo: Memo[bytes, Span] = Memo(_MEMO_BYTES)

    def spans(self, tokens: bytes, line: int) -> list[Span]:
        """`tokens` is from `pack_tokens`. The ledger remembers `line` in case of a collision."""
        recent, older, step = self._memo.recent, self._memo.older, self._span_bytes
        known, parent, spans = len(recent), ROOT, []
        for start in range(0, len(tokens), step):
            payload = tokens[start : start + step]
            key = parent + payload
            if (span := recent.get(key)) is None:
                span = recent[key] = older.get(key) or self._hash_span(parent, payload)
            spans.append(span)
            parent = span.digests[-IDENTITY_BYTES:]
        self.ledger.close_line(line)
        added = len(recent) - known
        self._memo.charge(2 * added, added * (step + 56 * step // self._block_bytes))
        return spans

    def _hash_span(self, parent: bytes, payload: bytes) -> Span:
        blocks = [payload[start : start + self._block_bytes] for start in range(0, len(payload), self._block_bytes)]
        return self.link(parent, [block_head(len(block) // TOKEN_BYTES) + block for block in blocks])

    def link(self, parent: bytes, blocks: Iterable[bytes]) -> Span:
        """Hash each block, given with its head, onto the one before it, and enter it in the ledger."""
        digests = []
        for block in blocks:
            digests.append(parent := self._hash_of(hashed := parent + block))
            self.ledger.witnesses.append(hash(hashed))
        span = span_of(digests)
        self.ledger.identities += span.digests
        return span


def span_of(digests: list[bytes]) -> Span:
    return Span(b"".join(digests), "|".join(map(str, map(int.from_bytes, digests))))


def block_identities(tokens: Sequence[int], block_size: int = DEFAULT_RUNTIME_BLOCK_SIZE) -> list[int]:
    """The identity of each block of a prompt, the last one included even if it is not full."""
    if not 0 < block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"the block size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size}")
    return [int(span.decimal) for span in Chain(block_size, block_size).spans(pack_tokens(tokens), 0)]
