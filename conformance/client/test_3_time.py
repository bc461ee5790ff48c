"""The deadline of a whole round, long outages, and the three SHOULDs."""

import itertools
import time

from servecheck.conformance.cases import rule
from servecheck.conformance.client.director import HURRIED, RELAXED, Director
from servecheck.conformance.client.faulty_worker.catalogue import FATALITIES, MISCHIEFS, SLUGGISH, named, provoked
from servecheck.conformance.client.faulty_worker.turn import Cue, Mischief
from servecheck.conformance.client.generated import DEPLOYED_SHAPE, Kind, Move, alike, mixed
from servecheck.conformance.client.judge import Round
from servecheck.conformance.client.stage import RECOVERS, Stage
from servecheck.conformance.client.target import DEADLINE, Policy
from servecheck.conformance.dspk.scenarios.variants import each
from servecheck.reference.dspk.messages import NEED_DRAFT
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted

BACKOFF, BREAKER = "dspk.client.backoff", "dspk.client.breaker"
ABOVE_THE_GRACE = Policy(deadline_ms=300)
"""With it, a client that takes its deadline twice is late."""
FAILURES = named("cut", "internal", "no-session", "step-id", "entries-internal", "drafts-internal", "silence")
OPENINGS = named("connection-cut", "handshake-refused", "hello-internal", "hello-seq", "hello-cut")


@rule(DEADLINE)
def test_one_deadline_for_opening_and_step(director: Director) -> None:
    """Each answer comes in time for a deadline of its own, but the STEP's never does."""

    def scene(stage: Stage) -> None:
        opening = "handshake-sluggish" if stage.setup == ("ofl", "sampled") else "hello-sluggish"
        stage.server.plan([Cue(SLUGGISH[opening]), Cue(MISCHIEFS["silence"])])
        stage.warm_up([0])

    director.play(scene, ABOVE_THE_GRACE, director.setups(few=True))


@rule(DEADLINE)
def test_one_deadline_for_all_steps(director: Director) -> None:
    def scene(stage: Stage) -> None:
        stage.worker.grant(stage.profile.window)
        stage.warm_up(slots := stage.slots())
        stage.server.plan(itertools.repeat(Cue(SLUGGISH["sluggish"])))
        stage.play(alike(slots, Kind.PREFILL))

    director.play(scene, Policy(deadline_ms=150), director.any_setup())


@rule(DEADLINE)
@each("first", {"late-start": ["late-start"], "retry": ["sluggish-refusal", "silence"]})
def test_one_deadline_for(director: Director, first: list[str]) -> None:
    """A reply that starts late and never ends; a late refusal, and silence for a new STEP within the round."""

    def scene(stage: Stage) -> None:
        stage.warm_up([0])
        stage.server.plan(Cue(MISCHIEFS[name]) for name in first)
        stage.play(alike([0]))

    director.play(scene, ABOVE_THE_GRACE, director.setups(few=True))


@rule(DEADLINE)
def test_stall_in_a_round_that_wants_no_draft(director: Director) -> None:
    def scene(stage: Stage) -> None:
        stage.warm_up(slots := stage.slots(2))
        stage.strike([Cue(MISCHIEFS["silence"])], alike(slots, draft=False), alike(slots))

    director.play(scene, HURRIED, director.setups(few=True))


@rule(DEADLINE)
def test_worker_that_stops_reading(director: Director) -> None:
    """More rows than the sockets can hold, so that it is the write that waits."""

    def scene(stage: Stage) -> None:
        stage.server.plan([Cue(MISCHIEFS["hello-then-deaf"])])
        if stage.play(alike([0, 1], Kind.NEW)).seconds < stage.policy.deadline_ms / 2000:
            stage.linger(alike([0, 1]), 2)

    director.play(scene, ABOVE_THE_GRACE, director.any_setup(), DEPLOYED_SHAPE)


@rule(DEADLINE, RECOVERS)
@each("jammed", {"refused": False, "unanswered": True})
def test_connections_are(director: Director, jammed: bool) -> None:
    """At the start, and again later."""

    def scene(stage: Stage) -> None:
        for _ in range(2):
            if jammed:
                stage.server.jam(0.8)
            else:
                stage.server.go_down()
            stage.worker.restart()
            for _ in range(2 if jammed else 6):
                stage.linger(mixed(stage.random, stage.slots(3)), 1)
            stage.server.come_up()
            stage.recover(stage.play(alike(stage.slots())))

    director.play(scene, HURRIED, director.setups(few=jammed))


@rule(RECOVERS)
@each("mischief", named("connection-reset", "hello-capacity", "cut", "internal", "entries-internal", "step-id"))
def test_long_outage(director: Director, mischief: Mischief) -> None:
    """The waits may not grow past the longest backoff, and no count of failures is the last."""

    def scene(stage: Stage) -> None:
        stage.warm_up([0])
        stage.server.plan(provoked(Cue(mischief)) + [Cue(mischief)] * 21)
        stage.recover(stage.play({0: Move(draw=False)}))

    director.play(scene, RELAXED._replace(cooldown=1), director.any_setup())


@rule(RECOVERS)
def test_cooldown_ends(director: Director) -> None:
    def scene(stage: Stage) -> None:
        stage.warm_up([0])
        stage.server.plan(itertools.repeat(Cue(MISCHIEFS["entries-internal"])))
        for _ in range(2 * stage.policy.trip):  # probes fail too, which may not lengthen it
            stage.until(lambda played: played.steps, alike([0]), "a STEP")
        stage.server.plan(())
        stage.until(lambda played: played.drafted, alike([0]), "a draft after the cooldown", idle=True)

    director.play(scene, RELAXED._replace(trip=2, cooldown=5), director.any_setup())


@rule(DEADLINE)
def test_backoff_is_not_slept_in_a_round(director: Director) -> None:
    def scene(stage: Stage) -> None:
        stage.server.go_down()
        stage.linger(alike([0]), 3)

    director.play(scene, HURRIED._replace(backoff_ms=600, backoff_max_ms=600), director.setups(few=True))


@rule("dspk.client.fatal")
@each("mischief", FATALITIES)
def test_fatal(director: Director, mischief: Mischief) -> None:
    def scene(stage: Stage) -> None:
        if later := stage.random.random() < 0.5:
            stage.warm_up([0])
        stage.server.plan(provoked(Cue(mischief)) if later else [Cue(mischief)])
        stage.until(lambda _: not stage.server.cue, alike([0]), "a request")
        stage.linger(alike([0]), stage.policy.cooldown + 3)

    director.play(scene)


@rule(BACKOFF)
@each("mischief", OPENINGS)
def test_backoff(director: Director, mischief: Mischief) -> None:
    """A wait may be a quarter of the backoff on average, and a few attempts are free, so jitter passes."""

    def scene(stage: Stage) -> None:
        began = time.monotonic()
        stage.server.plan(itertools.repeat(Cue(mischief)))
        stage.until(lambda _: stage.server.done, alike([0]), "a first attempt to connect")
        stage.linger(alike([0]), 16, pause=0.001)
        seconds, attempts = time.monotonic() - began, stage.server.done.total()
        if attempts > 4 + 4 * seconds / (stage.policy.backoff_ms / 1000):
            expected = f"waits of about {stage.policy.backoff_ms} ms"
            stage.fail(Finding(BACKOFF, expected, f"{attempts} attempts in {seconds * 1000:.0f} ms"))

    policy = HURRIED._replace(backoff_ms=1000, backoff_max_ms=2000, trip=1000)
    director.play(scene, policy, director.setups(mischief.needs, few=True))


def _asks_for_a_draft(played: Round) -> bool:
    return any(entry.req_flags & NEED_DRAFT for each in played.steps if each.step for entry in each.step.entries)


@rule(BREAKER)
@each("mischief", FAILURES)
def test_breaker_opens(director: Director, mischief: Mischief) -> None:
    """Rounds that want no draft come between the failures, and after the cooldown. The first probe fails too."""
    wanting, idle = {0: Move(), 1: Move(draft=False)}, alike([0], draft=False)

    def fail_a_round(stage: Stage) -> None:
        stage.server.plan(itertools.repeat(Cue(mischief)))
        stage.until(lambda played: played.steps, wanting, "a STEP")
        stage.server.plan(())

    def scene(stage: Stage) -> None:
        trip, cooldown = stage.policy.trip, stage.policy.cooldown
        stage.warm_up([0, 1])
        for _ in range(trip - 1):
            fail_a_round(stage)
            stage.linger(idle, 2)
        for _ in range(2):
            fail_a_round(stage)
            for number in range(1, cooldown + 1):
                if stage.linger(wanting, 1).steps:
                    expected = f"no STEP for {cooldown} rounds after {counted(trip, 'failure')} or a failed probe"
                    stage.fail(Finding(BREAKER, expected, f"one in round {number} of them"))
            for _ in range(2):
                if (played := stage.linger(idle, 1)).steps and not _asks_for_a_draft(played):
                    stage.fail(Finding(BREAKER, "a probe that asks for a draft", "a STEP that asks for none"))
        stage.insist(wanting)

    setups = director.any_setup() if mischief.stalls else director.setups(few=True)
    for setup, (trip, cooldown) in zip(setups, ((2, 5), (4, 3)), strict=False):
        policy = (HURRIED if mischief.stalls else RELAXED)._replace(trip=trip, cooldown=cooldown)
        director.play(scene, policy, [setup])


@rule(BREAKER)
def test_breaker_stays_closed(director: Director) -> None:
    """One failure too few, a draft, and so on. Rounds in which nothing can be sent do not count."""

    def scene(stage: Stage) -> None:
        stage.warm_up([0])
        for name in ("internal", "entries-internal", "cut"):
            stage.server.plan([Cue(MISCHIEFS[name])] * (stage.policy.trip - 1))
            expected = f"a draft, as only {stage.policy.trip - 1} STEPs in a row have failed"
            stage.until(lambda played: played.drafted and not stage.server.cue, alike([0]), expected, rule=BREAKER)
            for _ in range(stage.policy.trip):
                stage.play(alike([0], draft=False))

    director.play(scene, RELAXED._replace(trip=4, cooldown=1000), director.setups(few=True))
