"""Rows that move a drafter several times as much as random ones, so that a fault stands out from its rounding.

To a first approximation a confidence is linear in each row. Random rows, each weighted by how it moves the confidence,
therefore add up to one that points where the drafter listens.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.drafts.script import Change, in_one_piece, play
from servecheck.conformance.dspk.entries import ROW_IDS, Row, row_data, with_bits_flipped
from servecheck.conformance.dspk.session import Session

_PROBES, _VARIANTS = 96, 61
_OWN_SHARE = 0.5
"""Of each variant that is random, so that no two are alike and no part of a row stays unexercised."""
_SIGN = 0x8000


def _values(row: int, size: int) -> NDArray[np.float32]:
    return (np.frombuffer(row_data(row, size), "<u2").astype(np.uint32) << 16).view(np.float32)


def _as_row(values: NDArray[np.float64]) -> bytes:
    scaled = (values / np.sqrt(np.mean(values * values))).astype(np.float32)
    return bytes((scaled.view(np.uint32) >> 16).astype("<u2"))


def _effect(session: Session, number: int, row: int) -> float:
    history, negative = in_one_piece(4), with_bits_flipped(_SIGN, session.terms.limits.row_bytes, row)
    changes = Change((1,), lambda _: row), Change((1,), lambda _: negative)
    up, down = (play(session, history, number, change).last_draft() for change in changes)
    same = next((at for at, token in enumerate(up.tokens) if token != down.tokens[at]), len(up.tokens)) + 1
    return float(np.subtract(up.confidence[:same], down.confidence[:same]).mean())


def loud_rows(session: Session) -> Callable[[int], Row]:
    """Gives a loud row in place of any random one. Its sign is that row's parity."""
    size, source = session.terms.limits.row_bytes, session.case.random()
    direction = np.zeros(size // 2)
    for number, row in enumerate(source.sample(range(ROW_IDS), _PROBES)):
        direction += _effect(session, number, row) * _values(row, size)
    direction /= np.sqrt(np.mean(direction * direction)) or 1
    own = (_OWN_SHARE * _values(row, size) for row in source.sample(range(ROW_IDS), _VARIANTS))
    variants = [_as_row(sign * direction + each) for each in own for sign in (1, -1)]
    return lambda row: variants[row % len(variants)]
