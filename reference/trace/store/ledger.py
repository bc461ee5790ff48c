"""Finds an identity that stands for two different things. A long ledger waits on disk, at 32 bytes an entry."""

import os
import tempfile
import weakref
from array import array
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

from servecheck.reference.files import naming_full_disk

_ENTRIES_IN_MEMORY = 1 << 18
_SHELVES = 256
_COLUMNS = 4  # an identity's two halves, its witness and its line
_ODD = 0x9E3779B97F4A7C15


class Audit(NamedTuple):
    unique: int
    """The number of different identities."""
    clash_lines: list[int]
    """For each thing whose identity another thing had first, the first line that has it, in order."""


class Ledger:
    """Append a 16-byte identity, and as its witness an independent 64-bit hash of what it stands for."""

    def __init__(self) -> None:
        self.identities = bytearray()
        self.witnesses = array("q")
        self._lines = array("q")
        self._file: IO[bytes] | None = None
        self._shelves = [array("q") for _ in range(_SHELVES)]
        """Each has the entries of some identities, as pairs of an offset in the file and a length."""

    def close_line(self, line: int) -> None:
        """The entries since the last call belong to this line. Lines rise."""
        self._lines += array("q", [line]) * (len(self.witnesses) - len(self._lines))
        if len(self._lines) >= _ENTRIES_IN_MEMORY:
            self._shelve()

    def audit(self) -> Audit:
        if self._file is None:
            return _audit(self._table()) if self._lines else Audit(0, [])

        import numpy as np

        self._shelve()
        unique, lines = 0, []
        for shelf in filter(None, self._shelves):
            extents = zip(shelf[::2], shelf[1::2], strict=True)
            data = b"".join(os.pread(self._file.fileno(), length, offset) for offset, length in extents)
            part = _audit(np.frombuffer(data, np.int64).reshape(-1, _COLUMNS))
            unique += part.unique
            lines += part.clash_lines
        return Audit(unique, sorted(lines))

    def _table(self) -> Any:
        import numpy as np

        return np.column_stack([np.frombuffer(self.identities, np.int64).reshape(-1, 2), self.witnesses, self._lines])

    def _shelve(self) -> None:
        import numpy as np

        table = self._table()
        # Another producer's ids may be small serial numbers, so all their bits choose the shelf.
        shelves = ((table[:, 0] ^ table[:, 1]).view(np.uint64) * np.uint64(_ODD) >> np.uint64(56)).astype(np.uint8)
        with naming_full_disk(Path(tempfile.gettempdir())):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            self._file.write(table.take(np.argsort(shelves, kind="stable"), axis=0))
            self._file.flush()
        ends = start + np.bincount(shelves, minlength=_SHELVES).cumsum() * _COLUMNS * table.itemsize
        for shelf, (offset, end) in zip(self._shelves, pairwise([start, *ends.tolist()]), strict=True):
            if offset < end:
                shelf.extend((offset, end - offset))
        del self.identities[:], self.witnesses[:], self._lines[:]


def _audit(table: Any) -> Audit:
    import numpy as np

    # The sort is stable, so each identity's first entry leads its run.
    high, low, witnesses, lines = table.take(np.lexsort(table.T[:2]), axis=0).T
    leads = np.concatenate([[True], _changes(high) | _changes(low)])
    clashes: dict[tuple[int, int], int] = {}
    if (_changes(witnesses) & ~leads[1:]).any():
        run = np.cumsum(leads) - 1
        for at in np.flatnonzero(witnesses != witnesses[leads][run]):
            clashes.setdefault((run[at], witnesses[at]), int(lines[at]))
    return Audit(int(leads.sum()), sorted(clashes.values()))


def _changes(values: Any) -> Any:
    return values[1:] != values[:-1]
