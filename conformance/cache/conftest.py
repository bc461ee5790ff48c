from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.generated import TRIALS, Recipe
from servecheck.conformance.cache.target import Planner, Run, Simulator, Trial
from servecheck.conformance.cases import not_applicable
from servecheck.conformance.process.command import side_by_side
from servecheck.conformance.process.forked import suite_command
from servecheck.conformance.settings import Settings
from servecheck.vectors.store import Vector, load


@pytest.fixture(scope="package")
def cache_simulator(servecheck_settings: Settings, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Simulator]:
    with suite_command(servecheck_settings, "cache") as command:
        yield Simulator(command, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="package")
def cache_runs(
    request: pytest.FixtureRequest, cache_simulator: Simulator, servecheck_settings: Settings
) -> Iterator[Callable[[Vector | Recipe], list[Run]]]:
    """The runs of a case's `vector`, made ahead of the tests on all cores."""

    def job(source: Vector | Recipe) -> list[Run]:
        if isinstance(source, Vector):
            return [cache_simulator.run(Trial.of(source))]
        random = Random(f"{servecheck_settings.seed}:{source.id}")
        return cache_simulator.run_each(source.trial(random) for _ in range(TRIALS * servecheck_settings.effort))

    with side_by_side(request.session, "cache", "vector", cache_simulator.command, job) as runs:
        yield runs


@pytest.fixture
def cache_run(cache_runs: Callable[[Vector], list[Run]], vector: Vector) -> Run:
    return cache_runs(vector)[0]


@pytest.fixture(scope="package")
def cache_reads_options(cache_simulator: Simulator) -> bool:
    """Whether it refuses an option that nobody offers. One that does not cannot be said to accept any."""
    trial = Trial.of(load("cache", "valid")[0])
    done = cache_simulator.run(replace(trial, input=trial.input | {"options": ["--no-such-option", "1"]})).done
    return not done.crash and judge.refused(done)


@pytest.fixture(scope="package")
def cache_offered_planner(cache_simulator: Simulator, servecheck_settings: Settings) -> Planner | None:
    """None if the user's simulator writes no plan for a trace of either kind. The reference has to."""
    planner = Planner.beside(cache_simulator)
    samples = {Path(vector.input["trace"]).suffix: vector for vector in load("cache", "plan") if vector.expect["rows"]}
    is_reference = servecheck_settings.target("cache") is None
    offered = is_reference or any(planner.run(Trial.of(each)).written is not None for each in samples.values())
    return planner if offered else None


@pytest.fixture
def cache_planner(cache_offered_planner: Planner | None) -> Planner:
    return cache_offered_planner or not_applicable("the simulator does not offer plan")
