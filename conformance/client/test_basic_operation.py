"""Cases with a healthy worker."""

import itertools

from servecheck.conformance.cases import each, rule
from servecheck.conformance.client.faulty_worker.catalogue import HARMLESS
from servecheck.conformance.client.faulty_worker.injection import InjectedFault, PlannedFault
from servecheck.conformance.client.generated import ODD_SHAPES, RequestPlan, RowPattern, same_for
from servecheck.conformance.client.harness import RECOVERS, Harness
from servecheck.conformance.client.judge import SEED, TRUE_DRAFT, WINDOW
from servecheck.conformance.client.runner import ScenarioRunner
from servecheck.conformance.client.target import ClientSettings
from servecheck.conformance.dspk.judge.request import RESERVED_ZERO, WELL_FORMED
from servecheck.reference.dspk.profile import Profile

KINDS = {kind.name.lower(): kind for kind in RowPattern}


@rule(RECOVERS, TRUE_DRAFT, WELL_FORMED, RESERVED_ZERO, "dspk.client.session", "dspk.client.hello-first")
def test_first_drafts(runner: ScenarioRunner) -> None:
    def scenario(harness: Harness) -> None:
        harness.warm_up([0])
        harness.expect_drafts(same_for([0]))

    runner.run(scenario)


@rule(WINDOW, TRUE_DRAFT, RECOVERS)
@each("kind", KINDS)
def test_rows(runner: ScenarioRunner, kind: RowPattern) -> None:
    """Play this row pattern after each other pattern, both with and without a draft in the earlier round."""

    def scenario(harness: Harness) -> None:
        harness.warm_up(slots := harness.slots())
        harness.expect_drafts(same_for(slots[:1], kind), exactly=True)
        earlier = [RequestPlan(each, draft, draw=False) for each in RowPattern for draft in (True, False)]
        harness.random.shuffle(earlier)
        for start in range(0, len(earlier), len(slots)):
            harness.expect_drafts(dict(zip(slots, earlier[start:], strict=False)))
            harness.expect_drafts(same_for(harness.random.sample(slots, len(slots)), kind), exactly=True)
        harness.expect_drafts(same_for(slots))

    runner.run(scenario)


@rule(SEED, TRUE_DRAFT)
def test_draws_and_greedy_drafts_in_any_order(runner: ScenarioRunner) -> None:
    setups, can_split = runner.setups("sampled"), runner.accepts_smaller_grant()

    def scenario(harness: Harness) -> None:
        if can_split:
            harness.worker.grant(2 * harness.profile.window + 2)  # so that the first round takes two STEPs
        harness.warm_up(slots := harness.slots(3))
        choices = RequestPlan(), RequestPlan(draw=False), RequestPlan(draft=False)
        for moves in itertools.product(choices, repeat=len(slots)):
            harness.expect_drafts(dict(zip(harness.random.sample(slots, len(slots)), moves, strict=True)))

    runner.run(scenario, setups=setups)


@rule(WINDOW, RECOVERS)
def test_rounds_that_want_no_draft(runner: ScenarioRunner) -> None:
    def scenario(harness: Harness) -> None:
        slots = harness.slots(2)
        for count in (2, 1, harness.settings.trip + 1, harness.profile.window + 1):
            for _ in range(count):
                harness.play(same_for(slots, draft=False))
            harness.expect_drafts(same_for(slots))

    runner.run(scenario)


@rule(WELL_FORMED, WINDOW, RECOVERS)
@each("windows,extra", {"w": (1, 0), "w-plus-1": (1, 1), "2w": (2, 0), "3w-minus-1": (3, -1)})
def test_row_budget(runner: ScenarioRunner, windows: int, extra: int) -> None:
    """The worker grants fewer rows a STEP than the client asked for. Drafts may then come in later rounds."""
    runner.require_smaller_grant()

    def scenario(harness: Harness) -> None:
        harness.worker.grant(windows * harness.profile.window + extra)
        harness.warm_up(harness.slots())
        for kind in (RowPattern.PREFILL, RowPattern.NEW):
            harness.play(same_for(harness.slots(), kind))
            harness.recover(harness.play(harness.mixed(harness.slots())))
            harness.recover(harness.play(same_for(harness.slots())))

    runner.run(scenario)


@rule(WELL_FORMED, WINDOW, TRUE_DRAFT)
@each("profile", ODD_SHAPES)
def test_shape(runner: ScenarioRunner, profile: Profile) -> None:
    def scenario(harness: Harness) -> None:
        harness.warm_up(harness.slots(profile.max_slots))
        for _ in range(3):
            harness.recover(harness.play(harness.mixed(harness.slots(8))))

    runner.run(scenario, profile=profile, setups=runner.setups(few=True))


@rule(RECOVERS, TRUE_DRAFT)
@each("fault", HARMLESS)
def test_unusual_but_valid(runner: ScenarioRunner, fault: InjectedFault) -> None:
    def scenario(harness: Harness) -> None:
        harness.server.plan(itertools.repeat(PlannedFault(fault)))
        harness.expect_drafts(same_for(slots := harness.slots(1 if fault.stalls else 3), RowPattern.SHORT))
        harness.expect_drafts(same_for(slots, RowPattern.PREFILL))

    runner.run(scenario, ClientSettings(deadline_ms=250 if fault.stalls else 1000), runner.setups(fault.needs))


@rule("dspk.client.seq", "dspk.client.generation", "dspk.client.no-repeat", WINDOW)
def test_long_session(runner: ScenarioRunner) -> None:
    """Over 256 STEPs, and over 256 requests in one slot, to catch one-byte counters. Another slot keeps its request."""

    def scenario(harness: Harness) -> None:
        harness.warm_up(slots := harness.slots(3))
        for number in range(270):
            new_request, lasting = RequestPlan(RowPattern.HEIR, draft=False), RequestPlan(draw=number % 8 == 0)
            harness.expect_drafts({slots[0]: new_request, slots[1]: lasting})
        harness.expect_drafts(same_for(slots))

    runner.run(scenario, setups=runner.any_setup())
