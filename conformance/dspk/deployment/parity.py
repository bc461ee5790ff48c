"""Whether two workers differ by more than rounding, and where.

Rounding may move a draft far, but seldom. So each sign of a difference is a count: how many drafts differ by more than
HEADROOM times some size, against how many twins differ by more than that size. It is taken for each value, at several
sizes, in the whole traffic and in each region. One that is beyond chance by ODDS to 1 proves a difference.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from servecheck.conformance.dspk.deployment.regions import Region, regions_of
from servecheck.conformance.dspk.deployment.rounding import HEADROOM, SCORES, Differences, Floats, Gaps, widest
from servecheck.conformance.dspk.drafts.distance import Value, mask_of, shown
from servecheck.conformance.evidence.sequential import ODDS
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted

PARITY = "dspk.deployment.parity"
FEWEST_DRAFTS = 30
"""With fewer, a difference could not be told from chance."""
_PROOF, _HINT = math.log(ODDS), math.log(100)
_SIZES = {1: (0.3, 0.6), 2: (0.05, 0.35), 4: (0.015, 0.15), 12: (0.002, 0.1)}
"""In units of the typical noise: the least share of drafts that rounding is taken to move so far, and the largest share
that the twins of the worker under test can vouch for."""
_FLIPS = 0.15, 0.5
"""The same for flipped tokens, where there are no margins."""
_LEAST_SHARPER = {Value.Q: (0.01, 1 / 3), Value.MARGIN: (0.02, 1 / 5)}
"""The share by which scores may lean one way: at least this, and this much for each unit of noise."""


@dataclass(frozen=True)
class Sign:
    """One way to count. Each array says whether it holds of a trial."""

    value: Value
    what: str
    compared: Region
    hits: Region
    limits: Floats
    """What a hit exceeds."""
    shares: tuple[float, float] = (0.5, 0.5)
    own: Region | None = None
    trusted_own: Region | None = None

    def chance(self, region: Region) -> float:
        """The share of hits that rounding accounts for."""
        region, (least, most) = region & self.compared, self.shares
        if self.own is None or self.trusted_own is None:
            return least
        headroom = HEADROOM if self.value is Value.TOKENS else 1
        own, trusted = (headroom * float(each[region].mean()) for each in (self.own, self.trusted_own))
        return min(max(least, trusted, min(own, most)), 1)

    def evidence(self, region: Region) -> float:
        """The log of the odds against rounding."""
        if not (count := int((region & self.compared).sum())):
            return 0.0
        return _contrast(int((region & self.hits).sum()), count, self.chance(region) * count, count)


def _contrast(hits: float, count: int, other_hits: float, other_count: int) -> float:
    """The log likelihood ratio for the first share being the larger, against both being the same."""

    def fit(hits: float, count: int) -> float:
        return sum(part * math.log(part / count) for part in (hits, count - hits) if part > 0)

    if hits * other_count <= other_hits * count:
        return 0.0
    return fit(hits, count) + fit(other_hits, other_count) - fit(hits + other_hits, count + other_count)


class Parity:
    def __init__(self, differences: Differences) -> None:
        self.differences = differences
        self._all: Region = np.ones(len(differences.trials), np.bool_)
        self._regions = regions_of(differences.trials, differences.window)
        self._signs = [*self._size_signs(slice(None)), *self._lean_signs()]
        self._evidence = [
            max(sign.evidence(region) for region in (self._all, *self._regions.values())) for sign in self._signs
        ]

    def _size_signs(self, positions: slice) -> Iterator[Sign]:
        for value, gaps in self.differences.gaps.items():
            between, own, trusted_own = Gaps(*(widest(each[:, positions]) for each in gaps))
            compared = ~np.isnan(between)
            if value is Value.MARGIN:  # with one side's margins, a draft without a flip has no gap
                compared |= ~np.isnan(own) | ~np.isnan(trusted_own)
            for size, shares in _SIZES.items() if value in SCORES else [(0, _FLIPS)]:
                noise = size * self.differences.noise[value]
                limits, what = HEADROOM * noise, "differences" if size else "flips"
                yield Sign(value, what, compared, between > limits, limits, shares, own > noise, trusted_own > noise)

    def _lean_signs(self) -> Iterator[Sign]:
        """Rounding has no direction, so a small but steady one shows long before its size does."""
        sharper = self.differences.sharper
        drawn = np.array([bool(mask_of(trial.draft)) for trial in self.differences.trials])
        # Where the rows have no say, the same few margins come again and again, and round the same way each time.
        varies = np.array([trial.draft.margin != trial.twin.margin for trial in self.differences.trials])
        for value, (least, per_noise) in _LEAST_SHARPER.items():
            compared = ~np.isnan(sharper) & (drawn if value is Value.Q else varies)
            limits = np.maximum(least, per_noise * self.differences.noise[value])
            yield Sign(value, "sharper", compared, compared & (sharper > limits), limits)
            yield Sign(value, "flatter", compared, compared & (-sharper > limits), limits)

    @property
    def log10_odds(self) -> float:
        """Against rounding, by the strongest sign."""
        return max(self._evidence) / math.log(10)

    @property
    def differs(self) -> bool:
        return max(self._evidence) >= _PROOF

    @property
    def differs_everywhere(self) -> bool:
        """Whether there is nothing left to locate."""
        return self.differs and not self._located[1]

    @property
    def is_open(self) -> bool:
        """Whether more drafts might prove a difference."""
        return _HINT <= max(self._evidence) < _PROOF

    @property
    def is_identical(self) -> bool:
        return not any((gaps.between > 0).any() for gaps in self.differences.gaps.values())

    @cached_property
    def values(self) -> list[Value]:
        """Those that differ. Once one is proved to, a weaker sign will do for the others."""
        least = _PROOF / 2 if self.differs else math.inf
        return list(dict.fromkeys(s.value for s, e in zip(self._signs, self._evidence, strict=True) if e >= least))

    @cached_property
    def _strongest(self) -> Sign:
        return self._signs[int(np.argmax(self._evidence))]

    @cached_property
    def _located(self) -> tuple[Region, list[str]]:
        """Narrows the traffic down, as long as what is cut off shows no difference."""
        sign, inside, words = self._strongest, self._all, list[str]()
        while True:
            splits = {name: self._split(inside, region) for name, region in self._regions.items()}
            telling = sorted((name for name in splits if splits[name] >= _PROOF / 2), key=lambda name: -splits[name])
            for name in telling:
                if self._is_rounding(inside & ~self._regions[name], list(Value)):
                    inside = inside & self._regions[name]
                    # A narrower region makes a wider one needless.
                    words = [each for each in words if (self._regions[name] & ~self._regions[each]).any()] + [name]
                    break
            else:
                return inside & sign.compared, [f"only {name}" for name in words] or [
                    f"most {name}" for name in telling[:1]
                ]

    def _is_rounding(self, region: Region, values: list[Value]) -> bool:
        """Not just short of proof, but with no hint of a difference."""
        hint = max((sign.evidence(region) for sign in self._signs if sign.value in values), default=0)
        return hint < _HINT / 2 and all((self.differences.ratio(each, region) or 0) < HEADROOM for each in values)

    def _split(self, inside: Region, region: Region) -> float:
        sign = self._strongest
        one, other = inside & region & sign.compared, inside & ~region & sign.compared
        return _contrast(int(sign.hits[one].sum()), int(one.sum()), int(sign.hits[other].sum()), int(other.sum()))

    @cached_property
    def where(self) -> list[str]:
        """Where the two part, in phrases such as `only past position 16384`."""
        if not self.differs:
            return []
        inside, words = self._located
        measured = {sign.value for sign in self._signs if sign.compared.any()}
        if len(self.values) == 1 < len(measured) and self._is_rounding(inside, [*measured - {*self.values}]):
            words = [f"only in {self.values[0]}", *words]
        by_position = [
            max(sign.evidence(inside) for sign in self._size_signs(slice(at, at + 1)))
            for at in range(self.differences.depth)
        ]
        first = next(at for at, evidence in enumerate([*by_position, _HINT]) if evidence >= _HINT / 2)
        if first and max(by_position) >= _PROOF:
            words = [*words, f"only from draft position {first} on"]
        return words if any(each.startswith("only") for each in words) else ["throughout", *words]

    def finding(self) -> Finding:
        sign, (inside, _) = self._strongest, self._located
        if sign.evidence(inside) < _PROOF:
            inside = max(self._regions.values(), key=sign.evidence, default=inside) & sign.compared
        limit, share = float(np.median(sign.limits[inside])), sign.chance(inside)
        what = {
            "differences": f"a {sign.value} that differs by more than {limit:.2g}",
            "flips": "another token",
        }.get(sign.what, f"a {sign.value} that is {sign.what} by more than {limit:.1%}")
        got = f"{int(sign.hits[inside].sum())} of {int(inside.sum())}"
        got += self._temperature(inside)
        values = ", ".join(self.values)
        where = f"they part in {values}: " * (f"only in {values}" not in self.where) + ", ".join(self.where)
        expected = f"{what} in at most {share:.{int(share < 0.01)}%} of the drafts, as rounding gives"
        return Finding(PARITY, expected, got, where, exchange=self._example(int((sign.hits & inside).argmax())))

    def _temperature(self, inside: Region) -> str:
        leans = [sign for sign in self._signs if sign.what in ("sharper", "flatter")]
        if (lean := max(leans, key=lambda sign: sign.evidence(inside))).evidence(inside) < _PROOF:
            return ""
        share = float(np.median(self.differences.sharper[inside & lean.compared]))
        return f", with scores that lie {(2 + share) / (2 - share):.3g} times as far apart, as at another temperature"

    def _example(self, number: int) -> tuple[Message, ...]:
        place, trusted, draft, *_ = self.differences.trials[number]
        rows = counted(len(draft.window), "row")
        title = f"for example {place.where}, with {rows} before position {draft.entry.anchor_pos}"
        return tuple(map(Message, (title, f"trusted: {shown(trusted)}", f"worker:  {shown(draft)}")))
