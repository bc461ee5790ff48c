"""Checks the verdict that a checker gives each vector and, where it passes, the figures that it prints."""

from servecheck.conformance.cases import Case, each_vector, rule
from servecheck.conformance.gate.generated import valid_bundle
from servecheck.conformance.gate.judge import Outcomes, printed, require_pass, require_refusal
from servecheck.conformance.gate.target import Checker
from servecheck.conformance.settings import Settings
from servecheck.reference.findings import Finding
from servecheck.reference.gate.values import member
from servecheck.vectors.store import Vector, load

GENERATED_PER_EFFORT = 5


def _about(vector: Vector) -> str:
    return f"bundle {vector.id}; the mistake that it tests a checker for: {vector.catches}"


@each_vector(load("gate", "valid"))
def test_passes(vector: Vector, gate_outcome: Outcomes, servecheck_case: Case) -> None:
    require_pass(servecheck_case, gate_outcome(vector), vector.expect["result"], _about(vector))


@each_vector(load("gate", "doubtful"))
def test_warns(vector: Vector, gate_outcome: Outcomes, servecheck_case: Case) -> None:
    done = gate_outcome(vector)
    require_pass(servecheck_case, done, vector.expect["result"], _about(vector))
    warnings = member(printed(done), "warnings")
    if not (done.stderr.strip() or (isinstance(warnings, list) and warnings)):
        servecheck_case.note(Finding(vector.rules[1], "a warning on stderr", "none", _about(vector), "stderr"))


@rule("gate.accept.valid", "gate.checker.result")
def test_generated(gate_checker: Checker, servecheck_case: Case, servecheck_settings: Settings) -> None:
    """Valid bundles with random sizes and times pass, with the right figures."""
    random = servecheck_case.random()
    for index in range(GENERATED_PER_EFFORT * servecheck_settings.effort):
        vector, about = valid_bundle(random, index)
        require_pass(servecheck_case, gate_checker.run(vector), vector.expect["result"], about)


@each_vector(load("gate", "invalid"))
def test_refuses(vector: Vector, gate_outcome: Outcomes, servecheck_case: Case) -> None:
    done = gate_outcome(vector)
    servecheck_case.exchange = done.messages
    if "secret" in vector.expect and vector.expect["secret"] in done.stdout + done.stderr:
        expected = "no content of a file outside the bundle"
        servecheck_case.note(Finding(vector.rules[1], expected, repr(vector.expect["secret"]), _about(vector)))
    require_refusal(servecheck_case, done, _about(vector))
