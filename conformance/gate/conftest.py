from collections.abc import Iterator

import pytest

from servecheck.conformance.command import Command, side_by_side
from servecheck.conformance.gate.checker import Checker
from servecheck.conformance.gate.judge import Outcomes
from servecheck.conformance.settings import Settings


@pytest.fixture(scope="session")
def gate_checker(servecheck_settings: Settings, tmp_path_factory: pytest.TempPathFactory) -> Checker:
    command = Command.for_suite(servecheck_settings, "gate", ("servecheck", "gate", "check"))
    scratch, env = tmp_path_factory.mktemp("gate"), {}
    if servecheck_settings.target("gate") is None:
        # The reference starts hundreds of times, and must not be compiled anew each time.
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    return Checker(command, scratch, env)


@pytest.fixture(scope="session")
def gate_outcome(request: pytest.FixtureRequest, gate_checker: Checker) -> Iterator[Outcomes]:
    """Gives the checker's run on a vector. Each vector is run once."""
    with side_by_side(
        request.session, "gate", "vector", gate_checker.command, lambda vector: gate_checker.run(vector.input)
    ) as outcome:
        yield outcome
