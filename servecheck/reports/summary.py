"""Groups, counts and orders results for the terminal and the HTML page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from servecheck.conformance.results import CaseResult, Report, RuleResult, Status
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted


def counts(statuses: Iterable[Status]) -> dict[Status, int]:
    """How often each status occurs: `passed` first, then from worst to best."""
    found = Counter(statuses)
    return {status: found[status] for status in (Status.PASSED, *Status) if found[status]}


def tally(statuses: Iterable[Status]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts(statuses).items())


def measured(report: Report) -> list[str]:
    """The `summary` sentence of each measurement that has one."""
    return [str(each["summary"]) for each in report.figures.values() if isinstance(each, dict) and each.get("summary")]


def by_section(rules: Iterable[RuleResult]) -> dict[str, list[RuleResult]]:
    sections = defaultdict(list)
    for result in rules:
        sections[result.rule.section].append(result)
    return dict(sections)


def broken(report: Report, rules: Iterable[RuleResult], statuses: Sequence[Status]) -> list[RuleResult]:
    """The rules with these statuses, in the order of the statuses and then in the order in which they were found.

    Basic rules are tested first, so the first is usually the root cause. A rule that fails only because another does
    is left out.
    """
    places = {case.id: place for place, case in enumerate(report.cases)}

    def order(result: RuleResult) -> tuple[int, tuple[int, int]]:
        found = ((places[case.id], case.findings.index(finding)) for case, finding in evidence(result))
        return statuses.index(result.status), min(found)

    return sorted((result for result in rules if result.status in statuses and not cause_of(result)), key=order)


def cause_of(result: RuleResult) -> str:
    """The id of the broken rule that alone explains why this rule failed or was not tested, or "" if there is none."""
    if result.status is Status.NOT_RUN:
        return next((case.cause for case in result.cases if case.is_blocked), "")
    cases = [case for case, _ in evidence(result)]
    if result.status is Status.FAILED and all(result.rule.id in case.effects for case in cases):
        first = cases[0].findings[0].rule
        return first if first not in cases[0].effects and cases[0].status_of(first) is Status.FAILED else ""
    return ""


def consequences(rules: Iterable[RuleResult], cause: RuleResult) -> list[tuple[RuleResult, str]]:
    """The rules that failed or went untested only because `cause` is broken, each with a line of detail."""

    def how(result: RuleResult) -> str:
        if result.status is Status.NOT_RUN:
            return f"{sum(case.is_blocked for case in result.cases)} of {counted(len(result.cases), 'case')}"
        case, finding = evidence(result)[0]
        return f"{case.id}: {finding}"

    return [(result, how(result)) for result in rules if cause_of(result) == cause.rule.id]


def evidence(result: RuleResult) -> list[tuple[CaseResult, Finding]]:
    """The findings that give a rule its status. Known failures are included only if the rule has no other finding.

    The cases written for this rule come first, since they show it most clearly and also fail when run alone.
    """
    return [
        (case, finding)
        for case in sorted(result.cases, key=lambda case: result.rule.id not in case.rules)
        for finding in case.findings
        if finding.rule == result.rule.id and case.status_of(finding.rule) is result.status
    ]


def reason(result: RuleResult) -> str:
    """Why a rule is undecided, does not apply, was not fully tested, or failed only because another rule did."""
    if cause := cause_of(result):
        return f"it depends on {cause}" if result.status is Status.NOT_RUN else f"a consequence of {cause}"
    if result.status is Status.NOT_RUN:
        cut_short = (case for case in result.cases if case.findings and case.outcome is Status.NOT_RUN)
        return next((f"{case.id} ended early, at {case.findings[-1].rule}" for case in cut_short), "")
    if result.status not in (Status.UNDECIDED, Status.NOT_APPLICABLE):
        return ""
    return next((case.reason for case in result.cases if case.outcome is result.status), "")
