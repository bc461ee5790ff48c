"""Caches with a budget in bytes. These cases apply only if the simulator offers `plan`."""

import pytest

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.generated import plan_trial
from servecheck.conformance.cache.target import CacheInput, Planner
from servecheck.conformance.cases import Case, each_vector, require, rule
from servecheck.conformance.settings import Settings
from servecheck.reference.cache import Policy
from servecheck.reference.cache.pools import POOL_POLICIES
from servecheck.vectors.store import Vector, load


@each_vector(load("cache", "plan"))
def test_plan(vector: Vector, cache_planner: Planner, servecheck_case: Case) -> None:
    run = cache_planner.run(CacheInput.of(vector))
    done = judge.require_exit(servecheck_case, run)
    if vector.expect["outcome"] == "refusal":
        require(done.exit_code and not run.written, "a refusal", "a plan" if run.written else judge.summary(done))
    elif vector.expect["outcome"] == "warning":
        require(done.stderr.strip(), "a warning on stderr", "none", field="stderr")
    else:
        judge.check_plan(run, done, vector.catches)


@pytest.mark.parametrize(
    "policy", [pytest.param(each, id=each.label, marks=rule(f"cache.plan.{each.label}")) for each in POOL_POLICIES]
)
def test_plan_generated(
    policy: Policy, cache_planner: Planner, servecheck_case: Case, servecheck_settings: Settings
) -> None:
    random = servecheck_case.random()
    for _ in range(servecheck_settings.effort):
        run = cache_planner.run(plan_trial(random, policy))
        judge.check_plan(run, judge.require_exit(servecheck_case, run))
