"""When a run of trials is beyond chance.

A Bet is a likelihood ratio whose expected value is at most 1 as long as each trial is won with at most the stated
chance. By Ville's inequality it then ever reaches ODDS with probability at most 1 / ODDS, however long it goes on.
"""

import math

ODDS = 1e9
"""A run makes some hundreds of bets at most, so it raises a false alarm less than once in a million."""
_EDGES = 0.4, 0.7, 0.95
"""How far from chance towards certainty a fault may take the trials."""
_HOPELESS = 0.12
_MOST_TRIALS = 240


class Bet:
    def __init__(self, chance: float = 0.5, odds: float = ODDS) -> None:
        self.wins = self.trials = 0
        self._chance, self._odds, self._ratios = chance, odds, [1.0] * len(_EDGES)

    def add(self, won: bool) -> None:
        self.wins, self.trials = self.wins + won, self.trials + 1
        factors = (1 + edge * (1 / self._chance - 1) if won else 1 - edge for edge in _EDGES)
        self._ratios = [ratio * factor for ratio, factor in zip(self._ratios, factors, strict=True)]

    @property
    def ratio(self) -> float:
        return math.fsum(self._ratios) / len(_EDGES)

    @property
    def won(self) -> bool:
        return self.ratio >= self._odds

    @property
    def is_open(self) -> bool:
        """Whether to go on. Giving up can miss a fault, but never invents one."""
        return _HOPELESS < self.ratio < self._odds and self.trials < _MOST_TRIALS

    def __str__(self) -> str:
        return f"{self.wins} of {self.trials}"
