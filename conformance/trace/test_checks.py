"""The contract checks."""

import json

from servecheck.conformance.cases import require, rule
from servecheck.conformance.trace import judge, trials
from servecheck.conformance.trace.judge import quoted, value_at
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial, each_trial_by_its_rules
from servecheck.reference.trace.store.checks import COLLISIONS
from servecheck.vectors.trace.builder import MARKED_LINE
from servecheck.vectors.trace.invalid import CHECK_RULES


@each_trial_by_its_rules(trials.FAILING)
def test_counts(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    manifest, verdict = judge.manifest_of(trace_run), "trace.checks.verdict"
    for check, expected in trace_run.expect["failures"].items():
        count, broken = (
            value_at(manifest, "block_contract", "failures", check),
            CHECK_RULES.get(check, "trace.checks.collisions"),
        )
        require(count == expected and type(count) is int, expected, quoted(count), rule=broken, where=check)
    require(manifest.get("status") == "fail", "status fail", quoted(manifest.get("status")), rule=verdict)
    require(trace_run.done.exit_code == 1, "exit status 1", trace_run.done.exit_code, rule=verdict)


@rule("trace.checks.collisions")
@each_trial([trials.CONVERSATIONS])
def test_no_false_collision(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    judge.require_values({"block_contract": {"failures": {COLLISIONS: 0}}}, judge.manifest_of(trace_run))


@rule("trace.checks.names-lines")
@each_trial(trials.FAILING[:-1])
def test_names_line(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    said = f"{trace_run.done.stdout} {trace_run.done.stderr} {json.dumps(judge.unchecked_manifest(trace_run))}"
    require(judge.names_line(said, MARKED_LINE), f"line {MARKED_LINE} to be named", "no such number", field="stderr")
