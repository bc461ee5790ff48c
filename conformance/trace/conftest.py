from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import pytest

from servecheck.conformance.cases import Case
from servecheck.conformance.process.command import Command, side_by_side
from servecheck.conformance.recorder import CASE, RECORDER
from servecheck.conformance.settings import Settings
from servecheck.conformance.trace.target import TIMEOUT_FACTOR, PreparerTrial, Run, run_trial


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """When the references are tested, move one trace case to the front, because it starts all runs of the preparer.

    Those runs then use the cores that the DSPK suite leaves idle. With a user's implementation the order is kept, so
    that the preparer does not compete with it for CPU time.
    """
    if not config.stash[RECORDER].report.settings.targeted_suites:
        ours = [item for item in items if CASE in item.stash]
        if first := next((item for item in ours if item.stash[CASE].suite == "trace"), None):
            items.insert(items.index(ours[0]), items.pop(items.index(first)))


@pytest.fixture(scope="session")
def trace_runs(
    request: pytest.FixtureRequest, servecheck_settings: Settings, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[[PreparerTrial], Run]]:
    command = Command.for_suite(servecheck_settings, "trace")
    command = replace(command, timeout=command.timeout * TIMEOUT_FACTOR)
    run = partial(run_trial, command, tmp_path_factory.mktemp("trace"), servecheck_settings)
    with side_by_side(request.session, "trace", "trial", command, run) as outcome:
        yield outcome


@pytest.fixture
def trace_run(trial: PreparerTrial, trace_runs: Callable[[PreparerTrial], Run], servecheck_case: Case) -> Run:
    """The finished run of the case's trial. Cases that have the same trial share it."""
    run = trace_runs(trial)
    servecheck_case.exchange = run.done.messages
    return run
