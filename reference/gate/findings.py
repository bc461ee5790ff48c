"""The checker's findings, and `Field`, which gives each value in a bundle the location that a finding reports."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from servecheck.reference.findings import Finding
from servecheck.reference.gate.values import MISSING, child_pointer, difference, member, shown

MAX_FINDINGS_PER_FILE = 100


@dataclass(frozen=True, kw_only=True)
class FileFinding(Finding):
    """A finding that also gives the parts of its `where` separately: the file, a line and a JSON pointer."""

    file: str
    line: int | None
    pointer: str

    @property
    def is_warning(self) -> bool:
        # The gate.doubt rules are exactly the bundle's SHOULD rules, so a plain check need not load rules.toml.
        return self.rule.startswith("gate.doubt.")

    def __str__(self) -> str:
        return f"{self.rule}: {self.where}: expected {self.expected}, got {self.actual}"


class Field:
    """A JSON value together with its location in the bundle. Indexing gives the Field of a member.

    A Field is falsy if its file was unreadable or the value broke its schema. That has already been reported, so
    later checks test `if field:` and skip such a value.
    """

    __slots__ = ("_rejected", "_valid", "file", "line", "pointer", "value")

    def __init__(self, file: str, value: Any = None, line: int | None = None, rejected: Collection[str] = ()) -> None:
        self.file, self.value, self.line, self.pointer = file, value, line, ""
        self._rejected, self._valid = rejected, "" not in rejected

    @classmethod
    def unreadable(cls, file: str) -> "Field":
        return cls(file, rejected=("",))

    def __getitem__(self, key: str | int) -> "Field":
        child = Field(self.file, member(self.value, key), self.line, self._rejected)
        child.pointer = child_pointer(self.pointer, key)
        child._valid = self._valid and child.pointer not in self._rejected
        return child

    @property
    def optional(self) -> "Field":
        """This field, or a falsy one if the value is null or missing."""
        return Field.unreadable(self.file) if self.value is MISSING or self.value is None else self

    def __bool__(self) -> bool:
        return self._valid

    @property
    def place(self) -> str:
        return self.file + (f":{self.line}" if self.line else "") + (f" {self.pointer}" if self.pointer else "")

    def finding(self, rule: str, expected: str, actual: str) -> FileFinding:
        return FileFinding(rule, expected, actual, self.place, file=self.file, line=self.line, pointer=self.pointer)

    def __str__(self) -> str:
        return f"{shown(self.value)} ({self.place})"


class FindingList:
    """Collects the findings of all checks. The comparing methods do nothing if a field is falsy."""

    def __init__(self) -> None:
        self.found: list[FileFinding] = []
        self._per_file: Counter[str] = Counter()

    def add(self, rule: str, at: Field, expected: str, actual: str | None = None) -> None:
        if self.full(at.file):
            return
        self._per_file[at.file] += 1
        actual = shown(at.value) if actual is None else actual
        if self.full(at.file):
            actual += f"; no more than {MAX_FINDINGS_PER_FILE} findings are listed for one file"
        self.found.append(at.finding(rule, expected, actual))

    def full(self, file: str) -> bool:
        return self._per_file[file] >= MAX_FINDINGS_PER_FILE

    def equal(self, rule: str, actual: Field, expected: Field) -> None:
        if actual and expected and (keys := difference(actual.value, expected.value)) is not None:
            for key in keys:
                actual, expected = actual[key], expected[key]
            self.add(rule, actual, str(expected))

    def at_most(self, rule: str, actual: Field, limit: Field) -> None:
        if actual and limit and actual.value > limit.value:
            self.add(rule, actual, f"at most {limit}")

    def contains(self, rule: str, actual: Field, part: Field) -> None:
        if actual and not (isinstance(actual.value, str) and part.value in actual.value):
            self.add(rule, actual, f"a text that contains {part}")
