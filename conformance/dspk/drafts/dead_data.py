"""Histories that leave dead data behind: rows and tokens on which the last draft of slot 0 must not depend."""

from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import not_applicable
from servecheck.conformance.dspk.drafts.script import BASE, LARGER_OFFSET_RULE, History, Script
from servecheck.conformance.dspk.entries import Planned, entry
from servecheck.conformance.dspk.session import Session
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, FrameStatus


def _rolled_back(s: Script) -> None:
    s.send(4)
    s.send(0, 2)


def _rolled_back_then_extended(s: Script) -> None:
    s.send(4, BASE)
    s.send(0, BASE + 1, draft=False)
    s.send(1, BASE + 1)


def _replaced(s: Script) -> None:
    s.send(4)
    s.send(2, 1)


def _replaced_in_place(s: Script) -> None:
    s.send(2)
    s.send(1, 1)


def _replaced_undrafted(s: Script) -> None:
    s.send(4)
    s.send(2, 1, draft=False)
    s.send(0, 3)


def _replaced_from_below(s: Script) -> None:
    s.send(3, 10)
    s.send(3, 9)


def _replaced_in_a_full_window(s: Script) -> None:
    s.send(s.window, BASE)
    s.send(2, BASE + s.window - 2)


def _expired(s: Script) -> None:
    s.send(s.window, BASE)
    s.send(2, BASE + s.window)


def _expired_then_rolled_back(s: Script) -> None:
    s.send(s.window)
    s.send(2, s.window)
    s.send(0, s.window)


def _expired_then_replaced(s: Script) -> None:
    s.send(s.window)
    s.send(2, s.window)
    s.send(1, s.window - 1)


def _after_dead_window(between: Callable[[Script], dict[str, Any] | None], first_pos: int = 2) -> History:
    """Every cell of a ring holds a dead row, and the new window lies among them."""

    def history(s: Script) -> None:
        s.send(s.window)
        s.send(2, first_pos, **between(s) or {})

    return history


def _reset(s: Script) -> None:
    s.session.reset(1)


def _gap(s: Script) -> None:
    s.send(2)
    s.send(1, 3)


def _refused_entry(rows: Callable[[Script], int], first_pos: int, **fields: Any) -> History:
    def history(s: Script) -> None:
        s.send(3)
        changes = fields | ({"generation": s.generation - 1} if "generation" in fields else {})
        s.step(s.entry(rows(s), first_pos, **changes))
        s.send(1, 3)

    return history


def _refused_frame(send: Callable[[Session, Planned], Any]) -> History:
    def history(s: Script) -> None:
        s.send(3)
        send(s.session, s.entry(3))
        s.send(1, 3)

    return history


def _beside_other_slots(s: Script) -> None:
    s.session.needs(slots=2)
    others = range(1, min(s.session.batch, 4))
    for first_pos, place in ((0, 0), (1, len(others)), (2, 1)):
        batch = [s.entry(1, first_pos, slot=slot, anchor_token=s.dead_token()) for slot in others]
        s.step(*batch[:place], s.entry(1, first_pos), *batch[place:])


def _between_other_slots(s: Script) -> None:
    s.session.needs(slots=2)
    s.send(3, BASE)
    for slot in sorted({1, s.session.slots // 2, s.session.slots - 1}):
        s.send(s.window if slot == 1 else 3, BASE, slot=slot, anchor_token=s.dead_token())
    s.send(0, BASE + 3)


def _behind_a_refused_entry(older: int = 0, **fields: Any) -> History:
    def history(s: Script) -> None:
        s.session.needs(slots=2)
        s.send(1, slot=1)
        s.step(s.entry(2, slot=1, generation=s.generation - older, **fields), s.entry(1))

    return history


def _padding(s: Script) -> None:
    s.session.case.rests_on(LARGER_OFFSET_RULE)
    s.session.trusting_model = False
    last = entry(slot=s.session.slots - 1, generation=s.generation - 1, draft=False)
    probe = s.session.build(last, extra_padding=ROWS_ALIGNMENT)
    if s.session.send(probe._replace(padding=b"\x3f" * len(probe.padding))).status != FrameStatus.OK:
        not_applicable("the worker refuses padding that is not zero")
    s.session.trusting_model = True
    s.step(s.entry(2), extra_padding=ROWS_ALIGNMENT, padding_byte=s.dead_byte())


def _earlier_drafts(held: Callable[[Script], int], then: int) -> History:
    def history(s: Script) -> None:
        s.send(held(s), BASE, anchor_token=s.dead_token())
        s.send(0, BASE + held(s), anchor_token=s.dead_token())
        s.send(then, BASE + held(s))

    return history


DEAD_DATA: dict[str, History] = {
    "nothing": lambda s: s.send(2),
    "rolled-back": _rolled_back,
    "rolled-back-then-extended": _rolled_back_then_extended,
    "replaced": _replaced,
    "replaced-in-place": _replaced_in_place,
    "replaced-undrafted": _replaced_undrafted,
    "replaced-from-below": _replaced_from_below,
    "replaced-in-a-full-window": _replaced_in_a_full_window,
    "expired": _expired,
    "expired-then-rolled-back": _expired_then_rolled_back,
    "expired-then-replaced": _expired_then_replaced,
    "short-gap": _gap,
    "long-gap": _after_dead_window(lambda s: None, 999),
    "new-gen": _after_dead_window(lambda s: {"new_gen": True}),
    "newer-generation": _after_dead_window(lambda s: {"generation": s.generation + 1}),
    "reset": _after_dead_window(_reset),
    "earlier-session": _after_dead_window(lambda s: s.session.restart()),
    "stale-entry": _refused_entry(lambda s: 3, 0, generation="older"),
    "stale-new-gen": _refused_entry(lambda s: 3, 0, generation="older", new_gen=True),
    "bad-anchor": _refused_entry(lambda s: 3, 0, anchor_pos=4),
    "negative-position": _refused_entry(lambda s: 3, -1),
    "too-many-rows": _refused_entry(lambda s: s.window + 1, 0),
    "stale-seq": _refused_frame(lambda session, dead: session.send(dead, seq=session.seq)),
    "other-session": _refused_frame(lambda session, dead: session.send(dead, session=session.other_id())),
    "malformed-step": _refused_frame(lambda session, dead: session.send(session.build(dead, entry(rows=0)))),
    "other-slots-in-the-batch": _beside_other_slots,
    "other-slots-in-between": _between_other_slots,
    "behind-a-stale-entry": _behind_a_refused_entry(older=1),
    "behind-a-bad-entry": _behind_a_refused_entry(anchor_pos=9),
    "padding": _padding,
    "earlier-drafts": _earlier_drafts(lambda s: 2, 1),
    "earlier-drafts-no-rows": _earlier_drafts(lambda s: 2, 0),
    "earlier-drafts-full-window": _earlier_drafts(lambda s: s.window, 0),
}
