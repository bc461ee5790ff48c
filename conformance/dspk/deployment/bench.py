"""Timing a worker in every batch shape, and holding the times against the deadline."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from servecheck.conformance.dspk.deployment.engine import Engine
from servecheck.conformance.dspk.deployment.timed_connection import Line
from servecheck.conformance.dspk.entries import Planned
from servecheck.conformance.dspk.live.timings import Timeline, Timings
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.results import CaseResult, Status
from servecheck.reference.dspk.messages import APPLIED
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted

DEADLINE = "dspk.deployment.deadline"
WARM_UP_ROUNDS = 3


class Shape(NamedTuple):
    requests: int
    rows: int
    """Of each request."""
    kind: str = "decode"

    def __str__(self) -> str:
        each = f"{counted(self.requests, 'request')} of {counted(self.rows, 'row')}"
        return {"decode": each, "prefill": f"a prefill of {counted(self.rows, 'row')}", "ping": "PING"}[self.kind]


PING = Shape(0, 0, "ping")


def shapes_of(session: Session) -> list[Shape]:
    """Every batch size up to 4 and the powers of two above, with as many rows as a round can accept; and a prefill."""
    sizes = {3, session.batch, *(1 << power for power in range(session.batch.bit_length()))}
    longest = min(session.window, session.terms.max_model_len)
    decodes = [
        Shape(requests, rows)
        for requests in sorted(sizes)
        for rows in range(1, min(session.num_spec + 1, longest) + 1)
        if requests <= session.batch and requests * rows <= session.step_rows
    ]
    return [*decodes, Shape(1, min(longest, session.step_rows), "prefill")]


@dataclass
class Measured:
    warm_up: Timings = field(default_factory=Timings)
    round_trips: Timings = field(default_factory=Timings)
    reported: Timings = field(default_factory=Timings)
    """The worker's own account of its time."""


class Bench:
    """The shapes take turns in a random order, so that a slow spell of the machine falls on all alike."""

    def __init__(self, line: Line, deadline_ms: float, seed: int) -> None:
        self.line, self.deadline_ms = line, deadline_ms
        self.shapes: dict[Shape, Measured] = defaultdict(Measured)
        self.timeline = Timeline()
        self.seconds = self.warm_up_seconds = 0.0
        self._random = random.Random(seed)
        self._engine: Engine | None = None
        self._filled_at: int | None = None

    def run(self, session: Session | None) -> Iterator[int]:
        """Warms up, and then goes on for ever. After each request, yields the rounds that all shapes have had.

        Without a session it sends PINGs.
        """
        self._engine = Engine(session.terms, self._random) if session else None
        self.shapes = {shape: Measured() for shape in (shapes_of(session) if session else [PING])}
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

    def _round(self, shape: Shape) -> tuple[float | None, float]:
        """The round trip, or None if it brought no answer, and the worker's own time."""
        if self._engine is None:
            ms, body = self.line.ping()
            return None if body is None else ms, 0
        engine, session = self._engine, self.line.session
        if self._filled_at != self.line.restarts:
            self._filled_at = self.line.restarts
            prefill = next(each for each in self.shapes if each.kind == "prefill")
            for slot in range(session.batch):
                self.shapes[prefill].warm_up.add(
                    self._step([engine.prefill(slot, prefill.rows, engine.any_position())])[0]
                )
        slots = self._random.sample(range(session.batch), shape.requests)
        if shape.kind == "prefill":
            return self._step([engine.prefill(slots[0], shape.rows, engine.any_position())])
        return self._step([engine.decode(slot, shape.rows) for slot in slots])

    def _step(self, entries: list[Planned]) -> tuple[float | None, float]:
        session = self.line.session
        ms, reply = self.line.step(session.build(*entries, step_id=session.seq))
        if reply is None or any(result.status not in APPLIED for result in reply.entries):
            return None, 0
        return ms, reply.header.worker_us / 1000

    def missed(self, timings: Timings) -> int:
        return timings.later_than(self.deadline_ms) + timings.failed

    def misses_for_certain(self, rounds: int) -> bool:
        """Whether a shape's p99 will miss the deadline, however well the rest of this many rounds go."""
        return any(self.missed(each.round_trips) > _spare(rounds) for each in self.shapes.values())

    def cases(self) -> list[CaseResult]:
        """One for each shape, the worst first."""
        ranked = sorted(self.shapes.items(), key=lambda item: -self.missed(item[1].round_trips))
        return [self._case(shape, measured.round_trips) for shape, measured in ranked]

    def _case(self, shape: Shape, timings: Timings) -> CaseResult:
        name = f"{shape.requests}x{shape.rows}" if shape.kind == "decode" else shape.kind
        case = CaseResult(f"{DEADLINE}[{name}]", (DEADLINE,), Status.PASSED if timings.rounds else Status.NOT_RUN)
        if self.missed(timings) > _spare(timings.rounds):
            late, failed = timings.later_than(self.deadline_ms), timings.failed
            got = [f"{timings.percentile(99):g} ms"] if timings.counts else []
            got += [f"{late} of {timings.rounds} late"] * bool(late)
            got += [f"{failed} of {timings.rounds} without an answer"] * bool(failed)
            case.findings = (
                Finding(DEADLINE, f"a p99 of at most {self.deadline_ms:g} ms", ", ".join(got), str(shape)),
            )
        return case


def _spare(rounds: int) -> int:
    """How many of these rounds lie above their p99."""
    return rounds - math.ceil(rounds * 99 / 100)
