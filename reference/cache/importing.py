"""Ids-only traces from other tools' captures: .npy arrays and JSON Lines."""

import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.arrays import in_chunks
from servecheck.reference.cache.trace import MAX_DIMENSION, write_trace
from servecheck.reference.errors import InputError
from servecheck.reference.files import json_lines
from servecheck.reference.text import printable


def import_picks(source: Path, output: Path, experts: int | None = None, field: str = "layers") -> tuple[int, ...]:
    """Write the picks in `source` as a trace, and return its tokens, layers, experts and picks a token.

    By default the highest id gives the number of experts.
    """
    with source.open("rb") as stream:
        is_npy = stream.peek(8).startswith(np.lib.format.MAGIC_PREFIX) or source.suffix.lower() in (".npy", ".npz")
        picks = _read_npy(source) if is_npy else _read_lines(json_lines(stream, str(source)), source, field)
    if experts is None:
        experts = min(max(int(picks.max()) + 1, picks.shape[2]), MAX_DIMENSION)
    try:
        write_trace(output, experts, ((chunk, None) for chunk in in_chunks(picks)))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return picks.shape[0], picks.shape[1], experts, picks.shape[2]


def _read_npy(source: Path) -> NDArray[Any]:
    try:
        picks: NDArray[Any] = np.lib.format.open_memmap(source, mode="r")
    except (ValueError, SyntaxError, TokenError, TypeError, OverflowError) as error:
        raise InputError(f"{source}: not a whole .npy array of numbers: {printable(str(error), 200)}") from None
    if picks.ndim != 3 or picks.dtype.kind not in "iu" or not picks.size:
        raise InputError(
            f"{source}: expected integers of shape [tokens, layers, picks], got {picks.dtype} {list(picks.shape)}"
        )
    return picks


def _read_lines(rows: Iterable[tuple[int, dict[str, Any]]], source: Path, field: str) -> NDArray[Any]:
    ids, shape = array("H"), None
    for number, row in rows:
        place = f"{source}, line {number}"
        if field not in row:
            raise InputError(f"{place}: no field '{field}'; give --field, one of: {printable(', '.join(row), 200)}")
        layers = row[field]
        if not (isinstance(layers, list) and layers and all(isinstance(picks, list) and picks for picks in layers)):
            raise InputError(f"{place}: '{field}' must hold a list of expert ids for each layer")
        shape = shape or (len(layers), len(layers[0]))
        if len(layers) != shape[0]:
            raise InputError(f"{place}: {len(layers)} layers, where the first token has {shape[0]}")
        for layer, picks in enumerate(layers):
            if len(picks) != shape[1]:
                raise InputError(f"{place}: layer {layer} has {len(picks)} picks, where the first has {shape[1]}")
            for pick in picks:
                if type(pick) not in (int, float) or not 0 <= pick < MAX_DIMENSION or pick % 1:
                    raise InputError(f"{place}: layer {layer}: {printable(json.dumps(pick), 40)} is not an expert id")
            ids.extend(map(int, picks))
    if shape is None:
        raise InputError(f"{source}: holds no tokens")
    return np.frombuffer(ids, np.uint16).reshape(-1, *shape)
