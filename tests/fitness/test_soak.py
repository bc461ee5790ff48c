"""A soak fails a worker whose drafts decay with its uptime, and passes one that only rounds differently each time."""

import random
from dataclasses import replace
from functools import partial

import pytest

from servecheck.conformance.dspk.deployment.soak import STABLE
from servecheck.reference.dspk.drafter import HashDrafter
from tests.fitness.drafters import Trusted
from tests.fitness.support import TINY, findings
from tests.fitness.workers import OnStep
from tests.support import rules_with

slow = pytest.mark.slow


class Decaying:
    """Wraps a drafter. After so many STEPs, `row(row, position)` changes its rows and `confidence` its confidence."""

    def __init__(self, drafter, after, row=lambda row, position: row, confidence=lambda value: value):
        self.drafter, self.after, self.row, self.confidence, self.steps = drafter, after, row, confidence, 0

    def begin_step(self, batch):
        self.steps += 1

    def absorb(self, row, position):
        return self.drafter.absorb(self.row(row, position) if self.steps > self.after else row, position)

    def predict(self, context, drafted):
        made = self.drafter.predict(context, drafted)
        return made._replace(confidence=self.confidence(made.confidence)) if self.steps > self.after else made


def lost_where(condition):
    return lambda row, position: bytes(len(row)) if condition(position) else row


@pytest.fixture
def soak(serve, command, clock):
    """Soaks a drafter for about this many timed STEPs."""

    def run(drafter, steps=30, *, sampled=False, profile=TINY):
        worker = OnStep(profile, lambda *_: setattr(clock, "ms", clock.ms + 1), drafter=drafter, sampled=sampled)
        return command("bench", "--worker", serve(worker), "--profile", "tiny", "--duration", steps / 1000)

    return run


Jittery = partial(Trusted, jitter=True)
EVERY_ROW = {"row": lost_where(lambda position: True)}


@pytest.mark.parametrize(
    ("base", "after", "decay", "sampled"),
    [
        (HashDrafter, 150, EVERY_ROW, False),
        (HashDrafter, 150, {"row": lost_where(lambda position: position % 64 == 5)}, False),
        pytest.param(HashDrafter, 150, EVERY_ROW, True, marks=slow),
        pytest.param(Jittery, 150, EVERY_ROW, False, marks=slow),
        pytest.param(Jittery, 150, EVERY_ROW, True, marks=slow),
        pytest.param(Jittery, 50, EVERY_ROW, False, marks=slow),  # while the noise is being measured
        pytest.param(Jittery, 150, {"row": lost_where(lambda position: position % 8 == 0)}, False, marks=slow),
        pytest.param(Jittery, 150, {"confidence": lambda value: value * 0.9}, False, marks=slow),
        pytest.param(Jittery, 150, {"confidence": lambda value: value * random.uniform(0.8, 1)}, False, marks=slow),
    ],
)
def test_decay_fails(soak, base, after, decay, sampled):
    code, report = soak(Decaying(base(TINY), after, **decay), sampled=sampled)
    assert (code, rules_with(report, "failed")) == (1, {STABLE})


@pytest.mark.parametrize("sampled", [False, pytest.param(True, marks=slow)])
def test_noise_passes(soak, sampled):
    code, report = soak(Jittery(TINY), sampled=sampled)
    assert (code, STABLE in rules_with(report, "passed"), report["figures"]["decay"]["drafts"]) == (0, True, 160)


def test_full_windows_are_checked_even_if_one_step_cannot_fill_them(soak):
    class ForgetsOldRows(Decaying):
        def predict(self, context, drafted):
            return super().predict(context._replace(rows=context.rows[-7:]) if self.steps > 400 else context, drafted)

    code, report = soak(ForgetsOldRows(HashDrafter(TINY), 0), 200, profile=replace(TINY, max_rows_per_step=4))
    assert (code, rules_with(report, "failed")) == (1, {STABLE})


def test_the_finding_says_when_the_decay_began(soak):
    _, report = soak(Decaying(HashDrafter(TINY), 560, **EVERY_ROW), steps=420)
    (finding,) = findings(report, STABLE)
    assert "of 160 drafts that differ, after 603 requests" in finding["actual"]
    assert finding["where"] == "throughout; they were still the same after 540 requests"


def test_a_worker_that_has_decayed_before_the_soak_fails(soak):
    code, report = soak(Decaying(HashDrafter(TINY), 0, **EVERY_ROW))
    assert (code, rules_with(report, "failed"), rules_with(report, "undecided")) == (
        1,
        {"dspk.draft.live-data"},
        {STABLE},
    )
