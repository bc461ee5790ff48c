"""`servecheck trace verify`."""

from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.trace.options import Folder, bundle_files
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference import trace as library
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted
from servecheck.reference.trace.verification.verifying import RULES
from servecheck.terminal import progress, warn


def verify(folder: Folder, json: JsonReport = None, html: HtmlReport = None) -> None:
    """Check any producer's bundle: digests, block counts, public against private, and no prompt in public."""
    check_outputs({Format.JSON: json, Format.HTML: html}, bundle_files(folder))
    result, verdict = library.verify(folder, progress=progress), Report(Settings(), targets={"trace": str(folder)})
    for warning in result.warnings:
        warn(warning)
    for rule in RULES:
        findings, reason = tuple(each for each in result.findings if each.rule == rule), result.undecided.get(rule, "")
        outcome = Status.UNDECIDED if reason else Status.PASSED
        verdict.cases.append(CaseResult(rule, (rule,), outcome, findings, reason="" if findings else reason))
    if not result.findings:
        sizes = ", ".join(f"{counted(count, 'request')} at {u:g}" for u, count in sorted(result.requests.items()))
        print(f"verified {'both halves' if result.private_checked else 'the public half alone'}: {sizes}")
    conclude(verdict, json, html)
