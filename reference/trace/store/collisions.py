"""Finds ids that stand for two different things, in bounded memory.

Each entry is a 16-byte id, a 64-bit fingerprint of what the id stands for, and a line number. Two entries collide if
their ids are equal and their fingerprints are not. When there are many entries, they are spread over buckets by id and
written to a temporary file, so that each bucket can later be sorted on its own.
"""

import os
import tempfile
import weakref
from array import array
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from servecheck.reference.files import naming_full_disk

_ENTRIES_IN_MEMORY = 1 << 18
_BUCKETS = 256
_COLUMNS = 4  # the two halves of the id, the fingerprint and the line
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Collisions(NamedTuple):
    unique: int
    """The number of different ids."""
    lines: list[int]
    """For each thing whose id was already taken by another, the first line that has it, in rising order."""


class CollisionFinder:
    def __init__(self) -> None:
        self._ids, self._fingerprints, self._lines = bytearray(), array("q"), array("q")
        self._file: IO[bytes] | None = None
        self._buckets = [array("q") for _ in range(_BUCKETS)]
        """Where each bucket's entries are in the file, as pairs of an offset and a length."""

    def add(self, line: int, ids: bytes, fingerprints: "array[int]") -> None:
        """Add the entries of one line. Lines must come in rising order."""
        self._ids += ids
        self._fingerprints += fingerprints
        self._lines += array("q", [line]) * len(fingerprints)
        if len(self._lines) >= _ENTRIES_IN_MEMORY:
            self._write_to_buckets()

    def result(self) -> Collisions:
        if self._file is None:
            return _collisions_in(self._table()) if self._lines else Collisions(0, [])
        self._write_to_buckets()
        parts = []
        for bucket in filter(None, self._buckets):
            extents = zip(bucket[::2], bucket[1::2], strict=True)
            data = b"".join(os.pread(self._file.fileno(), length, offset) for offset, length in extents)
            parts.append(_collisions_in(np.frombuffer(data, np.int64).reshape(-1, _COLUMNS)))
        return Collisions(sum(part.unique for part in parts), sorted(line for part in parts for line in part.lines))

    def _table(self) -> Any:
        return np.column_stack([np.frombuffer(self._ids, np.int64).reshape(-1, 2), self._fingerprints, self._lines])

    def _write_to_buckets(self) -> None:
        table = self._table()
        # Ids may be small serial numbers, so all their bits are mixed into the byte that chooses the bucket.
        buckets = ((table[:, 0] ^ table[:, 1]).view(np.uint64) * _FIBONACCI_MULTIPLIER >> np.uint64(56)).astype(
            np.uint8
        )
        with naming_full_disk(Path(tempfile.gettempdir())):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            self._file.write(table.take(np.argsort(buckets, kind="stable"), axis=0))
            self._file.flush()
        ends = start + np.bincount(buckets, minlength=_BUCKETS).cumsum() * _COLUMNS * table.itemsize
        for bucket, (offset, end) in zip(self._buckets, pairwise([start, *ends.tolist()]), strict=True):
            if offset < end:
                bucket.extend((offset, end - offset))
        del self._ids[:], self._fingerprints[:], self._lines[:]


def _collisions_in(table: Any) -> Collisions:
    # The sort is stable, so the entries of each id stay in the order of their lines.
    high, low, fingerprints, lines = table.take(np.lexsort(table.T[:2]), axis=0).T
    is_first = np.concatenate([[True], (high[1:] != high[:-1]) | (low[1:] != low[:-1])])
    group = np.cumsum(is_first) - 1
    first_lines: dict[tuple[int, int], int] = {}
    for entry in np.flatnonzero(fingerprints != fingerprints[is_first][group]):
        first_lines.setdefault((group[entry], fingerprints[entry]), int(lines[entry]))
    return Collisions(int(is_first.sum()), sorted(first_lines.values()))
