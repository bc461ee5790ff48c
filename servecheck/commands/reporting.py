"""The report options and the last step of every command that gives a verdict."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from servecheck.commands.common import file_option
from servecheck.conformance.results import Report, Status
from servecheck.reference.files import write_text
from servecheck.reports.console import print_report
from servecheck.reports.document import report_json
from servecheck.reports.html import report_html
from servecheck.reports.junit import report_junit
from servecheck.terminal import complain

JsonReport = Annotated[Path | None, file_option("--json", "Write the report as JSON.")]
HtmlReport = Annotated[Path | None, file_option("--html", "Write the report as one HTML page.")]
JunitReport = Annotated[Path | None, file_option("--junit", "Write the report as JUnit XML.")]


def conclude(report: Report, json: Path | None, html: Path | None, junit: Path | None = None) -> NoReturn:
    """Write the report's files, print it, and exit with its code. It is printed even if a file cannot be written."""
    try:
        for path, form in (json, report_json), (html, report_html), (junit, report_junit):
            if path:
                write_text(path, form(report), 0o600 if report.private else 0o666)
    finally:
        if any(case.status not in (Status.NOT_RUN, Status.NOT_APPLICABLE) for case in report.cases):
            print_report(report)
        for error in report.obstacles:
            complain(error)
    if report.interrupted:
        raise KeyboardInterrupt
    raise typer.Exit(report.exit_code)
