"""Checks that a worker reads the rows where `rows_offset` says. Only its drafts can show that."""

import numpy as np

from servecheck.conformance.cases import require
from servecheck.conformance.dspk.entries import Row, entry, row_data
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.evidence.sequential import Bet
from servecheck.reference.dspk.messages import StepReply


def require_rows_read_at_the_offset(session: Session, extra: int) -> None:
    """Send a row behind `extra` bytes of padding, and compare its draft with those of two STEPs without padding.

    One has the same row. The other has the bytes that a worker would read if it ignored `rows_offset`. However a
    correct worker rounds, its draft is nearer to the second in at most half of the trials.
    """
    size, bet, first = session.terms.limits.row_bytes, Bet(), True

    def drafted(row: Row, extra_padding: int = 0) -> StepReply:
        with session.setting_up():
            return session.step(entry(rows=[row], new_gen=True), extra_padding=extra_padding)

    while bet.is_open:
        (row,) = session.any_rows(1)
        sent = {"plain": (row, 0), "padded": (row, extra), "misread": ((bytes(extra) + row_data(row, size))[:size], 0)}
        # The order is random, so that drift favours neither. A worker that does not round passes after two STEPs.
        order = ["plain", "padded"] if first else session.random.sample(list(sent), 3)
        replies = {name: drafted(*sent[name]) for name in order}
        if not (from_plain := _distance(replies["padded"], replies["plain"])):
            return
        if not first:
            bet.add(_distance(replies["padded"], replies["misread"]) < from_plain)
        first = False
    expected = f"the draft of the row at rows_offset, behind {extra} more bytes of padding"
    require(not bet.won, expected, f"the draft of the padding bytes, {bet} times", field="entries[0].draft_ids")


def _distance(one: StepReply, other: StepReply) -> float:
    return float(np.abs(one.confidence - other.confidence).sum() + (one.draft_ids != other.draft_ids).sum())
