"""Which cases and vectors test each rule."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from servecheck.conformance.results import CaseResult
from servecheck.spec import CONTRACTS
from servecheck.spec.rules import Rule, all_rules
from servecheck.vectors.store import all_vectors


@dataclass
class Coverage:
    rule: Rule
    cases: list[str] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)
    """Each as `contract/group/id`."""

    @property
    def is_gap(self) -> bool:
        return not (self.cases or self.vectors or self.rule.exempt)


def coverage(cases: Iterable[CaseResult]) -> dict[str, Coverage]:
    """By rule id, in the spec's order."""
    found = {rule.id: Coverage(rule) for rule in all_rules().values()}
    for case in cases:
        for rule_id in case.rules:
            found[rule_id].cases.append(case.id)
    for contract in CONTRACTS:
        for name, vector in all_vectors(contract).items():
            # `vectors check` reports a rule that does not exist.
            for rule_id in found.keys() & vector.rules:
                found[rule_id].vectors.append(f"{contract}/{name}")
    return found
