"""Counts an imported trace's own ids, and finds those that stand for blocks of two sizes."""

from array import array

from servecheck.reference.text import counted
from servecheck.reference.trace.store.bundle import packed_ids
from servecheck.reference.trace.store.collisions import CollisionFinder
from servecheck.spec.trace.layouts import IDENTITY_BYTES

MAX_NAMED_IDS = 5
_MASK = (1 << 8 * IDENTITY_BYTES) - 1


class SourceIds:
    """Only a prompt's last block can be short. One pass records those ids, and another finds them in full blocks."""

    def __init__(self, block_size: int) -> None:
        self._size, self._counter = block_size, CollisionFinder()
        self._short: dict[int, tuple[int, int]] = {}
        """For each id of a short block: the first line that has it, and the block's size there."""
        self._two_sizes: dict[int, tuple[int, int]] = {}
        """For some of those ids: a line where the block has another size, and that size."""

    def note_last(self, line: int, input_length: int, hash_ids: list[int]) -> None:
        if (rest := input_length % self._size) and self._short.setdefault(hash_ids[-1], (line, rest))[1] != rest:
            self._two_sizes.setdefault(hash_ids[-1], (line, rest))

    def add(self, line: int, input_length: int, hash_ids: list[int]) -> None:
        """The second pass. Call it only after `note_last` has seen every row."""
        for source_id in self._short.keys() & hash_ids[: input_length // self._size]:
            self._two_sizes.setdefault(source_id, (line, self._size))
        self._counter.add(line, packed_ids([each & _MASK for each in hash_ids]), array("q", [0]) * len(hash_ids))

    def unique(self) -> int:
        return self._counter.result().unique

    def warnings(self) -> list[str]:
        if not self._two_sizes:
            return []
        first = sorted(sorted([self._short[each], other]) for each, other in self._two_sizes.items())
        # The warning goes into the public manifest, so it names lines and not the ids, which may be hashes of text.
        named = "; ".join(
            "one has " + " and ".join(f"{counted(size, 'token')} in line {line}" for line, size in places)
            for places in first[:MAX_NAMED_IDS]
        )
        return [
            f"hash_ids has {counted(len(first), 'id')} at two sizes ({named}). The shorter block is taken as the start"
            " of the longer, so the bundle can have hits that an export in Mooncake's format does not"
        ]
