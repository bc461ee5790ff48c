"""Builds rows that move a draft several times as much as random rows do, so that a fault stands out from rounding.

To a first approximation, a confidence is a linear function of each row. So we send random rows, weight each by how it
moves the confidence, and add them up. The sum points in the direction to which the drafter is most sensitive.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.drafts.history import DataChange, in_one_piece, run_history
from servecheck.conformance.dspk.entries import ROW_IDS, Row, row_data, with_bits_flipped
from servecheck.conformance.dspk.session import Session

_PROBES, _VARIANTS = 96, 61
"""How many random rows are measured, and how many different amplified rows of each sign are made."""
_OWN_SHARE = 0.5
"""The weight of the random part of an amplified row. It makes the rows differ, in every one of their values."""
_SIGN = 0x8000


def _values(row: int, size: int) -> NDArray[np.float32]:
    return (np.frombuffer(row_data(row, size), "<u2").astype(np.uint32) << 16).view(np.float32)


def _as_row(values: NDArray[np.float64]) -> bytes:
    scaled = (values / np.sqrt(np.mean(values * values))).astype(np.float32)
    return bytes((scaled.view(np.uint32) >> 16).astype("<u2"))


def _effect(session: Session, number: int, row: int) -> float:
    """How much higher the confidence is with this row in a short window than with its negative."""
    history, negative = in_one_piece(4), with_bits_flipped(_SIGN, session.terms.limits.row_bytes, row)
    changes = DataChange((1,), lambda _: row), DataChange((1,), lambda _: negative)
    up, down = (run_history(session, history, number, change).last_draft() for change in changes)
    same = next((at for at, token in enumerate(up.tokens) if token != down.tokens[at]), len(up.tokens)) + 1
    return float(np.subtract(up.confidence[:same], down.confidence[:same]).mean())


def amplified_rows(session: Session) -> Callable[[int], Row]:
    """Return a function from a row's number to an amplified row, whose sign follows the number's parity."""
    size, source = session.terms.limits.row_bytes, session.case.random()
    direction = np.zeros(size // 2)
    for number, row in enumerate(source.sample(range(ROW_IDS), _PROBES)):
        direction += _effect(session, number, row) * _values(row, size)
    direction /= np.sqrt(np.mean(direction * direction)) or 1
    own = (_OWN_SHARE * _values(row, size) for row in source.sample(range(ROW_IDS), _VARIANTS))
    variants = [_as_row(sign * direction + each) for each in own for sign in (1, -1)]
    return lambda row: variants[row % len(variants)]
