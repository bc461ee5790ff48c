"""The rules of every contract, read from each contract's `rules.toml`."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

from servecheck.spec import CONTRACTS, SpecError


class Level(StrEnum):
    MUST = "MUST"
    SHOULD = "SHOULD"


@dataclass(frozen=True)
class Rule:
    """One requirement. Its id reads `contract.section.name`."""

    id: str
    level: Level
    side: str
    text: str
    exempt: str = ""
    """If a violation of this rule cannot be observed from outside, the reason. Such a rule needs no test."""

    @property
    def contract(self) -> str:
        return self.id.partition(".")[0]

    @property
    def section(self) -> str:
        return self.id.rpartition(".")[0]


@cache
def rules_of(contract: str) -> Mapping[str, Rule]:
    """A contract's rules by id, in the spec's order."""
    path = Path(__file__).parent / contract / "rules.toml"
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SpecError(f"{path}: {error}") from None
    rules = {}
    for name, table in tables.items():
        try:
            rules[name] = Rule(name, **{**table, "level": Level(table["level"])})
        except (KeyError, TypeError, ValueError):
            form = "a quoted id, a level (MUST or SHOULD), a side, a text and at most an exempt"
            raise SpecError(f"{path}, table {name}: a rule has {form}") from None
    return rules


def all_rules() -> dict[str, Rule]:
    return {name: rule for contract in CONTRACTS for name, rule in rules_of(contract).items()}


def find_rule(rule_id: str) -> Rule:
    """The rule with this id. Raises KeyError if there is none."""
    contract = rule_id.partition(".")[0]
    if contract not in CONTRACTS or rule_id not in rules_of(contract):
        raise KeyError(f"no rule {rule_id}; `servecheck spec list` prints them")
    return rules_of(contract)[rule_id]
