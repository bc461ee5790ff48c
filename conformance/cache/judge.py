"""What a run shows about the rules."""

import json
import re
from fractions import Fraction
from typing import Any

from servecheck.conformance.cache.target import Run
from servecheck.conformance.cases import Case, fail, require
from servecheck.conformance.process.command import Completed
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import printable

# Half a unit for rounding, and one that the spec allows.
TOLERANCE = Fraction(15, 10**7)
PLAN_TOLERANCE = 1.000001e-6
_PLAN_FIGURES = {"hit_rate": PLAN_TOLERANCE, "decode_hit_rate": PLAN_TOLERANCE, "read_bytes": 0, "peak_bytes": 0}
"""The figures of a plan's row that are checked, each with its tolerance."""
_LINE = re.compile(r"\s*(-?[0-9]{1,12}\.[0-9]{6})[ \t]+(-?[0-9]{1,12}\.[0-9]{6})\s*")
_FIGURES = re.compile(r"^[ \t]*(-?(\d+\.\d+|nan|inf)[ \t\r]*){2}$", re.MULTILINE | re.IGNORECASE)


def ended(case: Case, run: Run) -> Completed:
    """The run, which is from now on the case's evidence, if it neither crashed nor hung."""
    done = run.done
    case.exchange = lambda: (*_inputs(run), *done.messages())
    if done.crash:
        case.note(Finding("", _wanted(run), done.crash))
        fail("an exit", done.crash, rule="cache.command.ends")
    return done


def _wanted(run: Run) -> str:
    return "a refusal" if run.expect["outcome"] == "refusal" else str(run.expect.get("line", "a plan"))


def _inputs(run: Run) -> list[Message]:
    fields = [("trace", run.input["trace"] or "a file that does not exist")]
    if "keep" in run.input:
        keep = run.input["keep"]
        fields.append(("keep map", "a file that does not exist" if keep is None else printable(keep, 120)))
    if layers := run.expect.get("layers"):
        fields.append(("counted tokens", str(run.expect["tokens"])))
        fields.append(("misses by layer", printable(" ".join(str(layer["misses"]) for layer in layers), 200)))
    return [Message("the case", tuple(fields))]


def shown(done: Completed) -> str:
    if done.exit_code:
        return (
            f"exit code {done.exit_code} ({printable(done.stderr.strip() or done.stdout.strip(), 200) or 'no message'})"
        )
    return printable(done.stdout.strip(), 200) or "exit code 0 and no output"


def figures(text: str) -> tuple[Fraction, Fraction] | None:
    match = _LINE.fullmatch(text)
    return (Fraction(match[1]), Fraction(match[2])) if match else None


def prints(done: Completed, line: str) -> bool:
    """Whether it printed this line, give or take the last decimal."""
    printed, wanted = figures(done.stdout), figures(line)
    return bool(printed and wanted and all(abs(a - b) <= TOLERANCE for a, b in zip(printed, wanted, strict=True)))


def refused(done: Completed) -> bool:
    return done.exit_code != 0 and not _FIGURES.search(done.stdout[:100_000])


def stderr_lines(done: Completed) -> set[str]:
    """The lines on stderr, without the name of the temporary folder, which differs from one run to the next."""
    return {line.strip() for line in re.sub(r"/case\w+/", "/", done.stderr).splitlines()} - {""}


def check_result(run: Run, done: Completed, catches: str = "", rule: str = "") -> None:
    expect = run.expect
    require(not refused(done), expect["line"], shown(done), rule=rule)
    printed = figures(done.stdout)
    if printed is None or done.exit_code:
        fail(f"exit code 0 and the line {expect['line']}", shown(done), rule="cache.command.line", field="stdout")
    misses, tokens = sum(layer["misses"] for layer in expect["layers"]), expect["tokens"]
    if abs(printed[0] - Fraction(misses, tokens)) > TOLERANCE:
        actual = f"{shown(done)}, which is {float(printed[0] * tokens):.1f} misses"
        where = f"this case looks for {catches}" if catches else ""
        fail(f"{expect['line']}, which is {misses} misses", actual, rule=rule, where=where, field="stdout")
    if abs(printed[1] - 1 + Fraction(misses, expect["picks"])) > TOLERANCE:
        blamed = "cache.count.figures" if rule == "" and not any(map(_special, expect["layers"])) else rule
        fail(
            expect["line"], shown(done), rule=blamed, where="the misses are right, the hit rate is not", field="stdout"
        )


def _special(layer: dict[str, int]) -> bool:
    """Whether the layer's share of the hit rate hangs on a rule of its own."""
    return bool(layer["unfilled"] or layer["resident"])


def check_plan(run: Run, done: Completed, catches: str = "") -> None:
    require(not done.exit_code and run.written is not None, "exit code 0 and a JSON file", shown(done), field="exit")
    rows, hint = _plan_rows(run.written or b""), f"; this case looks for {catches}" if catches else ""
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
