"""What the commands that judge traffic share: their options, the judging as it passes, and its result as a report."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from servecheck.conformance.dspk.live.audit import ONE_REPLY, Audit, Side
from servecheck.conformance.dspk.live.recorder import Recorder
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.text import counted
from servecheck.terminal import warn

Judge = Annotated[Side, typer.Option("--judge", case_sensitive=False, help="Whose rules to judge.")]
Strict = Annotated[bool, typer.Option("--strict", help="A broken SHOULD fails too.")]
_SWITCH_SECONDS = 0.0002
"""How long the recorder's threads may keep the interpreter from the traffic. Python's default is 5 ms."""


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


def start_recorder(side: Side, capture: Path | None) -> Recorder:
    """A recorder that prints findings to stdout and warnings to stderr."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    return Recorder(Audit(side), capture, _show, warn)


def _show(line: str) -> None:
    with contextlib.suppress(OSError):  # the caller may have closed stdout after reading the URL
        print(line, flush=True)


def stop_on_signals(stop: Callable[[], None]) -> None:
    """Call `stop` at SIGINT, SIGTERM or SIGHUP. A second SIGINT or SIGTERM interrupts without a report."""

    def handle(number: int, frame: object) -> None:
        stop()
        if number != signal.SIGHUP:  # closing a terminal sends it twice
            signal.signal(number, signal.default_int_handler)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it
            signal.signal(number, handle)
