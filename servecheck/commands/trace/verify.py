"""`servecheck trace verify`."""

from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.trace.options import Folder, bundle_files
from servecheck.conformance.trace.bundle_report import bundle_report
from servecheck.reference import trace as library
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted
from servecheck.terminal import progress, warn


def verify(folder: Folder, json: JsonReport = None, html: HtmlReport = None) -> None:
    """Check that a bundle's files match its manifest and each other, and that its public half holds no prompt."""
    check_outputs({Format.JSON: json, Format.HTML: html}, bundle_files(folder))
    result = library.verify(folder, progress=progress)
    for warning in result.warnings:
        warn(warning)
    if not result.findings:
        sizes = ", ".join(f"{counted(count, 'request')} at {u:g}" for u, count in sorted(result.requests.items()))
        print(f"verified {'both halves' if result.private_checked else 'the public half alone'}: {sizes}")
    conclude(bundle_report(folder, result), json, html)
