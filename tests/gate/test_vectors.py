"""Each vector has the fault that it says, and each check of the reference has a vector that needs it."""

import ast
import re
import sys
from functools import cache
from pathlib import Path

import pytest

from servecheck.reference import gate
from servecheck.reference.gate.findings import Field, FindingList
from servecheck.spec.rules import Level, rules_of
from tests.gate import support
from tests.gate.support import VECTORS, check_vector

SOURCES = sorted(Path(gate.__file__).parent.rglob("*.py"))
# The single edit of each of these vectors breaks two rules.
TWO_RULES = ("finish-unknown", "finish-null", "extra-sample", "sample-faster", "secret-as-inputs", "secret-behind-link")


def each(group):
    return pytest.mark.parametrize("vector", VECTORS[group], ids=lambda vector: vector.id)


@each("valid")
def test_valid_vector_has_no_finding_that_it_does_not_name(vector):
    checked, doubts = check_vector(vector), {rule for rule in vector.rules if rule.startswith("gate.doubt.")}
    assert (support.rules_of(checked), checked.result) == (doubts, vector.expect["result"])


@each("doubtful")
def test_doubtful_vector_fails_only_when_strict(vector):
    assert check_vector(vector).result == vector.expect["result"]
    checked = check_vector(vector, strict=True)
    assert (checked.passed, support.rules_of(checked)) == (False, {vector.rules[1]})


@each("invalid")
def test_invalid_vector_breaks_its_rule_and_no_other(vector):
    checked = check_vector(vector)
    assert not checked.passed
    assert vector.rules[0] in support.rules_of(checked)
    assert len(support.rules_of(checked)) == 1 or vector.id.endswith(TWO_RULES)


def test_ids_are_unique_across_groups():
    ids = [vector.id for group in VECTORS.values() for vector in group]
    assert len(ids) == len(set(ids))


def test_warnings_are_the_bundles_should_rules():
    for rule in rules_of("gate").values():
        if rule.side == "bundle":
            assert Field("").finding(rule.id, "", "").is_warning == (rule.level is Level.SHOULD)


def checks():
    """The file and line of each call in the reference that can report a fault."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.search(r"findings\.(?!full)\w+$", ast.unparse(node.func)):
                yield path.name, node.lineno


def calling_check():
    frame = sys._getframe(2)
    while frame.f_code.co_filename.endswith("findings.py"):
        frame = frame.f_back
    return Path(frame.f_code.co_filename).name, frame.f_lineno


@cache
def lone_checks():
    """The checks that are the only one to catch some vector, which would pass without that check."""
    add, fired, lone = FindingList.add, set(), set()

    def watch(self, rule, *rest):
        fired.add((calling_check(), rule.startswith("gate.doubt.")))
        add(self, rule, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FindingList, "add", watch)
        for group, warning in (("invalid", False), ("doubtful", True)):
            for vector in VECTORS[group]:
                fired.clear()
                check_vector(vector)
                deciding = {check for check, is_warning in fired if is_warning == warning}
                lone |= deciding if len(deciding) == 1 else set()
    return lone


@pytest.mark.parametrize("check", list(checks()), ids=lambda check: f"{check[0]}:{check[1]}")
def test_some_vector_gets_through_without_this_check(check):
    assert check in lone_checks()
