"""The differences between two workers' drafts, beside those that rounding makes in each worker's own."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.deployment.trials import SHORT, Trial
from servecheck.conformance.dspk.drafts.distance import Sizes, Value, gaps, mask_of
from servecheck.conformance.dspk.drafts.noise import Pair, Sample
from servecheck.conformance.dspk.session import Draft, SampledDraft
from servecheck.reference.dspk.profile import Profile

HEADROOM = 1.5
"""Honest deployments differ by about as much as a draft and its twin. This many times as much is still rounding."""
NOISIER = 3
"""The worker's own noise counts up to this many times the trusted worker's, or noise would excuse itself."""
NEAR_TIE = 3
"""A flipped token is a near-tie if the scores had to move by at most this many times their typical noise."""
SCORES = Value.CONFIDENCE, Value.MARGIN, Value.Q
_FEW_TRIALS = 24
_UNSEEN_ROUNDING = 2
_FEW_TICKETS = 2.0**-20

Floats = NDArray[np.float64]


class Gaps(NamedTuple):
    """Each is [trial, draft position], with NaN where there is nothing to compare."""

    between: Floats
    own: Floats
    """Between the worker's draft and its twin."""
    trusted_own: Floats


def widest(gaps: Floats) -> Floats:
    """Of each trial, or NaN."""
    largest: Floats = np.fmax.reduce(gaps, axis=1)
    return largest


def first_mismatch(one: Draft, other: Draft) -> int | None:
    return next((at for at, pair in enumerate(zip(one.tokens, other.tokens, strict=False)) if pair[0] != pair[1]), None)


class Differences:
    def __init__(self, trials: Sequence[Trial], profile: Profile, window: int) -> None:
        self.trials, self.window = trials, window
        self.depth = max(len(trial.draft.tokens) for trial in trials)
        self.gaps = {value: Gaps(*np.full((3, len(trials), self.depth), np.nan)) for value in Value}
        self.noise = {value: np.ones(len(trials)) for value in Value}
        """For each trial, how far rounding typically moves a draft of its kind."""
        kinds, by_mask = defaultdict(list), defaultdict(list)
        for number, trial in enumerate(trials):
            rows, mask = len(trial.draft.window), mask_of(trial.draft)
            kinds[mask, (rows > SHORT) + (2 * rows > window)].append(number)
            by_mask[mask].append(number)
        for (mask, _), numbers in kinds.items():
            peers = numbers if len(numbers) >= _FEW_TRIALS else by_mask[mask]
            noise, are_hashes = _noise([trials[number] for number in peers], profile)
            for value in SCORES:
                self.noise[value][numbers] = noise[value]
            for number in numbers:
                self._measure(number, are_hashes)
        self.sharper = np.array([_sharper(trial.draft, trial.trusted) for trial in trials])

    def _measure(self, number: int, are_hashes: tuple[bool, bool]) -> None:
        _, trusted, draft, twin, trusted_twin = self.trials[number]
        # A hash's twin is unrelated to its draft, and tells nothing of rounding.
        own = draft, draft if are_hashes[0] else twin
        trusted_own = trusted, trusted if are_hashes[1] else trusted_twin or trusted
        for kind, pair in enumerate(((draft, trusted), own, trusted_own)):
            for value, each in _gaps(*pair).items():
                self.gaps[value][kind][number, : len(each)] = each

    def ratio(self, value: Value, region: NDArray[np.bool_] | slice = slice(None)) -> float | None:
        """The mean difference between the workers, over that between a draft and its twin."""
        between, *own = (widest(each[region]) for each in self.gaps[value])
        if value not in SCORES or not (known := ~np.isnan(between) & ~np.isnan(own[0]) & ~np.isnan(own[1])).any():
            return None
        typical = self.noise[value][region][known].mean()
        return float(between[known].mean() / np.clip(max(each[known].mean() for each in own), typical / 2, typical * 2))

    def is_near_tie(self, number: int, at: int) -> bool | None:
        """Of a first mismatch. Tokens that are drawn from q that agree count as one. None if there are no scores."""
        value = Value.Q if mask_of(self.trials[number].draft) else Value.MARGIN
        gap = self.gaps[value].between[number, at]
        return None if math.isnan(gap) else bool(gap <= NEAR_TIE * self.noise[value][number])


def _gaps(one: Draft, other: Draft) -> dict[Value, list[float]]:
    """Margins speak for the tokens. One side's is a lower bound on how far the scores have moved."""
    found, flip = gaps(one, other), first_mismatch(one, other)
    if Value.TOKENS in found:
        flips = [0.0] * min(len(one.tokens), len(other.tokens)) if flip is None else [0.0] * flip + [1.0]
        if margins := one.margin or other.margin:
            del found[Value.TOKENS]
            if flip is not None and Value.MARGIN not in found:
                found[Value.MARGIN] = [math.nan] * flip + [margins[flip]]
        else:
            found[Value.TOKENS] = flips
    return found


def _sample(drafts: list[Draft], twins: list[Pair], profile: Profile) -> Sample:
    apart = zip(drafts, [*drafts[len(drafts) // 2 :], *drafts[: len(drafts) // 2]], strict=True)
    unrelated = [pair for pair in apart if len(pair[0].tokens) == len(pair[1].tokens)]
    return Sample(profile, shapes={0: []}, last_bits=twins, unrelated=unrelated)


def _noise(trials: list[Trial], profile: Profile) -> tuple[Sizes, tuple[bool, bool]]:
    """The typical rounding, and whether the worker and the trusted one are hashes. A capture takes the worker's."""
    twins = [(trial.draft, trial.twin) for trial in trials]
    trusted_twins = [(trial.trusted, trial.trusted_twin) for trial in trials if trial.trusted_twin]
    own = _sample([trial.draft for trial in trials], twins, profile)
    trusted = _sample([trial.trusted for trial in trials], trusted_twins or twins, profile)
    # Where the rows have little say, twins often do not move at all, and the rounding that they miss has to be guessed.
    unmoved = max(
        np.mean([not any(map(any, _gaps(*pair).values())) for pair in each.last_bits]) for each in (own, trusted)
    )
    noise = {}
    for value in SCORES:
        base = own if value is Value.MARGIN and not any(trial.trusted.margin for trial in trials) else trusted
        if base.is_hash or profile.states_tolerance:
            noise[value] = base.allowed[value] / HEADROOM
        else:
            least = (1 + _UNSEEN_ROUNDING * float(unmoved)) * replace(base, last_bits=[]).rounding[value]
            noise[value] = max(least, base.rounding[value], min(own.rounding[value], NOISIER * base.rounding[value]))
    return noise, (own.is_hash, trusted.is_hash)


def _sharper(one: Draft, other: Draft) -> float:
    """By what share the first draft's scores are spread more widely, as by a lower temperature. NaN if unknown."""
    flip = first_mismatch(one, other)
    if isinstance(one, SampledDraft) and isinstance(other, SampledDraft):
        compared = slice(None if flip is None else flip + 1)
        logs = (np.log(np.sort(each.q[compared]) + _FEW_TICKETS) for each in (one, other))
        mine, theirs = (float(each.std(axis=1).sum()) for each in logs)
    elif one.margin and other.margin:
        mine, theirs = sum(one.margin[:flip]), sum(other.margin[:flip])
    else:
        return math.nan
    return 2 * (mine - theirs) / (mine + theirs) if mine + theirs > 0 else math.nan
