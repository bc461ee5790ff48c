"""Random sequences of rounds and faults, generated and shrunk by Hypothesis."""

import contextlib

from hypothesis.errors import Flaky

from servecheck.conformance.cases import rule
from servecheck.conformance.client.harness import RECOVERS, ScenarioFailed
from servecheck.conformance.client.judge import TRUE_DRAFT, WINDOW
from servecheck.conformance.client.runner import ScenarioRunner
from servecheck.conformance.client.state_machine import Conversation, Search
from servecheck.conformance.dspk.judge.client import RESYNC
from servecheck.conformance.evidence.machines import run_machine

CONVERSATIONS, ACTIONS = 8, 25


@rule(WINDOW, TRUE_DRAFT, RESYNC, RECOVERS)
def test_random_rounds_and_faults(runner: ScenarioRunner) -> None:
    search = Search(runner, runner.accepts_smaller_grant())
    with contextlib.suppress(ScenarioFailed, Flaky):  # `search` has recorded the failure
        run_machine(lambda: Conversation(search), runner.case.seed, CONVERSATIONS * runner.effort, ACTIONS, shrink=True)
    search.prune()
    runner.report(search.findings)
