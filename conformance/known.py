"""The known-failures file: one case id or rule id a line, with `#` comments."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.suites import BY_NAME, suite_of
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import read_text
from servecheck.spec.rules import all_rules

HEADING = "# Cases that are expected to fail. A run fails if one of them passes."


@dataclass(frozen=True)
class KnownFailures:
    places: dict[str, str] = field(default_factory=dict)
    """File and line of each entry, by its id in lower case."""

    @classmethod
    def read(cls, path: Path) -> "KnownFailures":
        try:
            lines = read_text(path).splitlines()
        except InputError as error:
            raise UsageError(str(error)) from None
        entries = ((_entry_of(line), number) for number, line in enumerate(lines, 1))
        return cls({entry: f"{path}, line {number}" for entry, number in entries if entry})

    def excused(self, case: CaseResult, collected: Collection[CaseResult]) -> frozenset[str]:
        """The rules among the case's findings that are expected to fail. `collected` are all cases, run or not.

        If a listed case shows that state leaks from one case to the next, that rule is excused in other cases too.
        """
        if not self.places:
            return frozenset()
        suite = suite_of(case.id)
        names = [case.id.lower(), *(old for start, old in suite.former_names.items() if case.id.startswith(start))]
        listed = any(name in self.places for name in names)
        leaks = (each for each in collected if each.isolates_cases and each.id.lower() in self.places)
        rules = {*self.places, *(rule for each in leaks for rule in each.rules if rule not in case.rules)}
        return frozenset(finding.rule for finding in case.findings if listed or finding.rule in rules)

    def stale(self, ran: Collection[CaseResult], left_out: Collection[CaseResult], whole: set[str]) -> Iterator[str]:
        """A complaint for each entry that matches nothing, or fails no more.

        `left_out` are the cases that were collected but not selected; `whole` the suites whose every case is in one
        of the two lists.
        """
        rules = all_rules()
        isolation_rules = {rule for case in (*ran, *left_out) if case.isolates_cases for rule in case.rules}
        leaking = {suite_of(case.id).name for case in ran if case.known & isolation_rules}
        for entry, place in self.places.items():
            cases = [case for case in ran if entry == case.id.lower() or entry in case.all_rules]
            others = [case for case in left_out if entry == case.id.lower() or entry in case.rules]
            suite, colon, _ = entry.partition(":")
            elsewhere = entry in rules or (colon and suite in BY_NAME and suite not in whole)
            if not (cases or others or elsewhere):
                yield f"{place}: {entry} matches no case and no rule"
            elif suite in leaking and not any(case.isolates_cases for case in cases):
                continue  # while state leaks between cases, whether this one fails depends on their order
            elif cases and not others and not any(self._may_fail(entry, case) for case in cases):
                yield f"{place}: {entry} is listed as a known failure but did not fail; remove it"

    @staticmethod
    def _may_fail(entry: str, case: CaseResult) -> bool:
        status = case.status_of(entry) if entry in case.all_rules else case.status
        return status in (Status.KNOWN, Status.NOT_RUN) or bool(case.cause)


def updated_known_failures(report: Report, old_text: str) -> str:
    """The text of a known-failures file that excuses every case which met a broken rule in this run.

    The lines of `old_text` stay, with their comments, except for the entries that this run shows to be obsolete.
    """
    broken = {case.id: rules for case in report.cases if (rules := [f.rule for f in (*case.findings, *case.repeats)])}
    still_failing = {name.lower() for case_id, rules in broken.items() for name in (case_id, *rules)}
    not_tested = {name.lower() for case in report.deselected for name in (case.id, *case.rules)}
    tested_rules = {rule for case in report.cases for rule in case.rules}

    def is_obsolete(entry: str) -> bool:
        was_tested = entry in tested_rules or entry.partition(":")[0] in report.targets
        return was_tested and entry not in still_failing and entry not in not_tested

    lines = [line for line in old_text.splitlines() if not is_obsolete(_entry_of(line))] or [HEADING]
    listed = set(map(_entry_of, lines))
    lines += [f"{case_id}  # {', '.join(rules)}" for case_id, rules in broken.items() if case_id.lower() not in listed]
    return "\n".join(lines) + "\n"


def _entry_of(line: str) -> str:
    return line.partition("#")[0].strip().lower()
