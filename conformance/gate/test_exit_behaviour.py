"""Checks how a checker exits when it refuses a bundle.

Each test covers all invalid vectors at once, so that a wrong exit code fails one case and not hundreds.
"""

from collections.abc import Callable
from itertools import islice

from servecheck.conformance.cases import Case, fail, rule, undecided
from servecheck.conformance.gate.judge import Outcomes, crash, printed, refused
from servecheck.conformance.process.command import Completed
from servecheck.reference.gate.values import member
from servecheck.vectors.store import load

MAX_NAMED = 5


def _require_of_all(case: Case, outcome: Outcomes, expected: str, complaint: Callable[[Completed], str]) -> None:
    """Fail if `complaint` returns a text for the checker's run on any invalid vector."""
    vectors = load("gate", "invalid")
    if offenders := list(islice((each for each in vectors if complaint(outcome(each))), MAX_NAMED)):
        first = outcome(offenders[0])
        case.exchange = first.messages
        more = ", and perhaps more" if len(offenders) == MAX_NAMED else ""
        fail(expected, complaint(first), where=f"on {', '.join(each.id for each in offenders)}{more}")
    if not any(refused(outcome(each)) for each in vectors):
        undecided("the checker refused no bundle")


@rule("gate.checker.ends")
def test_never_crashes(gate_outcome: Outcomes, servecheck_case: Case) -> None:
    _require_of_all(servecheck_case, gate_outcome, "a verdict", crash)


@rule("gate.checker.refusal")
def test_refusal_prints_no_pass(gate_outcome: Outcomes, servecheck_case: Case) -> None:
    def complaint(done: Completed) -> str:
        return "a result that says pass" if refused(done) and member(printed(done), "result") == "pass" else ""

    _require_of_all(servecheck_case, gate_outcome, "no result", complaint)


@rule("gate.checker.message")
def test_refusal_has_a_message(gate_outcome: Outcomes, servecheck_case: Case) -> None:
    def complaint(done: Completed) -> str:
        return "no output" if refused(done) and not (done.stdout + done.stderr).strip() else ""

    _require_of_all(servecheck_case, gate_outcome, "a message", complaint)


@rule("gate.checker.exit-code")
def test_refusal_exits_1(gate_outcome: Outcomes, servecheck_case: Case) -> None:
    def complaint(done: Completed) -> str:
        return f"exit code {done.exit_code}" if refused(done) and done.exit_code != 1 else ""

    _require_of_all(servecheck_case, gate_outcome, "exit code 1", complaint)
