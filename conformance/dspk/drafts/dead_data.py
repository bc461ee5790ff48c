"""Histories that leave dead data in the worker: rows and tokens on which the last draft of slot 0 must not depend.

`s.send(n, p)` sends n rows from position p, and `s.send(0, p)` rolls the window back to position p.
"""

from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import not_applicable
from servecheck.conformance.dspk.drafts.history import BASE, LARGER_OFFSET_RULE, History, HistoryRun
from servecheck.conformance.dspk.entries import entry
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, FrameStatus


def _after_dead_window(between: Callable[[HistoryRun], dict[str, Any] | None], first_pos: int = 2) -> History:
    """Fill every cell of a ring buffer, let `between` discard that window, and then send a short one.

    `between` may return fields for the last entry, such as NEW_GEN.
    """

    def history(s: HistoryRun) -> None:
        s.send(s.window)
        s.send(2, first_pos, **between(s) or {})

    return history


def _reset(s: HistoryRun) -> None:
    s.session.reset(1)


def _around(refused: History) -> History:
    """Send three rows, then a request with other rows that the worker must refuse, and then a fourth row."""
    return lambda s: (s.send(3), refused(s), s.send(1, 3))


def _beside_other_slots(s: HistoryRun) -> None:
    s.session.needs(slots=2)
    others = range(1, min(s.session.batch, 4))
    for first_pos, place in ((0, 0), (1, len(others)), (2, 1)):
        batch = [s.entry(1, first_pos, slot=slot, anchor_token=s.dead_token()) for slot in others]
        s.step(*batch[:place], s.entry(1, first_pos), *batch[place:])


def _between_other_slots(s: HistoryRun) -> None:
    s.session.needs(slots=2)
    s.send(3, BASE)
    for slot in sorted({1, s.session.slots // 2, s.session.slots - 1}):
        s.send(s.window if slot == 1 else 3, BASE, slot=slot, anchor_token=s.dead_token())
    s.send(0, BASE + 3)


def _behind_a_refused_entry(s: HistoryRun, **fields: Any) -> None:
    s.session.needs(slots=2)
    s.send(1, slot=1)
    s.step(s.entry(2, slot=1, **fields), s.entry(1))


def _padding(s: HistoryRun) -> None:
    s.session.case.rests_on(LARGER_OFFSET_RULE)
    s.session.judge_decides = False  # the probe below may be refused: only a SHOULD asks a worker to accept it
    last = entry(slot=s.session.slots - 1, generation=s.generation - 1, draft=False)
    probe = s.session.build(last, extra_padding=ROWS_ALIGNMENT)
    if s.session.send(probe._replace(padding=b"\x3f" * len(probe.padding))).status != FrameStatus.OK:
        not_applicable("the worker refuses padding that is not zero")
    s.session.judge_decides = True
    s.step(s.entry(2), extra_padding=ROWS_ALIGNMENT, padding_byte=s.dead_byte())


def _after_earlier_drafts(s: HistoryRun, rows: int, then: int) -> None:
    s.send(rows, BASE, anchor_token=s.dead_token())
    s.send(0, BASE + rows, anchor_token=s.dead_token())
    s.send(then, BASE + rows)


DEAD_DATA_HISTORIES: dict[str, History] = {
    "nothing": lambda s: s.send(2),
    "rolled-back": lambda s: (s.send(4), s.send(0, 2)),
    "rolled-back-then-extended": lambda s: (s.send(4, BASE), s.send(0, BASE + 1, draft=False), s.send(1, BASE + 1)),
    "replaced": lambda s: (s.send(4), s.send(2, 1)),
    "replaced-in-place": lambda s: (s.send(2), s.send(1, 1)),
    "replaced-undrafted": lambda s: (s.send(4), s.send(2, 1, draft=False), s.send(0, 3)),
    "replaced-from-below": lambda s: (s.send(3, 10), s.send(3, 9)),
    "replaced-in-a-full-window": lambda s: (s.send(s.window, BASE), s.send(2, BASE + s.window - 2)),
    "expired": lambda s: (s.send(s.window, BASE), s.send(2, BASE + s.window)),
    "expired-then-rolled-back": lambda s: (s.send(s.window), s.send(2, s.window), s.send(0, s.window)),
    "expired-then-replaced": lambda s: (s.send(s.window), s.send(2, s.window), s.send(1, s.window - 1)),
    "short-gap": lambda s: (s.send(2), s.send(1, 3)),
    "long-gap": _after_dead_window(lambda s: None, 999),
    "new-gen": _after_dead_window(lambda s: {"new_gen": True}),
    "newer-generation": _after_dead_window(lambda s: {"generation": s.generation + 1}),
    "reset": _after_dead_window(_reset),
    "earlier-session": _after_dead_window(lambda s: s.session.restart()),
    "stale-entry": _around(lambda s: s.step(s.entry(3, generation=s.generation - 1))),
    "stale-new-gen": _around(lambda s: s.step(s.entry(3, generation=s.generation - 1, new_gen=True))),
    "bad-anchor": _around(lambda s: s.step(s.entry(3, anchor_pos=4))),
    "negative-position": _around(lambda s: s.step(s.entry(3, -1))),
    "too-many-rows": _around(lambda s: s.step(s.entry(s.window + 1))),
    "stale-seq": _around(lambda s: s.session.send(s.entry(3), seq=s.session.seq)),
    "other-session": _around(lambda s: s.session.send(s.entry(3), session=s.session.other_id())),
    "malformed-step": _around(lambda s: s.session.send(s.session.build(s.entry(3), entry(rows=0)))),
    "other-slots-in-the-batch": _beside_other_slots,
    "other-slots-in-between": _between_other_slots,
    "behind-a-stale-entry": lambda s: _behind_a_refused_entry(s, generation=s.generation - 1),
    "behind-a-bad-entry": lambda s: _behind_a_refused_entry(s, anchor_pos=9),
    "padding": _padding,
    "earlier-drafts": lambda s: _after_earlier_drafts(s, 2, then=1),
    "earlier-drafts-no-rows": lambda s: _after_earlier_drafts(s, 2, then=0),
    "earlier-drafts-full-window": lambda s: _after_earlier_drafts(s, s.window, then=0),
}
