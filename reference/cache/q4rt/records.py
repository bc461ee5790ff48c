"""A trace in memory, and the checks on one of its records."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import isfinite
from typing import NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.text import counted
from servecheck.spec.cache import layouts
from servecheck.spec.layout import struct_of


@cache
def record_struct(top_m: int) -> struct.Struct:
    """The layout of a record, compiled for speed. Its values are the ids followed by the logits."""
    return struct_of(layouts.record(top_m))


class Record(NamedTuple):
    """One token's candidates in one layer, best first."""

    ids: Sequence[int]
    logits: Sequence[float]

    def fault(self, experts: int, check_logits: bool) -> str | None:
        """Why this record is invalid, or None if it is valid."""
        seen = set()
        for rank, expert in enumerate(self.ids):
            if not 0 <= expert < experts:
                return f"expert id {expert} at rank {rank} is out of range: there are {counted(experts, 'expert')}"
            if expert in seen:
                hint = "" if any(self.ids) else " (all its ids are 0: the capture is probably broken)"
                return f"expert id {expert} appears twice in the record{hint}"
            seen.add(expert)
        for rank, logit in enumerate(self.logits if check_logits else ()):
            if not isfinite(logit):
                return f"the logit at rank {rank} is {logit}"
            if rank and logit > self.logits[rank - 1]:
                return f"logit {logit} at rank {rank} is above the {self.logits[rank - 1]} before it; best comes first"
        return None


@dataclass(frozen=True, eq=False)
class Trace:
    """An open Q4RT file. Its header has been checked; its records are checked when they are replayed."""

    name: str
    layers: int
    experts: int
    top_m: int
    tokens: int
    """The number of tokens that are replayed. In a truncated file it is lower than the header's count."""
    warnings: tuple[str, ...]
    records: memoryview = field(repr=False)
    footer_top_k: int | None = None

    def record(self, token: int, layer: int) -> Record:
        if not (0 <= token < self.tokens and 0 <= layer < self.layers):
            raise IndexError(f"{self.name} has no token {token}, layer {layer}")
        layout = record_struct(self.top_m)
        values = layout.unpack_from(self.records, (token * self.layers + layer) * layout.size)
        return Record(values[: self.top_m], values[self.top_m :])

    def layer(self, layer: int) -> Iterator[Record]:
        return (self.record(token, layer) for token in range(self.tokens))

    @property
    def ids_only(self) -> bool:
        """Whether the trace holds only the picked experts, with no logits. The first record decides."""
        return self.records[2 * self.top_m : 4 * self.top_m] == layouts.NO_LOGIT.to_bytes(2, "little") * self.top_m

    @property
    def top_k(self) -> int | None:
        """The picks per token, or None if the file does not say. In an ids-only trace every candidate is a pick."""
        return self.footer_top_k or (self.top_m if self.ids_only else None)

    def known_top_k(self, given: int | None) -> int:
        """The picks per token that the user gave, or else the file's. Raises UsageError if neither is there."""
        if (top_k := self.top_k if given is None else given) is None:
            raise UsageError(f"{self.name} does not say how many experts the model picks for a token; give --top-k")
        return top_k

    def error_at(self, token: int, layer: int, fault: str | None) -> InputError:
        return InputError(f"{self.name}: token {token}, layer {layer}: {fault}")
