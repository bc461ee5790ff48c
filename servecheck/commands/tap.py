"""`servecheck tap`."""

import contextlib
import signal
from io import FileIO
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.statistics import add_statistics
from servecheck.commands.traffic import Judge, Recorder, Strict, audit_report, warn_if_heard
from servecheck.conformance.dspk.live.audit import Audit, Side
from servecheck.conformance.dspk.live.relay import Tap
from servecheck.reference.dspk.transport import Address
from servecheck.reference.files import check_outputs

app = command_line()
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def _stop_on_signal(relay: Tap) -> None:
    def stop(number: int, frame: object) -> None:
        relay.stop()
        signal.signal(number, signal.default_int_handler)  # a second one does not wait

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)


@app.command()
def tap(
    worker: Annotated[str, typer.Option(metavar="URL", help="The worker's tcp://, ofl:// or o1tcp:// URL.")],
    listen: Annotated[
        str | None, typer.Option(metavar="URL", help="Where clients connect. Default: a free port on loopback.")
    ] = None,
    capture: Annotated[Path | None, file_option("--capture", "Record the traffic, for `audit`.")] = None,
    judge: Judge = Side.BOTH,
    strict: Strict = False,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Pass the traffic between a DSPK client and its worker on unchanged, and judge both.

    The tap's URL is the first line of output. Ctrl-C or SIGTERM ends it with a summary. Exit code: 0 nothing failed,
    1 a rule is broken, 2 bad usage or nothing to judge.
    """
    target, recorder = Address.parse(worker), Recorder(Audit(judge))
    address = Address.parse(f"{target.scheme}://:0" if listen is None else listen)
    check_outputs([capture, json, html])
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(Tap(address, target, recorder, warn_if_heard)))
        if capture:
            recorder.capture = stack.enter_context(FileIO(str(capture), "w"))
        _stop_on_signal(relay)
        print(relay.address, flush=True)
        relay.serve()
    report = audit_report(recorder.audit, f"traffic to {target}", strict=strict, exercised=relay.wiretap.exercised)
    report.errors += filter(None, [*recorder.errors, relay.failure])
    add_statistics(report, recorder.statistics)
    conclude(report, json, html)
