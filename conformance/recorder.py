"""Turns pytest's items and outcomes into case results, and makes pytest's own verdict agree with them."""

import traceback
from collections.abc import Generator
from typing import Any

import pytest

from servecheck.conformance.cases import MARKER, NOT_APPLICABLE, RESTS_ON, UNDECIDED, Case, Violation
from servecheck.conformance.explain import explain_case
from servecheck.conformance.known import KnownFailures
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import SUITES, Settings
from servecheck.conformance.suites import BY_NAME
from servecheck.reference.errors import UsageError
from servecheck.reference.findings import Finding
from servecheck.reference.text import printable
from servecheck.spec.rules import find_rule

CASE = pytest.StashKey[Case]()
RESULT = pytest.StashKey[CaseResult]()
RECORDER = pytest.StashKey["Recorder"]()
_OUR_SUITES = "servecheck.conformance."


def _is_ours(item: pytest.Item) -> bool:
    """`servecheck run` knows nothing of a user's own cases."""
    return isinstance(item, pytest.Function) and item.function.__module__.startswith(_OUR_SUITES)


def _suite_of(item: pytest.Function, first_rule: str) -> str:
    module: str = item.function.__module__
    if _is_ours(item):
        return module.removeprefix(_OUR_SUITES).partition(".")[0]
    contract = find_rule(first_rule).contract
    return next(suite.name for suite in BY_NAME.values() if contract in suite.contracts)


def _shown(value: object) -> str:
    return str(getattr(value, "name", None) or repr(value))


class Recorder:
    def __init__(self, settings: Settings, known: KnownFailures) -> None:
        self.report = Report(settings)
        self._known = known
        self._collected: list[CaseResult] = []
        self._broken: dict[str, bool] = {}
        self._comparison: tuple[str, object, object] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        settings, untargeted = self.report.settings, set()
        for item in items:
            rules = tuple(dict.fromkeys(each for mark in item.iter_markers(MARKER) for each in mark.args))
            if not rules or not isinstance(item, pytest.Function):
                continue
            suite = _suite_of(item, rules[0])
            case = item.stash[CASE] = Case(f"{suite}:{item.name.removeprefix('test_')}", suite, rules, settings.seed)
            case.broken = self._broken
            isolates = any(mark.kwargs.get("isolates_cases") for mark in item.iter_markers(MARKER))
            item.stash[RESULT] = CaseResult(case.id, rules, isolates_cases=isolates)
            item.extra_keyword_matches.update((case.id, *rules))
            item.user_properties += [("case", case.id), ("rules", " ".join(rules))]
            self._collected.append(item.stash[RESULT])
            if settings.targeted_suites and suite not in settings.targeted_suites:
                untargeted.add(item)
        if untargeted:
            config.hook.pytest_deselected(items=list(untargeted))
            items[:] = [item for item in items if item not in untargeted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        ours = [item for item in session.items if CASE in item.stash]
        self.report.cases += [item.stash[RESULT] for item in ours]
        for suite in sorted({item.stash[CASE].suite for item in ours}, key=SUITES.index):
            self.report.targets[suite] = self.report.settings.target(suite) or "the reference"

    def pytest_report_collectionfinish(self) -> list[str]:
        return [f"servecheck: {suite} tests {printable(target)}" for suite, target in self.report.targets.items()]

    def pytest_runtest_setup(self) -> None:
        self._comparison = None

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> None:
        self._comparison = op, left, right

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CASE in item.stash and (call.when == "call" or call.excinfo):
            case, result = item.stash[CASE], item.stash[RESULT]
            self._record(item, case, result, call.excinfo.value if call.excinfo else None)
            result.cause = ""
            if call.when != "teardown":
                try:
                    case.conclude()
                except UsageError as error:
                    case.findings.clear()
                    self._record(item, case, result, error)
                self._weigh(case, result)
            self.report.figures |= case.figures
            self.report.plots = list(({plot.title: plot for plot in self.report.plots} | case.plots).values())
            result.seconds += call.duration
            self._restate(report, result, _is_ours(item))
        return report

    def _weigh(self, case: Case, result: CaseResult) -> None:
        """Move findings that only repeat an earlier failure to `repeats`, so that one bug fails only one rule."""
        result.findings = found = tuple(sorted(case.findings, key=lambda each: each.rule in case.effects))
        result.known, result.effects = self._known.excused(result, self._collected), frozenset(case.effects)
        repeated = {rule for rule in case.in_passing - result.known if self._broken.get(rule)}
        result.repeats = tuple(each for each in found if each.rule in repeated)
        result.findings = tuple(each for each in found if each.rule not in repeated)
        if result.outcome is not Status.NOT_RUN or not result.reason:  # an error of its own has no such cause
            result.cause = result.repeats[0].rule if result.repeats else case.cause
        if result.is_blocked:
            result.reason = f"it depends on {result.cause}, which is broken"
        for each in result.findings:
            self._broken[each.rule] = self._broken.get(each.rule) or self.report.fails(result.status_of(each.rule))

    def _record(self, item: pytest.Item, case: Case, result: CaseResult, error: BaseException | None) -> None:
        result.outcome = Status.NOT_RUN
        if error is None:
            result.outcome = Status.PASSED
        elif isinstance(error, Violation):
            case.note(case.locate(error.finding))
        elif isinstance(error, AssertionError):
            case.note(case.locate(self._finding_of_assert(error)))
        elif isinstance(error, pytest.skip.Exception) and str(error).startswith((UNDECIDED, NOT_APPLICABLE)):
            result.outcome = Status.UNDECIDED if str(error).startswith(UNDECIDED) else Status.NOT_APPLICABLE
            result.reason = str(error).partition(": ")[2]
        elif isinstance(error, pytest.skip.Exception) and case.cause and str(error) == RESTS_ON + case.cause:
            pass
        elif isinstance(error, UsageError):
            result.reason = str(error)
            self.report.errors.append(result.reason)
            item.session.shouldstop = printable(result.reason)
        else:
            result.reason = "".join(traceback.format_exception(error, limit=-4))
            self.report.errors.append(f"{case.id} could not run: {type(error).__name__}: {error}")

    def _finding_of_assert(self, error: AssertionError) -> Finding:
        if self._comparison is None:
            return Finding("", "the case's check to hold", str(error).partition("\n")[0])
        op, actual, expected = self._comparison
        if op == "in" and isinstance(expected, tuple | list):
            return Finding("", " or ".join(map(_shown, expected)), _shown(actual))
        return Finding("", _shown(expected) if op == "==" else f"{op} {_shown(expected)}", _shown(actual))

    def _restate(self, report: pytest.TestReport, result: CaseResult, ours: bool) -> None:
        status = result.status
        if result.findings:
            report.longrepr = "\n".join(explain_case(self.report.settings, result, repeat=ours))
            if self.report.fails(status):
                report.outcome = "failed"
            else:
                report.outcome = "skipped"
                report.wasxfail = f"{status}: " + "; ".join(
                    f"{each.rule}: {printable(str(each), 300)}" for each in result.findings
                )
        elif result.is_blocked:
            report.outcome = "skipped"
            report.longrepr = report.location[0], report.location[1] or 0, f"not run: {result.reason}"
        elif status is Status.NOT_RUN:
            report.outcome = "failed"
            report.longrepr = "\n".join(map(printable, f"could not run: {result.reason}".split("\n")))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.report.cases or session.config.getoption("collectonly"):
            return
        selected = {id(case) for case in self.report.cases}
        self.report.deselected = left_out = [case for case in self._collected if id(case) not in selected]
        whole = {argument.removeprefix(_OUR_SUITES) for argument in session.config.args}
        whole = set(SUITES) if _OUR_SUITES.rstrip(".") in whole else whole
        self.report.stale = list(self._known.stale(self.report.cases, left_out, whole))
        # Under xdist each process sees only some of the cases.
        empty = self.report.tested_nothing and not hasattr(session.config, "workerinput")
        if (self.report.stale or empty) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for complaint in self.report.stale + self.report.obstacles * self.report.tested_nothing:
            terminalreporter.write_line(f"servecheck: {printable(complaint)}", red=True)
        if self.report.undecided_musts:
            terminalreporter.write_line(f"servecheck: {self.report.verdict_line}", yellow=True)
