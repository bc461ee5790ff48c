"""Formats a finding as text, in the same way in the terminal, in pytest's output and in JUnit."""

import shlex
from collections.abc import Iterator

from servecheck.conformance.results import CaseResult
from servecheck.conformance.settings import Settings, flag
from servecheck.conformance.suites import suite_of
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import printable
from servecheck.spec.rules import find_rule

MAX_VALUE, MAX_COMMAND = 400, 100_000
WIDTH = 116


def explain(finding: Finding, label: str, *, exchange: bool = True) -> list[str]:
    rule = find_rule(finding.rule)
    lines = [f"{label.upper():7} {rule.id} ({rule.level})", f"  {rule.text}", f"  {printable(str(finding), 1500)}"]
    if exchange:
        offending = offending_message(finding)
        for message in finding.exchange:
            lines += message_lines(message, finding.field if message is offending else "")
    return lines


def explain_case(settings: Settings, case: CaseResult, *, repeat: bool = True) -> list[str]:
    """Each finding of a case in full, and then the command that repeats the case."""
    lines = [line for finding in case.findings for line in explain(finding, case.status_of(finding.rule))]
    if lines and repeat and case.is_repeatable:
        lines.append(f"  repeat: {repeat_command(settings, case.id)}")
    return lines


def offending_message(finding: Finding) -> Message | None:
    return next((message for message in reversed(finding.exchange) if finding.field in dict(message.fields)), None)


def message_title(message: Message) -> str:
    """A title that starts with `$ ` is a command for the user to copy, so it is not shortened like other text."""
    return printable(message.title, MAX_COMMAND if message.title.startswith("$ ") else MAX_VALUE)


def message_lines(message: Message, marked: str) -> Iterator[str]:
    """The title, then the fields, as many to a line as fit. A new part (`entries[1].`) starts a new line."""
    yield f"    {message_title(message)}"
    line, part = "", ""
    for name, value in message.fields:
        owner, _, short = name.rpartition(".")
        cell = f"{printable(short)}={printable(value, MAX_VALUE)}"
        cell = f">>> {cell} <<<" if name == marked else cell
        if line and (owner != part or len(line) + len(cell) > WIDTH):
            yield line
            line = ""
        line = f"{line}  {cell}" if line else f"      {printable(owner) + ': ' if owner else ''}{cell}"
        part = owner
    if line:
        yield line


def repeat_command(settings: Settings, case_id: str) -> str:
    """The command that runs one case again."""
    suite, defaults = suite_of(case_id), Settings()
    words = ["servecheck", "run", suite.name]
    for name in [*(target.setting for target in suite.targets), *suite.repeated, "timeout", "seed", "effort"]:
        if (value := getattr(settings, name)) != getattr(defaults, name):
            words += [flag(name), str(value)]
    return printable(shlex.join([*words, *["--strict"] * settings.strict, "-k", case_id]))
