"""Finds an identity that stands for two different things, at 24 bytes an entry."""

from array import array
from typing import Any, NamedTuple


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
        self._line_ends, self._lines = array("q"), array("q")

    def close_line(self, line: int) -> None:
        """The entries since the last call belong to this line."""
        self._line_ends.append(len(self.witnesses))
        self._lines.append(line)

    def audit(self) -> Audit:
        if not self.witnesses:
            return Audit(0, [])

        import numpy as np

        halves = np.frombuffer(self.identities, np.uint64).reshape(-1, 2).T
        order = np.lexsort(halves)  # stable, so each identity's first entry leads its run
        leads = np.zeros(len(order), bool)
        leads[0] = True
        for half in halves:
            leads[1:] |= _changes(half[order])
        witnesses = np.frombuffer(self.witnesses, np.int64)[order]
        clashes: dict[tuple[int, int], int] = {}
        if (_changes(witnesses) & ~leads[1:]).any():
            run = np.cumsum(leads) - 1
            for at in np.flatnonzero(witnesses != witnesses[leads][run]):
                clashes.setdefault((run[at], witnesses[at]), order[at])
        rows = np.searchsorted(self._line_ends, sorted(clashes.values()), side="right")
        return Audit(int(leads.sum()), [self._lines[row] for row in rows])


def _changes(values: Any) -> Any:
    return values[1:] != values[:-1]
