"""The report as one page that loads nothing and runs no script."""

from itertools import groupby
from pathlib import Path

from servecheck import __version__, spec
from servecheck.conformance.explain import message_title, offending_message, repeat_command
from servecheck.conformance.results import Report, Status
from servecheck.reference.findings import Message
from servecheck.reference.text import counted, printable
from servecheck.reports import summary
from servecheck.reports.plots import plot_svg
from servecheck.reports.tables import cell_text

MAX_TEXT = 2000
MAX_FINDINGS_OF_A_RULE = 100


def report_html(report: Report) -> str:
    import jinja2  # It is imported here because most runs write no HTML.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    rules = report.rules()
    tested = {result.rule.contract for result in rules}
    return environment.get_template("report.html").render(
        report=report,
        rules=rules,
        broken=summary.broken(report, rules, (Status.FAILED, Status.WARNED, Status.KNOWN)),
        version=__version__,
        spec_versions={contract: spec.version(contract) for contract in spec.CONTRACTS if contract in tested},
        max_findings=MAX_FINDINGS_OF_A_RULE,
        summary=summary,
        counted=counted,
        parts=_parts,
        plot_svg=plot_svg,
        cell=cell_text,
        message_title=message_title,
        offending_message=offending_message,
        repeat_command=repeat_command,
    )


def _visible(value: object) -> object:
    """Jinja escapes markup. This also escapes control characters, which a browser would hide or act on."""
    return printable(value, MAX_TEXT) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _parts(message: Message) -> list[tuple[str, list[tuple[str, str]]]]:
    """A message's fields, grouped by the part of their name before the last dot, such as `entries[1]`."""
    runs = groupby(message.fields, key=lambda field: field[0].rpartition(".")[0])
    return [(owner, list(fields)) for owner, fields in runs]
