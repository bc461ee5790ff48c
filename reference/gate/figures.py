"""Computes the means and the spread of a bundle's latencies from its raw measurements."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

PHASES = ("cold", "prefix_extension")
SPEEDUP = "cold_to_prefix_visible_speedup"
LATENCIES = {"first_visible_event_seconds": "first_visible_cv_pct", "completion_seconds": "completion_cv_pct"}
"""The two measured times, each with the result's key for its coefficient of variation."""


def mean(values: Sequence[float]) -> float:
    # Add from left to right, because the rounding of the built-in `sum` differs between Python versions.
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
        figures[f"mean_{key}"], figures[cv_name] = int_if_whole(mean(times)), int_if_whole(cv_pct(times))
    return figures


def int_if_whole(number: float) -> float:
    """Turn a whole float into an int, so that JSON shows 97 and not 97.0."""
    return int(number) if number == int(number) else number
