"""What `audit` and `tap` share: their options, and an audit's result as a run's report."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.audit import ONE_REPLY, Audit, Side
from servecheck.reference.files import atomic_path, refuse_overwrite
from servecheck.reference.text import counted
from servecheck.reports.console import print_report
from servecheck.reports.document import report_json
from servecheck.reports.html import report_html
from servecheck.terminal import complain

Judge = Annotated[Side, typer.Option("--judge", case_sensitive=False, help="Whose rules to judge.")]
Strict = Annotated[bool, typer.Option("--strict", help="A broken SHOULD fails too.")]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.")]
Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write the report as one HTML page.")]


def audit_report(audit: Audit, source: str, *, strict: bool, exercised: Iterable[str] = ()) -> Report:
    """One case for each rule, named after it. `exercised` adds the rules that only a tap can see kept."""
    target = f"{source}, {counted(audit.exchanges, 'request')}"
    report, tested = Report(Settings(strict=strict), targets={"dspk": target}), audit.exercised.union(exercised)
    for rule in audit.rules:
        case = CaseResult(rule.id, (rule.id,), Status.PASSED)
        if count := audit.counts[rule.id]:
            first, *others = audit.findings[rule.id]
            if count > len(others) + 1:
                first = replace(first, where=f"{first.where}; the first of {count}")
            case.findings = (first, *others)
        elif rule.id == ONE_REPLY and audit.unanswered:
            case.outcome, case.reason = Status.UNDECIDED, f"no reply was seen to {counted(audit.unanswered, 'request')}"
        elif rule.id not in tested:
            case.outcome, case.reason = Status.NOT_APPLICABLE, "the traffic did not put it to the test"
        report.cases.append(case)
    if audit.shortfall:
        report.errors.append(f"{source}: {audit.shortfall}")
    return report


@contextlib.contextmanager
def reporting(capture: Path | None, json: Path | None, html: Path | None) -> Iterator[Callable[[Report], None]]:
    """Opens the outputs first, so that an unwritable one costs no traffic. Shows the report at the end, and exits."""
    refuse_overwrite((capture, json, html))
    reports: list[Report] = []
    with contextlib.ExitStack() as outputs:
        writers = (json, report_json), (html, report_html)
        staged = [(outputs.enter_context(atomic_path(path)), writer) for path, writer in writers if path]
        yield reports.append
        (report,) = reports
        for path, writer in staged:
            path.write_text(writer(report), encoding="utf-8")
    if any(case.status is not Status.NOT_APPLICABLE for case in report.cases):
        print_report(report)
    for error in report.errors:
        complain(error)
    raise typer.Exit(report.exit_code)
