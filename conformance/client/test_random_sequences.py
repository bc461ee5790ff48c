"""Random sequences of rounds and faults, generated and shrunk by Hypothesis."""

import contextlib
import tempfile
from typing import Any

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test

from servecheck.conformance.cases import rule
from servecheck.conformance.client.harness import RECOVERS, ScenarioFailed
from servecheck.conformance.client.judge import TRUE_DRAFT, WINDOW
from servecheck.conformance.client.runner import ScenarioRunner
from servecheck.conformance.client.state_machine import Conversation, Search
from servecheck.conformance.dspk.judge.client import RESYNC

CONVERSATIONS, ACTIONS = 8, 25


@rule(WINDOW, TRUE_DRAFT, RESYNC, RECOVERS)
def test_random_rounds_and_faults(runner: ScenarioRunner) -> None:
    search = Search(runner, runner.accepts_smaller_grant())
    # Name the default profile, or else CI or the user's own Hypothesis profile would change the settings.
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=CONVERSATIONS * runner.effort,
        stateful_step_count=ACTIONS,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    )
    machine: Any = hypothesis.seed(runner.case.seed)(lambda: Conversation(search))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        set_hypothesis_home_dir(scratch)
        stack.callback(set_hypothesis_home_dir, None)
        with contextlib.suppress(ScenarioFailed, Flaky):  # `search` has recorded the failure
            run_state_machine_as_test(machine, settings=settings)
    search.prune()
    runner.report(search.findings)
