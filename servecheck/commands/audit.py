"""`servecheck audit`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.traffic import JudgedSide, Strict
from servecheck.conformance.dspk.live.audit import Side, TrafficAudit
from servecheck.conformance.dspk.live.statistics import TrafficStatistics
from servecheck.reference.dspk.capture import read_capture
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reports.sections.traffic import add_statistics
from servecheck.terminal import progress

app = command_line()


@app.command()
def audit(
    capture: Annotated[Path, typer.Argument(metavar="CAPTURE", help="JSON Lines, as `tap` writes; - for stdin.")],
    judge: JudgedSide = Side.BOTH,
    strict: Strict = False,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Check a capture of DSPK traffic against the rules. It needs no profile, since the HELLO gives the model's shape.

    Exit code: 0 nothing failed, 1 a rule is broken or the file is not a capture, 2 bad usage or nothing to judge.
    """
    judged, statistics, piped = TrafficAudit(judge), TrafficStatistics(), str(capture) == "-"
    name = "stdin" if piped else str(capture)
    check_outputs({Format.JSON: json, Format.HTML: html}, [capture])
    with (
        sys.stdin.buffer if piped else capture.open("rb") as stream,
        progress(name, None if piped else capture.stat().st_size or None) as advance,
    ):
        for line, exchange in read_capture(stream, name):
            judged.add(exchange, line)
            statistics.add(exchange)
            advance(2 * (len(exchange.request or b"") + len(exchange.reply or b"")))
    report = judged.report(name, strict=strict)
    add_statistics(report, statistics)
    conclude(report, json, html)
