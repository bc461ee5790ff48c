"""The pool of KV cache blocks, and the prefix cache on top of it."""

import hashlib
from collections import OrderedDict


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Identifies a full block by its own tokens and, through its parent's key, by everything before them."""
    return hashlib.blake2b(parent + repr(tokens).encode(), digest_size=16).digest()


class BlockPool:
    """A block that no sequence uses is free. A free block stays in the prefix cache until it is allocated again."""

    def __init__(self, size: int) -> None:
        self.free = OrderedDict.fromkeys(range(size))
        """In the order in which they will be allocated."""
        self._references = [0] * size
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def allocate(self) -> int:
        """Takes the free block that has been unused the longest, and evicts what it held."""
        block, _ = self.free.popitem(last=False)
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
        self._references[block] = 1
        return block

    def acquire(self, key: bytes) -> int | None:
        """The cached block with this key, if there is one. The caller becomes one of its users."""
        block = self._by_key.get(key)
        if block is not None:
            self.free.pop(block, None)
            self._references[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full, computed block to later sequences."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def release(self, blocks: list[int]) -> None:
        # A block is of no use without those before it, so the last block of a sequence is evicted first.
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                self.free[block] = None
                if block not in self._keys:
                    self.free.move_to_end(block, last=False)
