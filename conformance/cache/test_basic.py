"""Valid input of the basic shapes, with the six arguments and nothing else."""

from collections.abc import Callable

import pytest

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.generated import RECIPES, Recipe
from servecheck.conformance.cache.target import Run
from servecheck.conformance.cases import Case, each_vector, not_applicable, rule
from servecheck.vectors.cache.valid import POLICY_RULES
from servecheck.vectors.store import Vector, load


@each_vector(load("cache", "valid"))
def test_valid(vector: Vector, cache_run: Run, servecheck_case: Case) -> None:
    done = judge.ended(servecheck_case, cache_run)
    if vector.expect.get("may_refuse") and judge.refused(done):
        not_applicable("the simulator refuses this input, as it may")
    judge.check_result(cache_run, done, vector.catches)


def _with_rules(recipe: Recipe) -> object:
    names = ["keep.filter"] * recipe.prunes + ["route.bonus"] * recipe.reroutes + POLICY_RULES[recipe.policy].split()
    return pytest.param(recipe, id=recipe.id, marks=rule(*(f"cache.{name}" for name in names)))


@pytest.mark.parametrize("vector", [_with_rules(recipe) for recipe in RECIPES])
def test_generated(vector: Recipe, cache_runs: Callable[[Recipe], list[Run]], servecheck_case: Case) -> None:
    for run in cache_runs(vector):
        judge.check_result(run, judge.ended(servecheck_case, run))
