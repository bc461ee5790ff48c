"""A sequential test of whether trials succeed more often than chance allows.

The test keeps a likelihood ratio: how much likelier the outcomes are under a fault than by chance. If each trial
succeeds with at most the stated chance, the ratio's expected value is at most 1. By Ville's inequality it then reaches
ODDS with a probability of at most 1 / ODDS, however many trials are made and whenever they stop.
"""

import math

ODDS = 1e9
"""A run makes at most some hundreds of these tests, so it raises a false alarm less than once in a million runs."""
_FAULT_STRENGTHS = 0.4, 0.7, 0.95
"""The faults that the ratio is averaged over. Each moves the success rate this share of the way from chance to 1."""
_GIVE_UP_BELOW = 0.12
"""The ratio is 0.32 after one failed trial and 0.15 after two, so a test ends after three failures at its start."""
_MAX_TRIALS = 240


class Bet:
    """Tests whether trials succeed more often than `chance`, which is proved once the ratio reaches `odds`."""

    def __init__(self, chance: float = 0.5, odds: float = ODDS) -> None:
        self.wins = self.trials = 0
        self._chance, self._odds, self._ratios = chance, odds, [1.0] * len(_FAULT_STRENGTHS)

    def add(self, won: bool) -> None:
        self.wins, self.trials = self.wins + won, self.trials + 1
        factors = (1 + strength * (1 / self._chance - 1) if won else 1 - strength for strength in _FAULT_STRENGTHS)
        self._ratios = [ratio * factor for ratio, factor in zip(self._ratios, factors, strict=True)]

    @property
    def ratio(self) -> float:
        return math.fsum(self._ratios) / len(self._ratios)

    @property
    def won(self) -> bool:
        return self.ratio >= self._odds

    @property
    def is_open(self) -> bool:
        """Whether more trials are worth making. Giving up early can miss a fault, but cannot cause a false alarm."""
        return _GIVE_UP_BELOW < self.ratio < self._odds and self.trials < _MAX_TRIALS

    def __str__(self) -> str:
        return f"{self.wins} of {self.trials}"
