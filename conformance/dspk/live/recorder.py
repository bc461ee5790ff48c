"""Capturing and judging live traffic without making it wait."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from servecheck.conformance.dspk.live.audit import OVER_RDMA, TrafficAudit
from servecheck.conformance.dspk.live.background import BackgroundQueue
from servecheck.conformance.dspk.live.statistics import TrafficStatistics
from servecheck.reference.dspk.capture import CaptureWriter, Exchange
from servecheck.reference.text import printable
from servecheck.spec.rules import Level, find_rule


class Recorder:
    """Writes each exchange to the capture, if there is one, and judges it.

    Writing, judging and printing each have a thread, so none of them can block the traffic or each other. `show`
    prints a finding, and `warn` a warning. Read `audit`, `statistics` and `errors` only after `close`.
    """

    def __init__(
        self, audit: TrafficAudit, capture: Path | None, show: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self.audit, self.statistics = audit, TrafficStatistics()
        self.errors: list[str] = []
        self._show, self._warn = show, warn
        self._writer = writer = CaptureWriter(capture) if capture else None
        self._lines, self._earlier_connections = (writer.lines, writer.last_connection) if writer else (0, 0)
        self._printing = BackgroundQueue()
        self._writing = BackgroundQueue(lambda reason: self._fail(f"{capture}: {reason}, so the capture ends early"))
        self._judging = BackgroundQueue(lambda reason: self._fail(f"judging stopped before the traffic did: {reason}"))
        if writer and writer.dropped_bytes:
            self.warn(f"{capture}: removed its last line, which was cut off after {writer.dropped_bytes} bytes")

    def add(self, exchange: Exchange, note: str = "") -> None:
        """Returns at once. A `note` on the exchange is printed as a warning, with the connection's number."""
        exchange, line = replace(exchange, connection=exchange.connection + self._earlier_connections), None
        size = len(exchange.request or b"") + len(exchange.reply or b"")
        if note:
            self.warn(f"connection {exchange.connection}: {note}")
        has_line = exchange.request is not None or exchange.faults or exchange.rdma
        if self._writer and has_line and not self._writing.failed:
            line = self._lines = self._lines + 1
            self._writing.put(partial(self._writer.append, exchange), size)
        self._judging.put(partial(self._judge, exchange, line), size)

    def warn(self, message: str) -> None:
        self._printing.put(partial(self._warn, message))

    def close(self) -> None:
        for work in self._writing, self._judging, self._printing:
            work.close()
        if self._writer:
            self._writer.close()

    def _fail(self, message: str) -> None:
        self.errors.append(message)
        self.warn(message)

    def _judge(self, exchange: Exchange, line: int | None) -> None:
        """Prints the 1st, 10th, 100th... violation of each rule, so that a repeated fault does not flood the screen."""
        self.statistics.add(exchange)
        if exchange.rdma and not self.audit.rdma_connections:
            self.warn(f"connection {exchange.connection} uses RDMA. {OVER_RDMA}")
        counts = self.audit.counts.copy()
        for finding in self.audit.add(exchange, line):
            counts[finding.rule] += 1
            if str(count := counts[finding.rule]).rstrip("0") == "1":
                label = "FAILED" if find_rule(finding.rule).level is Level.MUST else "WARNED"
                again = f", {count} times now" if count > 1 else ""
                text = f"{label}  {finding.rule}{again}: {printable(str(finding), 300)}"
                self._printing.put(partial(self._show, text))
