"""Looks for a random number that a worker uses for two draws.

Two tokens that were drawn with one number have overlapping intervals (see `evidence.draws`). For independent draws,
the overlap divided by the widths of both intervals has the expected value 1, so it gives a likelihood ratio. There is
one such test for each way in which two draws can be related. The strongest counts, divided by the number of tests.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from servecheck.conformance.evidence.draws import Array
from servecheck.reference.text import counted
from servecheck.spec.pp3q.layouts import DEPTHS

MAX_LAG = 4096
"""How many draws back a reused number is looked for."""
_ORDERS, _DEPTH = 2, max(DEPTHS)
_SLOT_GROUPS = 4
_REUSE_RATES = np.array([0.15, 0.7], np.float32)[:, None, None, None]
"""Each test assumes that this share of the draws reuses a number."""


def _relative_overlap(one: Array, other: Array) -> Array:
    """Of two arrays of intervals. Their ends are multiples of 2^-24, which a float32 holds exactly."""
    overlap = np.maximum(np.minimum(one[1], other[1]) - np.maximum(one[0], other[0]), 0)
    relative: Array = overlap / ((one[1] - one[0]) * (other[1] - other[0]))
    return relative


def _log_ratios(ratios_if_reused: Array) -> Array:
    """From the likelihood ratios of a sure reuse, to the log likelihood ratios of each of the reuse rates."""
    logs: Array = np.log(1 - _REUSE_RATES + _REUSE_RATES * ratios_if_reused)
    return logs


class LagScan:
    """Tests whether a draw reuses the number from a fixed distance before it, in any slot and draft position or in one.

    Under regular traffic, a random generator that overlaps with another, restarts or cycles gives such a distance. The
    reuse may show in only a part of the traffic, so every test starts again in epoch k, with weight 1 / (k (k + 1)).
    """

    def __init__(self) -> None:
        self._intervals = np.zeros((2, _ORDERS, MAX_LAG), np.float32)
        self._intervals[1] = 1  # the interval [0, 1) gives no evidence either way
        self._columns = np.zeros(MAX_LAG, np.intp)
        self._epoch = 1
        shape = len(_REUSE_RATES), _ORDERS + 1, MAX_LAG
        self._this_epoch = np.zeros((_SLOT_GROUPS, _DEPTH, *shape), np.float32)
        # The extra slot and the extra position stand for "any". 1/2 is the first epoch's weight.
        self._earlier_epochs = np.full((_SLOT_GROUPS + 1, _DEPTH + 1, *shape), math.log(1 / 2), np.float32)

    def add(self, slot: int, intervals: Array, q: Array, chosen: Array) -> None:
        # A sampler that adds noise to each candidate shows no overlap. With the same noise it picks the same column.
        columns = np.concatenate([self._columns, chosen])
        before = sliding_window_view(columns[:-1], MAX_LAG)
        chances = np.array([row.take(each) for row, each in zip(q.astype(np.float32), before, strict=True)])
        same_column = 1 - chances + (before == chosen[:, None])
        stream = np.concatenate([self._intervals, intervals], axis=2)
        earlier = sliding_window_view(stream[..., :-1], MAX_LAG, axis=2)
        ratios = np.concatenate([_relative_overlap(intervals[..., None], earlier), same_column[None]])
        self._this_epoch[slot % _SLOT_GROUPS, : len(chosen)] += np.moveaxis(_log_ratios(ratios), 2, 0)
        self._intervals, self._columns = stream[..., -MAX_LAG:], columns[-MAX_LAG:]

    def next_epoch(self) -> None:
        self._epoch += 1
        self._earlier_epochs = np.maximum(self._totals(), -math.log(self._epoch * (self._epoch + 1)))
        self._this_epoch[:] = 0

    def _totals(self) -> Array:
        logs = self._this_epoch
        for axis in (0, 1):
            logs = np.concatenate([logs, logs.sum(axis, keepdims=True)], axis)
        return self._earlier_epochs + logs

    def evidence(self) -> tuple[float, str]:
        totals = self._totals()
        lag = counted(MAX_LAG - int(totals.argmax()) % MAX_LAG, "draw")
        return float(totals.max()) - math.log(totals.size), f"a random number that is used again {lag} later"


class RedraftScan:
    """Tests whether a draft reuses, at another position, a number of the previous draft whose positions it overlaps.

    A worker may keep the number of each position. So only pairs of different positions count, both after the rejected
    token. The test is symmetric, so it is valid whichever of the two draws came later. Each position takes part in at
    most one pair of drafts.
    """

    def __init__(self) -> None:
        self._totals = np.zeros((_DEPTH, len(_REUSE_RATES), _ORDERS, _DEPTH, _DEPTH))

    def add(self, first: Array, second: Array, advance: int) -> None:
        """Takes the intervals of two drafts, the second of which starts `advance` positions after the first."""
        shared = first.shape[2] - advance
        logs = _log_ratios(_relative_overlap(first[..., advance:, None], second[..., None, :shared]))
        self._totals[advance, ..., :shared, :shared] += logs * (1 - np.eye(shared))

    def evidence(self) -> tuple[float, str]:
        advance, _, _, first, second = np.unravel_index(self._totals.argmax(), self._totals.shape)
        seen = f"draft position {second} reusing the random number of position {first + advance} in the previous draft"
        return float(self._totals.max()) - math.log(self._totals.size), f"{seen}, when the anchor moves by {advance}"
