"""A worker that does nothing wrong."""

import itertools

from servecheck.conformance.cases import rule
from servecheck.conformance.client.director import Director
from servecheck.conformance.client.faulty_worker.catalogue import HARMLESS
from servecheck.conformance.client.faulty_worker.turn import Cue, Mischief
from servecheck.conformance.client.generated import ODD_SHAPES, Kind, Move, alike, mixed
from servecheck.conformance.client.judge import SEED, TRUE_DRAFT, WINDOW
from servecheck.conformance.client.stage import RECOVERS, Stage
from servecheck.conformance.client.target import Policy
from servecheck.conformance.dspk.judge.request import RESERVED_ZERO, WELL_FORMED
from servecheck.conformance.dspk.scenarios.variants import each
from servecheck.reference.dspk.profile import Profile

KINDS = {kind.name.lower(): kind for kind in Kind}


@rule(RECOVERS, TRUE_DRAFT, WELL_FORMED, RESERVED_ZERO, "dspk.client.session", "dspk.client.hello-first")
def test_first_drafts(director: Director) -> None:
    def scene(stage: Stage) -> None:
        stage.warm_up([0])
        stage.insist(alike([0]))

    director.play(scene)


@rule(WINDOW, TRUE_DRAFT, RECOVERS)
@each("kind", KINDS)
def test_rows(director: Director, kind: Kind) -> None:
    """This kind of round after each other kind, with a draft wanted in both, or only in one."""

    def scene(stage: Stage) -> None:
        stage.warm_up(slots := stage.slots())
        stage.insist(alike(slots[:1], kind), exactly=True)
        earlier = [Move(each, draft, draw=False) for each in Kind for draft in (True, False)]
        stage.random.shuffle(earlier)
        for start in range(0, len(earlier), len(slots)):
            stage.insist(dict(zip(slots, earlier[start:], strict=False)))
            stage.insist(alike(stage.random.sample(slots, len(slots)), kind), exactly=True)
        stage.insist(alike(slots))

    director.play(scene)


@rule(SEED, TRUE_DRAFT)
def test_draws_and_greedy_drafts_in_any_order(director: Director) -> None:
    def scene(stage: Stage) -> None:
        stage.worker.grant(2 * stage.profile.window + 2)  # so that the first round takes two STEPs
        stage.warm_up(slots := stage.slots(3))
        for moves in itertools.product((Move(), Move(draw=False), Move(draft=False)), repeat=len(slots)):
            stage.insist(dict(zip(stage.random.sample(slots, len(slots)), moves, strict=True)))

    director.play(scene, setups=director.setups("sampled"))


@rule(WINDOW, RECOVERS)
def test_rounds_that_want_no_draft(director: Director) -> None:
    def scene(stage: Stage) -> None:
        slots = stage.slots(2)
        for count in (2, 1, stage.policy.trip + 1, stage.profile.window + 1):
            for _ in range(count):
                stage.play(alike(slots, draft=False))
            stage.insist(alike(slots))

    director.play(scene)


@rule(WELL_FORMED, WINDOW, RECOVERS)
@each("windows,extra", {"w": (1, 0), "w-plus-1": (1, 1), "2w": (2, 0), "3w-minus-1": (3, -1)})
def test_row_budget(director: Director, windows: int, extra: int) -> None:
    """The worker grants fewer rows a STEP than the client asked for. Drafts may then come in later rounds."""

    def scene(stage: Stage) -> None:
        stage.worker.grant(windows * stage.profile.window + extra)
        stage.warm_up(stage.slots())
        for kind in (Kind.PREFILL, Kind.NEW):
            stage.play(alike(stage.slots(), kind))
            stage.recover(stage.play(mixed(stage.random, stage.slots())))
            stage.recover(stage.play(alike(stage.slots())))

    director.play(scene)


@rule(WELL_FORMED, WINDOW, TRUE_DRAFT)
@each("profile", ODD_SHAPES)
def test_shape(director: Director, profile: Profile) -> None:
    def scene(stage: Stage) -> None:
        stage.warm_up(stage.slots(profile.max_slots))
        for _ in range(3):
            stage.recover(stage.play(mixed(stage.random, stage.slots(8))))

    director.play(scene, profile=profile, setups=director.setups(few=True))


@rule(RECOVERS, TRUE_DRAFT)
@each("mischief", HARMLESS)
def test_unusual_but_valid(director: Director, mischief: Mischief) -> None:
    def scene(stage: Stage) -> None:
        stage.server.plan(itertools.repeat(Cue(mischief)))
        stage.insist(alike(slots := stage.slots(1 if mischief.stalls else 3), Kind.SHORT))
        stage.insist(alike(slots, Kind.PREFILL))

    director.play(scene, Policy(deadline_ms=250 if mischief.stalls else 1000), director.setups(mischief.needs))


@rule("dspk.client.seq", "dspk.client.generation", "dspk.client.no-repeat", WINDOW)
def test_long_session(director: Director) -> None:
    """More STEPs, and more requests in one slot, than a byte can count; beside a request that lasts."""

    def scene(stage: Stage) -> None:
        stage.warm_up(slots := stage.slots(3))
        for number in range(270):
            stage.insist({slots[0]: Move(Kind.HEIR, False), slots[1]: Move(draw=number % 8 == 0)})
        stage.insist(alike(slots))

    director.play(scene, setups=director.any_setup())
