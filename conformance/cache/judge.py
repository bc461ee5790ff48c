"""Compares a simulator's output with the expected result, and fails the case if they differ."""

import json
import re
from fractions import Fraction
from typing import Any

from servecheck.conformance.cache.target import CacheRun
from servecheck.conformance.cases import Case, fail, require
from servecheck.conformance.process.command import Completed
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import printable

# In the sixth decimal: half a unit for rounding, plus the one unit that the spec allows.
TOLERANCE = Fraction(15, 10**7)
PLAN_TOLERANCE = 1.000001e-6
_PLAN_FIGURES = {"hit_rate": PLAN_TOLERANCE, "decode_hit_rate": PLAN_TOLERANCE, "read_bytes": 0, "peak_bytes": 0}
"""The figures of a plan's row that are checked, each with its tolerance."""
_LINE = re.compile(r"\s*(-?[0-9]{1,12}\.[0-9]{6})[ \t]+(-?[0-9]{1,12}\.[0-9]{6})\s*")
_FIGURES = re.compile(r"^[ \t]*(-?(\d+\.\d+|nan|inf)[ \t\r]*){2}$", re.MULTILINE | re.IGNORECASE)


def require_exit(case: Case, run: CacheRun) -> Completed:
    """Attach the run to the case as evidence, and return its output. Fails the case if it crashed or hung."""
    done = run.done
    case.exchange = lambda: (*_inputs(run), *done.messages())
    if done.crash:
        case.note(Finding("", _wanted(run), done.crash))
        fail("a normal exit", done.crash, rule="cache.command.ends")
    return done


def _wanted(run: CacheRun) -> str:
    return "a refusal" if run.expect["outcome"] == "refusal" else str(run.expect.get("line", "a plan"))


def _inputs(run: CacheRun) -> list[Message]:
    fields = [("trace", run.input["trace"] or "a file that does not exist")]
    if "keep" in run.input:
        keep = run.input["keep"]
        fields.append(("keep map", "a file that does not exist" if keep is None else printable(keep, 120)))
    if layers := run.expect.get("layers"):
        fields.append(("counted tokens", str(run.expect["tokens"])))
        fields.append(("misses by layer", printable(" ".join(str(layer["misses"]) for layer in layers), 200)))
    return [Message("the case", tuple(fields))]


def summary(done: Completed) -> str:
    """A short description of the output, for a finding."""
    if done.exit_code:
        message = printable(done.stderr.strip() or done.stdout.strip(), 200) or "no message"
        return f"exit code {done.exit_code} ({message})"
    return printable(done.stdout.strip(), 200) or "exit code 0 and no output"


def figures(text: str) -> tuple[Fraction, Fraction] | None:
    match = _LINE.fullmatch(text)
    return (Fraction(match[1]), Fraction(match[2])) if match else None


def prints(done: Completed, line: str) -> bool:
    """Whether the simulator printed this line, allowing for rounding in the last decimal."""
    printed, wanted = figures(done.stdout), figures(line)
    return bool(printed and wanted and all(abs(a - b) <= TOLERANCE for a, b in zip(printed, wanted, strict=True)))


def refused(done: Completed) -> bool:
    """Whether the simulator exited with an error and printed no figures."""
    return done.exit_code != 0 and not _FIGURES.search(done.stdout[:100_000])


def stderr_lines(done: Completed) -> set[str]:
    """The lines on stderr, without the name of the temporary folder, which differs from one run to the next."""
    return {line.strip() for line in re.sub(r"/case\w+/", "/", done.stderr).splitlines()} - {""}


def check_result(run: CacheRun, done: Completed, catches: str = "") -> None:
    expect = run.expect
    require(not refused(done), expect["line"], summary(done))
    printed = figures(done.stdout)
    if printed is None or done.exit_code:
        fail(f"exit code 0 and the line {expect['line']}", summary(done), rule="cache.command.line", field="stdout")
    misses, tokens = sum(layer["misses"] for layer in expect["layers"]), expect["tokens"]
    if abs(printed[0] - Fraction(misses, tokens)) > TOLERANCE:
        actual = f"{summary(done)}, which is {float(printed[0] * tokens):.1f} misses"
        where = f"this case is designed to catch: {catches}" if catches else ""
        fail(f"{expect['line']}, which is {misses} misses", actual, where=where, field="stdout")
    if abs(printed[1] - 1 + Fraction(misses, expect["picks"])) > TOLERANCE:
        # Unfilled picks and resident layers enter the hit rate by their own rules, which the case then names.
        rule = (
            "" if any(layer["unfilled"] or layer["resident"] for layer in expect["layers"]) else "cache.count.figures"
        )
        fail(
            expect["line"], summary(done), rule=rule, where="the misses are right, but not the hit rate", field="stdout"
        )


def check_plan(run: CacheRun, done: Completed, catches: str = "") -> None:
    require(not done.exit_code and run.written is not None, "exit code 0 and a JSON file", summary(done), field="exit")
    rows, hint = _plan_rows(run.written or b""), f"; this case is designed to catch: {catches}" if catches else ""
    for wanted in run.expect["rows"]:
        where = "{pool} {policy} at {budget_bytes} bytes".format(**wanted)
        found = [row for row in rows if all(row.get(key) == wanted[key] for key in ("budget_bytes", "pool", "policy"))]
        require(len(found) == 1, "one row", len(found), rule="cache.plan.figures", where=where)
        for key in (key for key in _PLAN_FIGURES if key in wanted):
            value, slack = found[0].get(key), _PLAN_FIGURES[key]
            holds = isinstance(value, int | float) and wanted[key] - slack <= value <= wanted[key] + slack
            require(holds, f"{key} {wanted[key]}", printable(repr(value), 60), where=where + hint)


def _plan_rows(written: bytes) -> list[dict[str, Any]]:
    try:
        rows = json.loads(written)["rows"]
    except (ValueError, RecursionError, TypeError, KeyError):
        rows = None
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        text = printable(written[:200].decode(errors="replace"))
        fail("a JSON object with a list of rows", text or "an empty file", rule="cache.plan.figures")
    return rows
