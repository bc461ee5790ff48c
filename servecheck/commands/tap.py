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
from servecheck.commands.traffic import Judge, Strict, audit_report
from servecheck.reference.dspk.traffic.audit import OVER_RDMA, Audit, Side
from servecheck.reference.dspk.traffic.capture import Exchange, append_exchange
from servecheck.reference.dspk.traffic.relay import Tap
from servecheck.reference.dspk.traffic.statistics import Statistics
from servecheck.reference.dspk.transport import Address
from servecheck.reference.files import check_outputs
from servecheck.reference.text import printable
from servecheck.spec.rules import Level, find_rule
from servecheck.terminal import warn

app = command_line()
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class _Recorder:
    """Writes each exchange down, judges it, and announces a rule's 1st, 10th, 100th... breach."""

    def __init__(self, audit: Audit) -> None:
        self.audit, self.statistics = audit, Statistics()
        self.capture: FileIO | None = None
        self.errors: list[str] = []
        self._lines = 0

    def __call__(self, exchange: Exchange) -> None:
        self._lines += 1
        if self.capture:
            try:
                append_exchange(self.capture, exchange)
            except OSError as error:
                self.errors.append(f"{self.capture.name}: {error.strerror}; it stops before line {self._lines}")
                self.capture = None
                _warn(self.errors[-1])
        self.statistics.add(exchange)
        if exchange.rdma and not self.audit.rdma_connections:
            _warn(f"connection {exchange.connection} uses RDMA. {OVER_RDMA}")
        counts = self.audit.counts.copy()
        for finding in self.audit.add(exchange, self._lines if self.capture else None):
            counts[finding.rule] += 1
            if str(count := counts[finding.rule]).rstrip("0") == "1":
                label = "FAILED" if find_rule(finding.rule).level is Level.MUST else "WARNED"
                again = f", {count} times now" * (count > 1)
                with contextlib.suppress(OSError):  # whoever read the URL may have gone
                    print(f"{label}  {finding.rule}{again}: {printable(str(finding), 300)}", flush=True)


def _warn(message: str) -> None:
    with contextlib.suppress(OSError):
        warn(message)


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
    target, recorder = Address.parse(worker), _Recorder(Audit(judge))
    address = Address.parse(f"{target.scheme}://:0" if listen is None else listen)
    check_outputs([capture, json, html])
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(Tap(address, target, recorder, _warn)))
        if capture:
            recorder.capture = stack.enter_context(FileIO(str(capture), "w"))
        _stop_on_signal(relay)
        print(relay.address, flush=True)
        relay.serve()
    report = audit_report(recorder.audit, f"traffic to {target}", strict=strict, exercised=relay.wiretap.exercised)
    report.errors += filter(None, [*recorder.errors, relay.failure])
    add_statistics(report, recorder.statistics)
    conclude(report, json, html)
