"""The suite's verdicts on faulty and legal simulators."""

import shlex
import sys

import pytest

from servecheck import runner
from servecheck.conformance.process.command import MAX_HANGS
from servecheck.conformance.results import Status
from servecheck.conformance.settings import Settings
from servecheck.spec.rules import Level, find_rule
from tests.mutants.cache import faulty
from tests.support import ROOT, SERVECHECK


def run(name, timeout=30, **options):
    command = shlex.join([sys.executable, "-P", faulty.__file__, name])
    return runner.run(["cache"], Settings(cache_cmd=command, timeout=timeout), **options)


def findings(report, rule):
    return [finding for case in report.cases for finding in case.findings if finding.rule == rule]


@pytest.mark.parametrize(("name", "change"), (faulty.FAULTS | faulty.LEGAL).items())
def test_each_change_applies_and_compiles(name, change):
    source = (ROOT / "servecheck" / change.module).read_text(encoding="utf-8")
    assert compile(faulty.changed(source, change), name, "exec") != compile(source, name, "exec")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in faulty.FAULTS if name != "hang"])
def test_a_fault_is_caught_by_its_own_rule(name):
    rule = faulty.FAULTS[name].rule
    must = find_rule(rule).level is Level.MUST
    report = run(name, keyword=rule, exit_first=must)
    assert findings(report, rule)
    assert report.exit_code == must
    if not name.endswith(("divides", "after-the-line", "only-warm-up-accepted")):
        assert not findings(report, "cache.command.ends"), "it was caught for a crash, not for its fault"


@pytest.mark.slow
@pytest.mark.parametrize("name", faulty.LEGAL)
def test_a_legal_simulator_passes(name):
    report = run(name)
    assert report.exit_code == 0
    warned = {each.rule.id for each in report.rules() if each.status is Status.WARNED}
    assert warned == (set() if name == "last-digit-and-chatter" else {"cache.command.options-offered"})


def test_hangs_cost_a_bounded_time():
    report = run("hang", timeout=0.5, keyword="cache.file.fp16 or cache.route.top-j")
    assert (report.exit_code, {case.status for case in report.cases}) == (1, {Status.FAILED, Status.NOT_RUN})
    assert MAX_HANGS <= len(findings(report, "cache.command.ends")) <= MAX_HANGS + 8


def test_a_hang_in_a_long_generated_case_is_a_finding():
    command = "sh -c 'sleep 60'"
    report = runner.run(["cache"], Settings(cache_cmd=command, timeout=0.1, effort=9), keyword="cache:generated[lru]")
    assert (report.exit_code, len(findings(report, "cache.command.ends"))) == (1, 1)


def test_a_failure_gives_both_counts_and_the_likely_bug():
    (finding,) = findings(run("one-slot-more", keyword="cache:valid[one-short]"), "cache.evict.capacity")
    assert "11 misses" in finding.expected
    assert "10.0 misses" in finding.actual
    assert "a capacity off by one" in finding.where


@pytest.mark.parametrize("command", ["true", "false", "sh -c 'echo 0.000000 1.000000; exit 1'"])
def test_a_program_that_simulates_nothing_fails(command):
    report = runner.run(["cache"], Settings(cache_cmd=command), keyword="all-hits or only-warm-up")
    assert report.exit_code == 1


@pytest.mark.parametrize(
    "on_plan", ["exit 2", "exit 0", "kill -SEGV $$", pytest.param("sleep 60", marks=pytest.mark.slow)]
)
def test_a_simulator_without_plan_still_passes(on_plan):
    script = f'[ "$1" = plan ] && {{ {on_plan}; }}; exec {shlex.join(SERVECHECK)} cache replay "$@"'
    settings = Settings(cache_cmd=shlex.join(["sh", "-c", script, "sh"]), timeout=3, strict=True)
    report = runner.run(["cache"], settings, keyword="cache:plan or cache:valid[one-short]")
    assert (report.exit_code, {case.status for case in report.cases}) == (0, {Status.PASSED, Status.NOT_APPLICABLE})


def test_plan_takes_the_place_of_replay():
    report = runner.run(
        ["cache"], Settings(cache_cmd=shlex.join([*SERVECHECK, "cache", "replay"])), keyword="plan[gaps]"
    )
    assert [case.status for case in report.cases] == [Status.PASSED]
