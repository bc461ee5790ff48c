"""What a case is written with.

A case is a pytest test marked with `rule`. A plain `assert actual == expected` that fails breaks the case's first
rule; `require` says more, and can name another rule.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import pytest

from servecheck.reference.errors import UsageError
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import printable
from servecheck.spec.rules import find_rule
from servecheck.vectors.store import Vector

MARKER = "servecheck_rule"
UNDECIDED = "undecided: "
NOT_APPLICABLE = "not applicable: "
RESTS_ON = "not run: it rests on "


class Violation(AssertionError):
    """A broken rule that ends the case. A finding without a rule belongs to the case's first."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.rule}: {finding}" if finding.rule else str(finding))
        self.finding = finding


class CannotRun(UsageError):
    """The implementation cannot be reached or started. This ends the run, and is never a pass."""


def rule(*rule_ids: str) -> pytest.MarkDecorator:
    """Marks a test as a case of these rules."""
    return getattr(pytest.mark, MARKER).with_args(*(find_rule(each).id for each in rule_ids))  # type: ignore[no-any-return]


def each_vector(vectors: Iterable[Vector]) -> pytest.MarkDecorator:
    """Makes one case of each vector, with the vector's rules. The test takes it as `vector`."""
    return pytest.mark.parametrize("vector", [pytest.param(v, id=v.id, marks=rule(*v.rules)) for v in vectors])


def fail(expected: object, actual: object, *, rule: str = "", where: str = "", field: str = "") -> NoReturn:
    raise Violation(Finding(rule, str(expected), str(actual), where, field))


def require(
    holds: object, expected: object, actual: object, *, rule: str = "", where: str = "", field: str = ""
) -> None:
    if not holds:
        fail(expected, actual, rule=rule, where=where, field=field)


def not_applicable(reason: str) -> NoReturn:
    """The rule does not bind this implementation."""
    pytest.skip(NOT_APPLICABLE + printable(reason))


def undecided(reason: str) -> NoReturn:
    """The rule binds this implementation, but its behaviour shows neither way."""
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
    """Gives the evidence so far. Called only when something is found."""
    locate: Callable[[Finding], Finding] = lambda finding: finding
    """Adds the place and the field to the finding that ends the case."""
    conclude: Callable[[], None] = lambda: None
    """Last checks, run once the test has ended in any way. They note what they find.

    If they raise CannotRun, the case's findings are void and the run ends.
    """
    figures: dict[str, dict[str, float | str]] = field(default_factory=dict)
    """What the case has measured, by name, for the report. People are shown a figure's `summary`, a sentence."""
    broken: Mapping[str, bool] = field(default_factory=dict)
    """The rules that earlier cases have seen broken, each with whether that fails the run."""
    cause: str = ""
    """The broken rule that the case has steered round, or stopped at."""
    in_passing: set[str] = field(default_factory=set)
    """Rules that the case has seen broken, but only leans on. One that already fails the run does not fail it too."""
    effects: set[str] = field(default_factory=set)
    """Rules whose findings only tell of another finding's event again, as the reply that a crash has lost."""

    def is_broken(self, rule_id: str) -> bool:
        """Whether an earlier case has broken this rule, so that this one had better do without it."""
        if find_rule(rule_id).id in self.broken:
            self.cause = self.cause or rule_id
        return rule_id in self.broken

    def rests_on(self, *rule_ids: str) -> None:
        """End the case as not run if an earlier case has broken one of these rules."""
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
