"""Fixtures that run the simulator under test, and find out which optional features it has."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.generated import INPUTS_PER_CASE, RandomCase
from servecheck.conformance.cache.target import CacheInput, CacheRun, Planner, Simulator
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
) -> Iterator[Callable[[Vector | RandomCase], list[CacheRun]]]:
    """A function that returns the runs for a case. The runs of all selected cases start early, on all cores."""

    def job(source: Vector | RandomCase) -> list[CacheRun]:
        if isinstance(source, Vector):
            return [cache_simulator.run(CacheInput.of(source))]
        random = Random(f"{servecheck_settings.seed}:{source.id}")
        return cache_simulator.run_each(
            source.trial(random) for _ in range(INPUTS_PER_CASE * servecheck_settings.effort)
        )

    with side_by_side(request.session, "cache", "vector", cache_simulator.command, job) as runs:
        yield runs


@pytest.fixture
def cache_run(cache_runs: Callable[[Vector], list[CacheRun]], vector: Vector) -> CacheRun:
    return cache_runs(vector)[0]


@pytest.fixture(scope="package")
def cache_reads_options(cache_simulator: Simulator) -> bool:
    """Whether the simulator refuses an unknown option. If not, running without an error does not show it knows one."""
    trial = CacheInput.of(load("cache", "valid")[0])
    done = cache_simulator.run(replace(trial, input=trial.input | {"options": ["--no-such-option", "1"]})).done
    return not done.crash and judge.refused(done)


@pytest.fixture(scope="package")
def cache_offered_planner(cache_simulator: Simulator, servecheck_settings: Settings) -> Planner | None:
    """The planner, or None if the user's simulator writes a plan for neither a CSV nor a Q4RT file."""
    planner = Planner.beside(cache_simulator)
    samples = {Path(vector.input["trace"]).suffix: vector for vector in load("cache", "plan") if vector.expect["rows"]}
    is_reference = servecheck_settings.target("cache") is None
    offered = is_reference or any(planner.run(CacheInput.of(each)).written is not None for each in samples.values())
    return planner if offered else None


@pytest.fixture
def cache_planner(cache_offered_planner: Planner | None) -> Planner:
    return cache_offered_planner or not_applicable("the simulator does not offer plan")
