"""Each mischief of the worker, in each kind of round."""

from collections.abc import Iterator
from functools import partial

from servecheck.conformance.cases import not_applicable, rule
from servecheck.conformance.client.director import HURRIED, RELAXED, Director
from servecheck.conformance.client.faulty_worker import catalogue
from servecheck.conformance.client.faulty_worker.catalogue import MISCHIEFS, named
from servecheck.conformance.client.faulty_worker.turn import Cue, Mischief
from servecheck.conformance.client.generated import Batch, Kind, Move, alike, deck, mixed
from servecheck.conformance.client.judge import INVALID_REPLY, TRUE_DRAFT, WINDOW
from servecheck.conformance.client.stage import HANG_UP, RECOVERS, Stage
from servecheck.conformance.client.target import DEADLINE, SURVIVES
from servecheck.conformance.dspk.judge.client import RESYNC
from servecheck.conformance.dspk.judge.request import HANDSHAKE, RESERVED_ZERO, WELL_FORMED
from servecheck.conformance.dspk.scenarios.variants import each

FOR_ANY_MISCHIEF = Move(Kind.SHORT, draw=False), Move(Kind.SHORT), Move(draft=False), Move(Kind.HEIR)
"""A batch that has whatever a mischief may need: a greedy draft, a draw, no draft, and an anchor below W."""
AIMS = (0, 0), (-1, -1), (1, 2), (0, -1), (-1, 0), (2, 1), (-2, -2)
"""Entries, and positions in them."""
ONE_OF_EACH_KIND = "cut", "evicted", "restart-slowly", "internal", "step-id", "entries-internal", "forget-all"


def in_each_kind_of_round(director: Director, mischief: Mischief) -> None:
    """In a mixed batch in each setup; on full windows and on a rebuild in each mode; and in each kind of round."""
    setups, kinds = director.setups(mischief.needs), director.random.sample(list(Kind)[1:], len(Kind) - 1)
    strikes = 0

    def rounds(stage: Stage, slots: list[int]) -> Iterator[tuple[int, Batch]]:
        place = setups.index(stage.setup)
        if place in (0, 3):
            yield 1, alike(slots)
        yield 1, dict(zip(stage.slots(), stage.random.sample(FOR_ANY_MISCHIEF, 4), strict=True))
        for number, kind in enumerate(kinds[place :: len(setups)]):
            yield 1 + (number == 0 and (place in (1, 2) or len(setups) == 1)), alike(stage.slots(1 + number % 3), kind)

    def scene(stage: Stage) -> None:
        nonlocal strikes
        stage.warm_up(slots := stage.slots(3))
        aims = deck(stage.random, AIMS)
        for number, (times, during) in enumerate(rounds(stage, slots)):
            if number > 1 and not stage.server.done[mischief.name]:
                break
            cues = [Cue(mischief, 0, *next(aims)) for _ in range(times)]
            after = mixed(stage.random, [*during, *stage.slots(number % 2)])
            stage.strike(cues, during, after | {next(iter(during)): Move(draw=False)})
        if mischief.name not in catalogue.INVALID:  # it may have harmed a slot that was idle
            stage.insist({slot: Move(draw=False) for slot in stage.engine.requests})
        strikes += stage.server.done[mischief.name]

    director.play(scene, RELAXED, setups)
    if not strikes:
        not_applicable("the client asks for nothing that this fault could spoil")


def once(director: Director, mischief: Mischief) -> None:
    """For a mischief that costs a deadline each time."""

    def scene(stage: Stage) -> None:
        stage.warm_up(slots := stage.slots(3))
        stage.strike([Cue(mischief)], mixed(stage.random, slots[:2]) | alike(slots[2:]), alike(slots[1:]))
        stage.recover(stage.play(alike(stage.slots())))

    director.play(scene, HURRIED, director.setups(mischief.needs))


@rule(RESYNC, WINDOW, RECOVERS, SURVIVES, "dspk.client.hello-first", "dspk.client.seq", "dspk.client.no-repeat")
@each("mischief", catalogue.LOSSES)
def test_loss(director: Director, mischief: Mischief) -> None:
    in_each_kind_of_round(director, mischief)


@rule(RESYNC, TRUE_DRAFT, RECOVERS, "dspk.client.new-session-after-stale", "dspk.client.generation")
@each("mischief", catalogue.REFUSALS)
def test_refusal(director: Director, mischief: Mischief) -> None:
    in_each_kind_of_round(director, mischief)


@rule(INVALID_REPLY, SURVIVES, RECOVERS)
@each("mischief", catalogue.INVALID)
def test_invalid_reply(director: Director, mischief: Mischief) -> None:
    in_each_kind_of_round(director, mischief)


@rule(TRUE_DRAFT, RECOVERS)
@each("mischief", catalogue.DOUBTFUL)
def test_doubtful_reply(director: Director, mischief: Mischief) -> None:
    once(director, mischief)


@rule(SURVIVES, TRUE_DRAFT, DEADLINE)
@each("mischief", catalogue.NOISE)
def test_noise(director: Director, mischief: Mischief) -> None:
    once(director, mischief)


@rule(DEADLINE, HANG_UP, "dspk.client.one-outstanding", RESYNC)
@each("mischief", catalogue.STALLS)
def test_stall(director: Director, mischief: Mischief) -> None:
    once(director, mischief)


@rule(HANDSHAKE, RECOVERS)
@each("mischief", catalogue.FAILED_OPENINGS | catalogue.STALLED_OPENINGS)
def test_failed_opening(director: Director, mischief: Mischief) -> None:
    """Of the first connection, and of a later one."""

    def scene(stage: Stage) -> None:
        first, later = (stage.setup.sampled, not stage.setup.sampled) if mischief.stalls else (True, True)
        stage.server.plan([Cue(mischief)] * (first or len(setups) == 1))
        stage.warm_up(slots := stage.slots(2))
        if later or len(setups) == 1:
            stage.strike([Cue(mischief)], mixed(stage.random, slots), mixed(stage.random, slots))

    director.play(scene, HURRIED if mischief.stalls else RELAXED, setups := director.setups(mischief.needs))


@rule(HANDSHAKE, WELL_FORMED)
@each("mischief", catalogue.STRANGERS)
def test_another_worker(director: Director, mischief: Mischief) -> None:
    """A client may stop for good here, so no recovery is asked for."""

    def scene(stage: Stage, warm: bool) -> None:
        if warm:
            stage.warm_up([0])
        stage.server.plan([Cue(MISCHIEFS["restart"])] * warm + [Cue(mischief)])
        stage.until(lambda _: not stage.server.cue, alike([0]), "a HELLO")
        stage.linger(alike([0]), 2)

    for warm in (False, True):
        director.play(partial(scene, warm=warm), setups=director.setups(few=True))


@rule(WINDOW, RESYNC)
@each("mischief", named(*ONE_OF_EACH_KIND, "silence"))
def test_rows_around(director: Director, mischief: Mischief) -> None:
    """Each kind of round during the fault, and each kind after it. None leaves a request out of a round."""
    moves = [*(Move(kind, draw=False) for kind in Kind), Move(draft=False), Move(Kind.HEIR, False), None]
    pairs = [(during, after) for during in moves for after in moves]
    if mischief.name not in ("cut", "entries-internal", "forget-all"):  # only these get every pair
        pairs = [pair for pair in pairs if moves[0] in pair]
    director.random.shuffle(pairs)
    setups = director.setups()

    def scene(stage: Stage) -> None:
        stage.warm_up(stage.slots(stage.profile.max_slots))
        mine = pairs[setups.index(stage.setup) :: len(setups)]
        for start in range(0, len(mine), 4):
            chosen = list(zip(stage.slots(), mine[start:], strict=False))
            during, after = ({slot: move for slot, pair in chosen if (move := pair[at])} for at in (0, 1))
            stage.strike([Cue(mischief)], during or alike([0]), after or alike([0]))
            stage.insist({slot: Move(draw=False) for slot, _ in chosen})

    director.play(scene, HURRIED if mischief.stalls else RELAXED)


@rule(WINDOW, RESYNC)
@each("mischief", named("cut", "entries-internal"))
def test_rows_while_the_breaker_is_open(director: Director, mischief: Mischief) -> None:
    def scene(stage: Stage) -> None:
        stage.warm_up(slots := stage.slots())
        kinds = deck(stage.random, list(Kind))
        for _ in range(5):
            stage.server.plan([Cue(mischief)])
            stage.play(alike(slots[:3]))
            stage.server.plan(())
            stage.play({slot: Move(next(kinds), stage.random.random() < 0.7) for slot in slots})
            stage.recover(stage.play(alike(slots)))

    director.play(scene, RELAXED._replace(trip=1))


@rule(WELL_FORMED, WINDOW, RESYNC, RECOVERS, RESERVED_ZERO)
@each("mischief", named(*ONE_OF_EACH_KIND, "entry-stale-generation"))
def test_rebuild_within_a_row_budget(director: Director, mischief: Mischief) -> None:
    """The rebuilds need several STEPs, and the fault hits a later one too. The budget shrinks with a new HELLO."""

    def scene(stage: Stage) -> None:
        stage.warm_up(stage.slots())
        stage.worker.grant(stage.profile.window * stage.random.choice((1, 2)) + stage.random.choice((0, 3)))
        stage.strike([Cue(MISCHIEFS["restart"])], alike(stage.slots()), alike(stage.slots()))
        for skip in (0, 1):
            stage.strike([Cue(mischief, skip)], alike(stage.slots(), Kind.PREFILL), mixed(stage.random, stage.slots()))
        stage.insist(alike(stage.slots()))

    director.play(scene, setups=director.setups(few=True))
