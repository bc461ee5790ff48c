"""Plays a case's scenes, and tells a client's fault from a busy machine's."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from servecheck.conformance.cases import Case, Violation, not_applicable, undecided
from servecheck.conformance.client.generated import SHAPES
from servecheck.conformance.client.stage import HANG_UP, RECOVERS, Broken, Stage
from servecheck.conformance.client.target import DEADLINE, SURVIVES, ClientAdapter, Policy, Setup
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.findings import Finding

Scene: TypeAlias = Callable[[Stage], object]
RELAXED, HURRIED = Policy(), Policy(deadline_ms=50)
SIGHTINGS, LATE_SIGHTINGS = 3, 5
"""In so many plays in a row a finding has to come, if timing could have caused it; and a late round."""
REPLAY_PATIENCE = 4
"""How many times longer the deadline is in a replay, unless the finding is a late round."""
_MOST_PLAYS = 10
_TIMED = {DEADLINE, HANG_UP, RECOVERS, "dspk.client.backoff", "dspk.client.breaker", "dspk.client.fatal"}


@dataclass(frozen=True)
class Casting:
    """All that a play of a scene depends on."""

    setup: Setup
    profile: Profile
    policy: Policy
    seed: int


class Theatre:
    """What outlives a case: the adapter, and the last stage."""

    def __init__(self, adapter: ClientAdapter) -> None:
        self.adapter, self.saw_a_draft = adapter, False
        self._stages: list[Stage] = []

    def stage(self, casting: Casting) -> Stage:
        # The last client may go on dialling until `start` drops it, so its port is kept until then.
        self._clear(self._stages[:-1])
        self._stages.append(Stage(self.adapter, casting.setup, casting.profile, casting.policy, casting.seed))
        return self._stages[-1]

    def close(self) -> None:
        try:
            self.adapter.close()
        finally:
            self._clear(self._stages[:])

    def _clear(self, stages: list[Stage]) -> None:
        for stage in stages:
            stage.server.close()
            self._stages.remove(stage)


class Director:
    def __init__(self, theatre: Theatre, case: Case, effort: int) -> None:
        self.theatre, self.case, self.effort, self.random = theatre, case, effort, case.random()
        if not theatre.saw_a_draft:
            case.rests_on(RECOVERS, SURVIVES, DEADLINE)

    def setups(self, needs: str = "", *, few: bool = False) -> list[Setup]:
        """Those with this transport or mode. `few` takes each transport and each mode once, in either pairing."""
        fitting = [setup for setup in self.theatre.adapter.setups if needs in ("", *setup)]
        if not fitting:
            not_applicable(f"the adapter does not declare {needs}")
        return self.random.choice((fitting[::3], fitting[1:3])) if few and len(fitting) == 4 else fitting

    def any_setup(self) -> list[Setup]:
        return [self.random.choice(self.setups())]

    def play(
        self, scene: Scene, policy: Policy = RELAXED, setups: Sequence[Setup] = (), profile: Profile | None = None
    ) -> None:
        """Play it on each setup, by default all, and end the case if the client breaks a rule."""
        turn = self.random.randrange(len(SHAPES))
        for repeat in range(self.effort):
            for index, setup in enumerate(setups or self.setups()):
                shape = profile or SHAPES[(turn + repeat + index + index // 2) % len(SHAPES)]
                casting = Casting(setup, shape, policy, self.random.getrandbits(32))
                self.report(self.confirmed(scene, casting, *self.attempt(scene, casting)))

    def attempt(self, scene: Scene, casting: Casting) -> tuple[Stage, Sequence[Finding]]:
        stage = self.theatre.stage(casting)
        try:
            scene(stage)
        except Broken as broken:
            return stage, broken.findings
        finally:
            self.theatre.saw_a_draft |= bool(stage.drafts)
        return stage, ()

    def confirmed(self, scene: Scene, casting: Casting, stage: Stage, findings: Sequence[Finding]) -> Sequence[Finding]:
        """The findings that are beyond doubt, or that keep coming when the scene is played again."""
        sightings: Counter[str] = Counter()
        for _ in range(_MOST_PLAYS):
            sightings = Counter({finding.rule: sightings[finding.rule] + 1 for finding in findings})
            if not findings or not stage.rounds[-1].items:  # a crash or a hang needs no second look
                return findings
            if sure := [each for each in findings if self._is_sure(each.rule, stage, sightings[each.rule])]:
                return sure
            patience = 1 if set(sightings) == {DEADLINE} else REPLAY_PATIENCE
            time.sleep(0.1 * sightings[DEADLINE])  # for a burst of load to pass
            policy = casting.policy._replace(deadline_ms=casting.policy.deadline_ms * patience)
            stage, findings = self.attempt(scene, replace(casting, policy=policy))
        if findings:
            undecided("each play of a scene ended in another finding that a busy machine can cause")
        return ()

    def report(self, findings: Sequence[Finding]) -> None:
        self.case.in_passing |= {finding.rule for finding in findings}.difference(self.case.rules)
        for finding in findings:
            self.case.note(finding)
        if findings:
            raise Violation(findings[0])

    def _is_sure(self, rule: str, stage: Stage, sightings: int) -> bool:
        already_fails = rule not in self.case.rules and self.case.broken.get(rule, False)
        recurs = sightings >= (LATE_SIGHTINGS if rule == DEADLINE else SIGHTINGS)
        return already_fails or recurs or not (rule in _TIMED or stage.ran_out_of_time)
