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
MAX_LISTED_CASES = 5


def print_report(report: Report) -> None:
    console, rules = Console(soft_wrap=True, highlight=False), report.rules()
    explained = set()
    for result in broken(report, rules, (Status.FAILED, Status.WARNED)):
        lines = list(_failure(report, result))
        for other, how in consequences(rules, result):
            label = (f"  so {other.status:8}", STYLES[other.status])
            lines.append(Text.assemble(label, f"{other.rule.id}: {printable(how, 300)}"))
            explained.add(other.rule.id)
        console.print(Text("\n").join(lines), end="\n\n")
    console.print(Text("\n").join(_summary(rules, explained)), end="\n\n")
    for suite, target in report.targets.items():
        console.print(Text(f"Tested   {suite}: {printable(target)}"))
    console.print(Text(f"Rules    {tally(result.status for result in rules)}"))
    console.print(Text(f"Cases    {tally(case.status for case in report.cases)}"))
    for sentence in measured(report):
        console.print(Text(f"Measured {printable(sentence, 2000)}"))
    for complaint in report.stale:
        console.print(Text(f"Stale    {printable(complaint)}", STYLES[Status.FAILED]))
    console.print(Text.assemble("Verdict  ", (report.verdict.upper(), STYLES[report.verdict])))


def _failure(report: Report, result: RuleResult) -> Iterator[Text]:
    """The rule's first failure in full, and the others in a line each."""
    (case, finding), *others = evidence(result)
    headline, *lines = explain(finding, result.status)
    yield Text(headline, STYLES[result.status])
    yield from (Text(line, "dim" if line.startswith("    ") and ">>>" not in line else "") for line in lines)
    if ":" in case.id:
        yield Text(f"  repeat: {repeat_command(report.settings, case.id)}")
    for case, finding in others[:MAX_LISTED_CASES]:
        yield Text(f"  also {case.id}: {printable(str(finding), 200)}")
    if len(others) > MAX_LISTED_CASES:
        yield Text(f"  and {counted(len(others) - MAX_LISTED_CASES, 'more case')}")


def _summary(rules: list[RuleResult], explained: set[str]) -> Iterator[Text]:
    """A line for each section, and under it each rule that needs a look and is not explained above."""
    sections = by_section(rules)
    width = max(map(len, sections), default=0)
    for section, results in sections.items():
        yield Text(f"{section:{width}}  {tally(result.status for result in results)}")
        if all(result.status is Status.NOT_RUN for result in results):
            continue
        for result in results:
            if result.status not in (Status.PASSED, Status.NOT_APPLICABLE) and result.rule.id not in explained:
                why = f": {printable(reason(result), 400)}" if reason(result) else ""
                label = (f"  {result.status:10}", STYLES[result.status])
                yield Text.assemble(label, f"{result.rule.id} ({result.rule.level}){why}")
