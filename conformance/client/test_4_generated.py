"""Conversations that nobody wrote down."""

import contextlib
import tempfile
from typing import Any

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test

from servecheck.conformance.cases import rule
from servecheck.conformance.client.director import Director
from servecheck.conformance.client.judge import TRUE_DRAFT, WINDOW
from servecheck.conformance.client.machine import Conversation, Search
from servecheck.conformance.client.stage import RECOVERS, Broken
from servecheck.conformance.dspk.judge.client import RESYNC

CONVERSATIONS, ACTIONS = 8, 25


@rule(WINDOW, TRUE_DRAFT, RESYNC, RECOVERS)
def test_random_rounds_and_faults(director: Director) -> None:
    search = Search(director)
    # The parent is named, since Hypothesis's defaults change under CI and with the user's profile.
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=CONVERSATIONS * director.effort,
        stateful_step_count=ACTIONS,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    )
    machine: Any = hypothesis.seed(director.case.seed)(lambda: Conversation(search))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        set_hypothesis_home_dir(scratch)
        stack.callback(set_hypothesis_home_dir, None)
        with contextlib.suppress(Broken, Flaky):  # the search has kept the failure
            run_state_machine_as_test(machine, settings=settings)
    search.prune()
    director.report(search.findings)
