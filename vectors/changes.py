"""What differs between two states of a contract's spec or golden files."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from servecheck.vectors import store


class Kind(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    CHANGED = "changed"


@dataclass(frozen=True)
class Change:
    kind: Kind
    subject: str
    """A case as `group/id`, a file, or a part of the spec such as `layout HEADER`."""
    needs_bump: bool
    rules: tuple[str, ...] = ()
    """A case's rules."""
    members: tuple[str, ...] = ()
    """Which of a changed case's members differ."""

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}" + (f" ({', '.join(self.members)})" if self.members else "")


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[tuple[Kind, str]]:
    for name in {**old, **new}:
        if name not in old:
            yield Kind.ADDED, name
        elif name not in new:
            yield Kind.REMOVED, name
        elif old[name] != new[name]:
            yield Kind.CHANGED, name


def spec_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    """The changes between two maps from the name of a rule, layout or schema to its digest."""
    return [Change(kind, name, needs_bump=True) for kind, name in differences(old, new)]


def file_changes(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[Change]:
    """The changes between two sets of golden files.

    Only a removal, or a change to an asset or to a case's `input` or `expect`, needs a new spec version.
    """
    before, after = _cases(old), _cases(new)
    changes = []
    for kind, name in differences(before, after):
        rules = tuple(json.loads((after.get(name) or before[name])["rules"]))
        members = tuple(key for _, key in differences(before[name], after[name])) if kind is Kind.CHANGED else ()
        needs_bump = kind is Kind.REMOVED or "input" in members or "expect" in members
        changes.append(Change(kind, name, needs_bump, rules, members))
    for kind, name in differences(old, new):
        if not store.is_group(name):
            changes.append(Change(kind, f"file {name}", needs_bump=kind is not Kind.ADDED))
    return changes


def _cases(files: Mapping[str, bytes]) -> dict[str, dict[str, Any]]:
    # Members are compared as text, since 1 == 1.0 == True in Python.
    return {
        f"{group}/{case['id']}": {key: json.dumps(value, sort_keys=True) for key, value in case.items()}
        for group, document in store.documents(files).items()
        for case in document["cases"]
    }
