"""The description of a broken rule, which every check produces and every report shows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    """One decoded piece of evidence: a frame, or a command and its output."""

    title: str
    fields: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Finding:
    """One violation of a rule: what the rule expected, what happened instead, and where."""

    rule: str
    expected: str
    actual: str
    where: str = ""
    field: str = ""
    """The name of the wrong field. Reports highlight it in the last message of `exchange` that has such a field."""
    exchange: tuple[Message, ...] = ()

    def __str__(self) -> str:
        return f"expected {self.expected}, got {self.actual}" + (f" ({self.where})" if self.where else "")
