"""Judges the draws of a sampled worker: exactly against the keyed draw, and statistically against q.

Each statistic is an e-process: a likelihood ratio whose expected value is at most 1 for a correct worker, however q
depends on earlier draws. By Ville's inequality it ever reaches 1/a with probability at most a, so one may look as
often and stop whenever one likes. Each of the two rules gets half of FALSE_ALARM_RATE, split evenly over its
statistics.

The statistics work on a draw's quantile: a point, chosen at random, of the token's share of [0, 1). A correct worker
makes the quantiles independent and uniform, whether the shares are laid out by id or by rank. Draws whose
random numbers the spec lets a worker repeat are left out.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.judge.bias import BiasScan, circumstances
from servecheck.conformance.dspk.judge.reuse import LagScan, RedraftScan, Spans
from servecheck.reference.dspk.messages import Entry, Step, StepReply
from servecheck.reference.findings import Finding
from servecheck.reference.pp3q import draw_key, draw_ticket
from servecheck.spec.pp3q.layouts import MASS

FALSE_ALARM_RATE = 1e-6
FOLLOWS_Q, INDEPENDENT, KEYED = "pp3q.draw.follows-q", "pp3q.draw.independent", "pp3q.draw.keyed"
ENOUGH_BITS = 500
"""The entropy of q, summed over the draws, below which a pass says little."""

_EVEN = np.linspace(0, 1, 17)
_TAILS = np.array([0, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.9, 0.95, 0.98, 0.995, 0.999, 1])
_HISTOGRAMS = {"id": _EVEN, "rank": _EVEN, "id, near the ends": _TAILS, "rank, near the ends": _TAILS}
_PAIR_BINS = 6
_PRIOR_WEIGHTS = 10.0, 1000.0
_LAGS = range(1, 5)
_NEIGHBOURS = [
    *(f"the draw {lag} before it in its entry" for lag in _LAGS),
    "the entry before it",
    "its slot's previous draft",
]
_STATISTICS = {
    FOLLOWS_Q: BiasScan.STATISTICS + len(_HISTOGRAMS) * len(_PRIOR_WEIGHTS),
    INDEPENDENT: len(_NEIGHBOURS) * 2 * len(_PRIOR_WEIGHTS) + 2,  # and the two scans for reuse
}
_LOOK_EVERY = 250
_REMEMBERED = 1 << 14
Floats = NDArray[np.float64]
K = TypeVar("K")
V = TypeVar("V")


@dataclass
class _Request:
    """The first request to use a seed."""

    name: tuple[int, int, int]
    reach: int = 0
    """One past the last position of the last round that was counted."""
    spans: Spans | None = None
    """That round's, until the next one comes."""


class DrawJudge:
    def __init__(self) -> None:
        self.draws = 0
        self.bits = 0.0
        self._random = random.Random(0)
        self._bias = BiasScan()
        self._histograms = {name: np.zeros(len(edges) - 1) for name, edges in _HISTOGRAMS.items()}
        self._pairs: dict[tuple[str, int], Floats] = defaultdict(lambda: np.zeros((_PAIR_BINS, _PAIR_BINS)))
        self._previous: dict[int, NDArray[np.int64]] = {}
        self._requests: dict[int, _Request] = {}
        self._steps: dict[tuple[int, int], None] = {}
        self._redrafts = RedraftScan()
        self._lags: LagScan | None = None
        """It is costly, and starts at the first draw that is not the keyed one."""
        self._next_look = _LOOK_EVERY
        self._reported: set[str] = set()

    def observe(self, session: int, step: Step, reply: StepReply, exercised: set[str]) -> Iterator[Finding]:
        """Take in a reply whose trailer is valid."""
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
            spans = _spans(q, chosen)
            if is_new_step and self._is_fresh(session, entry, meta.seed, spans):
                self._bias.add(q, chosen, circumstances(step, reply, index))
                neighbour = self._count(q, chosen, spans, entry.slot, neighbour)
        if self.bits >= ENOUGH_BITS:
            exercised.update((FOLLOWS_Q, INDEPENDENT))
        if self.draws >= self._next_look:
            self._next_look = self.draws + _LOOK_EVERY
            findings = [finding for finding in self.findings() if finding.rule not in self._reported]
            self._reported.update(finding.rule for finding in findings)
            if self._lags:
                self._lags.next_epoch()
            yield from findings

    def _is_new_step(self, session: int, step_id: int) -> bool:
        is_new = (session, step_id) not in self._steps
        _remember(self._steps, (session, step_id), None)
        return is_new

    def _is_fresh(self, session: int, entry: Entry, seed: int, spans: Spans) -> bool:
        """False where a worker's own generator may repeat itself: for another request's seed, or a position again."""
        name = session, entry.slot, entry.generation
        request = _remember(self._requests, seed, self._requests.get(seed) or _Request(name))
        if request.name != name:
            return False
        last, request.spans, depth = request.spans, None, spans.shape[2]
        if entry.anchor_pos >= request.reach:
            request.reach, request.spans = entry.anchor_pos + depth, spans
            return True
        if last is not None and last.shape == spans.shape and request.reach - entry.anchor_pos <= depth:
            self._redrafts.add(last, spans, entry.anchor_pos + depth - request.reach)
        return False

    def _count(
        self, q: Floats, chosen: NDArray[Any], spans: Spans, slot: int, neighbour: NDArray[Any] | None
    ) -> NDArray[Any]:
        """Add one entry's draws to every statistic. Returns their bins, by id and by rank."""
        if self._lags:
            self._lags.add(slot, spans, q, chosen)
        rows = np.arange(len(q))
        mass = q[rows, chosen]
        self.draws += len(q)
        self.bits -= float((q * np.log2(np.where(q > 0, q, 1))).sum())
        within = mass * [self._random.random() for _ in rows]
        quantiles = np.minimum(spans[0] + within, 1 - 1e-12)
        for name, edges in _HISTOGRAMS.items():
            np.add.at(self._histograms[name], edges.searchsorted(quantiles[int("rank" in name)], "right") - 1, 1)
        bins: NDArray[np.int64] = (quantiles * _PAIR_BINS).astype(np.int64)
        pairs = [(bins[:, :-lag], bins[:, lag:]) for lag in _LAGS]
        for name, (given, drawn) in zip(
            _NEIGHBOURS, [*pairs, (neighbour, bins), (self._previous.get(slot), bins)], strict=True
        ):
            if given is not None and given.shape == drawn.shape:
                for order in (0, 1):
                    np.add.at(self._pairs[name, order], (given[order], drawn[order]), 1)
        self._previous[slot] = bins
        return bins

    def evidence(self) -> dict[str, tuple[float, str]]:
        """For each rule, the log of its largest e-value, and what that statistic sees."""
        follows, independent = self._bias.evidence(), [(0.0, "")]
        for weight in _PRIOR_WEIGHTS:
            for name, counts in self._histograms.items():
                shares = np.diff(_HISTOGRAMS[name])
                log_e = _log_mixture(counts, weight * shares) - float(counts @ np.log(shares))
                follows.append((log_e, f"tokens spread unevenly over q, in order of {name}"))
            for (name, _), table in self._pairs.items():
                # Against the best fit without dependence, so that a steady bias alone does not show here.
                totals = table.sum(axis=0)
                best_fit = float(totals @ np.log(np.maximum(totals, 1) / max(totals.sum(), 1)))
                prior = np.full(_PAIR_BINS, weight / _PAIR_BINS)
                log_e = sum(_log_mixture(row, prior) for row in table) - best_fit
                independent.append((log_e, f"a draw that depends on {name}"))
        for log_e, seen in (scan.evidence() for scan in (self._lags, self._redrafts) if scan):
            # A steady bias makes spans overlap too, but wins less here than it does above.
            independent.append((log_e - 2 * max(max(follows)[0], 0), seen))
        return {FOLLOWS_Q: max(follows), INDEPENDENT: max(independent)}

    def findings(self) -> list[Finding]:
        expected = {FOLLOWS_Q: "tokens that follow q", INDEPENDENT: "independent draws"}
        return [
            Finding(rule, expected[rule], seen, f"{self.draws} draws, odds of 10^{log_e / math.log(10):.0f} to 1")
            for rule, (log_e, seen) in self.evidence().items()
            if log_e >= math.log(2 * _STATISTICS[rule] / FALSE_ALARM_RATE)
        ]


def _spans(q: Floats, chosen: NDArray[Any]) -> Spans:
    mass = q[np.arange(len(q)), chosen]
    earlier = np.arange(q.shape[1]) < chosen[:, None]
    likelier = (q > mass[:, None]) | ((q == mass[:, None]) & earlier)
    starts = np.array([(q * earlier).sum(axis=1), (q * likelier).sum(axis=1)])
    return np.array([starts, starts + mass], np.float32)


def _remember(recent: dict[K, V], key: K, value: V) -> V:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
    return value


def _log_mixture(counts: Floats, prior: Floats) -> float:
    """The log probability of a sequence with these counts, when its distribution has a Dirichlet prior."""
    each = sum(math.lgamma(weight + count) - math.lgamma(weight) for weight, count in zip(prior, counts, strict=True))
    return each + math.lgamma(prior.sum()) - math.lgamma(prior.sum() + counts.sum())
