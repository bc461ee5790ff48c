from collections.abc import Iterator

import pytest

from servecheck.conformance.command import Command, Completed, side_by_side
from servecheck.conformance.gate.judge import Outcomes
from servecheck.conformance.gate.target import Checker
from servecheck.conformance.settings import Settings
from servecheck.vectors.store import Vector


@pytest.fixture(scope="session")
def gate_checker(servecheck_settings: Settings, tmp_path_factory: pytest.TempPathFactory) -> Checker:
    command = Command.for_suite(servecheck_settings, "gate", ("servecheck", "gate", "check"))
    scratch, env = tmp_path_factory.mktemp("gate"), {}
    if servecheck_settings.target("gate") is None:
        # The reference starts over a hundred times, and must not be compiled anew each time.
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    return Checker(command, scratch, env)


@pytest.fixture(scope="session")
def gate_outcome(
    request: pytest.FixtureRequest, gate_checker: Checker, servecheck_settings: Settings
) -> Iterator[Outcomes]:
    """Gives the checker's run on a vector. Each vector is run once."""

    def run(vector: Vector) -> Completed:
        # Starting Python is nearly all of the reference's time. Its command is still what prints each result,
        # and what meets each file that could hang it.
        plain_refusal = vector.expect["verdict"] == "refuse" and not vector.rules[0].startswith("gate.files.")
        if plain_refusal and servecheck_settings.target("gate") is None:
            return gate_checker.call_reference(vector.input)
        return gate_checker.run(vector.input)

    with side_by_side(request.session, "gate", "vector", gate_checker.command, run) as outcome:
        yield outcome
