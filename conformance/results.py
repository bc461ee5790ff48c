"""The results of a run: by case, by rule, and as one verdict."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from servecheck.conformance.settings import SUITES, Settings
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted
from servecheck.spec.rules import Level, Rule, all_rules, find_rule

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Status(StrEnum):
    """The result of a case or a rule, from worst to best. A rule has the worst status among its cases."""

    FAILED = "failed"
    WARNED = "warned"
    KNOWN = "known"
    NOT_RUN = "not-run"
    UNDECIDED = "undecided"
    PASSED = "passed"
    NOT_APPLICABLE = "not-applicable"


def worst(statuses: list[Status]) -> Status:
    return min(statuses, key=list(Status).index)


@dataclass
class CaseResult:
    id: str
    rules: tuple[str, ...]
    outcome: Status = Status.NOT_RUN
    """How the test function ended. It stays `not-run` if a finding or an error stopped the function early."""
    findings: tuple[Finding, ...] = ()
    known: frozenset[str] = frozenset()
    """The rules among its findings that the known-failures file lists as expected to fail."""
    reason: str = ""
    seconds: float = 0.0
    cause: str = ""
    """A rule that an earlier case found broken, and that this case then ran into or had to avoid."""
    repeats: tuple[Finding, ...] = ()
    """Violations of rules that earlier cases have already reported. They do not fail this case."""
    effects: frozenset[str] = frozenset()
    """The rules among its findings that failed only as a side effect of its first finding."""
    isolates_cases: bool = False
    """Whether its rules are those that keep one case's state away from the next."""

    @property
    def is_blocked(self) -> bool:
        """Whether the case could not run because a rule that it depends on is broken."""
        return bool(self.cause) and self.status is Status.NOT_RUN

    @property
    def is_repeatable(self) -> bool:
        """Whether it is a case of a suite, which `servecheck run -k` can run again. Other commands' cases are not."""
        return self.id.partition(":")[0] in SUITES

    def status_of(self, rule_id: str) -> Status:
        if rule_id in self.known:
            return Status.KNOWN
        if any(finding.rule == rule_id for finding in self.findings):
            return Status.FAILED if find_rule(rule_id).level is Level.MUST else Status.WARNED
        return self.outcome

    @property
    def status(self) -> Status:
        return worst([self.status_of(finding.rule) for finding in self.findings] or [self.outcome])

    @property
    def all_rules(self) -> tuple[str, ...]:
        """The case's own rules, and any other that it saw broken."""
        return tuple(dict.fromkeys([*self.rules, *(finding.rule for finding in self.findings)]))


@dataclass(frozen=True)
class RuleResult:
    rule: Rule
    status: Status
    cases: tuple[CaseResult, ...]


@dataclass(frozen=True)
class Plot:
    title: str
    draw: Callable[["Axes"], object]
    """Called only for an HTML report. Each point becomes an SVG element, so draw a few thousand at most."""


@dataclass(frozen=True)
class Table:
    name: str
    """Its key in the JSON report, and its heading on the page."""
    columns: tuple[str, ...]
    rows: Sequence[Sequence[str | float | None]]


@dataclass
class Report:
    settings: Settings
    cases: list[CaseResult] = field(default_factory=list)
    deselected: list[CaseResult] = field(default_factory=list)
    """The cases of the tested suites that `-k` left out."""
    targets: dict[str, str] = field(default_factory=dict)
    """The URL or command that each suite tested."""
    stale: list[str] = field(default_factory=list)
    """A message for each entry of the known-failures file that matches nothing or no longer fails."""
    errors: list[str] = field(default_factory=list)
    """Why the run could not start or finish."""
    interrupted: bool = False
    private: bool = False
    """Whether its findings may quote real users' data, so that only the owner may read its files."""
    figures: dict[str, Any] = field(default_factory=dict)
    """What was measured, by name, as JSON values."""
    plots: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    def rules(self) -> list[RuleResult]:
        by_rule = defaultdict(list)
        for case in self.cases:
            for rule_id in case.all_rules:
                by_rule[rule_id].append(case)
        return [
            RuleResult(rule, worst([case.status_of(rule.id) for case in cases]), tuple(cases))
            for rule in all_rules().values()
            if (cases := by_rule[rule.id])
        ]

    @property
    def problems(self) -> list[str]:
        """What is wrong with the run itself, and not with one case."""
        return list(dict.fromkeys([*self.obstacles, *self.stale, *(["interrupted"] if self.interrupted else [])]))

    @property
    def obstacles(self) -> list[str]:
        """Why the run could not test everything that it was asked to."""
        nothing = ["no rule applied, so nothing was tested"] if self.tested_nothing else []
        return list(dict.fromkeys(self.errors)) or nothing

    @property
    def tested_nothing(self) -> bool:
        return {case.status for case in self.cases} == {Status.NOT_APPLICABLE}

    @property
    def complete(self) -> bool:
        """Whether every selected case ran, or was blocked by a broken rule that the report shows."""
        missing = any(case.status is Status.NOT_RUN and not case.is_blocked for case in self.cases)
        return not (self.errors or self.interrupted or missing)

    def fails(self, status: Status) -> bool:
        return status is Status.FAILED or (status is Status.WARNED and self.settings.strict)

    @property
    def verdict(self) -> Status:
        """`failed`, `passed`, or `not-run` when nothing failed but not everything ran, or no rule applied."""
        statuses = {case.status for case in self.cases}
        if self.stale or any(map(self.fails, statuses)):
            return Status.FAILED
        return Status.PASSED if statuses and self.complete and not self.tested_nothing else Status.NOT_RUN

    @property
    def undecided_musts(self) -> int:
        """How many MUST rules the run could neither confirm nor refute."""
        return sum(each.status is Status.UNDECIDED and each.rule.level is Level.MUST for each in self.rules())

    @property
    def verdict_line(self) -> str:
        """The verdict as every report shows it, so that a pass never hides the rules that had no evidence."""
        count = self.undecided_musts
        return self.verdict.upper() + (f" ({counted(count, 'MUST rule')} undecided)" if count else "")

    @property
    def exit_code(self) -> int:
        return {Status.PASSED: 0, Status.FAILED: 1, Status.NOT_RUN: 2}[self.verdict]
