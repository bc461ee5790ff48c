import subprocess
import sys

import pytest

from servecheck import runner
from servecheck.conformance.settings import Settings
from tests.dspk.faulty import FAULTS
from tests.dspk.variant import command
from tests.support import ROOT


@pytest.mark.slow
def test_broken_should_fails_no_case_of_the_whole_suite():
    command = [sys.executable, "-m", "tests.dspk.score", "--whole", "--first-seed", "1", "lapsing"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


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
