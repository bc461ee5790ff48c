"""Finds out what a failure needs, by shrinking the failing input and then changing one factor of it at a time.

Nothing here decides a verdict. A suite calls it after a rule has failed, to tell the user where to look:

    with Search(requests, fails) as search:
        search.drop_parts(list, lambda _, kept: kept)
        search.needs("with streaming", without_streaming(search.failing))
        search.vary("with a batch of {}", range(1, 9), lambda size: in_batch(search.failing, size))
    print(search.failing, search.summary())
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Generic, Self, TypeVar

Input = TypeVar("Input")
Part = TypeVar("Part")

MAX_TRIALS, MAX_SECONDS = 1000, 30.0
"""The default budget of one search. The time limit only matters for a slow implementation."""
CONFIRMATIONS = 3
"""A failure must recur this many times in a row before it is varied. Otherwise luck would look like a condition."""
MAX_RUNS_LISTED = 6


class StopSearchError(Exception):
    """Ends a search early, keeping what it has found. `fails` may raise it too, as when the implementation is gone."""


class Search(Generic[Input]):
    """One failing input, and the conditions found so far. Use it in a `with` block, which ends when the budget does.

    `fails` runs an input against the implementation and says whether the same failure shows. Wherever a method takes
    or makes a candidate input, None stands for one that cannot be built; it is not run.
    """

    def __init__(
        self, failing: Input, fails: Callable[[Input], bool], trials: int = MAX_TRIALS, seconds: float = MAX_SECONDS
    ) -> None:
        self.failing = failing
        """The simplest input that is known to fail."""
        self.conditions: list[str] = []
        """Phrases that can follow the word "only", such as "in slot 3"."""
        self._fails, self._trials_left, self._deadline = fails, trials, time.monotonic() + seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        return kind is StopSearchError

    def fails(self, candidate: Input | None) -> bool:
        """Run one trial, and count it against the budget."""
        if candidate is None:
            return False
        self._trials_left -= 1
        if self._trials_left < 0 or time.monotonic() > self._deadline:
            raise StopSearchError
        return self._fails(candidate)

    def is_repeatable(self) -> bool:
        return all(self.fails(self.failing) for _ in range(CONFIRMATIONS))

    def simplify(self, candidate: Input | None) -> bool:
        """Go on with the candidate if it differs from the failing input and fails too. Returns whether it does."""
        if candidate is None or candidate == self.failing or not self.fails(candidate):
            return False
        self.failing = candidate
        return True

    def drop_parts(
        self, parts_of: Callable[[Input], Sequence[Part]], rebuild: Callable[[Input, list[Part]], Input | None]
    ) -> None:
        """Remove the parts that the failure does not need: first half of them at a time, and in the end one by one."""
        parts = list(parts_of(self.failing))
        size = len(parts)
        while size:
            size, start = (size + 1) // 2, 0
            while start < len(parts):
                kept = parts[:start] + parts[start + size :]
                if self.simplify(rebuild(self.failing, kept)):
                    parts = kept
                else:
                    start += size
            if size == 1:
                return

    def last_failing(self, failing: int, goal: int, make: Callable[[int], Input | None]) -> int:
        """The value nearest to `goal` at which the input still fails, by bisection from a value at which it does."""
        if failing == goal or self.fails(make(goal)):
            return goal
        while abs(goal - failing) > 1:
            middle = (failing + goal) // 2
            if self.fails(make(middle)):
                failing = middle
            else:
                goal = middle
        return failing

    def needs(self, condition: str, without: Input | None) -> bool:
        """Note the condition if the failure goes away in `without`, an input that lacks only that."""
        needed = without is not None and not self.fails(without)
        if needed:
            self.conditions.append(condition)
        return needed

    def vary(self, condition: str, values: Iterable[int], make: Callable[[int], Input | None]) -> list[int]:
        """Try each value of one factor, and return those that fail.

        If only some do, the condition is noted, with those values in place of its `{}`.
        """
        candidates = {value: candidate for value in values if (candidate := make(value)) is not None}
        failing = [value for value, candidate in candidates.items() if self.fails(candidate)]
        if 0 < len(failing) < len(candidates):
            self.conditions.append(condition.format(numbers_in_words(failing, candidates)))
        return failing

    def summary(self) -> str:
        """Such as "only in slot 3, and only after a RESET". Empty if no condition was found."""
        return ", and ".join(f"only {condition}" for condition in dict.fromkeys(self.conditions))


def numbers_in_words(chosen: Collection[int], tried: Iterable[int]) -> str:
    """Such as "1, 4 to 8 or 11". Chosen numbers form one range if no other number that was tried lies between them."""
    runs = []
    for is_chosen, group in itertools.groupby(sorted(tried), chosen.__contains__):
        if is_chosen:
            run = list(map(str, group))
            runs += run if len(run) <= 2 else [f"{run[0]} to {run[-1]}"]
    if len(runs) > MAX_RUNS_LISTED:
        runs[MAX_RUNS_LISTED:] = ["some more"]
    return " or ".join(filter(None, [", ".join(runs[:-1]), runs[-1]]))
