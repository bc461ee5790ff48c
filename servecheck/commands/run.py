"""`servecheck run`."""

import contextlib
import gc
import inspect
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from servecheck import runner
from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, JunitReport, conclude
from servecheck.conformance.known import updated_known_failures
from servecheck.conformance.results import CaseResult, Report
from servecheck.conformance.settings import SUITES, Settings, flag
from servecheck.reference.files import inherited_descriptor, read_text, write_text
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.terminal import progress, warn

app = command_line()
_ALLOCATIONS_PER_COLLECTION = 50_000
"""With Python's default, garbage collection takes a tenth of a run's CPU time, and finds almost nothing."""


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**options` in the command's signature by one option for each field of Settings, for Typer to read."""
    suites, *own, _ = inspect.signature(command).parameters.values()
    options = []
    for each in fields(Settings):
        option = typer.Option(flag(each.name), metavar=each.metadata["metavar"] or None, help=each.metadata["help"])
        options.append(own[0].replace(name=each.name, default=each.default, annotation=Annotated[each.type, option]))
    command.__signature__ = inspect.Signature([suites, *options, *own])  # type: ignore[attr-defined]
    return command


class _ProgressBar(runner.Observer):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._stream = stack, sys.stderr
        self._advance: Advance = ignore_progress

    def started(self, report: Report) -> None:
        self._advance = self._stack.enter_context(progress(" ".join(report.targets), len(report.cases), self._stream))

    def finished(self, case: CaseResult) -> None:
        self._advance(1)


@app.command()
@_with_settings
def run(
    suites: Annotated[list[str] | None, typer.Argument(metavar=f"[{'|'.join(SUITES)}]...")] = None,
    *,
    exit_first: Annotated[bool, typer.Option("-x", "--exitfirst", help="Stop at the first failure.")] = False,
    keyword: Annotated[str, typer.Option("-k", metavar="EXPR", help="Select cases by case id or rule id.")] = "",
    list_only: Annotated[bool, typer.Option("--list", help="List the cases and their rules; run nothing.")] = False,
    json: JsonReport = None,
    junit: JunitReport = None,
    html: HtmlReport = None,
    write_known: Annotated[Path | None, file_option("--write-known-failures", "List the failures in FILE.")] = None,
    **options: Any,
) -> None:
    """Run conformance suites against the targets given or, with none, against the reference.

    Exit code: 0 nothing failed, 1 a rule is broken, 2 bad usage or it could not run.
    """
    settings = Settings(**options)
    if list_only:
        for case in runner.run(suites or (), settings, keyword=keyword, list_only=True).cases:
            print(case.id, *case.rules)
        return
    outputs = {Format.JSON: json, Format.HTML: html, Format.JUNIT: junit, Format.KNOWN_FAILURES: write_known}
    check_outputs(outputs, [settings.profile])
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    with contextlib.ExitStack() as bar:
        report = runner.run(suites or (), settings, keyword=keyword, exit_first=exit_first, observer=_ProgressBar(bar))
    if write_known and report.complete:
        old_text = read_text(write_known) if write_known.is_file() and not inherited_descriptor(write_known) else ""
        write_text(write_known, updated_known_failures(report, old_text))
    elif write_known:
        warn(f"{write_known} is not written, because not every case ran")
    conclude(report, json, html, junit)
