"""Round-trip times, kept in memory that does not grow with their number."""

import math
from collections import Counter
from dataclasses import dataclass, field

MOST_SPANS = 120
_DIGITS = 3


@dataclass
class Timings:
    """Milliseconds, each rounded up to three digits."""

    counts: Counter[float] = field(default_factory=Counter)
    failed: int = 0
    """Rounds that brought no answer. They have no time."""

    def add(self, ms: float | None) -> None:
        if ms is None:
            self.failed += 1
            return
        places = _DIGITS - 1 - math.floor(math.log10(max(ms, 0.1)))
        self.counts[round(math.ceil(ms * 10**places - 1e-9) / 10**places, places)] += 1

    def __add__(self, other: "Timings") -> "Timings":
        return Timings(self.counts + other.counts, self.failed + other.failed)

    @property
    def rounds(self) -> int:
        return self.counts.total() + self.failed

    def percentile(self, percent: int) -> float | None:
        """The least time that this share of the times do not exceed."""
        missing = math.ceil(self.counts.total() * percent / 100)
        for ms in sorted(self.counts):
            missing -= self.counts[ms]
            if missing <= 0:
                return ms
        return None

    def later_than(self, ms: float) -> int:
        return sum(count for time, count in self.counts.items() if time > ms)

    def figures(self) -> dict[str, float | None]:
        return {"p50_ms": self.percentile(50), "p99_ms": self.percentile(99), "worst_ms": self.percentile(100)}

    def __str__(self) -> str:
        return "{:g} ms at p50, {:g} at p99 and {:g} at worst".format(*self.figures().values()) if self.counts else ""


class Timeline:
    """Timings in equal spans of time. When there are too many, neighbours merge."""

    def __init__(self) -> None:
        self.span_seconds = 1 / 16
        self.spans: dict[int, Timings] = {}

    def add(self, seconds: float, ms: float | None) -> None:
        """`seconds` count from the start."""
        while seconds >= MOST_SPANS * self.span_seconds:
            earlier, self.spans = self.spans, {}
            for number, timings in earlier.items():
                self.spans[number // 2] = self.spans.get(number // 2, Timings()) + timings
            self.span_seconds *= 2
        self.spans.setdefault(int(max(seconds, 0) / self.span_seconds), Timings()).add(ms)

    def in_order(self, most: int = MOST_SPANS) -> list[tuple[float, Timings]]:
        """At most this many spans, each with the second at which it starts."""
        step, merged = max(self.spans, default=0) // most + 1, dict[int, Timings]()
        for number, timings in sorted(self.spans.items()):
            merged[number // step] = merged.get(number // step, Timings()) + timings
        return [(number * step * self.span_seconds, timings) for number, timings in merged.items()]
