import subprocess
import sys

import pytest

from servecheck import runner
from servecheck.conformance.settings import Settings
from servecheck.reports.summary import evidence
from tests.mutants.dspk.faulty import FAULTS
from tests.mutants.dspk.variant import command
from tests.support import ROOT


@pytest.mark.slow
def test_broken_should_fails_no_case_of_the_whole_suite():
    command = [sys.executable, "-m", "tests.mutants.dspk.score", "--whole", "--first-seed", "1", "should"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_worker_is_not_blamed_for_the_connection_that_our_search_for_other_clients_displaces():
    settings = Settings(worker_cmd=command("wants-hello-again"), profile="tiny")
    assert runner.run(["dspk"], settings, keyword="last_seq_outlives").exit_code == 0


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("new-session-keeps-seq", "dspk.hello or dspk.window"),
        ("new-session-keeps-generations", "dspk.window or dspk.generation"),
        ("new-session-keeps-windows", "dspk.window"),
        ("equal-seq-is-fresh", "dspk.hello or dspk.session or dspk.ping"),
    ],
)
def test_a_fault_in_what_other_cases_lean_on_is_not_put_down_to_their_rules(name, keyword):
    settings = Settings(worker_cmd=command(name), profile="tiny")
    report = runner.run(["dspk"], settings, keyword=f"({keyword}) and not random and not every_kind")
    assert {result.rule.id for result in report.rules() if result.status == "failed"} == {FAULTS[name].rule}


def test_a_leak_is_shown_first_by_a_case_that_fails_alone():
    settings = Settings(worker_cmd=command("new-session-keeps-windows"), profile="tiny")
    report = runner.run(["dspk"], settings, keyword="dspk.window.gap or rows_start or dspk.session.new-id")
    (leak,) = (result for result in report.rules() if result.status == "failed")
    cases = [case for case, _ in evidence(leak)]
    assert leak.rule.id not in cases[-1].rules
    assert runner.run(["dspk"], settings, keyword=cases[0].id).exit_code == 1
