"""Block identities. A block's identity is the hash of the previous block's identity and of its own tokens."""

import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import cache

from servecheck.native.traces.blocks import hash_blocks
from servecheck.reference.trace.store.collisions import CollisionFinder
from servecheck.spec.layout import fields, struct_of
from servecheck.spec.trace import layouts
from servecheck.spec.trace.layouts import IDENTITY_BYTES

(_TOKEN,) = fields(layouts.BLOCK_TOKEN)
TOKEN_BYTES = _TOKEN.size


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}{_TOKEN.code}", *tokens)


@cache
def block_head(count: int) -> bytes:
    return struct_of(layouts.BLOCK_HEAD).pack(0, count)


class BlockHasher:
    """Computes the identities of prompts, one after another in a byte string, and watches for collisions."""

    def __init__(self, block_size: int) -> None:
        self.collisions, self._size = CollisionFinder(), block_size

    def of_tokens(self, tokens: bytes, line: int) -> bytes:
        """`tokens` comes from `pack_tokens`. `line` is reported if an identity collides with an earlier one."""
        full, rest = divmod(len(tokens) // TOKEN_BYTES, self._size)
        end = full * self._size * TOKEN_BYTES
        return self._chain(layouts.ROOT, [(self._size, full, tokens[:end]), (rest, 1, tokens[end:])], line)

    def of_source_ids(self, hash_ids: list[int], source_size: int, length: int, line: int) -> bytes:
        """For a prompt of `length` tokens without text. Each block's source id stands in for its tokens."""
        (full, rest), per_id = divmod(length, self._size), source_size // self._size
        counts = (min(per_id, full - start) for start in range(0, full, per_id))
        groups = [(self._size, count, b"%d" % id_ * count) for id_, count in zip(hash_ids, counts, strict=False)]
        if rest:
            groups.append((rest, 1, b"%d" % hash_ids[-1]))
        return self._chain(layouts.IMPORT_ROOT, groups, line)

    def _chain(self, parent: bytes, groups: Iterable[tuple[int, int, bytes]], line: int) -> bytes:
        """Hash groups of blocks. Each group has the tokens in one block, its number of blocks, and their bytes."""
        identities, fingerprints = bytearray(), array("q")
        for tokens, count, data in groups:
            if data:
                digests, more = hash_blocks(parent, block_head(tokens), data, len(data) // count)
                identities += digests
                fingerprints.frombytes(more)
                parent = digests[-IDENTITY_BYTES:]
        self.collisions.add(line, result := bytes(identities), fingerprints)
        return result


def block_identities(tokens: Sequence[int], block_size: int = layouts.DEFAULT_RUNTIME_BLOCK_SIZE) -> list[int]:
    """Return the identity of each block of a prompt, as the private half of a bundle has it.

    `tokens` are the prompt's token ids, which are cut into blocks of `block_size`. The last block may be shorter. Each
    identity is a 128-bit number. Raises ValueError if the block size is not from 1 to 65535.
    """
    if not 0 < block_size <= layouts.MAX_BLOCK_SIZE:
        raise ValueError(f"the block size must be from 1 to {layouts.MAX_BLOCK_SIZE}, not {block_size}")
    digests = BlockHasher(block_size).of_tokens(pack_tokens(tokens), 0)
    return [int.from_bytes(digests[at : at + IDENTITY_BYTES]) for at in range(0, len(digests), IDENTITY_BYTES)]
