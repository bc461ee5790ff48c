"""A trace in memory, and what makes one of its records valid."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite
from typing import NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.text import counted
from servecheck.spec.cache.constants import NO_LOGIT


def record_struct(top_m: int) -> struct.Struct:
    return struct.Struct(f"<{top_m}H{top_m}e")


class Record(NamedTuple):
    """One token's candidates in one layer, best first."""

    ids: Sequence[int]
    logits: Sequence[float]

    def fault(self, experts: int, check_logits: bool) -> str | None:
        """Why this record is invalid, if it is."""
        seen = set()
        for rank, expert in enumerate(self.ids):
            if not 0 <= expert < experts:
                return f"expert id {expert} at rank {rank} is out of range: there are {counted(experts, 'expert')}"
            if expert in seen:
                hint = " (all its ids are 0: the capture is probably broken)" * (not any(self.ids))
                return f"expert id {expert} stands twice in the record{hint}"
            seen.add(expert)
        for rank, logit in enumerate(self.logits if check_logits else ()):
            if not isfinite(logit):
                return f"the logit at rank {rank} is {logit}"
            if rank and logit > self.logits[rank - 1]:
                return f"logit {logit} at rank {rank} is above the {self.logits[rank - 1]} before it; best comes first"
        return None


@dataclass(frozen=True, eq=False)
class Trace:
    """A trace whose header is valid. Its records are checked as they are replayed."""

    name: str
    layers: int
    experts: int
    top_m: int
    tokens: int
    """The whole tokens that are read, whatever the header says."""
    warnings: tuple[str, ...]
    records: memoryview = field(repr=False)
    footer_top_k: int | None = None

    @cached_property
    def _record(self) -> struct.Struct:
        return record_struct(self.top_m)

    def record(self, token: int, layer: int) -> Record:
        if not (0 <= token < self.tokens and 0 <= layer < self.layers):
            raise IndexError(f"{self.name} has no token {token}, layer {layer}")
        values = self._record.unpack_from(self.records, (token * self.layers + layer) * self._record.size)
        return Record(values[: self.top_m], values[self.top_m :])

    def layer(self, layer: int) -> Iterator[Record]:
        return (self.record(token, layer) for token in range(self.tokens))

    @property
    def ids_only(self) -> bool:
        """Whether it was made from picks alone, with no logits."""
        return self.records[2 * self.top_m : 4 * self.top_m] == NO_LOGIT.to_bytes(2, "little") * self.top_m

    @property
    def top_k(self) -> int | None:
        """The picks per token, or None if the file does not say. An ids-only trace holds nothing but its picks."""
        return self.footer_top_k or (self.top_m if self.ids_only else None)

    def known_top_k(self, given: int | None) -> int:
        """The user's picks per token, or else the file's. Raises UsageError rather than guess."""
        if (top_k := self.top_k if given is None else given) is None:
            raise UsageError(f"{self.name} does not say how many experts the model picks for a token; give --top-k")
        return top_k

    def error_at(self, token: int, layer: int, fault: str | None) -> InputError:
        return InputError(f"{self.name}: token {token}, layer {layer}: {fault}")
