"""`servecheck run`."""

import contextlib
import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from servecheck import runner
from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.conformance.known import known_failures_text
from servecheck.conformance.results import CaseResult, Report
from servecheck.conformance.settings import SUITES, Settings
from servecheck.reference.files import check_outputs, write_text
from servecheck.reference.progress import Advance, unheard
from servecheck.terminal import progress, warn

app = command_line()


def _setting(name: str) -> Any:
    about = next(field.metadata for field in fields(Settings) if field.name == name)
    return typer.Option(f"--{name.replace('_', '-')}", metavar=about["metavar"] or None, help=about["help"])


class _ProgressBar(runner.Observer):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._stream = stack, sys.stderr
        self._advance: Advance = unheard

    def started(self, report: Report) -> None:
        self._advance = self._stack.enter_context(progress(" ".join(report.targets), len(report.cases), self._stream))

    def finished(self, case: CaseResult) -> None:
        self._advance(1)


@app.command()
def run(
    suites: Annotated[list[str] | None, typer.Argument(metavar=f"[{'|'.join(SUITES)}]...")] = None,
    worker: Annotated[str | None, _setting("worker")] = None,
    worker_cmd: Annotated[str | None, _setting("worker_cmd")] = None,
    codec_cmd: Annotated[str | None, _setting("codec_cmd")] = None,
    trace_cmd: Annotated[str | None, _setting("trace_cmd")] = None,
    cache_cmd: Annotated[str | None, _setting("cache_cmd")] = None,
    gate_cmd: Annotated[str | None, _setting("gate_cmd")] = None,
    profile: Annotated[str | None, _setting("profile")] = None,
    timeout: Annotated[float, _setting("timeout")] = Settings.timeout,
    seed: Annotated[int, _setting("seed")] = Settings.seed,
    effort: Annotated[int, _setting("effort")] = Settings.effort,
    strict: Annotated[bool, _setting("strict")] = False,
    known_failures: Annotated[str | None, _setting("known_failures")] = None,
    exit_first: Annotated[bool, typer.Option("-x", "--exitfirst", help="Stop at the first failure.")] = False,
    keyword: Annotated[str, typer.Option("-k", metavar="EXPR", help="Select cases by case id or rule id.")] = "",
    list_only: Annotated[bool, typer.Option("--list", help="List the cases and their rules; run nothing.")] = False,
    json: JsonReport = None,
    junit: Annotated[Path | None, file_option("--junit", "Write the report as JUnit XML.")] = None,
    html: HtmlReport = None,
    write_known: Annotated[Path | None, file_option("--write-known-failures", "List the cases that failed.")] = None,
    startup_timeout: Annotated[float | None, _setting("startup_timeout")] = None,
) -> None:
    """Run conformance suites against the targets given or, with none, against the reference.

    A run against a live DSPK worker evicts its engine. Exit code: 0 nothing failed, 1 a rule is broken,
    2 bad usage or it could not run.
    """
    given = locals()
    settings = Settings(**{each.name: given[each.name] for each in fields(Settings)})
    if list_only:
        for case in runner.run(suites or (), settings, keyword=keyword, list_only=True).cases:
            print(case.id, *case.rules)
        return
    check_outputs([json, junit, html], [known_failures])
    check_outputs([json, junit, html, write_known], [profile])
    with contextlib.ExitStack() as bar:
        report = runner.run(
            suites or (), settings, keyword=keyword, exit_first=exit_first, junit=junit, observer=_ProgressBar(bar)
        )
    if write_known and report.complete:
        write_text(write_known, known_failures_text(report))
    elif write_known:
        warn(f"{write_known} is not written, because not every case ran")
    conclude(report, json, html)
