"""Reading and writing Q4RT traces."""

import mmap
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_path
from servecheck.reference.text import counted
from servecheck.spec.cache.constants import FORMAT_VERSION, MAGIC, NO_LOGIT

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# Derived from `layouts` ahead of time, to spare a replay the import of construct. A test keeps them equal.
HEADER = struct.Struct("<4sHHHHL")
MAX_DIMENSION = 0xFFFF
MAX_TOKENS = 0xFFFF_FFFF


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

    def error_at(self, token: int, layer: int, fault: str | None) -> InputError:
        return InputError(f"{self.name}: token {token}, layer {layer}: {fault}")


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Map a trace file into memory, for as long as the result lives. A pipe is read whole."""
    with Path(path).open("rb") as stream:
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size:
            return parse_trace(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), str(path))
        header = stream.read(HEADER.size)
        _shape(header, str(path))  # an endless device must be refused before it is read
        return parse_trace(header + stream.read(), str(path))


def parse_trace(data: bytes | mmap.mmap, name: str = "trace") -> Trace:
    """A trace from the bytes of a file."""
    layers, experts, top_m, declared, stranger = _shape(data[: HEADER.size], name)
    token_size = layers * record_struct(top_m).size
    held, leftover = divmod(len(data) - HEADER.size, token_size)
    tokens = min(declared or held, held)
    if not tokens:
        raise InputError(f"{name}: holds no whole token of {token_size} bytes" + (f"; {stranger}" if stranger else ""))
    if tokens > MAX_TOKENS:
        raise InputError(f"{name}: holds {tokens} tokens, and the limit is {MAX_TOKENS}")
    warnings = [f"{name}: {stranger}"] if stranger else []
    if declared > held:
        warnings.append(f"{name}: cut short: the header says {declared} tokens; using the {held} whole ones")
    elif leftover and not declared:
        warnings.append(f"{name}: ends {counted(leftover, 'byte')} into a token; using the {held} whole ones")
    records = memoryview(data)[HEADER.size : HEADER.size + tokens * token_size]
    return Trace(name, layers, experts, top_m, tokens, tuple(warnings), records)


def _shape(header: bytes, name: str) -> tuple[int, int, int, int, str]:
    if len(header) < HEADER.size:
        raise InputError(f"{name}: {counted(len(header), 'byte')} is too short for a Q4RT header of {HEADER.size}")
    magic, version, layers, experts, top_m, tokens = HEADER.unpack(header)
    stranger = ""
    if (magic, version) != (MAGIC, FORMAT_VERSION):
        stranger = (
            f"it may not be a Q4RT trace: magic {magic!r} and version {version}, not {MAGIC!r} and {FORMAT_VERSION}"
        )
    if fault := _shape_fault(layers, experts, top_m):
        raise InputError(f"{name}: the header gives {fault}" + (f"; {stranger}" if stranger else ""))
    return layers, experts, top_m, tokens, stranger


def _shape_fault(layers: int, experts: int, top_m: int) -> str | None:
    for count, noun in (layers, "layers"), (experts, "experts"), (top_m, "candidates"):
        if not 0 < count <= MAX_DIMENSION:
            return f"{count} {noun}, where a trace has 1 to {MAX_DIMENSION}"
    return f"{top_m} candidates a record, but only {counted(experts, 'expert')}" if top_m > experts else None


def write_trace(
    path: str | os.PathLike[str], experts: int, chunks: "Iterable[tuple[ArrayLike, ArrayLike | None]]"
) -> int:
    """Write a trace atomically, and return its number of tokens. Invalid records are refused.

    Each chunk is a pair of ids and logits, both of shape [tokens, layers, top_m], best first. With None for the
    logits, the trace is ids-only.
    """
    from servecheck.reference.cache.arrays import packed  # numpy is slow to import

    tokens, shape = 0, None
    with atomic_path(Path(path)) as staged, staged.open("wb") as stream:
        for ids, logits in chunks:
            records = packed(ids, logits, experts, tokens)
            _, layers, _, top_m = records.shape
            if shape is None:
                if fault := _shape_fault(layers, experts, top_m):
                    raise InputError(fault)
                shape = layers, experts, top_m
                stream.write(HEADER.pack(MAGIC, FORMAT_VERSION, *shape, 0))
            elif shape != (layers, experts, top_m):
                raise UsageError(f"token {tokens}: {layers} layers of {top_m} ids, after {shape[0]} of {shape[2]}")
            stream.write(records.tobytes())
            tokens += len(records)
        if shape is None or not tokens:
            raise InputError("there are no tokens to write")
        if stream.seekable():
            stream.seek(0)
            stream.write(HEADER.pack(MAGIC, FORMAT_VERSION, *shape, tokens))
    return tokens
