"""A cache of bounded size, for values that are looked up millions of times."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_ENTRY_OVERHEAD = 160


class BoundedCache(Generic[K, V]):
    """Two dictionaries. When `recent` is full it becomes `older`, and the previous `older` is dropped.

    Callers use the dictionaries directly, so a hit costs one look-up. They copy what they find in `older` to `recent`.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.recent: dict[K, V] = {}
        self.older: dict[K, V] = {}
        self._budget, self._spent = budget_bytes // 2, 0

    def charge(self, entries: int, payload_bytes: int) -> None:
        """Count the memory of the entries that the caller has just put into `recent`."""
        self._spent += entries * _ENTRY_OVERHEAD + payload_bytes
        if self._spent > self._budget:
            self.recent, self.older, self._spent = {}, self.recent, 0
