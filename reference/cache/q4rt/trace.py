"""Reading and writing Q4RT files."""

import io
import mmap
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING

from servecheck.reference.cache.q4rt.records import Trace, record_struct
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_path, scratch_file
from servecheck.reference.text import counted
from servecheck.spec.cache.layouts import FOOTER, FORMAT_VERSION, HEADER, MAGIC, TRACE_WITHOUT_RECORDS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_DIMENSION = 0xFFFF
MAX_TOKENS = 0xFFFF_FFFF


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Open the Q4RT file at `path`. It is memory-mapped for as long as the result lives; a pipe is read whole.

    The result has `tokens`, `layers`, `experts`, `top_m`, `top_k` (None if the file does not say), `warnings` and
    `record(token, layer)`. Raises OSError if the file cannot be read, and InputError if its header is invalid or it
    holds no whole token.
    """
    with Path(path).open("rb") as stream:
        return read_trace_stream(stream, str(path))


def read_trace_stream(stream: IO[bytes], name: str) -> Trace:
    if data := memory_map(stream):
        return parse_trace(data, name)
    # Check the header first, so that an endless device such as /dev/zero is refused before it fills the memory.
    header = stream.read(HEADER.sizeof())
    _check_header(header, name)
    return parse_trace(header + stream.read(), name)


def memory_map(stream: IO[bytes]) -> mmap.mmap | None:
    """Map a file into memory. Returns None for a pipe, a device or an empty file, which cannot be mapped."""
    status = os.fstat(stream.fileno())
    is_mappable = stat.S_ISREG(status.st_mode) and status.st_size
    return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if is_mappable else None


def parse_trace(data: bytes | mmap.mmap, name: str = "trace") -> Trace:
    """Like `read_trace`, for the bytes of a file. `name` appears in messages."""
    wrong_magic = _check_header(data[: HEADER.sizeof()], name)
    file = TRACE_WITHOUT_RECORDS.parse_stream(data if isinstance(data, mmap.mmap) else io.BytesIO(data))
    header, tokens = file.header, file.tokens
    token_size = header.layers * record_struct(header.top_m).size
    if not tokens:
        raise InputError("; ".join([f"{name}: holds no whole token of {token_size} bytes", *wrong_magic]))
    if tokens > MAX_TOKENS:
        raise InputError(f"{name}: holds {tokens} tokens, and the limit is {MAX_TOKENS}")
    end = HEADER.sizeof() + tokens * token_size
    warnings = [f"{name}: {each}" for each in wrong_magic]
    if header.tokens > tokens:
        warnings.append(f"{name}: cut short: the header says {header.tokens} tokens; using the {tokens} whole ones")
    elif len(data) > end and not header.tokens:
        warnings.append(f"{name}: ends {counted(len(data) - end, 'byte')} into a token; using the {tokens} whole ones")
    top_k = file.footer.top_k if file.footer and 0 < file.footer.top_k <= header.top_m else None
    records = memoryview(data)[HEADER.sizeof() : end]
    return Trace(name, header.layers, header.experts, header.top_m, tokens, tuple(warnings), records, top_k)


def _check_header(data: bytes, name: str) -> list[str]:
    """Raise InputError if the header is unusable. Otherwise return a warning if its magic or version is not ours."""
    if len(data) < HEADER.sizeof():
        raise InputError(f"{name}: {counted(len(data), 'byte')} is too short for a Q4RT header of {HEADER.sizeof()}")
    header, warnings = HEADER.parse(data), []
    if (header.magic, header.version) != (MAGIC, FORMAT_VERSION):
        found = f"magic {header.magic!r} and version {header.version}"
        warnings.append(f"it may not be a Q4RT trace: {found}, not {MAGIC!r} and {FORMAT_VERSION}")
    if fault := _shape_fault(header.layers, header.experts, header.top_m):
        raise InputError("; ".join([f"{name}: the header gives {fault}", *warnings]))
    return warnings


def _shape_fault(layers: int, experts: int, top_m: int) -> str | None:
    for count, noun in (layers, "layers"), (experts, "experts"), (top_m, "candidates"):
        if not 0 < count <= MAX_DIMENSION:
            return f"{count} {noun}, but a trace must have 1 to {MAX_DIMENSION}"
    return f"{top_m} candidates per record, but only {counted(experts, 'expert')}" if top_m > experts else None


def write_trace(
    path: str | os.PathLike[str],
    experts: int,
    chunks: "Iterable[tuple[ArrayLike, ArrayLike | None]]",
    *,
    top_k: int | None = None,
    private: bool = False,
) -> int:
    """Write a Q4RT file atomically, and return its number of tokens.

    `experts` is the number of experts per layer. Each chunk is a pair of ids and logits, both of shape
    [tokens, layers, top_m] and best first; None in place of the logits gives an ids-only trace. `top_k`, the model's
    picks per token, is stored in the footer. With `private`, only the file's owner may read it.

    Raises InputError for an invalid record or no tokens, and UsageError if the chunks differ in shape or `top_k` is
    not from 1 to top_m. An existing file is then left as it was.
    """
    from servecheck.reference.cache.q4rt.arrays import checked_records  # numpy is slow to import

    tokens, shape = 0, None
    with (
        atomic_path(Path(path), 0o600 if private else 0o666) as staged,
        staged.open("wb") as output,
        # The header is written last, when the tokens have been counted, and a pipe cannot seek back to it.
        nullcontext(output) if output.seekable() else scratch_file() as stream,
    ):
        stream.seek(HEADER.sizeof())
        for ids, logits in chunks:
            records = checked_records(ids, logits, experts, tokens)
            _, layers, top_m = records["ids"].shape
            shape = shape or (layers, top_m)
            if shape != (layers, top_m):
                raise UsageError(f"token {tokens}: {layers} layers of {top_m} ids, after {shape[0]} of {shape[1]}")
            if fault := _shape_fault(layers, experts, top_m):
                raise InputError(fault)
            if top_k is not None and not 0 < top_k <= top_m:
                raise UsageError(f"{top_m} candidates per record cannot hold the {top_k} picks of a token")
            stream.write(records.tobytes())
            tokens += len(records)
        if not tokens:
            raise InputError("there are no tokens to write")
        if top_k is not None:
            stream.write(FOOTER.build({"top_k": top_k}))
        stream.seek(0)
        stream.write(HEADER.build({"layers": layers, "experts": experts, "top_m": top_m, "tokens": tokens}))
        if stream is not output:
            stream.seek(0)
            shutil.copyfileobj(stream, output)
    return tokens
