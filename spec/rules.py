"""The rules of every contract, read from each contract's `rules.toml`."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

from servecheck.spec import CONTRACTS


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
    """Why no faulty implementation can show this rule broken from outside, if none can."""

    @property
    def contract(self) -> str:
        return self.id.partition(".")[0]

    @property
    def section(self) -> str:
        return self.id.rpartition(".")[0]


@cache
def rules_of(contract: str) -> Mapping[str, Rule]:
    """A contract's rules by id, in the spec's order."""
    tables = tomllib.loads((Path(__file__).parent / contract / "rules.toml").read_text(encoding="utf-8"))
    return {name: Rule(name, Level(table.pop("level")), **table) for name, table in tables.items()}


def all_rules() -> dict[str, Rule]:
    return {name: rule for contract in CONTRACTS for name, rule in rules_of(contract).items()}


def find_rule(rule_id: str) -> Rule:
    """The rule with this id. Raises KeyError if there is none."""
    contract = rule_id.partition(".")[0]
    if contract not in CONTRACTS:
        raise KeyError(rule_id)
    return rules_of(contract)[rule_id]
