"""The entries that cases send, and the rows in them."""

import random
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry

GENERATION = 5
HELD = 3
"""The rows that `Session.fill` puts into a slot unless told otherwise."""
ROW_IDS = 1 << 20
U32_MAX, U64_MAX, I64_MAX, I64_MIN = (1 << 32) - 1, (1 << 64) - 1, (1 << 63) - 1, -(1 << 63)

Row: TypeAlias = int | bytes
"""A number below ROW_IDS that stands for a row, or the row itself."""


class Planned(NamedTuple):
    wire: Entry
    rows: Sequence[Row] | None
    """None for any rows."""
    mask: int
    seed: int | None


def entry(
    *,
    slot: int = 0,
    generation: int = GENERATION,
    first_pos: int = 0,
    rows: int | Sequence[Row] = 1,
    anchor_pos: int | None = None,
    anchor_token: int = 7,
    draft: bool = True,
    new_gen: bool = False,
    flags: int = 0,
    n_out: int = 0,
    k_window: int = 0,
    mask: int = 0,
    seed: int | None = None,
) -> Planned:
    """An entry, valid unless told otherwise. `mask` and `seed` are sent in sampled sessions only."""
    count = rows if isinstance(rows, int) else len(rows)
    flags |= NEED_DRAFT * draft | NEW_GEN * new_gen
    anchor = first_pos + count if anchor_pos is None else anchor_pos
    wire = Entry(slot, int(flags), k_window, n_out, generation, first_pos, count, anchor_token, anchor)
    return Planned(wire, None if isinstance(rows, int) else rows, mask, seed)


def wrecker(slot: int = 0) -> Planned:
    """An entry that would leave a filled slot with another window and generation, were it applied."""
    return entry(slot=slot, generation=GENERATION + 1, new_gen=True)


@cache
def _pool(row_bytes: int) -> memoryview:
    """bf16 values of either sign, from 1/8 up to 2 in size."""
    bits = np.frombuffer(random.Random(0).randbytes(2 * ROW_IDS + row_bytes), "<u2")
    return memoryview(((bits & 0x81FF) | 0x3E00).astype("<u2").tobytes())


def rows_data(rows: Iterable[Row], row_bytes: int) -> bytes:
    pool = _pool(row_bytes)
    return b"".join([row if isinstance(row, bytes) else pool[2 * row : 2 * row + row_bytes] for row in rows])


def row_data(row: Row, row_bytes: int) -> bytes:
    return rows_data((row,), row_bytes)


def with_bits_flipped(bits: int, row_bytes: int, row: Row) -> bytes:
    return bytes((np.frombuffer(row_data(row, row_bytes), "<u2") ^ np.uint16(bits)).astype("<u2"))
