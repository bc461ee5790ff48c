"""Reads the arrays of picks that servers capture: .npy, and JSON Lines of tokens or of responses."""

import base64
import io
import json
import math
import mmap
from collections.abc import Iterable, Iterator
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION, memory_map
from servecheck.reference.errors import InputError
from servecheck.reference.lines import bounded_json_lines
from servecheck.reference.text import counted, printable

NPY_MAGIC = np.lib.format.MAGIC_PREFIX
TOKEN_FIELD, RESPONSE_FIELD = "layers", "routed_experts"
MAX_NPY_HEADER = 1 << 14
MAX_LINE_VALUES = 1 << 23
MAX_LINE_CONTAINERS = 1 << 20
_WRAPPERS = "choices", "meta_info", "sglext"
"""The members in which servers put a response's field."""


def read_npy(stream: IO[bytes], name: str) -> NDArray[Any]:
    return _parse_npy(memory_map(stream) or stream.read(), name)


def _parse_npy(data: bytes | mmap.mmap, place: str) -> NDArray[Any]:
    """Return a view of the data, so that a false size in the header allocates no memory."""
    header = io.BytesIO(data[:MAX_NPY_HEADER])
    try:
        is_first_version = np.lib.format.read_magic(header) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(header)
    except (ValueError, SyntaxError, TokenError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise InputError(f"{place}: not a whole .npy array of numbers: {printable(str(error), 200)}") from None
    if len(shape) != 3 or dtype.kind not in "iu" or shape[0] < 0 or min(shape[1:]) < 1:
        found = printable(f"{dtype} {list(shape)}", 200)
        raise InputError(f"{place}: expected integers of shape [tokens, layers, picks], got {found}")
    if math.prod(shape) * dtype.itemsize > (held := len(data) - header.tell()):
        claim = printable(str(list(shape)), 200)
        raise InputError(f"{place}: not a whole .npy array: the header claims {claim}, but {held} bytes follow it")
    flat = np.frombuffer(data, dtype, math.prod(shape), header.tell())
    return flat.reshape(shape, order="F" if fortran_order else "C")


def json_rows(stream: IO[bytes], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and the object of each line."""
    return bounded_json_lines(stream, name, MAX_LINE_CONTAINERS, MAX_LINE_VALUES)


def picks_in(row: dict[str, Any], field: str) -> list[tuple[str, Any]]:
    """The keys and values that hold a line's picks. A response has one for each of its choices."""
    return list(_values(row, field)) or (list(_values(row, RESPONSE_FIELD)) if field == TOKEN_FIELD else [])


def read_lines(
    rows: Iterable[tuple[int, dict[str, Any]]],
    name: str,
    field: str,
    layers: int | None,
    top_k: int | None,
    skipped: list[int],
) -> Iterator[NDArray[Any]]:
    """Yield arrays of one shape [tokens, layers, picks]. `layers` and `top_k` are for captures that do not hold theirs.

    An aborted or failed response has no picks, so its line number is appended to `skipped`. In a file with a token on
    each line, a line without picks is an error.
    """
    shape, has_token_lines, no_field = None, False, None
    for number, row in rows:
        place = f"{name}, line {number}"
        found = [(key, value) for key, value in picks_in(row, field) if value not in ("", [])]
        if not found:
            skipped.append(number)
            keys = printable(", ".join(row), 200)
            hint = "holds no tokens" if picks_in(row, field) else f"no field '{field}'; give --field, one of: {keys}"
            no_field = no_field or InputError(f"{place}: {hint}")
        has_token_lines |= any(_depth(value) == 2 for _, value in found)
        if no_field and has_token_lines:
            raise no_field
        for key, value in found:
            if isinstance(value, str):
                chunks = iter([_decoded(value, f"{place}: '{key}'", layers, top_k)])
            else:
                chunks = (_token(token, place, key) for token in (value if _depth(value) == 3 else [value]))
            for chunk in chunks:
                shape = shape or chunk.shape
                if chunk.shape[1] != shape[1]:
                    raise InputError(f"{place}: {chunk.shape[1]} layers, where the first token has {shape[1]}")
                if chunk.shape[2] != shape[2]:
                    raise InputError(f"{place}: layer 0 has {chunk.shape[2]} picks, where the first has {shape[2]}")
                yield chunk
    if no_field and not shape:
        raise no_field


def _values(row: dict[str, Any], field: str, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if row.get(field) is not None:
        yield field, row[field]
        return
    for wrapper in map(row.get, _WRAPPERS if depth else ()):
        for inner in wrapper if isinstance(wrapper, list) else [wrapper]:
            if isinstance(inner, dict):
                yield from _values(inner, field, depth - 1)


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list) and value:
        value, depth = value[0], depth + 1
    return depth


def _token(layers: Any, place: str, field: str) -> NDArray[np.uint16]:
    if not (_depth(layers) == 2 and all(isinstance(picks, list) and picks for picks in layers)):
        raise InputError(f"{place}: '{field}' must hold a list of expert ids for each layer")
    for layer, picks in enumerate(layers):
        if len(picks) != len(layers[0]):
            raise InputError(f"{place}: layer {layer} has {len(picks)} picks, where the first has {len(layers[0])}")
        for pick in picks:
            if type(pick) not in (int, float) or not 0 <= pick < MAX_DIMENSION or pick % 1:
                shown = "a nested value" if isinstance(pick, list | dict) else printable(json.dumps(pick), 40)
                raise InputError(f"{place}: layer {layer}: {shown} is not an expert id")
    return np.array([layers], np.uint16)


def _decoded(text: str, place: str, layers: int | None, top_k: int | None) -> NDArray[Any]:
    """Decode a base64 field, in which vLLM sends a .npy file and SGLang sends flat int32 values."""
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise InputError(f"{place} is text, but not base64: {error}") from None
    if data.startswith(NPY_MAGIC):
        return _parse_npy(data, place)
    if not (layers and top_k):
        raise InputError(
            f"{place} is flat int32, which does not hold its shape; give the model's --layers, dense ones included, "
            "and its picks per token as --top-k"
        )
    if len(data) % (4 * layers * top_k):
        raise InputError(
            f"{place} has {len(data)} bytes, which is not a whole number of tokens of {counted(layers, 'layer')} with "
            f"{counted(top_k, 'int32 pick')}; check --layers and --top-k"
        )
    return np.frombuffer(data, "<i4").reshape(-1, layers, top_k)
