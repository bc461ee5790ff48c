"""Timing a worker in every batch shape, and comparing the times with the engine's deadline."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from servecheck.conformance.dspk.deployment.engine import SimulatedEngine
from servecheck.conformance.dspk.deployment.soak import DecayCheck
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.entries import PlannedEntry
from servecheck.conformance.dspk.live.timings import Timeline, Timings
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.reference.dspk.messages import APPLIED
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted

DEADLINE = "dspk.deployment.deadline"
WARM_UP_ROUNDS, DEFAULT_ROUNDS = 3, 100
GIVE_UP_SECONDS = 10
"""A run of the default length ends after this long if it can no longer pass."""
_ROUNDS_PER_MISS = 100
"""The rule is about the p99, so one round in this many may be late or fail."""
_RECONNECTS = 5
"""This many timed rebuilds come on a new connection, as real ones do. After that a soak stays on one connection, so
that it also notices a leak that a reconnect would clear."""
_MIXED_REBUILD_SHARE = 0.5
"""The share of the prefills in mixed STEPs that rebuild one slot, as after an error in one entry."""


class BatchShape(NamedTuple):
    kind: str
    requests: int
    rows_each: int
    """The rows of each entry. In a mixed STEP, those of each prefill."""
    prefills: int = 0
    """How many of the entries start a window afresh. The others are decodes."""

    @property
    def name(self) -> str:
        """The part of the case id that tells it from the other shapes."""
        if self.kind == "decode":
            return f"{self.requests}x{self.rows_each}"
        if self.kind == "mixed":
            return f"mixed-{self.prefills}+{self.requests - self.prefills}"
        return f"prefill-{self.prefills}" if self.kind == "prefill" and self.prefills > 1 else self.kind

    def __str__(self) -> str:
        rows, decodes = counted(self.rows_each, "row"), self.requests - self.prefills
        return {
            "decode": f"{counted(decodes, 'request')} of {rows}",
            "prefill": f"a prefill of {rows}" if self.prefills == 1 else f"{self.prefills} prefills of {rows}",
            "mixed": f"{counted(self.prefills, 'prefill')} of {rows} with {counted(decodes, 'decode')}",
            "rebuild": f"a rebuild of {counted(self.requests, 'window')} of {rows}, as after a timeout",
            "ping": "PING",
        }[self.kind]


PING = BatchShape("ping", 0, 0)


def shapes_of(session: Session) -> list[BatchShape]:
    """The shapes to time, within the worker's limits. docs/fitness.md lists them."""
    batch, window = session.batch, min(session.window, session.terms.max_model_len)
    sizes = sorted({min(3, batch), batch, *(1 << power for power in range(batch.bit_length()))})
    decodes = [
        BatchShape("decode", requests, rows)
        for requests in sizes
        for rows in range(1, min(session.num_spec + 1, window, session.step_rows // requests) + 1)
    ]

    def with_prefills(kind: str, requests: int, prefills: int) -> BatchShape:
        room = session.step_rows - (requests - prefills) * _mixed_decode_rows(session)
        return BatchShape(kind, requests, min(window, room // prefills), prefills)

    prefills = [with_prefills("prefill", count, count) for count in sorted({1, min(2, batch), batch})]
    mixed = [with_prefills("mixed", batch, count) for count in sorted({1, batch - 1}) if 0 < count < batch]
    return [*decodes, *prefills, *mixed, with_prefills("rebuild", batch, batch)]


def _mixed_decode_rows(session: Session) -> int:
    return min(session.num_spec + 1, session.window, session.step_rows // session.batch)


@dataclass
class ShapeTimings:
    warm_up: Timings = field(default_factory=Timings)
    round_trips: Timings = field(default_factory=Timings)
    reported: Timings = field(default_factory=Timings)
    """The times that the worker itself reports, in the `worker_us` field of its replies."""


class Bench:
    """Times the shapes in turn, in a random order, so that a slow period of the machine affects all of them alike."""

    def __init__(self, worker: TimedConnection, deadline_ms: float) -> None:
        self.worker, self.deadline_ms = worker, deadline_ms
        self.shapes: dict[BatchShape, ShapeTimings] = {}
        self.timeline = Timeline()
        self.seconds = self.warm_up_seconds = 0.0
        self.decay: DecayCheck | None = None
        self._random = random.Random(worker.settings.seed)
        self._engine: SimulatedEngine
        self._filled_after_losses: int | None = None
        """The connection's `lost_sessions` when the slots were last filled."""

    def run(self, rounds: int | None, duration: float | None, show: Callable[[float], None], *, ping: bool) -> Report:
        """Time so many rounds of each shape, or go on for so many seconds. `show` gets the share that is done."""
        report, profile = Report(self.worker.settings), load_profile(self.worker.settings.profile)
        with self.worker.reporting(report):
            if ping:
                self.worker.prepare(profile)
            else:
                self._engine = SimulatedEngine(self.worker.discover(profile).terms, self._random)
                self.worker.new_session()
                if duration and not profile.test_double:
                    self.decay = DecayCheck(self.worker, self._engine)
            self.shapes = {shape: ShapeTimings() for shape in ([PING] if ping else shapes_of(self.worker.session))}
            for done in self._rounds():
                show(share := self.seconds / duration if duration else done / (rounds or DEFAULT_ROUNDS))
                if done and (share >= 1 or (not (rounds or duration) and self._is_hopeless())):
                    break
                if self.decay and self.decay.is_due:
                    self.decay.check()
            if self.decay:
                self.decay.check()
        if self.decay and not self.worker.taken_over:
            report.cases.append(self.decay.case(is_complete=not (report.errors or report.interrupted)))
        if self.worker.taken_over:
            self.shapes.clear()  # the other client's requests may have delayed ours, so the times say nothing
        if any(each.warm_up.rounds for each in self.shapes.values()):
            worst_first = sorted(self.shapes.items(), key=lambda item: -self.missed(item[1].round_trips))
            report.cases += [self._case(shape, each.round_trips) for shape, each in worst_first]
        return report

    def missed(self, timings: Timings) -> int:
        """How many of these rounds were late or failed."""
        return timings.later_than(self.deadline_ms) + timings.failed

    def _is_hopeless(self) -> bool:
        too_many = (self.missed(each.round_trips) > DEFAULT_ROUNDS // _ROUNDS_PER_MISS for each in self.shapes.values())
        return self.seconds > GIVE_UP_SECONDS and any(too_many)

    def _rounds(self) -> Iterator[int]:
        """Warm up, then time rounds without end. After each one, yield how many rounds every shape has had."""
        shapes, began = list(self.shapes), time.monotonic()
        for shape in shapes * WARM_UP_ROUNDS:
            self.shapes[shape].warm_up.add(self._round(shape)[0])
            self.warm_up_seconds = time.monotonic() - began
        began, rounds = time.monotonic(), 0
        while True:
            self._random.shuffle(shapes)
            for shape in shapes:
                sent_at = time.monotonic() - began
                ms, reported_ms = self._round(shape)
                self.shapes[shape].round_trips.add(ms)
                if reported_ms:
                    self.shapes[shape].reported.add(reported_ms)
                self.timeline.add(sent_at, ms)
                self.seconds, rounds = time.monotonic() - began, rounds + (shape is shapes[-1])
                yield rounds

    def _round(self, shape: BatchShape) -> tuple[float | None, float]:
        """The round trip in milliseconds, or None if the round failed; and the time that the worker reports."""
        if shape is PING:
            ms, body = self.worker.ping()
            return None if body is None else ms, 0
        engine, session = self._engine, self.worker.session
        if self._filled_after_losses != self.worker.lost_sessions:
            self._filled_after_losses = self.worker.lost_sessions
            prefill = next(each for each in self.shapes if each.kind == "prefill")
            for slot in range(session.batch):
                entries = [engine.prefill(slot, prefill.rows_each, engine.any_position())]
                self.shapes[prefill].warm_up.add(self._step(entries)[0])
        if shape.kind == "rebuild" and self.shapes[shape].round_trips.rounds < _RECONNECTS:
            self.worker.reconnect()
        slots, entries = self._random.sample(range(session.batch), shape.requests), []
        for slot in slots[: shape.prefills]:
            if shape.kind == "rebuild" or (shape.kind == "mixed" and self._random.random() < _MIXED_REBUILD_SHARE):
                entries.append(engine.rebuild(slot, shape.rows_each))
            else:
                entries.append(engine.prefill(slot, shape.rows_each, engine.any_position()))
        rows = _mixed_decode_rows(session) if shape.prefills else shape.rows_each
        entries += [engine.decode(slot, rows) for slot in slots[shape.prefills :]]
        self._random.shuffle(entries)
        return self._step(entries)

    def _step(self, entries: list[PlannedEntry]) -> tuple[float | None, float]:
        ms, reply = self.worker.step(self.worker.session.build(*entries, step_id=self.worker.session.seq))
        if reply is None or any(result.status not in APPLIED for result in reply.entries):
            return None, 0
        return ms, reply.header.worker_us / 1000

    def _case(self, shape: BatchShape, timings: Timings) -> CaseResult:
        case = CaseResult(f"{DEADLINE}[{shape.name}]", (DEADLINE,), Status.PASSED if timings.rounds else Status.NOT_RUN)
        if self.missed(timings) > timings.rounds // _ROUNDS_PER_MISS:
            got = [f"{timings.percentile(99):g} ms"] if timings.counts else []
            misses = {"late": timings.later_than(self.deadline_ms), "without an answer": timings.failed}
            got += [f"{count} of {timings.rounds} {how}" for how, count in misses.items() if count]
            expected = f"a p99 of at most {self.deadline_ms:g} ms"
            case.findings = (Finding(DEADLINE, expected, ", ".join(got), str(shape)),)
        return case
