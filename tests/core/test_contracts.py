"""What holds for every contract."""

import json
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module

import jsonschema
import pytest

from servecheck import runner, spec
from servecheck.conformance.coverage import coverage
from servecheck.conformance.settings import SUITES
from servecheck.spec.rules import Level, all_rules, rules_of
from tests.support import ROOT, servecheck
from tools.released import current_ids, released_ids

MAX_CASE_ID = 90


@pytest.fixture(scope="module")
def cases():
    report = runner.run(list_only=True)
    assert not report.errors
    assert set(report.targets) == set(SUITES)
    return report.cases


@pytest.fixture(scope="module")
def faulty_rules():
    modules = (
        import_module(f"tests.mutants.{path.parent.name}.faulty") for path in ROOT.glob("tests/mutants/*/faulty.py")
    )
    return {fault.rule for module in modules for fault in module.FAULTS.values()}


@pytest.mark.parametrize("contract", spec.CONTRACTS)
def test_every_must_has_a_faulty_implementation(contract, faulty_rules):
    musts = [rule for rule in rules_of(contract).values() if rule.level is Level.MUST]
    assert musts
    assert [rule.id for rule in musts if not rule.exempt and rule.id not in faulty_rules] == []


def test_faulty_implementations_name_real_rules(faulty_rules):
    assert faulty_rules - all_rules().keys() == set()


def test_every_rule_has_a_case_or_a_vector(cases):
    assert [name for name, covered in coverage(cases).items() if covered.is_gap] == []


def test_every_test_of_a_suite_names_its_rules():
    command = [sys.executable, "-P", "-m", "pytest", "-c", ROOT / "conformance/pytest.ini", "-p", "no:cacheprovider"]
    unmarked = ["--collect-only", "-q", "-m", "not servecheck_rule", "--pyargs", "servecheck.conformance"]
    done = subprocess.run([*command, *unmarked], capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, done.stdout
    assert "deselected" in done.stdout


def test_rules_are_well_formed():
    for contract in spec.CONTRACTS:
        for rule in rules_of(contract).values():
            assert re.fullmatch(rf"{contract}(\.[a-z0-9-]+){{2}}", rule.id)
            assert re.fullmatch(r".+\.", rule.text), rule.id


def test_case_ids_are_unique_short_and_free_of_paths(cases):
    ids = [case.id for case in cases]
    assert [name for name, count in Counter(ids).items() if count > 1] == []
    # Nothing else can be given to -k, and `#` would start a comment in a known-failures file.
    assert [name for name in ids if not re.fullmatch(r"[a-z]+:[a-z0-9_]+(\[[a-z0-9_.+-]+\])?", name)] == []
    assert [name for name in ids if len(name) > MAX_CASE_ID] == []


def test_case_ids_do_not_depend_on_seed_or_effort(cases):
    listed = servecheck("run", "--list", "--seed", 9, "--effort", 3).stdout
    assert [line.split()[0] for line in listed.splitlines()] == [case.id for case in cases]


def test_released_ids_never_vanish(cases):
    assert sorted(released_ids() - current_ids(cases)) == []


def test_new_ids_are_recorded(cases):
    assert not current_ids(cases) - released_ids(), "run `python -m tools.released`"


def test_every_schema_is_valid():
    paths = [
        path for folder in ("spec", "vectors", "servecheck/reports") for path in ROOT.glob(f"{folder}/**/*.schema.json")
    ]
    assert paths
    for path in paths:
        if "golden" not in path.parts:
            jsonschema.Draft202012Validator.check_schema(json.loads(path.read_bytes()))
