"""Judges one run of a checker."""

import json
import math
from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import Case, fail, require
from servecheck.conformance.process.command import Completed
from servecheck.reference.gate.values import MISSING, member, same, shown
from servecheck.vectors.store import Vector

Outcomes = Callable[[Vector], Completed]

ENDS, RESULT, REFUSAL = "gate.checker.ends", "gate.checker.result", "gate.checker.refusal"
TOLERANCE = 1e-6
_SHELL_ERRORS = {126: "a command that cannot be run (exit 126)", 127: "a command that was not found (exit 127)"}


def crash(done: Completed) -> str:
    return done.crash or _SHELL_ERRORS.get(done.exit_code, "")


def refused(done: Completed) -> bool:
    return done.exit_code != 0 and not crash(done)


def printed(done: Completed) -> Any:
    """The JSON value that the checker printed on stdout, or MISSING if its output is not JSON."""
    try:
        return json.loads(done.stdout)
    except (ValueError, RecursionError):
        return MISSING


def require_pass(case: Case, done: Completed, expected: dict[str, Any], bundle: str) -> None:
    case.exchange = done.messages
    require(not crash(done), "a pass", crash(done), rule=ENDS, where=bundle)
    require(done.exit_code == 0, "a pass", f"a refusal with exit code {done.exit_code}", where=bundle, field="exit")
    if not isinstance(result := printed(done), dict):
        fail("one JSON object on stdout", shown(done.stdout), rule=RESULT, where=bundle, field="stdout")
    _require_fields(result, expected, "")


def require_refusal(case: Case, done: Completed, bundle: str) -> None:
    case.exchange = done.messages
    require(not crash(done), "a refusal", crash(done), rule=ENDS, where=bundle)
    require(done.exit_code != 0, "a refusal", "exit code 0", where=bundle, field="exit")
    says_pass = member(printed(done), "result") == "pass"
    require(not says_pass, "no result", "a result that says pass", rule=REFUSAL, where=bundle, field="stdout")


def _require_fields(actual: Any, expected: dict[str, Any], pointer: str) -> None:
    """Require each expected field of the result. Extra fields and any order of keys are allowed."""
    for key, wanted in expected.items():
        got = member(actual, key)
        if isinstance(wanted, dict):
            _require_fields(got, wanted, f"{pointer}/{key}")
        else:
            where = f"{pointer}/{key} of the result"
            require(_agrees(key, got, wanted), shown(wanted), shown(got), rule=RESULT, where=where, field="stdout")


def _agrees(key: str, got: Any, wanted: Any) -> bool:
    if key.endswith(("_seconds", "_pct", "_speedup")):
        # Without the bound, `isclose` would raise OverflowError for an integer with hundreds of digits.
        is_number = type(got) in (int, float) and abs(got) < 1e300
        return is_number and math.isclose(got, wanted, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return same(wanted, got.lower() if key.endswith("_sha256") and isinstance(got, str) else got)
