"""From measured differences between two computations of one answer, to the size of an implementation's rounding."""

from collections.abc import Iterable

HEADROOM = 2.5
"""A difference is suspicious once it is this many times the typical noise."""


def typical(sizes: Iterable[float]) -> float:
    """The 70th percentile, or 0 for no sizes. It ignores outliers, as the median does.

    The median itself would often be 0, because a coarsely rounded value often does not move at all.
    """
    ordered = sorted(sizes)
    return ordered[len(ordered) * 7 // 10] if ordered else 0.0


def bounded_noise(measured: float, signal: float, least: float, most: float) -> float:
    """The measured noise, kept between the shares `least` and `most` of what a real change of the input does.

    The lower bound allows for rounding that the measurement happened not to meet. The upper bound keeps a fault that
    raises the measured noise from excusing itself.
    """
    return max(min(measured, most * signal), least * signal)
