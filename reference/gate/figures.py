"""The result's figures, from the raw measurements alone."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

LATENCIES = {"first_visible_event_seconds": "first_visible_cv_pct", "completion_seconds": "completion_cv_pct"}
"""Each measured time that has figures, and the name of its coefficient of variation."""


def mean(values: Sequence[float]) -> float:
    # Plainly from left to right: `sum` rounds differently from one Python to the next.
    total: float = reduce(operator.add, values)
    return total / len(values)


def cv_pct(values: Sequence[float]) -> float:
    """The sample standard deviation as a percentage of the mean."""
    centre = mean(values)
    squares: float = reduce(operator.add, [(value - centre) * (value - centre) for value in values])
    return 100 * math.sqrt(squares / (len(values) - 1)) / centre


def latency_figures(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    figures = {}
    for key, cv_name in LATENCIES.items():
        times = [sample[key] for sample in samples]
        figures[f"mean_{key}"], figures[cv_name] = plain(mean(times)), plain(cv_pct(times))
    return figures


def plain(number: float) -> float:
    """A number that prints as 97, not 97.0."""
    return int(number) if number == int(number) else number
