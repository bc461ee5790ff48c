"""Judges the draws of a sampled worker: exactly against the keyed draw, and statistically against q.

`evidence.draws` explains the statistical tests. Each of the two statistical rules gets half of FALSE_ALARM_RATE, split
evenly over its tests. Draws for which the spec lets a worker repeat a random number are left out.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from servecheck.conformance.dspk.judge.bias import BiasScan, groups_of
from servecheck.conformance.dspk.judge.reuse import LagScan, RedraftScan
from servecheck.conformance.evidence import draws
from servecheck.conformance.evidence.draws import Array
from servecheck.reference.dspk.messages import Entry, Step, StepReply
from servecheck.reference.findings import Finding
from servecheck.reference.pp3q import draw_key, draw_ticket
from servecheck.spec.pp3q.layouts import MASS

FOLLOWS_Q, INDEPENDENT, KEYED = "pp3q.draw.follows-q", "pp3q.draw.independent", "pp3q.draw.keyed"
ENOUGH_BITS = 500
"""With less entropy than this in q, summed over all draws, the tests could not have found much."""

_ORDERS = "id", "rank"
_HISTOGRAMS = {"": draws.EVEN_BINS, ", near the ends": draws.TAIL_BINS}
_LAGS = range(1, 5)
_NEIGHBOURS = [
    *(f"the draw {lag} before it in its entry" for lag in _LAGS),
    "the entry before it",
    "its slot's previous draft",
]
_REUSE_SCANS = 2
_TESTS = {
    FOLLOWS_Q: BiasScan.TESTS + len(_HISTOGRAMS) * len(_ORDERS) * len(draws.PRIOR_WEIGHTS),
    INDEPENDENT: len(_NEIGHBOURS) * len(_ORDERS) * len(draws.PRIOR_WEIGHTS) + _REUSE_SCANS,
}
_DRAWS_BETWEEN_CHECKS = 250
_MAX_REMEMBERED = 1 << 14
"""How many seeds and how many STEP ids are kept, so that a long tap uses bounded memory."""
K = TypeVar("K")
V = TypeVar("V")


@dataclass
class _SeedOwner:
    """The first request to use a seed."""

    request: tuple[int, int, int]
    """Its session, slot and generation."""
    end: int = 0
    """One past the last position of its last draft that was counted."""
    intervals: Array | None = None
    """The intervals of that draft's tokens, kept until its next draft comes."""


class DrawJudge:
    def __init__(self) -> None:
        self.draws = 0
        self.bits = 0.0
        self._random = random.Random(0)
        self._bias = BiasScan()
        self._uniformity = {
            (order, name + part): draws.UniformityTest(edges)
            for order, name in enumerate(_ORDERS)
            for part, edges in _HISTOGRAMS.items()
        }
        self._dependence: dict[tuple[str, int], draws.DependenceTest] = defaultdict(draws.DependenceTest)
        self._last_quantiles: dict[int, Array] = {}
        self._seed_owners: dict[int, _SeedOwner] = {}
        self._steps: dict[tuple[int, int], None] = {}
        self._redrafts = RedraftScan()
        self._lags: LagScan | None = None
        """This scan is slow, so it starts only at the first draw that differs from the keyed draw."""
        self._next_check = _DRAWS_BETWEEN_CHECKS
        self._reported: set[str] = set()

    def observe(self, session: int, step: Step, reply: StepReply, exercised: set[str]) -> Iterator[Finding]:
        """Adds the draws of a reply whose trailer is valid, and yields any new findings."""
        if reply.trailer is None:
            return
        neighbour, is_new_step = None, self._is_new_step(session, step.header.step_id)
        for index, (entry, meta) in enumerate(zip(step.entries, step.metas, strict=True)):
            depth = reply.header.num_spec
            if not meta.mask or entry.consumed(reply.entries[index].status, depth) < depth:
                continue
            ids, q = reply.trailer.ids[index], reply.trailer.q[index].astype(np.float64)
            chosen = (ids == reply.draft_ids[index, :, None]).argmax(axis=1)
            key = draw_key(session, entry.slot, entry.generation, meta.seed)
            tickets = [draw_ticket(key, step.header.step_id, entry.anchor_pos + j) for j in range(depth)]
            keyed = (q.cumsum(axis=1) * MASS <= np.array(tickets)[:, None]).sum(axis=1)
            exercised.add(KEYED)
            if (keyed != chosen).any():
                at = int((keyed != chosen).argmax())
                expected = f"token {ids[at, keyed[at]]} at position {at}, for ticket {tickets[at]}"
                yield Finding(KEYED, expected, str(ids[at, chosen[at]]), field=f"entries[{index}].draft_ids")
                self._lags = self._lags or LagScan()
            intervals = draws.intervals(q, chosen)
            if is_new_step and self._needs_new_numbers(session, entry, meta.seed, intervals):
                self._bias.add(q, chosen, groups_of(step, reply, index))
                neighbour = self._count(q, chosen, intervals, entry.slot, neighbour)
        if self.bits >= ENOUGH_BITS:
            exercised.update((FOLLOWS_Q, INDEPENDENT))
        if self.draws >= self._next_check:
            self._next_check = self.draws + _DRAWS_BETWEEN_CHECKS
            findings = [finding for finding in self.findings() if finding.rule not in self._reported]
            self._reported.update(finding.rule for finding in findings)
            if self._lags:
                self._lags.next_epoch()
            yield from findings

    def _is_new_step(self, session: int, step_id: int) -> bool:
        is_new = (session, step_id) not in self._steps
        _remember(self._steps, (session, step_id), None)
        return is_new

    def _needs_new_numbers(self, session: int, entry: Entry, seed: int, intervals: Array) -> bool:
        """False if another request has used this seed, or this one has drawn at these positions before.

        In both cases a worker's own generator may give the same numbers again.
        """
        request = session, entry.slot, entry.generation
        owner = _remember(self._seed_owners, seed, self._seed_owners.get(seed) or _SeedOwner(request))
        if owner.request != request:
            return False
        last, owner.intervals, depth = owner.intervals, None, intervals.shape[2]
        if entry.anchor_pos >= owner.end:
            owner.end, owner.intervals = entry.anchor_pos + depth, intervals
            return True
        if last is not None and last.shape == intervals.shape and owner.end - entry.anchor_pos <= depth:
            self._redrafts.add(last, intervals, entry.anchor_pos + depth - owner.end)
        return False

    def _count(self, q: Array, chosen: Array, intervals: Array, slot: int, neighbour: Array | None) -> Array:
        """Adds one entry's draws to every test, and returns their quantiles. `neighbour` has the previous entry's."""
        if self._lags:
            self._lags.add(slot, intervals, q, chosen)
        self.draws += len(q)
        self.bits -= float((q * np.log2(np.where(q > 0, q, 1))).sum())
        quantiles: Array = intervals[0] + q[np.arange(len(q)), chosen] * [self._random.random() for _ in q]
        for (order, _), test in self._uniformity.items():
            test.add(quantiles[order])
        pairs = [(quantiles[:, :-lag], quantiles[:, lag:]) for lag in _LAGS]
        others = [(neighbour, quantiles), (self._last_quantiles.get(slot), quantiles)]
        for name, (earlier, later) in zip(_NEIGHBOURS, [*pairs, *others], strict=True):
            if earlier is not None and earlier.shape == later.shape:
                for order in range(len(_ORDERS)):
                    self._dependence[name, order].add(earlier[order], later[order])
        self._last_quantiles[slot] = quantiles
        return quantiles

    def evidence(self) -> dict[str, tuple[float, str]]:
        """For each rule, the log likelihood ratio of its strongest test, and what that test has found."""
        follows, independent = self._bias.evidence(), [(0.0, "")]
        for (_, name), histogram in self._uniformity.items():
            follows.append((histogram.log_ratio(), f"tokens spread unevenly over q, in order of {name}"))
        for (name, _), table in self._dependence.items():
            independent.append((table.log_ratio(), f"a draw that depends on {name}"))
        # A steady bias makes intervals overlap too. Twice the evidence for a bias is taken off, so that it does not
        # also count as reuse.
        discount = 2 * max(follows)[0]
        for log_ratio, seen in (scan.evidence() for scan in (self._lags, self._redrafts) if scan):
            independent.append((log_ratio - discount, seen))
        return {FOLLOWS_Q: max(follows), INDEPENDENT: max(independent)}

    def findings(self) -> list[Finding]:
        expected = {FOLLOWS_Q: "tokens that follow q", INDEPENDENT: "independent draws"}
        return [
            Finding(rule, expected[rule], seen, f"{self.draws} draws, {draws.odds_in_words(log_ratio)}")
            for rule, (log_ratio, seen) in self.evidence().items()
            if log_ratio >= math.log(len(_TESTS) * _TESTS[rule] / draws.FALSE_ALARM_RATE)
        ]


def _remember(recent: dict[K, V], key: K, value: V) -> V:
    """Stores the value as the newest entry, and drops the oldest if there are too many."""
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MAX_REMEMBERED:
        del recent[next(iter(recent))]
    return value
