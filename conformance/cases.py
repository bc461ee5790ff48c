"""The marks and checks that test cases are written with.

A case is a pytest test marked with `rule`. If a plain `assert actual == expected` fails, the case's first rule is
reported as broken. `require` gives a fuller message, and can name another rule.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import pytest

from servecheck.conformance.results import Plot
from servecheck.reference.errors import UsageError
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import printable
from servecheck.spec.rules import find_rule
from servecheck.vectors.store import Vector

MARKER = "servecheck_rule"
UNDECIDED = "undecided: "
NOT_APPLICABLE = "not applicable: "
RESTS_ON = "not run: it depends on "


class Violation(AssertionError):
    """Raised to end a case at a broken rule. If the finding names no rule, the case's first rule is meant."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.rule}: {finding}" if finding.rule else str(finding))
        self.finding = finding


class CannotRun(UsageError):
    """The implementation cannot be reached or started. This ends the run, and is never a pass."""


def rule(*rule_ids: str, isolates_cases: bool = False) -> pytest.MarkDecorator:
    """Return a mark that makes a test a case of these rules. Raises KeyError for an id that no spec has.

    `isolates_cases` says that these rules keep one case's state away from the next. While one of them is broken, which
    other cases fail depends on their order, and a known-failures file makes allowance for that.
    """
    mark: pytest.MarkDecorator = getattr(pytest.mark, MARKER)
    return mark.with_args(*(find_rule(rule_id).id for rule_id in rule_ids), isolates_cases=isolates_cases)


def each(names: str, variants: Mapping[str, Any]) -> pytest.MarkDecorator:
    """Make one case of each value in `variants`. The value's key goes into the case id."""
    return pytest.mark.parametrize(names, list(variants.values()), ids=list(variants))


def each_with_rule(name: str, variants: Mapping[str, tuple[str, Any]]) -> pytest.MarkDecorator:
    """Like `each`, where every variant is a rule id and a value."""
    cases = [pytest.param(value, id=key, marks=rule(rule_id)) for key, (rule_id, value) in variants.items()]
    return pytest.mark.parametrize(name, cases)


def each_vector(vectors: Iterable[Vector]) -> pytest.MarkDecorator:
    """Makes one case of each vector, with the vector's rules. The test takes it as `vector`."""
    return pytest.mark.parametrize("vector", [pytest.param(v, id=v.id, marks=rule(*v.rules)) for v in vectors])


def fail(expected: object, actual: object, *, rule: str = "", where: str = "", field: str = "") -> NoReturn:
    """End the case with a finding. The arguments are those of `require`."""
    raise Violation(Finding(rule, str(expected), str(actual), where, field))


def require(
    holds: object, expected: object, actual: object, *, rule: str = "", where: str = "", field: str = ""
) -> None:
    """Do nothing if `holds` is true; otherwise raise Violation, reported as "expected EXPECTED, got ACTUAL".

    `rule` is the broken rule, by default the case's first. `where` says at which point of the test it happened, and
    `field` names the field of the last message that the report should highlight.
    """
    if not holds:
        fail(expected, actual, rule=rule, where=where, field=field)


def not_applicable(reason: str) -> NoReturn:
    """End the case, by raising pytest's skip exception, because its rule does not apply to this implementation."""
    pytest.skip(NOT_APPLICABLE + printable(reason))


def undecided(reason: str) -> NoReturn:
    """End the case because its rule applies, but the observed behaviour neither confirms nor breaks it."""
    pytest.skip(UNDECIDED + printable(reason))


@dataclass
class Case:
    """The running case, as the `servecheck_case` fixture gives it."""

    id: str
    suite: str
    rules: tuple[str, ...]
    seed: int
    findings: list[Finding] = field(default_factory=list)
    exchange: Callable[[], Sequence[Message]] = tuple
    """Returns the messages exchanged so far. It is called only when a finding needs them as evidence."""
    locate: Callable[[Finding], Finding] = lambda finding: finding
    """Fills in `where` and `field` of the finding that ends the case."""
    conclude: Callable[[], None] = lambda: None
    """Final checks, which run however the test function has ended. They record findings with `note`.

    If they raise CannotRun, the case's findings are void and the run ends.
    """
    figures: dict[str, dict[str, float | str]] = field(default_factory=dict)
    """What the case has measured, by name, for the report. The terminal prints each figure's `summary`."""
    plots: dict[str, Plot] = field(default_factory=dict)
    """Plots for the HTML report, by title. One replaces an earlier case's plot of the same title."""
    broken: Mapping[str, bool] = field(default_factory=dict)
    """The rules that earlier cases found broken. The value is False for a mere warning or a known failure."""
    cause: str = ""
    """A rule in `broken` that made this case skip some or all of its checks."""
    in_passing: set[str] = field(default_factory=set)
    """Rules that this case found broken while testing something else, as during its set-up.

    If such a rule already fails the run, this case is not failed for it again.
    """
    effects: set[str] = field(default_factory=set)
    """Rules whose findings are side effects of another finding, such as the missing reply after a crash."""

    def is_broken(self, rule_id: str) -> bool:
        """Whether an earlier case found this rule broken. If so, it becomes the `cause` of what this case skips."""
        if find_rule(rule_id).id in self.broken:
            self.cause = self.cause or rule_id
        return rule_id in self.broken

    def rests_on(self, *rule_ids: str) -> None:
        """End the case as not run if an earlier case found one of these rules broken."""
        for rule_id in rule_ids:
            if self.is_broken(rule_id):
                self.cause = rule_id
                pytest.skip(RESTS_ON + rule_id)

    def random(self) -> random.Random:
        """A generator that depends on the run's seed and this case alone."""
        return random.Random(f"{self.seed}:{self.id}")

    def note(self, finding: Finding) -> None:
        """Record a broken rule and go on. The first finding of each rule is kept."""
        rule_id = finding.rule or self.rules[0]
        if all(rule_id != earlier.rule for earlier in self.findings):
            self.findings.append(replace(finding, rule=rule_id, exchange=finding.exchange or tuple(self.exchange())))
