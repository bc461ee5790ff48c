"""A suite with a case for each way in which a case can end. TOY_CASES names those that it has in one run."""

import os
import warnings

import pytest

from servecheck.conformance.cases import CannotRun, Violation, not_applicable, require, rule, undecided
from servecheck.conformance.process.command import Command
from servecheck.reference.findings import Finding, Message

HOSTILE = "<script>alert(1)</script>]]>&\x1b[31m\x9b\x00\x07\r\n\u202e\ud800[bold]{{ 7 * 7 }}"


@rule("gate.toy.sound")
def passes():
    assert 1 + 1 == 2


@rule("gate.toy.must")
def breaks_must():
    exchange = (Message("request", (("status", "0"),)), Message("reply", (("head.seq", "3"), ("status", "BAD"))))
    raise Violation(Finding("", "OK", "BAD", "seq 3", "status", exchange))


@rule("gate.toy.must")
def breaks_assert():
    answer = 41
    assert answer == 42


@rule("gate.toy.sound")
def cut_short():
    require(False, "OK", "BAD", rule="gate.toy.must")


@rule("gate.toy.sound")
def rests_on_must(servecheck_case):
    servecheck_case.rests_on("gate.toy.must")


@rule("gate.toy.sound")
def avoids_must(servecheck_case):
    require(servecheck_case.is_broken("gate.toy.must"), "OK", "BAD", rule="gate.toy.must")


@rule("gate.toy.must")
def keeps_must():
    require(True, "OK", "OK")


@rule("gate.toy.sound")
def breaks_should(servecheck_case):
    servecheck_case.note(Finding("gate.toy.should", "a greeting", "silence"))


@rule("gate.toy.must")
def cannot_tell():
    undecided(HOSTILE)


@rule("gate.toy.should")
def does_not_apply():
    not_applicable("it never speaks")


@rule("gate.toy.sound")
def skips():
    pytest.skip("not today")


@rule("gate.toy.sound")
def has_a_bug():
    raise KeyError(HOSTILE)


@rule("gate.toy.sound")
def unreachable():
    raise CannotRun("nothing listens")


@rule("gate.toy.sound")
def deprecated():
    warnings.warn("old", DeprecationWarning, stacklevel=1)


@rule("gate.toy.must")
def hostile(servecheck_case):
    evidence = (Message(HOSTILE, ((HOSTILE, HOSTILE), ("long", "x" * 100_000))),)
    servecheck_case.figures["noise"] = {"mean": 0.25, "summary": f"It hums. {HOSTILE}"}
    servecheck_case.figures["quiet"] = {"count": 3}
    for rule_id in ("gate.toy.must", "gate.toy.should"):
        servecheck_case.note(Finding(rule_id, HOSTILE, HOSTILE, HOSTILE, HOSTILE, evidence))


@rule("gate.toy.sound")
def runs_command(servecheck_settings):
    done = Command.for_suite(servecheck_settings, "gate").run()
    require(done.exit_code == 0, "exit code 0", done.crash or done.exit_code)


for name in os.environ.get("TOY_CASES", "passes").split():
    globals()[name].__name__ = f"test_{name}"
    globals()[f"test_{name}"] = globals()[name]
