"""The one definition of a percentile: the nearest rank, so a percentile is always one of the measured values."""

import math
from collections import Counter
from collections.abc import Iterable


def percentile(values: Iterable[float] | Counter[float], percent: float) -> float | None:
    """The least value that at least `percent` of the values do not exceed, or None if there are no values.

    The values may be given one by one, or as a Counter of how often each occurs.
    """
    counts = values if isinstance(values, Counter) else Counter(values)
    remaining = math.ceil(counts.total() * percent / 100)
    for value in sorted(counts):
        remaining -= counts[value]
        if remaining <= 0:
            return value
    return None


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    """The percentiles that reports show: `p50`, `p90` and `p99`."""
    counts = Counter(values)
    return {f"p{percent}": percentile(counts, percent) for percent in (50, 90, 99)}
