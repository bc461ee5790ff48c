"""Round-trip times, kept as histograms so that memory does not grow with their number."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from servecheck.reference.percentiles import percentile

MAX_INTERVALS = 120
_DIGITS = 3
_FLOAT_ERROR = 1e-6
"""Subtracted before rounding up, so that a time of 5 ms which arithmetic made 5.0000000001 stays 5."""


@dataclass
class Timings:
    """A histogram of times in milliseconds, each rounded up to three significant digits."""

    counts: Counter[float] = field(default_factory=Counter)
    failed: int = 0
    """The rounds that got no usable reply, and so have no time."""

    def add(self, ms: float | None) -> None:
        """Count one round. None stands for a failed one."""
        if ms is None:
            self.failed += 1
            return
        places = _DIGITS - 1 - math.floor(math.log10(max(ms, 0.1)))
        self.counts[round(math.ceil(ms * 10**places - _FLOAT_ERROR) / 10**places, places)] += 1

    def __add__(self, other: "Timings") -> "Timings":
        return Timings(self.counts + other.counts, self.failed + other.failed)

    @property
    def rounds(self) -> int:
        return self.counts.total() + self.failed

    def percentile(self, percent: int) -> float | None:
        return percentile(self.counts, percent)

    def later_than(self, ms: float) -> int:
        return sum(count for time, count in self.counts.items() if time > ms)

    def figures(self) -> dict[str, float | None]:
        return {"p50_ms": self.percentile(50), "p99_ms": self.percentile(99), "worst_ms": self.percentile(100)}

    def __str__(self) -> str:
        return "{:g} ms at p50, {:g} at p99 and {:g} at worst".format(*self.figures().values()) if self.counts else ""


class Timeline:
    """Timings for equal intervals of a run. When the run outgrows MAX_INTERVALS, the intervals double in length."""

    def __init__(self) -> None:
        self.interval_seconds = 1 / 16
        self.intervals: dict[int, Timings] = defaultdict(Timings)

    def add(self, seconds: float, ms: float | None) -> None:
        """Count a round that began `seconds` after the start of the run."""
        while seconds >= MAX_INTERVALS * self.interval_seconds:
            self.intervals, self.interval_seconds = self._merged(2), 2 * self.interval_seconds
        self.intervals[int(max(seconds, 0) / self.interval_seconds)].add(ms)

    def in_order(self, limit: int = MAX_INTERVALS) -> list[tuple[float, Timings]]:
        """The intervals with their start times in seconds, merged so that there are at most `limit` of them."""
        factor = max(self.intervals, default=0) // limit + 1
        return [(number * factor * self.interval_seconds, each) for number, each in self._merged(factor).items()]

    def _merged(self, factor: int) -> dict[int, Timings]:
        merged: dict[int, Timings] = defaultdict(Timings)
        for number, timings in sorted(self.intervals.items()):
            merged[number // factor] += timings
        return merged
