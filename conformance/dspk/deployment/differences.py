"""The differences between two workers' drafts, next to those that rounding causes in each worker's own drafts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.deployment.compared_drafts import SHORT_WINDOW, ComparedDraft
from servecheck.conformance.dspk.drafts.distance import DraftField, Sizes, gaps, mask_of
from servecheck.conformance.dspk.drafts.noise import NoiseSample, Pair
from servecheck.conformance.dspk.session import SampledWorkerDraft, WorkerDraft
from servecheck.reference.dspk.profile import Profile

NOISE_MARGIN = 1.5
"""Two correct deployments differ by about their noise. Up to this many times as much still counts as rounding."""
MAX_NOISE_RATIO = 3
"""The tested worker's noise counts up to this many times the trusted one's, so that a noisy fault cannot pass."""
NEAR_TIE = 3
"""A differing token is a near-tie if a change in the scores of at most this many times their noise explains it."""
SCORES = DraftField.CONFIDENCE, DraftField.MARGIN, DraftField.Q
_MIN_GROUP = 24
"""Noise is estimated for each range of window sizes that has this many drafts. Other ranges use all window sizes."""
_HIDDEN_NOISE = 2
"""If perturbing changes no draft at all, this multiple of the assumed minimum noise is added to it."""
_LOG_OFFSET = 2.0**-20
"""Added to a probability before its logarithm is taken, so that zeros and tiny values do not dominate."""

Floats = NDArray[np.float64]


class Gaps(NamedTuple):
    """Differences in one value, indexed by [draft, position in the draft]. NaN where there is nothing to compare."""

    between: Floats
    """Between the tested worker's draft and the trusted draft."""
    own: Floats
    """Between the tested worker's draft and its perturbed draft."""
    trusted_own: Floats


def largest_per_draft(gaps: Floats) -> Floats:
    largest: Floats = np.fmax.reduce(gaps, axis=1)
    return largest


def first_mismatch(one: WorkerDraft, other: WorkerDraft) -> int | None:
    return next((at for at, pair in enumerate(zip(one.tokens, other.tokens, strict=False)) if pair[0] != pair[1]), None)


class Differences:
    def __init__(self, compared: Sequence[ComparedDraft], profile: Profile, window: int) -> None:
        self.compared, self.window = compared, window
        self.depth = max(len(each.draft.tokens) for each in compared)
        self.gaps = {value: Gaps(*np.full((3, len(compared), self.depth), np.nan)) for value in DraftField}
        self.noise = {value: np.ones(len(compared)) for value in DraftField}
        """For each draft, how far rounding typically moves drafts of the same mode and a similar window size."""
        self.is_hash = True
        """Whether the tested worker is a test double that hashes its rows, and so has no rounding."""
        groups, by_mode = defaultdict(list), defaultdict(list)
        for number, each in enumerate(compared):
            rows, is_sampled = len(each.draft.window), mask_of(each.draft)
            groups[is_sampled, (rows > SHORT_WINDOW) + (2 * rows > window)].append(number)
            by_mode[is_sampled].append(number)
        for (is_sampled, _), numbers in groups.items():
            basis = numbers if len(numbers) >= _MIN_GROUP else by_mode[is_sampled]
            noise, are_hashes = _estimate_noise([compared[number] for number in basis], profile)
            self.is_hash &= are_hashes[0]
            for value in SCORES:
                self.noise[value][numbers] = noise[value]
            for number in numbers:
                self._measure(number, are_hashes)
        self.sharper = np.array([_sharper(each.draft, each.trusted) for each in compared])

    def _measure(self, number: int, are_hashes: tuple[bool, bool]) -> None:
        _, trusted, draft, perturbed, trusted_perturbed = self.compared[number]
        # If a test double hashes its rows, its perturbed draft is unrelated to the normal one and is not noise.
        own = draft, draft if are_hashes[0] else perturbed
        trusted_own = trusted, trusted if are_hashes[1] else trusted_perturbed or trusted
        for kind, pair in enumerate(((draft, trusted), own, trusted_own)):
            for value, each in _gaps(*pair).items():
                self.gaps[value][kind][number, : len(each)] = each

    def times_noise(self, value: DraftField, region: NDArray[np.bool_] | slice = slice(None)) -> float | None:
        """The mean difference between the two sides, as a multiple of the noisier side's mean noise."""
        between, *own = (largest_per_draft(each[region]) for each in self.gaps[value])
        if value not in SCORES or not (known := ~np.isnan(between) & ~np.isnan(own[0]) & ~np.isnan(own[1])).any():
            return None
        typical = self.noise[value][region][known].mean()  # a mean over few drafts is kept within a factor 2 of this
        return float(between[known].mean() / np.clip(max(each[known].mean() for each in own), typical / 2, typical * 2))

    def is_near_tie(self, number: int, at: int) -> bool | None:
        """Whether noise explains a draft's first differing token. None if there is no margin or q to tell by."""
        value = DraftField.Q if mask_of(self.compared[number].draft) else DraftField.MARGIN
        gap = self.gaps[value].between[number, at]
        return None if math.isnan(gap) else bool(gap <= NEAR_TIE * self.noise[value][number])


def _gaps(one: WorkerDraft, other: WorkerDraft) -> dict[DraftField, list[float]]:
    """Like `gaps`, but a differing token counts as a difference in margin, if either draft has margins."""
    found, flip = gaps(one, other), first_mismatch(one, other)
    if DraftField.TOKENS in found and (margins := one.margin or other.margin):
        del found[DraftField.TOKENS]
        if (
            flip is not None and DraftField.MARGIN not in found
        ):  # the scores have moved by at least the one known margin
            found[DraftField.MARGIN] = [math.nan] * flip + [margins[flip]]
    elif DraftField.TOKENS in found:
        found[DraftField.TOKENS] = (
            [0.0] * min(len(one.tokens), len(other.tokens)) if flip is None else [0.0] * flip + [1.0]
        )
    return found


def _sample(drafts: list[WorkerDraft], perturbed: list[Pair], profile: Profile) -> NoiseSample:
    far_apart = zip(drafts, [*drafts[len(drafts) // 2 :], *drafts[: len(drafts) // 2]], strict=True)
    unrelated = [pair for pair in far_apart if len(pair[0].tokens) == len(pair[1].tokens)]
    return NoiseSample(profile, shapes={0: []}, last_bits=perturbed, unrelated=unrelated)


def _estimate_noise(compared: list[ComparedDraft], profile: Profile) -> tuple[Sizes, tuple[bool, bool]]:
    """The typical noise in each value; and whether the tested worker, and the trusted one, just hash their rows.

    Trusted drafts from a file have no perturbed drafts, so the tested worker's noise is assumed for them.
    """
    own_pairs = [(each.draft, each.perturbed) for each in compared]
    trusted_pairs = [(each.trusted, each.trusted_perturbed) for each in compared if each.trusted_perturbed]
    own = _sample([each.draft for each in compared], own_pairs, profile)
    trusted = _sample([each.trusted for each in compared], trusted_pairs or own_pairs, profile)
    # If a model depends only weakly on its rows, perturbing them often changes nothing, and underestimates the noise.
    unchanged_share = max(
        np.mean([not any(map(any, _gaps(*pair).values())) for pair in each.last_bits]) for each in (own, trusted)
    )
    noise = {}
    for value in SCORES:
        base = own if value is DraftField.MARGIN and not any(each.trusted.margin for each in compared) else trusted
        if base.is_hash or profile.states_tolerance:
            noise[value] = base.allowed[value] / NOISE_MARGIN
        else:
            floor = (1 + _HIDDEN_NOISE * float(unchanged_share)) * replace(base, last_bits=[]).rounding[value]
            capped_own = min(own.rounding[value], MAX_NOISE_RATIO * base.rounding[value])
            noise[value] = max(floor, base.rounding[value], capped_own)
    return noise, (own.is_hash, trusted.is_hash)


def _sharper(one: WorkerDraft, other: WorkerDraft) -> float:
    """How much more widely the first draft's scores are spread, as a share: positive for a lower temperature."""
    flip = first_mismatch(one, other)
    if isinstance(one, SampledWorkerDraft) and isinstance(other, SampledWorkerDraft):
        compared = slice(None if flip is None else flip + 1)
        logs = (np.log(np.sort(each.q[compared]) + _LOG_OFFSET) for each in (one, other))
        mine, theirs = (float(each.std(axis=1).sum()) for each in logs)
    elif one.margin and other.margin:
        mine, theirs = sum(one.margin[:flip]), sum(other.margin[:flip])
    else:
        return math.nan
    return 2 * (mine - theirs) / (mine + theirs) if mine + theirs > 0 else math.nan
