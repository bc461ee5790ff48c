"""What a judge says about a broken rule."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    """One decoded piece of evidence: a frame, or a command and its output."""

    title: str
    fields: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Finding:
    rule: str
    expected: str
    actual: str
    where: str = ""
    field: str = ""
    """The offending field in the last message of the exchange that has one of this name."""
    exchange: tuple[Message, ...] = ()

    def __str__(self) -> str:
        return f"expected {self.expected}, got {self.actual}" + (f" ({self.where})" if self.where else "")
