"""The report in the terminal."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from servecheck.conformance.explain import explain, repeat_command
from servecheck.conformance.results import Report, RuleResult, Status
from servecheck.reference.text import counted, printable
from servecheck.reports.summary import broken, by_section, consequences, evidence, measured, reason, tally

STYLES = {
    Status.FAILED: "bold red",
    Status.WARNED: "yellow",
    Status.KNOWN: "magenta",
    Status.NOT_RUN: "red",
    Status.UNDECIDED: "cyan",
    Status.PASSED: "green",
    Status.NOT_APPLICABLE: "dim",
}
MAX_LISTED = 3
"""How many further cases or rules are named under a failure. The rest are counted."""


def print_report(report: Report) -> None:
    """Print the summary, then the warnings and the failures, so that the failures stand right above the verdict."""
    console, rules = Console(soft_wrap=True, highlight=False), report.rules()
    warned, failed = (broken(report, rules, [status]) for status in (Status.WARNED, Status.FAILED))
    if sections := list(_sections(rules, with_passed=not failed)):
        console.print(Text("\n").join(sections), end="\n\n")
    for suite, target in report.targets.items():
        console.print(Text(f"Tested   {suite}: {printable(target)}"))
    console.print(Text(f"Rules    {tally(result.status for result in rules)}"))
    console.print(Text(f"Cases    {tally(case.status for case in report.cases)}"))
    for sentence in measured(report):
        console.print(Text(f"Measured {printable(sentence, 2000)}"))
    for result in warned + failed:
        console.print(Text("\n").join([Text(), *_failure(report, result), *_consequences(rules, result)]))
    if warned or failed:
        console.print()
    for complaint in report.stale:
        console.print(Text(f"Stale    {printable(complaint)}", STYLES[Status.FAILED]))
    console.print(Text.assemble("Verdict  ", (report.verdict_line, STYLES[report.verdict])))


def _failure(report: Report, result: RuleResult) -> Iterator[Text]:
    """The rule's first finding in full, and the next ones in a line each."""
    (case, finding), *others = evidence(result)
    headline, *lines = explain(finding, result.status)
    yield Text(headline, STYLES[result.status])
    yield from (Text(line, "dim" if line.startswith("    ") and ">>>" not in line else "") for line in lines)
    if case.is_repeatable:
        yield Text(f"  repeat: {repeat_command(report.settings, case.id)}")
    for case, finding in others[:MAX_LISTED]:
        yield Text(f"  also {printable(case.id)}: {printable(str(finding), 200)}")
    if len(others) > MAX_LISTED:
        yield Text(f"  and {counted(len(others) - MAX_LISTED, 'more case')}")


def _consequences(rules: list[RuleResult], cause: RuleResult) -> Iterator[Text]:
    """A line for each rule that fails only because `cause` does, and one line for all that could not be tested."""
    untested = []
    for result, how in consequences(rules, cause):
        if result.status is Status.NOT_RUN:
            untested.append(result.rule.id)
        else:
            label = (f"  so {result.status:8}", STYLES[result.status])
            yield Text.assemble(label, f"{result.rule.id}: {printable(how, 300)}")
    if untested:
        rest = f" and {counted(len(untested) - MAX_LISTED, 'more rule')}" if len(untested) > MAX_LISTED else ""
        yield Text.assemble(("  so not-run ", STYLES[Status.NOT_RUN]), ", ".join(untested[:MAX_LISTED]) + rest)


def _sections(rules: list[RuleResult], *, with_passed: bool) -> Iterator[Text]:
    """A line for each section, and under it each rule that is undecided or a known failure.

    Without `with_passed`, only the sections that have such a rule are shown.
    """
    sections = by_section(rules)
    width = max(map(len, sections), default=0)
    for section, results in sections.items():
        listed = [result for result in results if result.status in (Status.KNOWN, Status.UNDECIDED)]
        if listed or with_passed:
            yield Text(f"{section:{width}}  {tally(result.status for result in results)}")
        for result in listed:
            why = f": {printable(reason(result), 400)}" if reason(result) else ""
            label = (f"  {result.status:10}", STYLES[result.status])
            yield Text.assemble(label, f"{result.rule.id} ({result.rule.level}){why}")
