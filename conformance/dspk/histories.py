"""Ways to arrive at a window. Each ends with a STEP that drafts.

A history takes its rows from a Script. Two runs with the same number get the same live rows in the same shapes, and
differ in the dead ones alone.
"""

import random
from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import not_applicable
from servecheck.conformance.dspk.entries import GENERATION, ROW_IDS, Planned, Row, entry
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag, FrameStatus

BASE = 499
"""A position whose window wraps around a ring of any usual size."""


class Script:
    def __init__(
        self, session: Session, number: int, dead_variant: int, edit: Callable[[int, Row], Row] | None
    ) -> None:
        self.session, self.window = session, session.window
        self.random = random.Random(f"{session.case.seed}:{session.case.id}:{number}")
        self.live_rows = 0
        self._dead = random.Random(f"{session.case.seed}:{number}:{dead_variant}")
        self._edit = edit or (lambda index, row: row)
        self.token = self.random.randrange(session.terms.vocab_size)
        self.generation = GENERATION + 2 * dead_variant

    def live(self, count: int) -> list[Row]:
        first, self.live_rows = self.live_rows, self.live_rows + count
        return [self._edit(index, self.random.randrange(ROW_IDS)) for index in range(first, self.live_rows)]

    def dead(self, count: int) -> list[Row]:
        return [self._dead.randrange(ROW_IDS) for _ in range(count)]

    def dead_token(self) -> int:
        return self._dead.randrange(self.session.terms.vocab_size)

    def entry(self, rows: list[Row], first_pos: int = 0, **fields: Any) -> Planned:
        """With no rows, a rollback to `first_pos`."""
        return entry(rows=rows, first_pos=first_pos, **self._with_defaults(fields))

    def step(self, *entries: Planned, **options: Any) -> None:
        self.session.step(*entries, **{"margin": self.session.has_margin} | options)

    def send(self, rows: list[Row], first_pos: int = 0, **fields: Any) -> None:
        if rows:
            self.session.load(rows, first_pos, margin=self.session.has_margin, **self._with_defaults(fields))
        else:
            self.step(self.entry(rows, first_pos, **fields))

    def _with_defaults(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"generation": self.generation, "anchor_token": self.token} | fields


History = Callable[[Script], object]


def play(
    session: Session,
    history: History,
    number: int,
    dead_variant: int = 0,
    edit: Callable[[int, Row], Row] | None = None,
) -> tuple[dict[int, Draft], Script]:
    """Run a history in a new session. Gives its last drafts by slot."""
    session.needs(window=4)
    script = Script(session, number, dead_variant, edit)
    with session.setting_up():
        session.restart()
        history(script)
    return session.drafts, script


def _rolled_back(s: Script) -> None:
    s.send(s.live(2) + s.dead(2))
    s.send([], 2)


def _rolled_back_then_extended(s: Script) -> None:
    s.send(s.live(1) + s.dead(3), BASE)
    s.send([], BASE + 1, draft=False)
    s.send(s.live(1), BASE + 1)


def _replaced(s: Script) -> None:
    s.send(s.live(1) + s.dead(3))
    s.send(s.live(2), 1)


def _replaced_in_place(s: Script) -> None:
    s.send(s.live(1) + s.dead(1))
    s.send(s.live(1), 1)


def _replaced_undrafted(s: Script) -> None:
    s.send(s.live(1) + s.dead(3))
    s.send(s.live(2), 1, draft=False)
    s.send([], 3)


def _replaced_from_below(s: Script) -> None:
    s.send(s.dead(3), 10)
    s.send(s.live(3), 9)


def _replaced_in_a_full_window(s: Script) -> None:
    s.send(s.live(s.window - 2) + s.dead(2), BASE)
    s.send(s.live(2), BASE + s.window - 2)


def _expired(s: Script) -> None:
    s.send(s.dead(2) + s.live(s.window - 2), BASE)
    s.send(s.live(2), BASE + s.window)


def _expired_then_rolled_back(s: Script) -> None:
    s.send(s.dead(2) + s.live(s.window - 2))
    s.send(s.dead(2), s.window)
    s.send([], s.window)


def _expired_then_replaced(s: Script) -> None:
    s.send(s.dead(2) + s.live(s.window - 3) + s.dead(1))
    s.send(s.dead(2), s.window)
    s.send(s.live(1), s.window - 1)


def _after_dead_window(between: Callable[[Script], dict[str, Any] | None], first_pos: int = 2) -> History:
    """Every cell of a ring holds a dead row, and the new window lies among them."""

    def history(s: Script) -> None:
        s.send(s.dead(s.window))
        s.send(s.live(2), first_pos, **between(s) or {})

    return history


def _reset(s: Script) -> None:
    s.session.reset(1)


def _gap(s: Script) -> None:
    s.send(s.dead(2))
    s.send(s.live(1), 3)


def _refused_entry(rows: Callable[[Script], int], first_pos: int, **fields: Any) -> History:
    def history(s: Script) -> None:
        s.send(s.live(3))
        changes = fields | ({"generation": s.generation - 1} if "generation" in fields else {})
        s.step(s.entry(s.dead(rows(s)), first_pos, **changes))
        s.send(s.live(1), 3)

    return history


def _refused_frame(send: Callable[[Session, Planned], Any]) -> History:
    def history(s: Script) -> None:
        s.send(s.live(3))
        send(s.session, s.entry(s.dead(3)))
        s.send(s.live(1), 3)

    return history


def _beside_other_slots(s: Script) -> None:
    s.session.needs(slots=2)
    others = range(1, min(s.session.batch, 4))
    for first_pos, place in ((0, 0), (1, len(others)), (2, 1)):
        batch = [s.entry(s.dead(1), first_pos, slot=slot, anchor_token=s.dead_token()) for slot in others]
        s.step(*batch[:place], s.entry(s.live(1), first_pos), *batch[place:])


def _between_other_slots(s: Script) -> None:
    s.session.needs(slots=2)
    s.send(s.live(3), BASE)
    for slot in sorted({1, s.session.slots // 2, s.session.slots - 1}):
        s.send(s.dead(s.window if slot == 1 else 3), BASE, slot=slot, anchor_token=s.dead_token())
    s.send([], BASE + 3)


def _behind_a_refused_entry(**fields: Any) -> History:
    def history(s: Script) -> None:
        s.session.needs(slots=2)
        s.send(s.dead(1), slot=1, generation=GENERATION)
        s.step(s.entry(s.dead(2), slot=1, **fields), s.entry(s.live(1)))

    return history


def _padding(s: Script) -> None:
    s.session.trusting_model = False
    probe = s.session.build(entry(slot=s.session.slots - 1, generation=0, draft=False), extra_padding=ROWS_ALIGNMENT)
    if s.session.send(probe._replace(padding=b"\x3f" * len(probe.padding))).status != FrameStatus.OK:
        not_applicable("the worker refuses padding that is not zero")
    s.session.trusting_model = True
    s.step(s.entry(s.live(2)), extra_padding=ROWS_ALIGNMENT, padding_byte=0x3C + s.generation % 3)


def _earlier_drafts(held: Callable[[Script], int], then: int) -> History:
    def history(s: Script) -> None:
        s.send(s.live(held(s)), BASE, anchor_token=s.dead_token())
        s.send([], BASE + held(s), anchor_token=s.dead_token())
        s.send(s.live(then), BASE + held(s))

    return history


DEAD_DATA: dict[str, History] = {
    "nothing": lambda s: s.send(s.live(2)),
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
    "behind-a-stale-entry": _behind_a_refused_entry(generation=GENERATION - 1),
    "behind-a-bad-entry": _behind_a_refused_entry(anchor_pos=9),
    "padding": _padding,
    "earlier-drafts": _earlier_drafts(lambda s: 2, 1),
    "earlier-drafts-no-rows": _earlier_drafts(lambda s: 2, 0),
    "earlier-drafts-full-window": _earlier_drafts(lambda s: s.window, 0),
}


def _in_pieces(sizes: Callable[[Script], list[int]], first_pos: int, **earlier: Any) -> History:
    def history(s: Script) -> None:
        position, (*before, last) = first_pos, sizes(s)
        for size in before:
            s.send(s.live(size), position, **earlier)
            position += size
        s.send(s.live(last), position)

    return history


def _slid(s: Script) -> None:
    s.send(s.dead(3) + s.live(s.window - 3), BASE)
    for step in range(3):
        s.send(s.live(1), BASE + s.window + step)


def _in_the_last_slot(s: Script) -> None:
    s.send(s.live(s.window), BASE, slot=s.session.slots - 1)


def _with_any_first_pos(s: Script) -> None:
    s.send(s.live(3))
    s.step(s.entry([], -77, anchor_pos=2))


def _with_hints(s: Script) -> None:
    s.send(s.live(2))
    s.send(s.live(1), 2, flags=EntryFlag.RESYNC, k_window=1)


def _after_reconnecting(s: Script) -> None:
    s.send(s.live(2))
    s.session.reconnect()
    s.send(s.live(1), 2)


def _after_other_requests(s: Script) -> None:
    s.send(s.live(2))
    s.session.reset(2)
    s.session.hello(session=s.session.other_id(), proto_min=2, proto_max=2)
    s.send(s.live(1), 2)


def _in_a_batch(s: Script) -> None:
    s.session.needs(slots=2)
    slots = s.random.sample(range(s.session.slots), min(s.session.batch, s.session.step_rows // 2, 4))
    tokens = [s.random.randrange(s.session.terms.vocab_size) for _ in slots]
    s.step(*(s.entry(s.live(1 + at % 2), 10 * at, slot=slot, draft=at > 0) for at, slot in enumerate(slots)))
    batch = [
        s.entry(s.live(2 - at % 3), s.session.ends[slot], slot=slot, anchor_token=token)
        for at, (slot, token) in enumerate(zip(slots, tokens, strict=True))
    ]
    s.step(*batch[::-1])


def _behind_an_undrafted_entry(s: Script) -> None:
    s.session.needs(slots=2)
    s.step(s.entry(s.dead(2), slot=1, draft=False), s.entry(s.live(1)))


def _in_a_full_batch(s: Script) -> None:
    slots = range(max(1, min(s.session.batch, s.session.step_rows // s.window, 4)))
    s.step(*(s.entry(s.live(s.window), BASE + slot, slot=slot) for slot in slots))


LIVE_DATA: dict[str, History] = {
    "one-row": lambda s: s.send(s.live(1)),
    "partial": lambda s: s.send(s.live(3), BASE),
    "row-by-row": _in_pieces(lambda s: [1, 1, 1, 1], 0),
    "undrafted": _in_pieces(lambda s: [2, 1, 1], 0, draft=False),
    "undrafted-then-no-rows": _in_pieces(lambda s: [3, 0], 0, draft=False),
    "undrafted-full": _in_pieces(lambda s: [s.window - 1, 1], BASE, draft=False),
    "drafted-again": _in_pieces(lambda s: [s.window, 0], BASE),
    "slid": _slid,
    "last-slot": _in_the_last_slot,
    "rolled-back": _rolled_back_then_extended,
    "replaced": _replaced,
}
"""Every live row of these is in the window of the last draft."""

ROUTES: dict[str, History] = {
    **{name: history for name, history in DEAD_DATA.items() if name not in ("nothing", "padding")},
    **{name: history for name, history in LIVE_DATA.items() if name not in DEAD_DATA},
    "twice-round-the-ring": _in_pieces(lambda s: [s.window - 1, 3, s.window - 1, 2], 0),
    "long-haul": _in_pieces(lambda s: [1, 2, 3] * 90, 0),
    "rollback-with-any-first-pos": _with_any_first_pos,
    "reconnected": _after_reconnecting,
    "after-other-requests": _after_other_requests,
    "in-a-batch": _in_a_batch,
    "behind-an-undrafted-entry": _behind_an_undrafted_entry,
    "in-a-full-batch": _in_a_full_batch,
    "larger-offset": lambda s: s.step(s.entry(s.live(2)), extra_padding=2 * ROWS_ALIGNMENT),
    "without-margins": lambda s: s.step(s.entry(s.live(2)), margin=False),
    "with-hints": _with_hints,
    "with-new-gen": lambda s: s.send(s.live(2), new_gen=True),
}
