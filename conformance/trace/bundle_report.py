"""Turns the result of `trace verify` into the report that every check shares."""

from pathlib import Path

from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.trace.verification.verifying import RULES, Verification


def bundle_report(folder: Path, result: Verification) -> Report:
    """A report with one case for each rule that `verify` checks."""
    report = Report(Settings(), targets={"trace": str(folder)})
    for rule in RULES:
        findings, reason = tuple(each for each in result.findings if each.rule == rule), result.undecided.get(rule, "")
        outcome = Status.UNDECIDED if reason else Status.PASSED
        report.cases.append(CaseResult(rule, (rule,), outcome, findings, reason="" if findings else reason))
    return report
