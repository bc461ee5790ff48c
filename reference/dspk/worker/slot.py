"""One request slot of the reference worker: a generation and a window of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry, Terms, generation_distance
from servecheck.spec.dspk.layouts import EntryStatus


@dataclass
class Slot:
    generation: int | None = None
    rows: list[Any] = field(default_factory=list)
    end: int = 0
    """One past the position of the last row."""

    def apply(
        self, entry: Entry, rows: Sequence[memoryview], terms: Terms, absorb: Callable[[memoryview, int], Any]
    ) -> EntryStatus:
        ahead = 1 if self.generation is None else generation_distance(entry.generation, self.generation)
        if ahead < 0:
            return EntryStatus.STALE_GENERATION
        if _is_bad(entry, terms):
            return EntryStatus.BAD_ENTRY
        if ahead > 0 or entry.req_flags & NEW_GEN:
            self.rows = []
        self.generation = entry.generation
        if not rows and (not self.rows or entry.anchor_pos > self.end):
            return EntryStatus.BAD_ENTRY
        cut = entry.first_pos if rows else entry.anchor_pos
        kept = [] if cut > self.end else self.rows[: max(0, len(self.rows) - (self.end - cut))]
        fresh = [absorb(row, position) for position, row in enumerate(rows, cut)]
        self.rows, self.end = (kept + fresh)[-terms.window :], entry.anchor_pos
        partial = len(self.rows) < min(terms.window, entry.anchor_pos)
        return EntryStatus.PARTIAL_WINDOW if partial and entry.req_flags & NEED_DRAFT else EntryStatus.OK


def _is_bad(entry: Entry, terms: Terms) -> bool:
    if entry.n_rows > terms.window:
        return True
    if entry.n_rows and (entry.first_pos < 0 or entry.anchor_pos != entry.first_pos + entry.n_rows):
        return True
    if not 0 <= entry.anchor_pos <= terms.max_model_len:
        return True
    return bool(entry.req_flags & NEED_DRAFT) and not 0 <= entry.anchor_token < terms.vocab_size
