from collections.abc import Iterator

import pytest

from servecheck.conformance.gate.judge import Outcomes
from servecheck.conformance.gate.target import Checker
from servecheck.conformance.process.command import side_by_side
from servecheck.conformance.process.forked import suite_command
from servecheck.conformance.settings import Settings


@pytest.fixture(scope="session")
def gate_checker(servecheck_settings: Settings, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Checker]:
    with suite_command(servecheck_settings, "gate") as command:
        yield Checker(command, tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="session")
def gate_outcome(request: pytest.FixtureRequest, gate_checker: Checker) -> Iterator[Outcomes]:
    """A function that returns the checker's exit code and output for a vector. Each vector is run only once."""
    with side_by_side(request.session, "gate", "vector", gate_checker.command, gate_checker.run) as outcome:
        yield outcome
