"""A Hypothesis state machine that mixes rounds and faults, and the search for the shortest failure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from servecheck.conformance.client.faulty_worker import catalogue
from servecheck.conformance.client.faulty_worker.injection import InjectedFault, PlannedFault, Trigger
from servecheck.conformance.client.generated import SHAPES, RequestPlan, RoundPlan, RowPattern, same_for
from servecheck.conformance.client.harness import Harness, ScenarioConfig, ScenarioFailed
from servecheck.conformance.client.runner import SHORT_DEADLINE, ScenarioRunner
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.findings import Finding

SHRINK_SECONDS = 10.0
_PATTERNS, _MOSTLY_TRUE = st.sampled_from([RowPattern.GROW, *RowPattern]), st.sampled_from([True, True, True, False])
ROUND_PLANS = st.dictionaries(
    st.integers(0, 3), st.builds(RequestPlan, _PATTERNS, _MOSTLY_TRUE, st.booleans()), min_size=1
)
_INVALID = catalogue.INVALID | catalogue.WRONG_WINDOW_STATUS
_GROUPS = catalogue.LOSSES, catalogue.REFUSALS, _INVALID, catalogue.FAILED_OPENINGS
ANY_FAULT = st.one_of(*(st.sampled_from(list(group.values())) for group in _GROUPS))


class Action(NamedTuple):
    """One step of a conversation. It has its own seed, so that it stays the same when shrinking removes other steps."""

    perform: Callable[[Harness], object]
    seed: int

    def __call__(self, harness: Harness) -> None:
        harness.engine.random.seed(self.seed)
        self.perform(harness)


def _perform(actions: Sequence[Action], harness: Harness) -> None:
    for action in actions:
        action(harness)


def _round(batch: RoundPlan, planned: PlannedFault | None, harness: Harness) -> None:
    if planned and planned.fault.fits(harness.setup.scheme, harness.setup.sampled):
        harness.server.plan(catalogue.with_reconnect(planned))
    harness.run_rounds(batch, 1)


def _recover(harness: Harness) -> None:
    if (planned := harness.server.planned) and planned.fault.trigger is Trigger.STEP:
        harness.server.plan(())
    harness.recover(harness.play(same_for(list(harness.engine.requests) or [0])))


@dataclass
class Search:
    """The shortest failing conversation found so far, and the time limit for finding a shorter one."""

    runner: ScenarioRunner
    may_grant_less: bool
    """Whether the client works with a worker that grants fewer rows a STEP than it asked for."""
    findings: Sequence[Finding] = ()
    shortest: list[Action] = field(default_factory=list)
    config: ScenarioConfig | None = None
    ends_at: float = float("inf")

    @property
    def is_over(self) -> bool:
        """Whether the time for shrinking is up. Later conversations then do nothing, which makes Hypothesis stop."""
        return time.monotonic() > self.ends_at

    def confirm_failure(
        self, actions: list[Action], config: ScenarioConfig, harness: Harness, findings: Sequence[Finding]
    ) -> bool:
        """Return whether these actions reliably make the client fail, and keep them if they are the shortest so far."""
        findings = self.runner.confirmed(partial(_perform, actions), config, harness, findings)
        if findings and (not self.findings or len(actions) <= len(self.shortest)):
            self.findings, self.shortest, self.config = findings, actions, config
            self.ends_at = min(self.ends_at, time.monotonic() + SHRINK_SECONDS)
        return bool(findings)

    def prune(self) -> None:
        """Remove each action that the failure does not need. Hypothesis's own shrinking often leaves some."""
        self.ends_at = time.monotonic() + SHRINK_SECONDS
        for index in reversed(range(len(self.shortest) - 1)):
            if self.config and not self.is_over:
                actions = self.shortest[:index] + self.shortest[index + 1 :]
                harness, findings = self.runner.attempt(partial(_perform, actions), self.config)
                self.confirm_failure(actions, self.config, harness, findings)


class Conversation(RuleBasedStateMachine):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search, self.actions = search, list[Action]()
        self.harness: Harness | None = None

    @initialize(setup=st.integers(0, 3), profile=st.sampled_from(SHAPES), trip=st.sampled_from([3, 1, 2]))
    def start(self, setup: int, profile: Profile, trip: int) -> None:
        setups = self.search.runner.setups()
        self.config = ScenarioConfig(setups[setup % len(setups)], profile, SHORT_DEADLINE._replace(trip=trip), 0)
        if not self.search.is_over:
            self.harness = self.search.runner.adapter_session.harness(self.config)

    def perform(self, perform: Callable[[Harness], object], seed: int = 0) -> None:
        if not (harness := self.harness) or self.search.is_over:
            return
        self.actions.append(Action(perform, seed))
        try:
            self.actions[-1](harness)
        except ScenarioFailed as broken:
            self.harness = None  # confirming the failure starts a new client, so this conversation cannot go on
            if self.search.confirm_failure(self.actions, self.config, harness, broken.findings):
                raise

    @rule(batch=ROUND_PLANS, seed=st.integers(0, 999))
    def round(self, batch: RoundPlan, seed: int) -> None:
        self.perform(partial(_round, batch, None), seed)

    @rule(batch=ROUND_PLANS, seed=st.integers(0, 999), fault=ANY_FAULT, place=st.tuples(*[st.integers(0, 3)] * 2))
    def round_with_a_fault(self, batch: RoundPlan, seed: int, fault: InjectedFault, place: tuple[int, int]) -> None:
        self.perform(partial(_round, batch, PlannedFault(fault, 0, *place)), seed)

    @rule(windows=st.sampled_from([4, 2, 1]))
    def change_the_row_budget(self, windows: int) -> None:
        if self.search.may_grant_less:
            self.perform(lambda harness: harness.worker.grant(windows * harness.profile.window))

    @rule()
    def recover(self) -> None:
        self.perform(_recover)
