"""A new suite takes its own folders and one row."""

import json
import os
import subprocess
import sys

import pytest

from servecheck.spec import CONTRACTS
from tests.core.lab import TOY, Copy

ROW = """Suite("toy", ("toy",), (Target("toy_cmd", "Runs a toy."),), ("servecheck", "--version"), ("profile",)),"""
CASES = {"TOY_CASES": "runs_command"}


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    copy = Copy(tmp_path_factory.mktemp("with_toy"))
    for source in TOY.rglob("*.*"):
        part, *rest = source.relative_to(TOY).parts
        if "__pycache__" not in rest and rest:
            path = copy.package.joinpath(part, "toy", *rest)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source.read_text().replace("gate.toy", "toy.sums").replace('"gate"', '"toy"'))
    (copy.package / "conformance/toy/suite.py").rename(copy.package / "conformance/toy/test_toy.py")
    copy.edit("conformance/suites.py", ")\nBY_NAME", f"    {ROW}\n)\nBY_NAME")
    return copy


def test_it_runs_against_its_reference_beside_the_others(with_toy, tmp_path):
    selection = "toy:runs_command or dspk.ping.ok"
    done = with_toy("run", "toy", "dspk", "-k", selection, "--json", tmp_path / "report.json", env=CASES)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["targets"]) == (0, {"dspk": "the reference", "toy": "the reference"})
    assert list(report["spec_versions"]) == [*CONTRACTS, "toy"]


def test_it_has_an_option_that_a_failure_repeats(with_toy):
    help_text = with_toy("run", "--help", env={"COLUMNS": "200"}).stdout
    assert all(words in help_text for words in ("--toy-cmd", "Runs a toy.", "|toy", "--gate-cmd"))
    done = with_toy("run", "--toy-cmd", "false", "--profile", "tiny", env=CASES)
    assert done.returncode == 1
    assert "repeat: servecheck run toy --toy-cmd false --profile tiny -k toy:runs_command" in done.stdout
    assert "give --toy-cmd" in with_toy("run", "toy", "--gate-cmd", "true").stderr


@pytest.mark.parametrize(("command", "code"), [("true", 0), ("false", 1)])
def test_pytest_has_its_option(with_toy, tmp_path, command, code):
    arguments = ["--pyargs", "servecheck.conformance.toy", f"--servecheck-toy-cmd={command}"]
    env = os.environ | with_toy.env | CASES
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=tmp_path, env=env, capture_output=True)
    assert (done.returncode, f"toy tests {command}" in done.stdout.decode()) == (code, True)


def test_its_vectors_and_coverage_need_no_other_edit(with_toy):
    assert with_toy("vectors", "regenerate", "toy", "--release").returncode == 0
    assert with_toy("vectors", "check", "toy").returncode == 0
    assert "toy:runs_command" in with_toy("spec", "show", "toy.sums.sound", env=CASES).stdout
