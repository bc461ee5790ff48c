"""The statistical test of whether two drafters differ by more than rounding, and in which part of the traffic.

Rounding occasionally moves a draft a long way, so no single draft proves anything. Instead we count the drafts that
differ by more than a threshold, and compare that share with the share of perturbed drafts that differ about as much.
There is such a count for each value and several thresholds, over all drafts and in each region of the traffic. The
drafters differ if any count is too high by odds of ODDS to 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from servecheck.conformance.dspk.deployment.differences import (
    NOISE_MARGIN,
    SCORES,
    Differences,
    Floats,
    largest_per_draft,
)
from servecheck.conformance.dspk.deployment.regions import Region, regions_of
from servecheck.conformance.dspk.drafts.distance import DraftField, mask_of, shown
from servecheck.conformance.evidence.sequential import ODDS
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted

PARITY = "dspk.deployment.parity"
MIN_DRAFTS = 30
"""With fewer drafts, even a large difference cannot reach the required odds."""
_PROOF, _HINT = math.log(ODDS), math.log(100)
"""The log odds that prove a difference, and those that make it worth collecting more drafts."""
_STRONG, _WEAK = _PROOF / 2, _HINT / 2
"""Once a difference is proved, lower log odds are enough to say that it affects a part, or may affect it."""
_ROUNDING_SHARES = {1: (0.3, 0.6), 2: (0.05, 0.35), 4: (0.015, 0.15), 12: (0.002, 0.1)}
"""For each threshold, in multiples of the noise: the lowest and highest share of drafts that rounding is assumed to
move further than that. Within this range, the share measured on the tested worker's perturbed drafts is used."""
_TOKEN_SHARES = 0.15, 0.5
"""The lowest and highest share of drafts in which rounding is assumed to change a token, if there are no margins."""
_MIN_SHARPER = {DraftField.Q: (0.01, 1 / 3), DraftField.MARGIN: (0.02, 1 / 5)}
"""A draft is sharper or flatter if the spread of its scores differs by more than the first number, as a share, and by
more than the second number times the noise."""


@dataclass(frozen=True)
class _Count:
    """One kind of difference to count. Each array has an element for each draft."""

    value: DraftField
    kind: str
    compared: Region
    hits: Region
    """The drafts that show this kind of difference."""
    thresholds: Floats
    share_range: tuple[float, float] = (0.5, 0.5)
    perturbed_hits: tuple[Region, Region] | None = None
    """The drafts that perturbing moves about as far: the tested worker's, and the trusted one's."""

    def expected_share(self, region: Region) -> float:
        """The share of hits that rounding alone would give in a region."""
        lowest, highest = self.share_range
        if self.perturbed_hits is None:
            return lowest
        margin = NOISE_MARGIN if self.value is DraftField.TOKENS else 1  # a score's threshold has its own
        own, trusted = (margin * float(each[region & self.compared].mean()) for each in self.perturbed_hits)
        return min(max(lowest, trusted, min(own, highest)), 1)

    def log_odds(self, region: Region) -> float:
        """The log odds that a region has more hits than rounding would give."""
        if not (count := int((region & self.compared).sum())):
            return 0.0
        return _log_odds_of_larger(int((region & self.hits).sum()), count, self.expected_share(region) * count, count)


def _log_odds_of_larger(hits: float, count: int, other_hits: float, other_count: int) -> float:
    """The binomial log likelihood ratio of "the first share of hits is the larger" against "both are the same"."""

    def log_likelihood(hits: float, count: int) -> float:
        return sum(part * math.log(part / count) for part in (hits, count - hits) if part > 0)

    if hits * other_count <= other_hits * count:
        return 0.0
    pooled = log_likelihood(hits + other_hits, count + other_count)
    return log_likelihood(hits, count) + log_likelihood(other_hits, other_count) - pooled


class Evidence:
    def __init__(self, differences: Differences) -> None:
        self.differences = differences
        self._all: Region = np.ones(len(differences.compared), np.bool_)
        self._regions = regions_of(differences.compared, differences.window)
        self._counts = [*self._size_counts(slice(None)), *self._direction_counts()]
        odds = [max(map(count.log_odds, (self._all, *self._regions.values()))) for count in self._counts]
        self._strongest = self._counts[int(np.argmax(odds))]
        self.differing_drafts = self._strongest.hits
        self.log10_odds = max(odds) / math.log(10)
        self.differs = max(odds) >= _PROOF
        self.is_unclear = _HINT <= max(odds) < _PROOF
        """Whether more drafts might prove a difference."""
        self.is_identical = not any((gaps.between > 0).any() for gaps in differences.gaps.values())
        strong = (count.value for count, each in zip(self._counts, odds, strict=True) if each >= _STRONG)
        self.values = list(dict.fromkeys(strong)) if self.differs else []
        """The values that differ, such as the confidence."""

    def _size_counts(self, positions: slice) -> Iterator[_Count]:
        for value, gaps in self.differences.gaps.items():
            between, own, trusted_own = (largest_per_draft(each[:, positions]) for each in gaps)
            compared = ~np.isnan(between)
            if value is DraftField.MARGIN:  # if only one side has margins, `between` is NaN wherever the tokens agree
                compared |= ~np.isnan(own) | ~np.isnan(trusted_own)
            for multiple, shares in _ROUNDING_SHARES.items() if value in SCORES else [(0, _TOKEN_SHARES)]:
                noise = multiple * self.differences.noise[value]
                limits, kind = NOISE_MARGIN * noise, "size" if multiple else "token"
                yield _Count(
                    value, kind, compared, between > limits, limits, shares, (own > noise, trusted_own > noise)
                )

    def _direction_counts(self) -> Iterator[_Count]:
        """Rounding makes scores sharper as often as flatter, so a small consistent shift shows another temperature."""
        sharper, drafts = self.differences.sharper, self.differences.compared
        sampled = np.array([bool(mask_of(each.draft)) for each in drafts])
        # Margins that do not depend on the rows recur in many drafts and round the same way, so they are left out.
        depends_on_rows = np.array([each.draft.margin != each.perturbed.margin for each in drafts])
        for value, (least, per_noise) in _MIN_SHARPER.items():
            compared = ~np.isnan(sharper) & (sampled if value is DraftField.Q else depends_on_rows)
            limits = np.maximum(least, per_noise * self.differences.noise[value])
            yield _Count(value, "sharper", compared, compared & (sharper > limits), limits)
            yield _Count(value, "flatter", compared, compared & (-sharper > limits), limits)

    @property
    def differs_everywhere(self) -> bool:
        """Whether a difference is proved and is not concentrated in any region, so more drafts would add nothing."""
        return self.differs and not self._located[1]

    @cached_property
    def _located(self) -> tuple[Region, list[str]]:
        """The drafts that differ, and phrases for them. Each step excludes a region that shows only rounding."""
        inside, names = self._all, list[str]()
        while True:
            contrasts = {name: self._contrast(inside, region) for name, region in self._regions.items()}
            candidates = sorted((name for name in contrasts if contrasts[name] >= _STRONG), key=lambda n: -contrasts[n])
            for name in candidates:
                if self._is_only_rounding(inside & ~self._regions[name], list(DraftField)):
                    inside = inside & self._regions[name]
                    # Drop the name of any region that contains the new one.
                    names = [each for each in names if (self._regions[name] & ~self._regions[each]).any()] + [name]
                    break
            else:
                phrases = [f"only {name}" for name in names] or [f"most {name}" for name in candidates[:1]]
                return inside & self._strongest.compared, phrases

    def _is_only_rounding(self, region: Region, values: list[DraftField]) -> bool:
        """Whether a region shows not even weak evidence of a difference in these values."""
        odds = max((count.log_odds(region) for count in self._counts if count.value in values), default=0)
        return odds < _WEAK and all((self.differences.times_noise(each, region) or 0) < NOISE_MARGIN for each in values)

    def _contrast(self, inside: Region, region: Region) -> float:
        """Among the drafts `inside`, the log odds that the strongest count is higher in the region than outside it."""
        hits, inside = self._strongest.hits, inside & self._strongest.compared
        one, other = inside & region, inside & ~region
        return _log_odds_of_larger(int(hits[one].sum()), int(one.sum()), int(hits[other].sum()), int(other.sum()))

    @cached_property
    def where(self) -> list[str]:
        """Where the drafters differ, in phrases such as `only past position 16384`."""
        if not self.differs:
            return []
        inside, phrases = self._located
        measured = {count.value for count in self._counts if count.compared.any()}
        if len(self.values) == 1 < len(measured) and self._is_only_rounding(inside, [*measured - {*self.values}]):
            phrases = [f"only in {self.values[0]}", *phrases]
        by_position = [
            max(count.log_odds(inside) for count in self._size_counts(slice(at, at + 1)))
            for at in range(self.differences.depth)
        ]
        if max(by_position) >= _PROOF and (first := next(at for at, odds in enumerate(by_position) if odds >= _WEAK)):
            phrases = [*phrases, f"only from draft position {first} on"]
        return phrases if any(each.startswith("only") for each in phrases) else ["throughout", *phrases]

    def finding(self) -> Finding:
        count, (inside, _) = self._strongest, self._located
        if count.log_odds(inside) < _PROOF:
            inside = max(self._regions.values(), key=count.log_odds, default=inside) & count.compared
        limit, share = float(np.median(count.thresholds[inside])), count.expected_share(inside)
        by_kind = {"size": f"a {count.value} that differs by more than {limit:.2g}", "token": "another token"}
        what = by_kind.get(count.kind, f"a {count.value} that is {count.kind} by more than {limit:.1%}")
        expected = f"{what} in at most {share:.{int(share < 0.01)}%} of the drafts, which rounding would explain"
        got = f"{int(count.hits[inside].sum())} of {int(inside.sum())}{self._temperature_note(inside)}"
        values, where = ", ".join(self.values), ", ".join(self.where)
        if f"only in {values}" not in self.where:
            where = f"they differ in {values}: {where}"
        return Finding(PARITY, expected, got, where, exchange=self._example(int((count.hits & inside).argmax())))

    def _temperature_note(self, inside: Region) -> str:
        directions = [count for count in self._counts if count.kind in ("sharper", "flatter")]
        if (strongest := max(directions, key=lambda count: count.log_odds(inside))).log_odds(inside) < _PROOF:
            return ""
        share = float(np.median(self.differences.sharper[inside & strongest.compared]))
        return f", with scores that lie {(2 + share) / (2 - share):.3g} times as far apart, as at another temperature"

    def _example(self, number: int) -> tuple[Message, ...]:
        origin, trusted, draft, *_ = self.differences.compared[number]
        rows = counted(len(draft.window), "row")
        title = f"for example {origin.where}, with {rows} before position {draft.entry.anchor_pos}"
        return tuple(map(Message, (title, f"trusted: {shown(trusted)}", f"worker:  {shown(draft)}")))
