"""How the reports that people read group and count results."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from servecheck.conformance.results import CaseResult, Report, RuleResult, Status
from servecheck.reference.findings import Finding


def counts(statuses: Iterable[Status]) -> dict[Status, int]:
    """How often each status comes: `passed` first, then from worst to best."""
    found = Counter(statuses)
    return {status: found[status] for status in (Status.PASSED, *Status) if found[status]}


def tally(statuses: Iterable[Status]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts(statuses).items())


def measured(report: Report) -> list[str]:
    """The sentence of each figure that has one."""
    return [str(each["summary"]) for each in report.figures.values() if isinstance(each, dict) and each.get("summary")]


def by_section(rules: Iterable[RuleResult]) -> dict[str, list[RuleResult]]:
    sections = defaultdict(list)
    for result in rules:
        sections[result.rule.section].append(result)
    return dict(sections)


def broken(report: Report, rules: Iterable[RuleResult], statuses: Sequence[Status]) -> list[RuleResult]:
    """By status, and then in the order found: cases run from the basic rules up, so the likeliest cause is first."""
    places = {case.id: place for place, case in enumerate(report.cases)}
    chosen = (result for result in rules if result.status in statuses)
    return sorted(
        chosen, key=lambda result: (statuses.index(result.status), min(places[case.id] for case, _ in evidence(result)))
    )


def evidence(result: RuleResult) -> list[tuple[CaseResult, Finding]]:
    """The findings that give a rule its status. An excused one counts only where all are excused.

    The rule's own cases come first: they show it most plainly, and fail when they are run alone.
    """
    return [
        (case, finding)
        for case in sorted(result.cases, key=lambda case: result.rule.id not in case.rules)
        for finding in case.findings
        if finding.rule == result.rule.id and case.status_of(finding.rule) is result.status
    ]


def reason(result: RuleResult) -> str:
    """Why a rule is undecided, does not apply, or had a case cut short."""
    if result.status is Status.NOT_RUN:
        cut_short = (case for case in result.cases if case.findings and case.outcome is Status.NOT_RUN)
        return next((f"{case.id} ended early, at {case.findings[-1].rule}" for case in cut_short), "")
    if result.status not in (Status.UNDECIDED, Status.NOT_APPLICABLE):
        return ""
    return next((case.reason for case in result.cases if case.outcome is result.status), "")
