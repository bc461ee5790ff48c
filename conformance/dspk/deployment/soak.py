"""Checks during a soak test that a worker's drafts do not decay with its uptime.

A fixed set of requests, the probes, is sent before the timed traffic and again from time to time. The later drafts
are compared with the first ones by the statistical test of `parity`. The rounding noise is measured at the start, so
a worker that becomes noisier over time cannot excuse itself.
"""

import random
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from servecheck.conformance.dspk.deployment.compared_drafts import (
    SHORT_WINDOW,
    DraftPool,
    Origin,
    OriginTracker,
    drafts_from,
)
from servecheck.conformance.dspk.deployment.differences import NOISE_MARGIN, SCORES, Differences, largest_per_draft
from servecheck.conformance.dspk.deployment.engine import SimulatedEngine
from servecheck.conformance.dspk.deployment.evidence import MIN_DRAFTS, Evidence
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.drafts.distance import gaps, shown
from servecheck.conformance.dspk.entries import PlannedEntry
from servecheck.conformance.dspk.session import WorkerDraft
from servecheck.conformance.results import CaseResult, Status
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted

STABLE = "dspk.deployment.stable"
_PROBE_DRAFTS, _MIN_PREFILLS, _DECODE_ROUNDS = 160, 4, 3
"""The probes give at least this many drafts. They are batches of prefills, each followed by some decode rounds."""
_MIN_INTERVAL, _INTERVAL_GROWTH = 500, 1.1
"""The next check is due after this many more requests, and once their total has grown by this factor. A soak of a
whole day thus has fewer than 100 checks, which keeps the chance of a false alarm small."""
_HASH_MARGIN = 2 * NOISE_MARGIN
"""Twice the tolerance in the profile, as a multiple of the noise that is assumed for a hashing test double."""

_Drafts = dict[Origin, WorkerDraft | None]


class DecayCheck:
    """Takes the first drafts when it is created. It overwrites the slots, but stays in the current session."""

    def __init__(self, worker: TimedConnection, engine: SimulatedEngine) -> None:
        self._worker, self._engine, self._began = worker, engine, time.monotonic()
        self.checks = self._checked_at = 0
        self._compared = 0
        self._first: _Drafts = {}
        self._perturbed: _Drafts = {}
        # The two take turns, so that a decay which begins meanwhile is not taken for noise.
        for first, perturbed in zip(self._batches(), self._batches(perturbed=True), strict=True):
            self._first |= first
            self._perturbed |= perturbed
        self.finding: Finding | None = None
        # A worker that has decayed before the soak may ignore its rows already. Its drafts would then never change.
        if self._are_like_the_first(self._perturbed) and self._are_like_the_first(self._drafts(other_rows=True)):
            got = f"the same {len(self._first)} drafts for entirely different rows, from the start of the soak"
            self.finding = Finding("dspk.draft.live-data", "drafts that depend on the rows", got)

    @property
    def is_due(self) -> bool:
        due_at = max(self._checked_at + _MIN_INTERVAL, self._checked_at * _INTERVAL_GROWTH)
        return self._worker.audit.exchanges >= due_at

    def check(self) -> None:
        """Send the probes again, unless an earlier check has already failed."""
        if self.finding:
            return
        when = f"after {self._worker.audit.exchanges} requests and {time.monotonic() - self._began:.1f} s"
        pool, session = DraftPool(), self._worker.session
        for origin, later in self._drafts().items():
            # The first draft takes the place of the tested one, because that is the one whose noise is measured.
            pool.add(origin, later, self._first[origin], self._perturbed[origin])
        if pool.compared:
            evidence = Evidence(Differences(pool.compared, session.facts.profile, session.window))
            self.finding = self._finding(evidence, when)
        self.checks, self._checked_at = self.checks + 1, self._worker.audit.exchanges
        self._compared = len(pool.compared)

    def case(self, *, is_complete: bool) -> CaseResult:
        case = CaseResult(STABLE, (STABLE,), findings=(self.finding,) if self.finding else ())
        if self.finding and self.finding.rule != STABLE:
            case.outcome, case.reason = Status.UNDECIDED, "the drafts did not depend on the rows to begin with"
        elif self.finding or (is_complete and self._compared >= MIN_DRAFTS):
            case.outcome = Status.PASSED
        elif is_complete:
            case.reason = f"only {self._compared} of {len(self._first)} drafts could be compared with the first ones"
            case.outcome = Status.UNDECIDED
        return case

    def figure(self) -> dict[str, Any]:
        summary = f"{len(self._first)} drafts from the start were requested again {counted(self.checks, 'time')}."
        return {"summary": summary, "drafts": len(self._first), "checks": self.checks}

    def _finding(self, evidence: Evidence, when: str) -> Finding | None:
        differences = evidence.differences
        changed = evidence.differing_drafts
        if differences.is_hash:  # it has no rounding, so a single draft that is well beyond the tolerance is proof
            limits = {value: _HASH_MARGIN * differences.noise[value] for value in SCORES}
            changed = np.logical_or.reduce([largest_per_draft(differences.gaps[v].between) > limits[v] for v in SCORES])
        if not (evidence.differs or (differences.is_hash and changed.any())):
            return None
        changed = changed if changed.any() else evidence.differing_drafts
        origin, later, first, *_ = differences.compared[int(changed.argmax())]
        rows = counted(len(first.window), "row")
        example = f"for example {origin.where}, with {rows} before position {first.entry.anchor_pos}"
        last_good = [f"they were still the same after {self._checked_at} requests"] if self.checks else []
        return Finding(
            STABLE,
            "the same drafts as at the start for the same requests, up to rounding",
            f"{changed.sum()} of {len(changed)} drafts that differ, {when}",
            "; ".join(filter(None, [", ".join(evidence.where), *last_good])),
            exchange=tuple(map(Message, (example, f"at first: {shown(first)}", f"later:    {shown(later)}"))),
        )

    def _are_like_the_first(self, drafts: _Drafts) -> bool:
        pairs = [(one, other) for origin, one in self._first.items() if one and (other := drafts[origin])]
        return bool(pairs) and not any(any(each) for pair in pairs for each in gaps(*pair).values())

    def _drafts(self, *, other_rows: bool = False) -> _Drafts:
        return {origin: draft for batch in self._batches(other_rows=other_rows) for origin, draft in batch.items()}

    def _batches(self, *, perturbed: bool = False, other_rows: bool = False) -> Iterator[_Drafts]:
        """Send the probes, and yield the drafts of each batch of prefills together with those of its decodes."""
        session, source = self._worker.session, random.Random(self._worker.settings.seed)
        engine, tracker, numbers = self._engine.with_random(source), OriginTracker(), count(1)
        for batch in range(max(_MIN_PREFILLS, -(-_PROBE_DRAFTS // (session.batch * (1 + _DECODE_ROUNDS))))):
            drafts: _Drafts = {}
            for entries in self._probes(batch, engine, source):
                planned = (each._replace(rows=None) if other_rows else each for each in entries)
                step = session.build(*planned, step_id=session.seq)
                answered = drafts_from(self._worker, step, perturbed=perturbed)
                origins = tracker.of(step, f"probe {next(numbers)}")
                drafts |= {origin: answered.get(index) for index, origin in enumerate(origins)}
            yield drafts

    def _probes(self, batch: int, engine: SimulatedEngine, source: random.Random) -> Iterator[list[PlannedEntry]]:
        """The entries of each STEP of one batch. They are the same every time, except for their generations."""
        session = self._worker.session
        slots, max_rows = range(session.batch), min(session.window, session.step_rows // session.batch)
        # Each slot alternates between full windows and short ones, in which one wrong row shows most clearly.
        full = slots[batch % 2 :: 2]
        sizes = [max_rows if slot in full else min(source.randint(1, SHORT_WINDOW), max_rows) for slot in slots]
        yield [engine.prefill(slot, sizes[slot], engine.any_position()) for slot in slots]
        for _ in range(max_rows, session.window if full else 0, max_rows):  # if one STEP cannot fill the windows
            yield [engine.decode(slot, max_rows) for slot in full]
        for _ in range(_DECODE_ROUNDS):
            yield [engine.decode(slot, source.randint(1, min(session.num_spec + 1, max_rows))) for slot in slots]
