"""Tests of whether drawn tokens follow the distributions that were reported for them, and are independent.

Each test gives the logarithm of a likelihood ratio whose expected value is at most 1 for a correct sampler, even if
each distribution depends on earlier draws. By Ville's inequality such a ratio ever reaches 1/a with a probability of
at most a. So a caller may look at it as often as it likes, and stop whenever it likes.

In this module `q` has a row of probabilities for each draw, and `chosen` has the column that was drawn in each row.

Think of the tokens as dividing [0, 1) into **intervals** as wide as their probabilities. A draw's **quantile** is a
random point in the drawn token's interval. A correct sampler gives independent, uniform quantiles, whatever the order
of the intervals.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FALSE_ALARM_RATE = 1e-6
"""The chance that the tests of draws fail a correct sampler in one run."""

_EXPONENTS = np.array([0, 0.5, 0.7, 0.85, 0.93, 1.07, 1.15, 1.43, 2, 4])
"""A sampler with a wrong temperature draws from q raised to a power: below 1 it is flatter, and above 1 sharper."""
_GREEDY_SHARES = np.array([0.02, 0.05, 0.15, 0.5, 0.97])
"""A sampler may take the likeliest token in this share of its draws, instead of drawing."""
BIASES = [
    *(f"tokens that fit their probabilities raised to the power {power:g} better" for power in _EXPONENTS),
    *("the likeliest token too often" for _ in _GREEDY_SHARES),
]
"""What each row of `bias_log_ratios` looks for."""

EVEN_BINS = np.linspace(0, 1, 17)
TAIL_BINS = np.array([0, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.9, 0.95, 0.98, 0.995, 0.999, 1])
_PAIR_BINS = 6
PRIOR_WEIGHTS = 10.0, 1000.0
"""The histogram tests learn a bias from the draws, starting from this many imaginary unbiased ones.

The small weight finds a strong bias quickly, and the large one finds a weak bias in the end. Each counts as a test.
"""


def bias_log_ratios(q: Array, chosen: Array) -> Array:
    """For each of BIASES and each draw, the log of how much likelier the drawn token is under that bias."""
    rows, shares = np.arange(len(q)), _GREEDY_SHARES[:, None]
    probability, raised = q[rows, chosen], np.where(q > 0, q ** _EXPONENTS[:, None, None], 0)
    wrong_temperature = raised[:, rows, chosen] / raised.sum(axis=2) / probability
    greedy = 1 - shares + shares * (chosen == q.argmax(axis=1)) / probability
    ratios: Array = np.log(np.concatenate([wrong_temperature, greedy]))
    return ratios


def event_log_ratios(chances: Array, happened: Array, odds: Array) -> Array:
    """For each of `odds`, the evidence that events happen at that many times the odds that their `chances` give.

    Factors above 1 stay valid if the true chances are lower than those given, and factors below 1 if they are higher.
    """
    factors = odds[:, None]
    ratios: Array = (np.log(factors) * happened - np.log1p((factors - 1) * chances)).sum(axis=1)
    return ratios


def intervals(q: Array, chosen: Array) -> Array:
    """The drawn tokens' intervals, indexed by start or end, by order (0 by column, 1 by probability), and by draw."""
    probability = q[np.arange(len(q)), chosen]
    earlier = np.arange(q.shape[1]) < chosen[:, None]
    likelier = (q > probability[:, None]) | ((q == probability[:, None]) & earlier)
    starts = np.array([(q * earlier).sum(axis=1), (q * likelier).sum(axis=1)])
    return np.array([starts, starts + probability], np.float32)


class UniformityTest:
    """Whether quantiles are spread evenly over [0, 1), judged by a histogram with these edges."""

    def __init__(self, edges: Array) -> None:
        self._edges, self._counts = edges, np.zeros(len(edges) - 1)

    def add(self, quantiles: Array) -> None:
        np.add.at(self._counts, self._edges[1:-1].searchsorted(quantiles, "right"), 1)

    def log_ratio(self) -> float:
        widths = np.diff(self._edges)
        learned = max(_log_probability(self._counts, weight * widths) for weight in PRIOR_WEIGHTS)
        return learned - float(self._counts @ np.log(widths))


class DependenceTest:
    """Whether the quantile of one draw helps to predict the quantile of another."""

    def __init__(self) -> None:
        self._table = np.zeros((_PAIR_BINS, _PAIR_BINS))

    def add(self, earlier: Array, later: Array) -> None:
        rows, columns = (np.minimum(each * _PAIR_BINS, _PAIR_BINS - 1).astype(int) for each in (earlier, later))
        np.add.at(self._table, (rows, columns), 1)

    def log_ratio(self) -> float:
        # The comparison is with the best fit that has no dependence, so that a steady bias alone does not show here.
        totals = self._table.sum(axis=0)
        best_fit = float(totals @ np.log(np.maximum(totals, 1) / max(totals.sum(), 1)))
        priors = (np.full(_PAIR_BINS, weight / _PAIR_BINS) for weight in PRIOR_WEIGHTS)
        return max(sum(_log_probability(row, prior) for row in self._table) for prior in priors) - best_fit


def odds_in_words(log_ratio: float) -> str:
    return f"odds of 10^{log_ratio / math.log(10):.0f} to 1"


def _log_probability(counts: Array, prior: Array) -> float:
    """The log probability of a sequence with these counts, when its distribution has a Dirichlet prior."""
    each = sum(math.lgamma(weight + count) - math.lgamma(weight) for weight, count in zip(prior, counts, strict=True))
    return each + math.lgamma(prior.sum()) - math.lgamma(prior.sum() + counts.sum())
