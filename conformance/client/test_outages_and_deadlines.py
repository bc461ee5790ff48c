"""Cases on the deadline of a whole round, on long outages, and on fatal statuses, the backoff and the breaker."""

import itertools
import time

from servecheck.conformance.cases import each, rule
from servecheck.conformance.client.faulty_worker.catalogue import (
    FATAL_REFUSALS,
    FAULTS,
    SLOW_READERS,
    named,
    with_reconnect,
)
from servecheck.conformance.client.faulty_worker.injection import InjectedFault, PlannedFault
from servecheck.conformance.client.generated import DEPLOYED_SHAPE, RequestPlan, RowPattern, same_for
from servecheck.conformance.client.harness import RECOVERS, Harness
from servecheck.conformance.client.runner import LONG_DEADLINE, SHORT_DEADLINE, ScenarioRunner
from servecheck.conformance.client.target import DEADLINE, ClientSettings
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted

BACKOFF, BREAKER = "dspk.client.backoff", "dspk.client.breaker"
ABOVE_THE_GRACE = ClientSettings(deadline_ms=300)
"""A deadline longer than the suite's grace period, so that a client which waits for it twice is measurably late."""
FAILURES = named("cut", "internal", "no-session", "step-id", "entries-internal", "drafts-internal", "silence")
OPENINGS = named("connection-cut", "handshake-refused", "hello-internal", "hello-seq", "hello-cut")


@rule(DEADLINE)
def test_one_deadline_for_opening_and_step(runner: ScenarioRunner) -> None:
    """The handshake or HELLO takes most of the deadline, and the STEP gets no reply. Both must share one deadline."""

    def scenario(harness: Harness) -> None:
        opening = "handshake-sluggish" if harness.setup == ("ofl", "sampled") else "hello-sluggish"
        harness.server.plan([PlannedFault(FAULTS[opening]), PlannedFault(FAULTS["silence"])])
        harness.warm_up([0])

    runner.run(scenario, ABOVE_THE_GRACE, runner.setups(few=True))


@rule(DEADLINE)
def test_one_deadline_for_all_steps(runner: ScenarioRunner) -> None:
    runner.require_smaller_grant()

    def scenario(harness: Harness) -> None:
        harness.worker.grant(harness.profile.window)
        harness.warm_up(slots := harness.slots())
        harness.server.plan(itertools.repeat(PlannedFault(FAULTS["sluggish"])))
        harness.play(same_for(slots, RowPattern.PREFILL))

    runner.run(scenario, ClientSettings(deadline_ms=150), runner.any_setup())


@rule(DEADLINE)
@each("first", {"late-start": ["late-start"], "retry": ["sluggish-refusal", "silence"]})
def test_one_deadline_for(runner: ScenarioRunner, first: list[str]) -> None:
    """Either a reply starts late and never ends, or a late refusal is followed by silence if the client tries again."""

    def scenario(harness: Harness) -> None:
        harness.warm_up([0])
        harness.server.plan(PlannedFault(FAULTS[name]) for name in first)
        harness.play(same_for([0]))

    runner.run(scenario, ABOVE_THE_GRACE, runner.setups(few=True))


@rule(DEADLINE)
def test_stall_in_a_round_that_wants_no_draft(runner: ScenarioRunner) -> None:
    def scenario(harness: Harness) -> None:
        harness.warm_up(slots := harness.slots(2))
        harness.inject_and_recover([PlannedFault(FAULTS["silence"])], same_for(slots, draft=False), same_for(slots))

    runner.run(scenario, SHORT_DEADLINE, runner.setups(few=True))


@rule(DEADLINE)
def test_worker_that_stops_reading(runner: ScenarioRunner) -> None:
    """The worker stops reading, reads slowly, or reads late, while the client writes a full batch of 15.7 MB.

    The rows reach the client while the worker is down, and go out later as a rebuild. The rounds that are timed then
    bring few rows themselves, so they get almost no grace for crossing the adapter.
    """

    def scenario(harness: Harness) -> None:
        server, slots = harness.server, harness.slots()
        server.go_down()
        for half in slots[:2], slots[2:]:
            harness.play(same_for(half, RowPattern.NEW))
        server.plan(map(PlannedFault, SLOW_READERS.values()))
        server.come_up()
        harness.until(lambda _: len(server.slowed) == len(SLOW_READERS), same_for(slots), "a STEP on a new connection")

    runner.run(scenario, ClientSettings(deadline_ms=500, trip=1000), runner.setups(few=True), DEPLOYED_SHAPE)


@rule(DEADLINE, RECOVERS)
@each("jammed", {"refused": False, "unanswered": True})
def test_connections_are(runner: ScenarioRunner, jammed: bool) -> None:
    """Connections are refused or get no answer, first when the client starts and again after it has had drafts."""

    def scenario(harness: Harness) -> None:
        for _ in range(2):
            if jammed:
                harness.server.ignore_connections(0.8)
            else:
                harness.server.go_down()
            harness.worker.restart()
            for _ in range(2 if jammed else 6):
                harness.run_rounds(harness.mixed(harness.slots(3)), 1)
            harness.server.come_up()
            harness.recover(harness.play(same_for(harness.slots())))

    runner.run(scenario, SHORT_DEADLINE, runner.setups(few=jammed))


@rule(RECOVERS)
@each("fault", named("connection-reset", "hello-capacity", "cut", "internal", "entries-internal", "step-id"))
def test_long_outage(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """After 22 failures in a row, the client must still retry, and wait no longer than its longest backoff."""

    def scenario(harness: Harness) -> None:
        harness.warm_up([0])
        harness.server.plan(with_reconnect(PlannedFault(fault)) + [PlannedFault(fault)] * 21)
        harness.recover(harness.play({0: RequestPlan(draw=False)}))

    runner.run(scenario, LONG_DEADLINE._replace(cooldown=1), runner.any_setup())


@rule(RECOVERS)
def test_cooldown_ends(runner: ScenarioRunner) -> None:
    def scenario(harness: Harness) -> None:
        harness.warm_up([0])
        harness.server.plan(itertools.repeat(PlannedFault(FAULTS["entries-internal"])))
        for _ in range(2 * harness.settings.trip):  # failed probes must not make the cooldown longer
            harness.until(lambda played: played.steps, same_for([0]), "a STEP")
        harness.server.plan(())
        harness.until(lambda played: played.drafted, same_for([0]), "a draft after the cooldown", idle=True)

    runner.run(scenario, LONG_DEADLINE._replace(trip=2, cooldown=5), runner.any_setup())


@rule(DEADLINE)
def test_backoff_is_not_slept_in_a_round(runner: ScenarioRunner) -> None:
    def scenario(harness: Harness) -> None:
        harness.server.go_down()
        harness.run_rounds(same_for([0]), 3)

    runner.run(scenario, SHORT_DEADLINE._replace(backoff_ms=600, backoff_max_ms=600), runner.setups(few=True))


@rule("dspk.client.fatal")
@each("fault", FATAL_REFUSALS)
def test_fatal(runner: ScenarioRunner, fault: InjectedFault) -> None:
    def scenario(harness: Harness) -> None:
        if later := harness.random.random() < 0.5:
            harness.warm_up([0])
        harness.server.plan(with_reconnect(PlannedFault(fault)) if later else [PlannedFault(fault)])
        harness.until(lambda _: not harness.server.planned, same_for([0]), "a request")
        harness.run_rounds(same_for([0]), harness.settings.cooldown + 3)

    runner.run(scenario)


@rule(BACKOFF)
@each("fault", OPENINGS)
def test_backoff(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """Count the attempts to connect. Allow 4, and 4 more for each backoff period, so that a random backoff passes."""

    def scenario(harness: Harness) -> None:
        began = time.monotonic()
        harness.server.plan(itertools.repeat(PlannedFault(fault)))
        harness.until(lambda _: harness.server.done, same_for([0]), "a first attempt to connect")
        harness.run_rounds(same_for([0]), 16, pause=0.001)
        seconds, attempts = time.monotonic() - began, harness.server.done.total()
        if attempts > 4 + 4 * seconds / (harness.settings.backoff_ms / 1000):
            expected = f"waits of about {harness.settings.backoff_ms} ms"
            harness.fail(Finding(BACKOFF, expected, f"{attempts} attempts in {seconds * 1000:.0f} ms"))

    settings = SHORT_DEADLINE._replace(backoff_ms=1000, backoff_max_ms=2000, trip=1000)
    runner.run(scenario, settings, runner.setups(fault.needs, few=True))


@rule(BREAKER)
@each("fault", FAILURES)
def test_breaker_opens(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """The breaker opens after `trip` failures, and again after a failed probe. Undrafted rounds change nothing."""
    wanting, idle = {0: RequestPlan(), 1: RequestPlan(draft=False)}, same_for([0], draft=False)

    def fail_a_round(harness: Harness) -> None:
        harness.server.plan(itertools.repeat(PlannedFault(fault)))
        harness.until(lambda played: played.steps, wanting, "a STEP")
        harness.server.plan(())

    def scenario(harness: Harness) -> None:
        trip, cooldown = harness.settings.trip, harness.settings.cooldown
        harness.warm_up([0, 1])
        for _ in range(trip - 1):
            fail_a_round(harness)
            harness.run_rounds(idle, 2)
        for _ in range(2):
            fail_a_round(harness)
            for number in range(1, cooldown + 1):
                if harness.run_rounds(wanting, 1).steps:
                    expected = f"no STEP for {cooldown} rounds after {counted(trip, 'failure')} or a failed probe"
                    harness.fail(Finding(BREAKER, expected, f"one in round {number} of them"))
            harness.run_rounds(idle, 2)  # these may send STEPs, but must not close the breaker
        harness.expect_drafts(wanting)

    setups = runner.any_setup() if fault.stalls else runner.setups(few=True)
    for setup, (trip, cooldown) in zip(setups, ((2, 5), (4, 3)), strict=False):
        settings = (SHORT_DEADLINE if fault.stalls else LONG_DEADLINE)._replace(trip=trip, cooldown=cooldown)
        runner.run(scenario, settings, [setup])


@rule(BREAKER)
def test_breaker_stays_closed(runner: ScenarioRunner) -> None:
    """`trip - 1` failures followed by a draft must not open the breaker, however often that happens."""

    def scenario(harness: Harness) -> None:
        harness.warm_up([0])
        for name in ("internal", "entries-internal", "cut"):
            harness.server.plan([PlannedFault(FAULTS[name])] * (harness.settings.trip - 1))
            expected = f"a draft, as only {harness.settings.trip - 1} STEPs in a row have failed"
            harness.until(
                lambda played: played.drafted and not harness.server.planned, same_for([0]), expected, rule=BREAKER
            )
            for _ in range(harness.settings.trip):
                harness.play(same_for([0], draft=False))

    runner.run(scenario, LONG_DEADLINE._replace(trip=4, cooldown=1000), runner.setups(few=True))
