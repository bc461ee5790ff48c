"""Cases that inject each of the worker's faults, in each kind of round."""

from collections.abc import Iterator
from functools import partial

from servecheck.conformance.cases import each, not_applicable, rule
from servecheck.conformance.client.faulty_worker import catalogue
from servecheck.conformance.client.faulty_worker.catalogue import FAULTS, named
from servecheck.conformance.client.faulty_worker.injection import InjectedFault, PlannedFault
from servecheck.conformance.client.generated import RequestPlan, RoundPlan, RowPattern, same_for, shuffled_forever
from servecheck.conformance.client.harness import HANG_UP, RECOVERS, Harness
from servecheck.conformance.client.judge import TRUE_DRAFT, WINDOW
from servecheck.conformance.client.runner import LONG_DEADLINE, SHORT_DEADLINE, ScenarioRunner
from servecheck.conformance.client.target import DEADLINE, SURVIVES
from servecheck.conformance.dspk.judge.client import RESYNC
from servecheck.conformance.dspk.judge.reading import INVALID_REPLY, WINDOW_STATUS
from servecheck.conformance.dspk.judge.request import HANDSHAKE, RESERVED_ZERO, WELL_FORMED

_SHORT, _CACHE_HIT = RequestPlan(RowPattern.SHORT), RequestPlan(RowPattern.HEIR)
ALL_ENTRY_KINDS = _SHORT._replace(draw=False), _SHORT, RequestPlan(draft=False), _CACHE_HIT
"""One round in which every fault finds an entry to corrupt: a greedy draft, a draw, no draft, an anchor below W."""
TARGETS = (0, 0), (-1, -1), (1, 2), (0, -1), (-1, 0), (2, 1), (-2, -2)
"""Pairs of an entry's index and a draft position at which to corrupt a reply. Negative numbers count from the end."""
ONE_OF_EACH_KIND = "cut", "evicted", "restart-slowly", "internal", "step-id", "entries-internal", "forget-all"


def in_each_kind_of_round(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """Inject the fault many times, since many client bugs need two conditions to meet.

    Each setup gets it in a round with all kinds of entries. Each mode gets it with full windows, and twice in a row, so
    that it also hits a rebuild. The row patterns are shared out among the setups.
    """
    setups, kinds = runner.setups(fault.needs), runner.random.sample(list(RowPattern)[1:], len(RowPattern) - 1)
    injections = 0

    def rounds(harness: Harness, slots: list[int]) -> Iterator[tuple[int, RoundPlan]]:
        place = setups.index(harness.setup)
        if place in (0, 3):
            yield 1, same_for(slots)
        yield 1, dict(zip(harness.slots(), harness.random.sample(ALL_ENTRY_KINDS, 4), strict=True))
        for number, kind in enumerate(kinds[place :: len(setups)]):
            twice = number == 0 and (place in (1, 2) or len(setups) == 1)
            yield 2 if twice else 1, same_for(harness.slots(1 + number % 3), kind)

    def scenario(harness: Harness) -> None:
        nonlocal injections
        harness.warm_up(slots := harness.slots(3))
        targets = shuffled_forever(harness.random, TARGETS)
        for number, (times, during) in enumerate(rounds(harness, slots)):
            if number > 1 and not harness.server.done[fault.name]:
                break
            plan = [PlannedFault(fault, 0, *next(targets)) for _ in range(times)]
            after = harness.mixed([*during, *harness.slots(number % 2)])
            harness.inject_and_recover(plan, during, after | {next(iter(during)): RequestPlan(draw=False)})
        if fault.name not in catalogue.INVALID:  # the fault may also have emptied a slot that was not in the round
            harness.expect_drafts({slot: RequestPlan(draw=False) for slot in harness.engine.requests})
        injections += harness.server.done[fault.name]

    runner.run(scenario, LONG_DEADLINE, setups)
    if not injections:
        not_applicable("the client never asks for the part of a reply that this fault corrupts")


def once(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """Inject the fault once for each setup. For faults that make the client wait for its whole deadline."""

    def scenario(harness: Harness) -> None:
        harness.warm_up(slots := harness.slots(3))
        during = harness.mixed(slots[:2]) | same_for(slots[2:])
        harness.inject_and_recover([PlannedFault(fault)], during, same_for(slots[1:]))
        harness.recover(harness.play(same_for(harness.slots())))

    runner.run(scenario, SHORT_DEADLINE, runner.setups(fault.needs))


@rule(RESYNC, WINDOW, RECOVERS, SURVIVES, "dspk.client.hello-first", "dspk.client.seq", "dspk.client.no-repeat")
@each("fault", catalogue.LOSSES)
def test_loss(runner: ScenarioRunner, fault: InjectedFault) -> None:
    in_each_kind_of_round(runner, fault)


@rule(RESYNC, TRUE_DRAFT, RECOVERS, "dspk.client.new-session-after-stale", "dspk.client.generation")
@each("fault", catalogue.REFUSALS)
def test_refusal(runner: ScenarioRunner, fault: InjectedFault) -> None:
    in_each_kind_of_round(runner, fault)


@rule(INVALID_REPLY, SURVIVES, RECOVERS)
@each("fault", catalogue.INVALID)
def test_invalid_reply(runner: ScenarioRunner, fault: InjectedFault) -> None:
    in_each_kind_of_round(runner, fault)


@rule(WINDOW_STATUS, SURVIVES, RECOVERS)
@each("fault", catalogue.WRONG_WINDOW_STATUS)
def test_wrong_window_status(runner: ScenarioRunner, fault: InjectedFault) -> None:
    in_each_kind_of_round(runner, fault)


@rule(TRUE_DRAFT, RECOVERS)
@each("fault", catalogue.DOUBTFUL)
def test_doubtful_reply(runner: ScenarioRunner, fault: InjectedFault) -> None:
    once(runner, fault)


@rule(SURVIVES, TRUE_DRAFT, DEADLINE)
@each("fault", catalogue.NOISE)
def test_noise(runner: ScenarioRunner, fault: InjectedFault) -> None:
    once(runner, fault)


@rule(DEADLINE, HANG_UP, "dspk.client.one-outstanding", RESYNC)
@each("fault", catalogue.STALLS)
def test_stall(runner: ScenarioRunner, fault: InjectedFault) -> None:
    once(runner, fault)


@rule(HANDSHAKE, RECOVERS)
@each("fault", catalogue.FAILED_OPENINGS | catalogue.STALLED_OPENINGS)
def test_failed_opening(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """The fault hits the client's first connection, and also a reconnect."""

    def scenario(harness: Harness) -> None:
        first, later = (harness.setup.sampled, not harness.setup.sampled) if fault.stalls else (True, True)
        harness.server.plan([PlannedFault(fault)] if first or len(setups) == 1 else [])
        harness.warm_up(slots := harness.slots(2))
        if later or len(setups) == 1:
            harness.inject_and_recover([PlannedFault(fault)], harness.mixed(slots), harness.mixed(slots))

    runner.run(scenario, SHORT_DEADLINE if fault.stalls else LONG_DEADLINE, setups := runner.setups(fault.needs))


@rule(HANDSHAKE, WELL_FORMED)
@each("fault", catalogue.MISMATCHED_WORKERS)
def test_another_worker(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """A worker with another configuration accepts the HELLO. The client may stop for good, so it need not recover."""

    def scenario(harness: Harness, warm: bool) -> None:
        if warm:
            harness.warm_up([0])
        harness.server.plan([PlannedFault(FAULTS["restart"]), PlannedFault(fault)] if warm else [PlannedFault(fault)])
        harness.until(lambda _: not harness.server.planned, same_for([0]), "a HELLO")
        harness.run_rounds(same_for([0]), 2)

    for warm in (False, True):
        runner.run(partial(scenario, warm=warm), setups=runner.setups(few=True))


@rule(WINDOW, RESYNC)
@each("fault", named(*ONE_OF_EACH_KIND, "silence"))
def test_rows_around(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """Pair each row pattern during the fault with each one after it. None leaves the slot out of that round."""
    moves: list[RequestPlan | None] = [RequestPlan(kind, draw=False) for kind in RowPattern]
    moves += RequestPlan(draft=False), _CACHE_HIT._replace(draft=False), None
    pairs = [(during, after) for during in moves for after in moves]
    if fault.name not in ("cut", "entries-internal", "forget-all"):  # for speed, keep only the pairs with GROW
        pairs = [pair for pair in pairs if moves[0] in pair]
    runner.random.shuffle(pairs)
    setups = runner.setups()

    def scenario(harness: Harness) -> None:
        harness.warm_up(harness.slots(harness.profile.max_slots))
        mine = pairs[setups.index(harness.setup) :: len(setups)]
        for start in range(0, len(mine), 4):
            chosen = list(zip(harness.slots(), mine[start:], strict=False))
            during, after = ({slot: move for slot, pair in chosen if (move := pair[at])} for at in (0, 1))
            harness.inject_and_recover([PlannedFault(fault)], during or same_for([0]), after or same_for([0]))
            harness.expect_drafts({slot: RequestPlan(draw=False) for slot, _ in chosen})

    runner.run(scenario, SHORT_DEADLINE if fault.stalls else LONG_DEADLINE)


@rule(WINDOW, RESYNC)
@each("fault", named("cut", "entries-internal"))
def test_rows_while_the_breaker_is_open(runner: ScenarioRunner, fault: InjectedFault) -> None:
    def scenario(harness: Harness) -> None:
        harness.warm_up(slots := harness.slots())
        kinds = shuffled_forever(harness.random, list(RowPattern))
        for _ in range(5):
            harness.server.plan([PlannedFault(fault)])
            harness.play(same_for(slots[:3]))
            harness.server.plan(())
            harness.play({slot: RequestPlan(next(kinds), harness.random.random() < 0.7) for slot in slots})
            harness.recover(harness.play(same_for(slots)))

    runner.run(scenario, LONG_DEADLINE._replace(trip=1))


@rule(WELL_FORMED, WINDOW, RESYNC, RECOVERS, RESERVED_ZERO)
@each("fault", named(*ONE_OF_EACH_KIND, "entry-stale-generation"))
def test_rebuild_within_a_row_budget(runner: ScenarioRunner, fault: InjectedFault) -> None:
    """After a restart the worker grants fewer rows, so rebuilds take several STEPs. The fault hits one of them."""
    runner.require_smaller_grant()

    def scenario(harness: Harness) -> None:
        harness.warm_up(harness.slots())
        harness.worker.grant(harness.profile.window * harness.random.choice((1, 2)) + harness.random.choice((0, 3)))
        restart = PlannedFault(FAULTS["restart"])
        harness.inject_and_recover([restart], same_for(harness.slots()), same_for(harness.slots()))
        for skip in (0, 1):
            prefills = same_for(harness.slots(), RowPattern.PREFILL)
            harness.inject_and_recover([PlannedFault(fault, skip)], prefills, harness.mixed(harness.slots()))
        harness.expect_drafts(same_for(harness.slots()))

    runner.run(scenario, setups=runner.setups(few=True))
