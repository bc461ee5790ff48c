"""`servecheck tap`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.traffic import JudgedSide, Strict, WorkerUrl, start_recorder, stop_on_signals
from servecheck.conformance.dspk.live.audit import Side
from servecheck.conformance.dspk.live.relay import Tap
from servecheck.reference.dspk.transport import Address
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reports.sections.traffic import add_statistics

app = command_line()


@app.command()
def tap(
    worker: WorkerUrl,
    listen: Annotated[
        str | None, typer.Option(metavar="URL", help="Where clients connect. Default: a free port on loopback.")
    ] = None,
    capture: Annotated[Path | None, file_option("--capture", "Append the traffic to this file, for `audit`.")] = None,
    judge: JudgedSide = Side.BOTH,
    strict: Strict = False,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Forward the traffic between a DSPK client and its worker unchanged, and check both against the rules.

    The tap's URL is the first line of output. Ctrl-C, SIGTERM or SIGHUP ends it with a summary. Exit code: 0 nothing
    failed, 1 a rule is broken, 2 bad usage or nothing to judge.
    """
    target = Address.parse(worker)
    address = Address.parse(f"{target.scheme}://:0" if listen is None else listen)
    check_outputs({Format.CAPTURE: capture, Format.JSON: json, Format.HTML: html})
    with (
        contextlib.closing(Tap(address, target)) as relay,
        contextlib.closing(start_recorder(judge, capture)) as recorder,
    ):
        stop_on_signals(relay.stop)
        print(relay.address, flush=True)
        relay.serve(recorder.add, recorder.warn)
    report = recorder.audit.report(f"traffic to {target}", strict=strict, exercised=relay.pairer.exercised)
    report.errors += filter(None, [*recorder.errors, relay.failure])
    add_statistics(report, recorder.statistics)
    conclude(report, json, html)
