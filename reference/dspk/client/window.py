"""A client's copy of one slot's window, and which of its rows the worker has not been sent."""

from servecheck.reference.dspk.messages import Entry
from servecheck.spec.dspk.layouts import EntryFlag


class ClientWindow:
    """The rows of the positions [lo, end). They are kept in a ring buffer, and sent from it without another copy."""

    def __init__(self, window: int, row_bytes: int) -> None:
        self.lo = self.end = 0
        self._window, self._row_bytes = window, row_bytes
        self._ring = memoryview(bytearray())
        self._generation = 0
        self._unsent = 0
        """The first position that the worker has not been sent."""
        self._restart = EntryFlag.NEW_GEN
        """The flags for the next entry if it has to carry the whole window, and otherwise 0."""

    @property
    def owed(self) -> int:
        """The number of rows that the next entry has to carry."""
        return self.end - (self.lo if self._restart else max(self.lo, self._unsent))

    def clear(self) -> None:
        self.lo = self.end = 0
        self._restart = EntryFlag.NEW_GEN

    def lose_sync(self) -> None:
        """Note that the worker's slot is unknown, so that the next entry rebuilds it."""
        self._restart = self._restart or EntryFlag.NEW_GEN | EntryFlag.RESYNC

    def take(self, rows: memoryview, anchor_pos: int, *, new: bool) -> None:
        """Store rows that end just before `anchor_pos`, by the same rules as the worker's slot."""
        if new:
            self.clear()
        first = anchor_pos - len(rows) // self._row_bytes
        joins = self.lo < self.end and first <= self.end
        self.lo = max(min(self.lo, first) if joins else first, anchor_pos - self._window)
        self.end, self._unsent = anchor_pos, min(self._unsent, first)
        self._ring = self._ring or memoryview(bytearray(self._window * self._row_bytes))
        rows = rows[max(0, self.lo - first) * self._row_bytes :]
        for view in self._views(max(first, self.lo)):
            view[:], rows = rows[: len(view)], rows[len(view) :]

    def send(self, max_rows: int) -> tuple[Entry, list[memoryview]]:
        """The next entry's generation, flags and positions, and its rows."""
        count, flags = min(self.owed, max_rows), int(self._restart)
        if flags:  # a rebuild takes a new generation, so it need not resend rows that have left the copy
            self._generation = (self._generation + 1) % (1 << 32)
        self._restart, self._unsent = EntryFlag(0), self.end
        first = self.end - count
        entry = Entry(req_flags=flags, generation=self._generation, first_pos=first, n_rows=count, anchor_pos=self.end)
        return entry, self._views(first)

    def _views(self, first: int) -> list[memoryview]:
        """Where the positions from `first` on lie in the ring."""
        start, size = first % self._window * self._row_bytes, (self.end - first) * self._row_bytes
        head = self._ring[start : start + size]
        return [view for view in (head, self._ring[: size - len(head)]) if view]
