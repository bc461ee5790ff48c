"""Runs a case's scenarios, and repeats those whose failure may be due to a busy machine."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from servecheck.conformance.cases import Case, Violation, not_applicable, undecided
from servecheck.conformance.client.generated import SHAPES
from servecheck.conformance.client.harness import HANG_UP, RECOVERS, Harness, ScenarioConfig, ScenarioFailed
from servecheck.conformance.client.target import DEADLINE, SURVIVES, ClientAdapter, ClientSettings, Setup
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.findings import Finding

Scenario: TypeAlias = Callable[[Harness], object]
LONG_DEADLINE, SHORT_DEADLINE = ClientSettings(), ClientSettings(deadline_ms=50)
RUNS_TO_CONFIRM, RUNS_TO_CONFIRM_LATENESS = 3, 5
"""A timing-sensitive failure is reported only if it recurs in 3 consecutive runs (5 for a missed deadline)."""
RERUN_DEADLINE_FACTOR = 4
"""When a scenario is repeated, its deadline is this many times longer, unless the failure was a missed deadline."""
_MAX_RUNS = 10
_REFUSES_SMALLER_GRANT = "the client sends no STEP to a worker that grants fewer rows than it asked for"
_TIMING_RULES = {DEADLINE, HANG_UP, RECOVERS, "dspk.client.backoff", "dspk.client.breaker", "dspk.client.fatal"}


class AdapterSession:
    """What all cases share: the adapter's process, and the harnesses whose ports are still open."""

    def __init__(self, adapter: ClientAdapter) -> None:
        self.adapter, self.saw_a_draft = adapter, False
        self.accepts_smaller_grant: bool | None = None
        self._harnesses: deque[Harness] = deque()

    def harness(self, config: ScenarioConfig) -> Harness:
        # The previous client may keep reconnecting until the next `start`, so its harness keeps its port until then.
        if len(self._harnesses) > 1:
            self._harnesses.popleft().server.close()
        self._harnesses.append(Harness(self.adapter, config))
        return self._harnesses[-1]

    def close(self) -> None:
        for harness in self._harnesses:
            harness.server.close()
        self.adapter.close()


class ScenarioRunner:
    """Runs the scenarios of one case. `effort` is how many times each is run on each setup."""

    def __init__(self, adapter_session: AdapterSession, case: Case, effort: int) -> None:
        self.adapter_session, self.case, self.effort, self.random = adapter_session, case, effort, case.random()
        if not adapter_session.saw_a_draft:
            case.rests_on(RECOVERS, SURVIVES, DEADLINE)

    def setups(self, needs: str = "", *, few: bool = False) -> list[Setup]:
        """The transport and mode pairs that the adapter supports, limited to the transport or mode `needs`.

        With `few`, two of the four pairs are chosen, so that each transport and each mode appears once.
        """
        fitting = [setup for setup in self.adapter_session.adapter.setups if needs in ("", *setup)]
        if not fitting:
            not_applicable(f"the adapter does not declare {needs}")
        return self.random.choice((fitting[::3], fitting[1:3])) if few and len(fitting) == 4 else fitting

    def any_setup(self) -> list[Setup]:
        return [self.random.choice(self.setups())]

    def accepts_smaller_grant(self) -> bool:
        """Whether the client goes on when a HELLO gets fewer rows a STEP than it asked for. Tried once for each run."""

        def scenario(harness: Harness) -> None:
            harness.worker.grant(harness.profile.max_rows_per_step - 1)
            harness.warm_up([0])

        if self.adapter_session.accepts_smaller_grant is None:
            harness, _ = self.attempt(scenario, ScenarioConfig(self.setups()[0], SHAPES[0], LONG_DEADLINE, 0))
            self.adapter_session.accepts_smaller_grant = not harness.refused_grant
        return self.adapter_session.accepts_smaller_grant

    def require_smaller_grant(self) -> None:
        if not self.accepts_smaller_grant():
            not_applicable(_REFUSES_SMALLER_GRANT)

    def run(
        self,
        scenario: Scenario,
        settings: ClientSettings = LONG_DEADLINE,
        setups: Sequence[Setup] = (),
        profile: Profile | None = None,
    ) -> None:
        """Run the scenario on each setup (by default all), and end the case if the client breaks a rule."""
        first_shape = self.random.randrange(len(SHAPES))
        for repeat in range(self.effort):
            for index, setup in enumerate(setups or self.setups()):
                shape = profile or SHAPES[(first_shape + repeat + index + index // 2) % len(SHAPES)]
                config = ScenarioConfig(setup, shape, settings, self.random.getrandbits(32))
                harness, findings = self.attempt(scenario, config)
                if harness.refused_grant:
                    not_applicable(_REFUSES_SMALLER_GRANT)
                self.report(self.confirmed(scenario, config, harness, findings))

    def attempt(self, scenario: Scenario, config: ScenarioConfig) -> tuple[Harness, Sequence[Finding]]:
        """Run the scenario once. Return its harness and its findings."""
        harness = self.adapter_session.harness(config)
        try:
            scenario(harness)
        except ScenarioFailed as broken:
            return harness, broken.findings
        finally:
            self.adapter_session.saw_a_draft |= bool(harness.drafts)
        return harness, ()

    def confirmed(
        self, scenario: Scenario, config: ScenarioConfig, harness: Harness, findings: Sequence[Finding]
    ) -> Sequence[Finding]:
        """Return the findings that timing cannot explain, or that recur when the scenario is run again."""
        streaks: Counter[str] = Counter()
        for _ in range(_MAX_RUNS):
            streaks = Counter({finding.rule: streaks[finding.rule] + 1 for finding in findings})
            if not findings or not harness.rounds[-1].items:  # the adapter crashed or hung, which needs no repeat
                return findings
            if certain := [each for each in findings if self._is_confirmed(each.rule, harness, streaks[each.rule])]:
                return certain
            factor = 1 if set(streaks) == {DEADLINE} else RERUN_DEADLINE_FACTOR
            time.sleep(0.1 * streaks[DEADLINE])  # let a burst of load on the machine pass
            settings = config.settings._replace(deadline_ms=config.settings.deadline_ms * factor)
            harness, findings = self.attempt(scenario, config._replace(settings=settings))
        if findings:
            undecided("each run of the scenario broke a different timing rule, which suggests an overloaded machine")
        return ()

    def report(self, findings: Sequence[Finding]) -> None:
        """Record the findings in the running case, and end the case if there are any."""
        self.case.in_passing |= {finding.rule for finding in findings}.difference(self.case.rules)
        for finding in findings:
            self.case.note(finding)
        if findings:
            raise Violation(findings[0])

    def _is_confirmed(self, rule: str, harness: Harness, streak: int) -> bool:
        already_fails = rule not in self.case.rules and self.case.broken.get(rule, False)
        recurs = streak >= (RUNS_TO_CONFIRM_LATENESS if rule == DEADLINE else RUNS_TO_CONFIRM)
        return already_fails or recurs or not (rule in _TIMING_RULES or harness.ran_out_of_time)
