"""Turns an imported trace's own block ids into labels, counts them, and finds those used for two block sizes."""

import hashlib
from array import array

from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.spool import SpooledRow
from servecheck.reference.trace.store.collisions import CollisionFinder
from servecheck.reference.trace.store.numbering import LABEL_BYTES

MAX_NAMED_IDS = 5
_MASK = (1 << 8 * LABEL_BYTES) - 1


def block_labels(row: SpooledRow, size: int) -> bytes:
    """A label for each of the row's blocks of `size` tokens, for `BlockNumbers.number`.

    A block that lies within a source block is labelled with that block's id. A block that reaches beyond the known
    prefix is labelled with the row's owner. A last block that is not full also has its length in its label.
    """
    (full, rest), known = divmod(row.input_length, size), row.known.tokens // size
    per_id = min(row.known.block_size // size, known)
    labels = b"".join([label * per_id for label in _id_labels(row.hash_ids)])[: known * LABEL_BYTES]
    if row.known.tokens == row.input_length:
        return labels + _label("id", row.hash_ids[-1], rest) if rest else labels
    labels += _label("owner", row.known.owner, size) * (full - known)
    return labels + _label("owner", row.known.owner, rest) if rest else labels


def _id_labels(ids: list[int]) -> list[bytes]:
    return [(each & _MASK).to_bytes(LABEL_BYTES) for each in ids]


def _label(kind: str, number: int, length: int) -> bytes:
    return hashlib.blake2b(f"{kind} {number:x} {length}".encode(), digest_size=LABEL_BYTES).digest()


class SourceIds:
    """Only a prompt's last block can be short. One pass records those ids, and another finds them in full blocks."""

    def __init__(self) -> None:
        self._counter = CollisionFinder()
        self._short: dict[int, tuple[int, int]] = {}
        """For each id of a short block: the first line that has it, and the block's size there."""
        self._two_sizes: dict[int, tuple[int, int]] = {}
        """For some of those ids: a line where the block has another size, and that size."""

    def note_last(self, row: SpooledRow) -> None:
        """The first pass."""
        rest = row.known.tokens % row.known.block_size
        if rest and self._short.setdefault(row.hash_ids[-1], (row.line, rest))[1] != rest:
            self._two_sizes.setdefault(row.hash_ids[-1], (row.line, rest))

    def add(self, row: SpooledRow) -> None:
        """The second pass. Call it only after `note_last` has seen every row."""
        for source_id in self._short.keys() & row.hash_ids[: row.known.tokens // row.known.block_size]:
            self._two_sizes.setdefault(source_id, (row.line, row.known.block_size))
        self._counter.add(row.line, b"".join(_id_labels(row.hash_ids)), array("q", [0]) * len(row.hash_ids))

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
