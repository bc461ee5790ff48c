import os
import subprocess
import sys

import pytest


def plain_pytest(lab, folder, cases, *arguments):
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    (folder / "test_mine.py").write_text("def test_mine():\n    assert True\n")
    plugins = "-p", "servecheck.conformance.plugin", "-p", "xdist.plugin"
    return subprocess.run(
        [sys.executable, "-P", "-m", "pytest", *plugins, "--pyargs", "servecheck.conformance.gate", ".", *arguments],
        cwd=folder,
        env={**os.environ, **lab.env, "TOY_CASES": cases, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("cases", "arguments", "code", "message"),
    [
        ("passes breaks_should", [], 0, "2 passed, 1 xfailed"),
        ("breaks_should", ["--servecheck-strict"], 1, "WARNED  gate.toy.should (SHOULD)"),
        ("breaks_must", [], 1, ">>> status=BAD <<<"),
        ("breaks_must rests_on_must", [], 1, "1 failed, 1 passed, 1 skipped"),
        ("does_not_apply", [], 1, "no rule applied"),
        ("skips", [], 1, "could not run"),
        ("runs_command", ["--servecheck-gate-cmd=false"], 1, "gate tests false"),
        ("breaks_must", ["--servecheck-known-failures=known.txt"], 0, "1 passed, 1 xfailed"),
        ("passes", ["--servecheck-known-failures=known.txt"], 1, "matches no case"),
        ("passes", ["--servecheck-known-failures=known.txt", "-n", "2"], 4, "add -n 0"),
    ],
)
def test_plain_pytest_gives_the_same_verdict(lab, tmp_path, cases, arguments, code, message):
    (tmp_path / "known.txt").write_text("gate:breaks_must\n")
    done = plain_pytest(lab, tmp_path, cases, *arguments)
    assert (done.returncode, message in done.stdout + done.stderr) == (code, True), done.stdout + done.stderr


OWN_CASES = """
from servecheck.conformance.cases import rule

@rule("gate.toy.must")
def test_marked(servecheck_case):
    assert 1 == 2

def test_unmarked(servecheck_case):
    pass
"""


def test_a_users_own_cases_get_advice_that_fits_them(lab, tmp_path):
    (tmp_path / "test_own.py").write_text(OWN_CASES)
    output = plain_pytest(lab, tmp_path, "passes").stdout
    assert "FAILED  gate.toy.must" in output
    assert "needs a mark such as @rule" in output
    assert "repeat:" not in output
