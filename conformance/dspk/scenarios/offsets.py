"""Whether a worker reads the rows where `rows_offset` says, which only its drafts can show."""

import numpy as np

from servecheck.conformance.cases import require
from servecheck.conformance.dspk.entries import Row, entry, row_data
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.evidence.sequential import Bet
from servecheck.reference.dspk.messages import StepReply


def require_rows_read_at_the_offset(session: Session, extra: int) -> None:
    """The draft must not keep resembling that of the bytes at the least offset more than that of the rows.

    However a correct worker rounds, that happens in at most half the trials.
    """
    size, bet, first = session.terms.limits.row_bytes, Bet(), True

    def drafted(row: Row, extra_padding: int = 0) -> StepReply:
        with session.setting_up():
            return session.step(entry(rows=[row], new_gen=True), extra_padding=extra_padding)

    while bet.is_open:
        (row,) = session.any_rows(1)
        sent = {"plain": (row, 0), "padded": (row, extra), "misread": ((bytes(extra) + row_data(row, size))[:size], 0)}
        # In a random order, so that drift favours neither. An exact worker is done after two STEPs.
        order = ["plain", "padded"] if first else session.random.sample(list(sent), 3)
        replies = {name: drafted(*sent[name]) for name in order}
        if not (from_plain := _distance(replies["padded"], replies["plain"])):
            return
        if not first:
            bet.add(_distance(replies["padded"], replies["misread"]) < from_plain)
        first = False
    expected = f"the draft of the row at rows_offset, behind {extra} more bytes of padding"
    require(not bet.won, expected, f"that of the bytes at the least offset, {bet} times", field="entries[0].draft_ids")


def _distance(one: StepReply, other: StepReply) -> float:
    return float(np.abs(one.confidence - other.confidence).sum() + (one.draft_ids != other.draft_ids).sum())
