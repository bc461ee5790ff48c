"""What is wrong with a bundle, and the places in it that a check can point at."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from servecheck.reference.gate.values import MISSING, child_pointer, difference, member, shown

MAX_FAULTS_PER_FILE = 100


class Fault(NamedTuple):
    """One broken rule, at a line of a file, a JSON pointer, or both."""

    rule: str
    file: str
    line: int | None
    pointer: str
    expected: str
    actual: str

    @property
    def is_warning(self) -> bool:
        # The spec's levels say the same, but reading them would slow every check.
        return self.rule.startswith("gate.doubt.")

    def __str__(self) -> str:
        place = _place(self.file, self.line, self.pointer)
        return f"{self.rule}: {place}: expected {self.expected}, got {self.actual}"


def _place(file: str, line: int | None, pointer: str) -> str:
    return file + (f":{line}" if line else "") + (f" {pointer}" if pointer else "")


class Field:
    """A value and where it stands.

    It is false if its file was unreadable or it broke its schema. That is already reported, so the checks across
    files leave it out and go on with the rest.
    """

    __slots__ = ("_rejected", "_sound", "file", "line", "pointer", "value")

    def __init__(self, file: str, value: Any = None, line: int | None = None, rejected: Collection[str] = ()) -> None:
        self.file, self.value, self.line, self.pointer = file, value, line, ""
        self._rejected, self._sound = rejected, "" not in rejected

    @classmethod
    def unreadable(cls, file: str) -> "Field":
        return cls(file, rejected=("",))

    def __getitem__(self, key: str | int) -> "Field":
        child = Field(self.file, member(self.value, key), self.line, self._rejected)
        child.pointer = child_pointer(self.pointer, key)
        child._sound = self._sound and child.pointer not in self._rejected
        return child

    @property
    def optional(self) -> "Field":
        """The same, but also false if the value is null or not there."""
        return Field.unreadable(self.file) if self.value is MISSING or self.value is None else self

    def __bool__(self) -> bool:
        return self._sound

    def __str__(self) -> str:
        return f"{shown(self.value)} ({_place(self.file, self.line, self.pointer)})"


class Faults:
    """Collects faults. Every check reports through `add`."""

    def __init__(self) -> None:
        self.found: list[Fault] = []
        self._per_file: Counter[str] = Counter()

    def add(self, rule: str, at: Field, expected: str, actual: str | None = None) -> None:
        if self.full(at.file):
            return
        self._per_file[at.file] += 1
        actual = shown(at.value) if actual is None else actual
        if self.full(at.file):
            actual += f"; no more than {MAX_FAULTS_PER_FILE} findings are listed for one file"
        self.found.append(Fault(rule, at.file, at.line, at.pointer, expected, actual))

    def full(self, file: str) -> bool:
        return self._per_file[file] >= MAX_FAULTS_PER_FILE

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
