"""One bug, one cause: which rule fails first, what becomes of the cases that rest on it, and what stays visible."""

import json
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from servecheck import runner
from servecheck.conformance.known import updated_known_failures
from servecheck.conformance.settings import Settings
from servecheck.reports.console import print_report
from servecheck.reports.document import report_json
from servecheck.reports.html import report_html
from servecheck.reports.junit import report_junit
from tests.mutants.dspk.faulty import FAULTS
from tests.mutants.dspk.score import QUICK_CASES, failures
from tests.mutants.dspk.variant import slot
from tests.support import ROOT

STORED = Path(__file__).parent / "stored"
APPEND, OFFSET = "dspk.window.append", "dspk.step.larger-offset"
EDITS = {"off-by-one": (slot("[] if cut > self.end else", "[] if cut >= self.end else"),)}
STALE_CASE = "older_generation_changes_nothing[rows]"
FEW = f"rows_start_and or {STALE_CASE} or dspk.window.slide or dspk.ping or dspk.tcp.oversize"


def command(names):
    """A worker with each of these bugs."""
    return command_with([edit for name in names.split() for edit in EDITS.get(name) or FAULTS[name].edits])


def command_with(edits):
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.mutants.dspk import faulty, variant; "
        f"faulty.FAULTS['all'] = variant.variant('', *{edits!r}); variant.serve('all')"
    )
    return shlex.join([sys.executable, "-P", "-c", code])


def run(names, keyword, known=None, **options):
    settings = Settings(worker_cmd=command(names), profile="tiny", known_failures=known and str(known))
    return runner.run(["dspk"], settings, keyword=keyword, **options)


def test_cases_that_rest_on_a_broken_rule_are_not_run_in_every_report(tmp_path, capsys):
    report = run("off-by-one", FEW)
    (tmp_path / "r.xml").write_text(report_junit(report))
    assert (report.exit_code, failures(report), report.complete) == (1, (APPEND, {APPEND}), True)
    assert "warned" not in {case.status for case in report.cases}
    stale = next(case for case in json.loads(report_json(report))["cases"] if case["id"].endswith(STALE_CASE))
    assert (stale["status"], stale["cause"], stale["findings"]) == ("not-run", APPEND, [])

    print_report(report)
    shown = capsys.readouterr().out
    assert shown.count("FAILED  ") == shown.count("dspk.generation.stale") == 1
    assert "dspk.generation.stale" in shown.partition("  so not-run ")[2]
    assert report_html(report).count("<article") == 1

    suite = next(ElementTree.parse(tmp_path / "r.xml").iter("testsuite"))
    counts = [sum(case.status == status for case in report.cases) for status in ("failed", "not-run")]
    assert [int(suite.get(name)) for name in ("failures", "skipped", "errors")] == [*counts, 0]

    (known := tmp_path / "known.txt").write_text(updated_known_failures(report, ""))
    assert [run("off-by-one", keyword, known).exit_code for keyword in (FEW, STALE_CASE)] == [0, 0]


@pytest.mark.parametrize(
    ("name", "keyword", "rule"),
    [
        ("off-by-one", STALE_CASE, APPEND),
        ("refuses-larger-offset", "reserved_bits_in_a_step[padding]", OFFSET),
        ("rows-from-least-offset", "dspk:larger_offset[rows-64]", OFFSET),
        ("every-hello-empties", "tcp_disconnect_in_a_frame[in-the-header]", "dspk.session.same-id"),
    ],
)
def test_a_case_alone_names_the_rule_that_is_really_broken(name, keyword, rule):
    assert [finding.rule for case in run(name, keyword).cases for finding in case.findings] == [rule]


@pytest.mark.parametrize(
    "names",
    [
        "position-is-16-bits resync-empties",
        "position-is-16-bits stale-empties",
        "never-partial newer-keeps-window",
        "stale-empties rollback-of-nothing",
    ],
)
def test_a_second_bug_is_not_taken_for_a_consequence(names):
    rules = {FAULTS[name].rule for name in names.split()}
    assert failures(run(names, f"({' or '.join(rules)}) and {QUICK_CASES}"))[1] == rules


def test_a_fault_that_an_older_file_lists_under_another_case_stays_known():
    assert run("rows-from-least-offset", "dspk:larger_offset", STORED / "rows-from-least-offset.txt").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("exit_first", [False, True])
def test_an_off_by_one_in_append_fails_that_rule_first(exit_first):
    report = run("off-by-one", "", exit_first=exit_first)
    # The same comparison empties the window at a rollback to its end.
    assert failures(report) == (APPEND, {APPEND} if exit_first else {APPEND, "dspk.window.rollback"})
    assert not exit_first or [case.rules for case in report.cases if case.findings] == [(APPEND,)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["off-by-one", "refuses-larger-offset", "new-session-keeps-windows"])
def test_known_failures_of_the_first_release_keep_working(name):
    report = run(name, QUICK_CASES, STORED / f"{name}.txt")
    assert (report.exit_code, report.stale) == (0, [])
