"""A Hypothesis state machine that mixes rounds and faults, and the search for the shortest failure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from servecheck.conformance.client.director import HURRIED, Casting, Director
from servecheck.conformance.client.faulty_worker import catalogue
from servecheck.conformance.client.faulty_worker.turn import Cue, Mischief, Occasion
from servecheck.conformance.client.generated import SHAPES, Batch, Kind, Move, alike
from servecheck.conformance.client.stage import Broken, Stage
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.findings import Finding

SHRINK_SECONDS = 10.0
BATCHES = st.dictionaries(
    st.integers(0, 3),
    st.builds(Move, st.sampled_from([Kind.GROW, *Kind]), st.sampled_from([True, True, True, False]), st.booleans()),
    min_size=1,
)
_GROUPS = catalogue.LOSSES, catalogue.REFUSALS, catalogue.INVALID, catalogue.FAILED_OPENINGS
MISCHIEFS = st.one_of(*(st.sampled_from(list(group.values())) for group in _GROUPS))


class Action(NamedTuple):
    """It has a seed of its own, so that its round keeps its shape when others are dropped."""

    act: Callable[[Stage], object]
    seed: int

    def __call__(self, stage: Stage) -> None:
        stage.engine.random.seed(self.seed)
        self.act(stage)


def _perform(actions: Sequence[Action], stage: Stage) -> None:
    for action in actions:
        action(stage)


def _round(batch: Batch, cue: Cue | None, stage: Stage) -> None:
    if cue and cue.mischief.fits(stage.setup.scheme, stage.setup.sampled):
        stage.server.plan(catalogue.provoked(cue))
    stage.linger(batch, 1)


def _recover(stage: Stage) -> None:
    if (cue := stage.server.cue) and cue.mischief.occasion is Occasion.STEP:
        stage.server.plan(())
    stage.recover(stage.play(alike(list(stage.engine.requests) or [0])))


@dataclass
class Search:
    """What outlives one conversation: the shortest failure so far."""

    director: Director
    findings: Sequence[Finding] = ()
    shortest: list[Action] = field(default_factory=list)
    casting: Casting | None = None
    ends_at: float = float("inf")

    @property
    def is_over(self) -> bool:
        """Shrinking is cut short by making every later conversation empty."""
        return time.monotonic() > self.ends_at

    def weigh(self, actions: list[Action], casting: Casting, stage: Stage, findings: Sequence[Finding]) -> bool:
        """Whether these actions make the client fail."""
        findings = self.director.confirmed(partial(_perform, actions), casting, stage, findings)
        if findings and (not self.findings or len(actions) <= len(self.shortest)):
            self.findings, self.shortest, self.casting = findings, actions, casting
            self.ends_at = min(self.ends_at, time.monotonic() + SHRINK_SECONDS)
        return bool(findings)

    def prune(self) -> None:
        """Drop each action that the failure does not need, which Hypothesis often keeps."""
        self.ends_at = time.monotonic() + SHRINK_SECONDS
        for index in reversed(range(len(self.shortest) - 1)):
            if self.casting and not self.is_over:
                actions = self.shortest[:index] + self.shortest[index + 1 :]
                self.weigh(actions, self.casting, *self.director.attempt(partial(_perform, actions), self.casting))


class Conversation(RuleBasedStateMachine):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search, self.actions = search, list[Action]()
        self.stage: Stage | None = None

    @initialize(setup=st.integers(0, 3), profile=st.sampled_from(SHAPES), trip=st.sampled_from([3, 1, 2]))
    def start(self, setup: int, profile: Profile, trip: int) -> None:
        setups = self.search.director.setups()
        self.casting = Casting(setups[setup % len(setups)], profile, HURRIED._replace(trip=trip), 0)
        if not self.search.is_over:
            self.stage = self.search.director.theatre.stage(self.casting)

    def act(self, act: Callable[[Stage], object], seed: int = 0) -> None:
        if not (stage := self.stage) or self.search.is_over:
            return
        self.actions.append(Action(act, seed))
        try:
            self.actions[-1](stage)
        except Broken as broken:
            self.stage = None  # a replay takes its client away
            if self.search.weigh(self.actions, self.casting, stage, broken.findings):
                raise

    @rule(batch=BATCHES, seed=st.integers(0, 999))
    def round(self, batch: Batch, seed: int) -> None:
        self.act(partial(_round, batch, None), seed)

    @rule(batch=BATCHES, seed=st.integers(0, 999), mischief=MISCHIEFS, aim=st.tuples(*[st.integers(0, 3)] * 2))
    def round_with_a_fault(self, batch: Batch, seed: int, mischief: Mischief, aim: tuple[int, int]) -> None:
        self.act(partial(_round, batch, Cue(mischief, 0, *aim)), seed)

    @rule(windows=st.sampled_from([4, 2, 1]))
    def change_the_row_budget(self, windows: int) -> None:
        self.act(lambda stage: stage.worker.grant(windows * stage.profile.window))

    @rule()
    def recover(self) -> None:
        self.act(_recover)
