"""Request sequences that use each slot at positions from 0 to 2, from 2 to 4, from 4 to 8, and so on.

A fault may need one slot and one such range, as when an index into a buffer that all slots share overflows. Random
sequences would try only some of these combinations.
"""

from collections.abc import Iterator
from functools import partial

from servecheck.conformance.dspk.drafts.history import History, HistoryRun
from servecheck.conformance.dspk.session import Session

ROWS = 3
"""Each slot gets a prefill of two rows, a row that replaces the second after a rollback, and an appended row."""


def _prefill_roll_back_and_append(slots: range, first_pos: int, s: HistoryRun) -> None:
    s.step(*(s.entry(ROWS - 1, first_pos, slot=slot) for slot in slots))
    for position in range(first_pos + 1, first_pos + ROWS):
        s.step(*(s.entry(1, position, slot=slot) for slot in slots))


def every_slot_in_every_range(session: Session) -> Iterator[History]:
    """For each range of positions from 2^k to 2^(k+1), yield histories that together send rows there in every slot."""
    longest, choice = session.terms.max_model_len, session.case.random()
    together = max(1, min(session.batch, session.step_rows // (ROWS - 1)))
    for low in 0, *(1 << bits for bits in range(1, (longest - 1).bit_length())):
        last_start = min(2 * low, longest) - ROWS
        first_pos = min(choice.randint(low, max(low, last_start)), longest - ROWS)
        for start in range(0, session.slots, together):
            yield partial(_prefill_roll_back_and_append, range(start, min(start + together, session.slots)), first_pos)
