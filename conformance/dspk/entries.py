"""The STEP entries that cases send, and the hidden-state rows in them."""

import random
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry
from servecheck.reference.wire import Buffer

GENERATION = 5
"""The generation of an entry unless a case sets another. It is above 0 so that a case can send an older one."""
FILLED = 3
"""The number of rows that `Session.fill` puts into a slot by default."""
ROW_IDS = 1 << 20
U32_MAX, U64_MAX, I64_MAX, I64_MIN = (1 << 32) - 1, (1 << 64) - 1, (1 << 63) - 1, -(1 << 63)

Row: TypeAlias = int | bytes
"""The bytes of a row, or a number below ROW_IDS that selects one of a fixed set of random rows."""


class PlannedEntry(NamedTuple):
    """An entry that has not been sent yet: its fields on the wire, its rows, and its sampling mask and seed."""

    wire: Entry
    rows: Sequence[Row] | None
    """None lets the session pick random rows."""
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
) -> PlannedEntry:
    """Return an entry for `Session.step`. The defaults make a valid one. Nothing is checked, so nothing is raised.

    The arguments are the entry's fields in the spec, with these differences. `rows` is a number of random rows, or the
    rows themselves. `anchor_pos` defaults to the position after the last row. `draft` and `new_gen` add NEED_DRAFT and
    NEW_GEN to `flags`. `mask` and `seed` are sent in sampled sessions only, and the seed is random by default.
    """
    count = rows if isinstance(rows, int) else len(rows)
    flags |= (NEED_DRAFT if draft else 0) | (NEW_GEN if new_gen else 0)
    anchor = first_pos + count if anchor_pos is None else anchor_pos
    wire = Entry(slot, int(flags), k_window, n_out, generation, first_pos, count, anchor_token, anchor)
    return PlannedEntry(wire, None if isinstance(rows, int) else rows, mask, seed)


def destructive_entry(slot: int = 0) -> PlannedEntry:
    """An entry that replaces a slot's window and generation, so that it shows later if a worker wrongly applies it."""
    return entry(slot=slot, generation=GENERATION + 1, new_gen=True)


@cache
def _random_values(row_bytes: int) -> memoryview:
    """Random bfloat16 values of either sign, with magnitudes from 1/8 up to 2. Row number n starts at value n."""
    bits = np.frombuffer(random.Random(0).randbytes(2 * ROW_IDS + row_bytes), "<u2")
    return memoryview(((bits & 0x81FF) | 0x3E00).astype("<u2").tobytes())


def row_views(rows: Iterable[Row], row_bytes: int) -> list[Buffer]:
    """The bytes of each row, without copying them."""
    values = _random_values(row_bytes)
    return [row if isinstance(row, bytes) else values[2 * row : 2 * row + row_bytes] for row in rows]


def row_data(row: Row, row_bytes: int) -> bytes:
    return bytes(row_views((row,), row_bytes)[0])


def with_bits_flipped(bits: int, row_bytes: int, row: Row) -> bytes:
    """The row with each of its 16-bit values XORed with `bits`."""
    return bytes((np.frombuffer(row_data(row, row_bytes), "<u2") ^ np.uint16(bits)).astype("<u2"))
