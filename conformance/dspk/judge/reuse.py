"""Looks for random numbers that serve two draws.

A token's **span** is its share of [0, 1), with q laid out by id or by rank. Two draws from one number have spans that
overlap. The overlap, divided by both widths, has the expected value 1 if they are independent, so a bet on it is an
e-process. There is one bet for each way in which two draws can be related. The best counts, divided by their number.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from servecheck.reference.text import counted
from servecheck.spec.pp3q.layouts import DEPTHS

MAX_LAG = 4096
_ORDERS, _SLOTS, _DEPTH = 2, 4, max(DEPTHS)
_STAKES = np.array([0.15, 0.7], np.float32)[:, None, None, None]
Spans = NDArray[np.float32]
"""Indexed by start or end, by order and by draw. These are whole tickets, which an f32 holds exactly."""


def _overlap(one: Spans, other: Spans) -> NDArray[Any]:
    overlap = np.maximum(np.minimum(one[1], other[1]) - np.maximum(one[0], other[0]), 0)
    relative: NDArray[Any] = overlap / ((one[1] - one[0]) * (other[1] - other[0]))
    return relative


def _log_gains(payoffs: NDArray[Any]) -> NDArray[Any]:
    """What each stake wins on payoffs whose expected value is 1."""
    gains: NDArray[Any] = np.log(1 - _STAKES + _STAKES * payoffs)
    return gains


class LagScan:
    """Bets that a draw repeats the one a fixed distance before it: always, or only in one slot or draft position.

    Regular traffic turns a stream that overlaps, restarts or cycles into such a distance. A reuse may show in only a
    part of the traffic, so every bet is placed afresh in each epoch k, with the weight 1 / (k (k + 1)).
    """

    def __init__(self) -> None:
        self._history: Spans = np.zeros((2, _ORDERS, MAX_LAG), np.float32)
        self._history[1] = 1  # no bet wins or loses on the whole range
        self._places = np.zeros(MAX_LAG, np.intp)
        self._epoch = 1
        self._gains = np.zeros((_SLOTS, _DEPTH, len(_STAKES), _ORDERS + 1, MAX_LAG), np.float32)
        self._wealth = np.full((_SLOTS + 1, _DEPTH + 1, *self._gains.shape[2:]), math.log(1 / 2), np.float32)

    def add(self, slot: int, spans: Spans, q: NDArray[Any], chosen: NDArray[Any]) -> None:
        """A sampler that adds noise to each candidate shows no overlap, but picks the same place among the ids."""
        places = np.concatenate([self._places, chosen])
        before = sliding_window_view(places[:-1], MAX_LAG)
        odds = np.array([row.take(each) for row, each in zip(q.astype(np.float32), before, strict=True)])
        same_place = 1 - odds + (before == chosen[:, None])
        stream = np.concatenate([self._history, spans], axis=2)
        earlier = sliding_window_view(stream[..., :-1], MAX_LAG, axis=2)
        payoffs = np.concatenate([_overlap(spans[..., None], earlier), same_place[None]])
        self._gains[slot % _SLOTS, : len(chosen)] += np.moveaxis(_log_gains(payoffs), 2, 0)
        self._history, self._places = stream[..., -MAX_LAG:], places[-MAX_LAG:]

    def next_epoch(self) -> None:
        self._epoch += 1
        self._wealth = np.maximum(self._current(), -math.log(self._epoch * (self._epoch + 1)))
        self._gains[:] = 0

    def _current(self) -> NDArray[Any]:
        gains = self._gains
        for axis in (0, 1):
            gains = np.concatenate([gains, gains.sum(axis, keepdims=True)], axis)
        return self._wealth + gains

    def evidence(self) -> tuple[float, str]:
        wealth = self._current()
        lag = MAX_LAG - int(wealth.argmax()) % MAX_LAG
        return float(wealth.max()) - math.log(
            wealth.size
        ), f"a random number that comes again {counted(lag, 'draw')} later"


class RedraftScan:
    """Bets that a round repeats, at another position, a number of the round before it that it overlaps.

    A worker may keep each position's number, so only pairs of different positions count, both behind the rejected
    token. The bet is symmetric, and so is fair whichever is the later. No position is in two pairs of rounds.
    """

    def __init__(self) -> None:
        self._wealth = np.zeros((_DEPTH, len(_STAKES), _ORDERS, _DEPTH, _DEPTH))

    def add(self, first: Spans, second: Spans, advance: int) -> None:
        shared = first.shape[2] - advance
        gains = _log_gains(_overlap(first[..., advance:, None], second[..., None, :shared]))
        self._wealth[advance, ..., :shared, :shared] += gains * (1 - np.eye(shared))

    def evidence(self) -> tuple[float, str]:
        advance, _, _, first, second = np.unravel_index(self._wealth.argmax(), self._wealth.shape)
        seen = f"draft position {second} reusing the random number of {first + advance} in the round before"
        return float(self._wealth.max()) - math.log(self._wealth.size), f"{seen}, when the anchor moves by {advance}"
