"""What the commands that judge traffic share: their options, the judging as it passes, and its result as a report."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from io import FileIO
from typing import Annotated

import typer

from servecheck.conformance.dspk.live.audit import ONE_REPLY, OVER_RDMA, Audit, Side
from servecheck.conformance.dspk.live.statistics import Statistics
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.capture import Exchange, append_exchange
from servecheck.reference.text import counted, printable
from servecheck.spec.rules import Level, find_rule
from servecheck.terminal import warn

Judge = Annotated[Side, typer.Option("--judge", case_sensitive=False, help="Whose rules to judge.")]
Strict = Annotated[bool, typer.Option("--strict", help="A broken SHOULD fails too.")]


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


class Recorder:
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
                warn_if_heard(self.errors[-1])
        self.statistics.add(exchange)
        if exchange.rdma and not self.audit.rdma_connections:
            warn_if_heard(f"connection {exchange.connection} uses RDMA. {OVER_RDMA}")
        counts = self.audit.counts.copy()
        for finding in self.audit.add(exchange, self._lines if self.capture else None):
            counts[finding.rule] += 1
            if str(count := counts[finding.rule]).rstrip("0") == "1":
                label = "FAILED" if find_rule(finding.rule).level is Level.MUST else "WARNED"
                again = f", {count} times now" * (count > 1)
                with contextlib.suppress(OSError):  # whoever read the URL may have gone
                    print(f"{label}  {finding.rule}{again}: {printable(str(finding), 300)}", flush=True)


def warn_if_heard(message: str) -> None:
    with contextlib.suppress(OSError):
        warn(message)
