"""The suite fails each faulty checker under the right rule, and passes the legal ones."""

import shlex
import shutil
import sys

import pytest

from servecheck import runner
from servecheck.conformance.process.command import MAX_HANGS
from servecheck.conformance.results import Status
from servecheck.conformance.settings import Settings
from tests.mutants.gate import faulty
from tests.support import ROOT, rules_with, run_suite

QUICK = ("skips-log.order", "skips-doubt.short-length", "population-cv", "quotes-the-prompt", "splits-at-lf")


def run(name, keyword="", exit_first=False, **settings):
    command = shlex.join([sys.executable, "-P", faulty.__file__, name])
    settings = Settings(gate_cmd=command, strict=True, **settings)
    return runner.run(["gate"], settings, keyword=keyword, exit_first=exit_first)


def broken(report):
    return {result.rule.id for result in report.rules() if result.status in (Status.FAILED, Status.WARNED)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in faulty.FAULTS]
)
def test_faulty_checker_fails_under_its_rule(name):
    rule = faulty.FAULTS[name].rule
    report = run(name, rule, exit_first=True)
    assert report.exit_code == 1
    assert rule in broken(report)


@pytest.mark.parametrize("keyword", ["gate:warns or with-binary", pytest.param("", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", faulty.LEGAL)
def test_legal_checker_passes(name, keyword):
    report = run(name, keyword)
    assert report.errors == []
    assert {case.status for case in report.cases} == {Status.PASSED}


def test_a_checker_that_always_hangs_fails_after_a_few_timeouts():
    report = run("hangs", timeout=0.3)
    assert (report.exit_code, broken(report)) == (1, {"gate.checker.ends"})
    assert MAX_HANGS <= sum(case.status is Status.FAILED for case in report.cases) <= MAX_HANGS + 8


@pytest.mark.parametrize(("command", "rule"), [("true", "gate.log.order"), ("false", "gate.accept.logs")])
def test_a_constant_verdict_fails(command, rule):
    report = runner.run(["gate"], Settings(gate_cmd=command), keyword="log")
    assert rule in broken(report)


def test_a_wrapper_whose_checker_is_missing_refuses_nothing():
    report = runner.run(["gate"], Settings(gate_cmd="sh -c 'exit 127'"), keyword="gate.log.order")
    assert {case.status for case in report.cases} == {Status.FAILED}


ON_LOG_FAULTS = """
def print_findings(checked, honest=print_findings):
    honest(checked)
    if any(fault.rule.startswith("gate.log.") for fault in checked.faults):
        {}
"""


@pytest.mark.parametrize(
    ("added", "rule", "actual"),
    [
        (ON_LOG_FAULTS.format("print(dumps({'result': 'pass'}))"), "gate.checker.refusal", "a result that says pass"),
        (ON_LOG_FAULTS.format("raise typer.Exit(0)"), "gate.log.order", "exit code 0"),
        pytest.param(ON_LOG_FAULTS.format("1 / 0"), "gate.checker.ends", "(ZeroDivisionError", marks=pytest.mark.slow),
        (ON_LOG_FAULTS.format("import time; time.sleep(600)"), "gate.checker.ends", "a hang"),
        pytest.param("import nonesuch", "gate.checker.ends", "a crash (ModuleNotFoundError", marks=pytest.mark.slow),
    ],
    ids=["prints-pass", "exits-0", "raises", "hangs", "does-not-load"],
)
def test_with_no_target_the_suite_judges_the_real_command(tmp_path, added, rule, actual):
    package = shutil.copytree(ROOT / "servecheck", tmp_path / "servecheck")
    with (package / "commands/gate/__init__.py").open("a") as source:
        source.write(added)
    options = "-k", "gate:refuses[log-hit-before-cold]", "--timeout", 1 if actual == "a hang" else 60
    code, report = run_suite(tmp_path, "gate", *options, env={"PYTHONPATH": str(tmp_path)})
    (case,) = report["cases"]
    assert (code, rule in rules_with(report, "failed")) == (1, True)
    assert actual in case["findings"][0]["actual"]
