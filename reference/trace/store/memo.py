"""A cache with a budget, for values that are looked up millions of times."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_ENTRY_OVERHEAD = 160


class Memo(Generic[K, V]):
    """Two generations of entries. Callers read `recent` directly, so a hit costs one dictionary look-up."""

    def __init__(self, budget_bytes: int) -> None:
        self.recent: dict[K, V] = {}
        self.older: dict[K, V] = {}
        self._budget, self._spent = budget_bytes // 2, 0

    def charge(self, entries: int, payload_bytes: int) -> None:
        """Account for what was put into `recent`. When that is full, the older generation is forgotten."""
        self._spent += entries * _ENTRY_OVERHEAD + payload_bytes
        if self._spent > self._budget:
            self.recent, self.older, self._spent = {}, self.recent, 0
