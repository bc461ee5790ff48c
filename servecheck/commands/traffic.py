"""What `audit` and `tap` share: their options, and an audit's result as a run's report."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

import typer

from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.traffic.audit import ONE_REPLY, Audit, Side
from servecheck.reference.text import counted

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
