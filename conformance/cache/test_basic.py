"""Valid traces of up to 48 layers, 512 experts and 64 candidates, run with only the six positional arguments."""

from collections.abc import Callable

import pytest

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.generated import RANDOM_CASES, RandomCase
from servecheck.conformance.cache.target import CacheRun
from servecheck.conformance.cases import Case, each_vector, not_applicable, rule
from servecheck.vectors.cache.valid import POLICY_RULES
from servecheck.vectors.store import Vector, load


@each_vector(load("cache", "valid"))
def test_valid(vector: Vector, cache_run: CacheRun, servecheck_case: Case) -> None:
    done = judge.require_exit(servecheck_case, cache_run)
    if vector.expect.get("may_refuse") and judge.refused(done):
        not_applicable("the simulator refuses this input, which the spec allows")
    judge.check_result(cache_run, done, vector.catches)


def _with_rules(recipe: RandomCase) -> object:
    features = {"keep.filter": recipe.prunes, "route.bonus": recipe.reroutes}
    names = [name for name, is_used in features.items() if is_used] + POLICY_RULES[recipe.policy].split()
    return pytest.param(recipe, id=recipe.id, marks=rule(*(f"cache.{name}" for name in names)))


@pytest.mark.parametrize("vector", [_with_rules(recipe) for recipe in RANDOM_CASES])
def test_generated(
    vector: RandomCase, cache_runs: Callable[[RandomCase], list[CacheRun]], servecheck_case: Case
) -> None:
    for run in cache_runs(vector):
        judge.check_result(run, judge.require_exit(servecheck_case, run))
