"""Runs a Hypothesis state machine the same way everywhere, and without leaving files behind."""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import hypothesis
import pytest
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test


def run_machine(
    make_machine: Callable[[], RuleBasedStateMachine], seed: int, examples: int, steps: int, *, shrink: bool = False
) -> None:
    """Run `examples` machines for up to `steps` steps each. An exception in a step propagates, after any shrinking."""
    # Every setting is given, since Hypothesis's defaults change under CI and with the user's profile.
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink) if shrink else (hypothesis.Phase.generate,),
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        print_blob=False,
    )
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # Hypothesis would also draw constants from the source of every loaded module outside site-packages. Reading
        # them takes most of a second, and the same seed would give other examples in an editable installation.
        if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):  # older versions do not do that
            patch.setattr(providers, "is_local_module_file", lambda _: False, raising=False)
        set_hypothesis_home_dir(folder)  # keeps its caches out of the user's folder
        try:
            seeded: Any = hypothesis.seed(seed)(lambda: make_machine())  # any function will do in place of a class
            run_state_machine_as_test(seeded, settings=settings)
        finally:
            set_hypothesis_home_dir(None)
