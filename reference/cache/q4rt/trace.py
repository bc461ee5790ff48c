"""Reading and writing Q4RT traces."""

import mmap
import os
import shutil
import stat
import struct
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING

from construct import Optional

from servecheck.reference.cache.q4rt.records import Record, Trace, record_struct
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_path, scratch_file
from servecheck.reference.text import counted
from servecheck.spec.cache.constants import FORMAT_VERSION, MAGIC
from servecheck.spec.cache.layouts import FOOTER

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Record", "Trace", "parse_trace", "read_trace", "record_struct", "write_trace"]
# Derived from `layouts` ahead of time, to spare a replay the import of construct. A test keeps them equal.
HEADER = struct.Struct("<4sHHHHL")
MAX_DIMENSION = 0xFFFF
MAX_TOKENS = 0xFFFF_FFFF


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Map a trace file into memory, for as long as the result lives. A pipe is read whole."""
    with Path(path).open("rb") as stream:
        return trace_in(stream, str(path))


def trace_in(stream: IO[bytes], name: str) -> Trace:
    if data := mapped(stream):
        return parse_trace(data, name)
    header = stream.read(HEADER.size)
    _shape(header, name)  # an endless device must be refused before it is read
    return parse_trace(header + stream.read(), name)


def mapped(stream: IO[bytes]) -> mmap.mmap | None:
    """None for a pipe, a device or an empty file."""
    status = os.fstat(stream.fileno())
    is_mappable = stat.S_ISREG(status.st_mode) and status.st_size
    return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if is_mappable else None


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
    end = HEADER.size + tokens * token_size
    footer = Optional(FOOTER).parse(data[end : end + FOOTER.sizeof()]) if declared == tokens else None
    top_k = footer.top_k if footer and 0 < footer.top_k <= top_m else None
    return Trace(name, layers, experts, top_m, tokens, tuple(warnings), memoryview(data)[HEADER.size : end], top_k)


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


def permissions_like(source: Path) -> int:
    """The mode for a trace made from `source`. Picks can reveal the text, so what was private stays private."""
    return 0o666 if source.stat().st_mode & stat.S_IROTH else 0o600


def write_trace(
    path: str | os.PathLike[str],
    experts: int,
    chunks: "Iterable[tuple[ArrayLike, ArrayLike | None]]",
    *,
    top_k: int | None = None,
    permissions: int = 0o666,
) -> int:
    """Write a trace atomically, and return its number of tokens. Invalid records are refused.

    Each chunk is a pair of ids and logits, both of shape [tokens, layers, top_m], best first. With None for the
    logits, the trace is ids-only. `top_k`, the model's picks per token, is stored in the file's footer.
    """
    from servecheck.reference.cache.q4rt.arrays import packed  # numpy is slow to import

    tokens, shape = 0, None
    with (
        atomic_path(Path(path), permissions) as staged,
        staged.open("wb") as output,
        # The header's token count is written last, and a pipe cannot seek back to it.
        nullcontext(output) if output.seekable() else scratch_file() as stream,
    ):
        for ids, logits in chunks:
            records = packed(ids, logits, experts, tokens)
            _, layers, _, top_m = records.shape
            if shape is None:
                if fault := _shape_fault(layers, experts, top_m):
                    raise InputError(fault)
                if top_k is not None and not 0 < top_k <= top_m:
                    raise UsageError(f"{top_m} candidates a record cannot hold the {top_k} picks of a token")
                shape = layers, experts, top_m
                stream.write(HEADER.pack(MAGIC, FORMAT_VERSION, *shape, 0))
            elif shape != (layers, experts, top_m):
                raise UsageError(f"token {tokens}: {layers} layers of {top_m} ids, after {shape[0]} of {shape[2]}")
            stream.write(records.tobytes())
            tokens += len(records)
        if shape is None or not tokens:
            raise InputError("there are no tokens to write")
        if top_k is not None:
            stream.write(FOOTER.build({"top_k": top_k}))
        stream.seek(0)
        stream.write(HEADER.pack(MAGIC, FORMAT_VERSION, *shape, tokens))
        if stream is not output:
            stream.seek(0)
            shutil.copyfileobj(stream, output)
    return tokens
