"""Histories that bring a window's rows to the worker in different ways."""

import itertools
from collections.abc import Callable
from typing import Any

from servecheck.conformance.dspk.drafts.dead_data import DEAD_DATA
from servecheck.conformance.dspk.drafts.noise import noise_of
from servecheck.conformance.dspk.drafts.script import BASE, History, Script
from servecheck.conformance.dspk.scenarios.events import EVENTS
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag

MOST_APPENDS = 72
LONG_DECODE = 132
"""STEPs: more than a timer for idle slots is likely to count, and enough to go round a ring several times."""


def _in_pieces(sizes: Callable[[Script], list[int]], first_pos: int, **earlier: Any) -> History:
    def history(s: Script) -> None:
        position, (*before, last) = first_pos, sizes(s)
        for size in before:
            s.send(size, position, **earlier)
            position += size
        s.send(last, position)

    return history


def _slid(s: Script) -> None:
    s.send(s.window, BASE)
    for step in range(3):
        s.send(1, BASE + s.window + step)


def _in_the_last_slot(s: Script) -> None:
    s.send(s.window, BASE, slot=s.session.slots - 1)


def _with_any_first_pos(s: Script) -> None:
    s.send(3)
    s.step(s.entry(0, -77, anchor_pos=2))


def _with_hints(s: Script) -> None:
    s.send(2)
    s.send(1, 2, flags=EntryFlag.RESYNC, k_window=1)


def _after_reconnecting(s: Script) -> None:
    s.send(2)
    s.session.reconnect()
    s.send(1, 2)


def _after_other_requests(s: Script) -> None:
    s.send(2)
    s.session.reset(2)
    s.session.hello(session=s.session.other_id(), proto_min=2, proto_max=2)
    s.send(1, 2)


def _beside(disturb: Callable[[Script, int], object]) -> History:
    """Short windows at both ends of a ring in every other slot, and something that must leave them alone."""

    def history(s: Script) -> None:
        for parity, first_pos in itertools.product((0, 1), (0, 2 * s.window - 2)):
            if slots := range(parity, min(s.session.batch, s.session.step_rows // 3, 4), 2):
                s.step(*(s.entry(3, first_pos, slot=slot, new_gen=True, draft=False) for slot in slots))
                disturb(s, parity)
                s.watching = True
                s.step(*(s.entry(0, first_pos + 3, slot=slot) for slot in slots))

    return history


def _after_one_reset_of_several(s: Script) -> None:
    s.session.needs(slots=2)
    slots = range(min(s.session.batch, 4))
    for mask in (0b1111, 0b1110):
        for slot in slots:
            s.send(s.window, slot=slot, draft=False)
        s.session.reset(mask)
        s.watching = True
        s.step(*(s.entry(1, 2, slot=slot) for slot in slots if mask >> slot & 1))


def _every_event(s: Script, slot: int) -> None:
    for event in EVENTS.values():
        event(s.session, s.entry(1, slot=slot))


def _in_a_batch(s: Script) -> None:
    s.session.needs(slots=2)
    path = s.session.case.random()
    slots = path.sample(range(s.session.slots), min(s.session.batch, s.session.step_rows // 2, 4))
    s.step(*(s.entry(1 + at % 2, 10 * at, slot=slot, draft=at > 0) for at, slot in enumerate(slots)))
    batch = [s.entry(2 - at % 3, s.session.ends[slot], slot=slot) for at, slot in enumerate(slots)]
    s.step(*batch[::-1])


def _behind_an_undrafted_entry(s: Script) -> None:
    s.session.needs(slots=2)
    s.step(s.entry(2, slot=1, draft=False), s.entry(1))


def _in_a_full_batch(s: Script) -> None:
    slots = range(max(1, min(s.session.batch, s.session.step_rows // s.window, 4)))
    s.step(*(s.entry(s.window, BASE + slot, slot=slot) for slot in slots))


def _in_short_appends(s: Script) -> None:
    """A position fault that moves one row of a full window by less than rounding moves all of these."""
    session, path, longest = s.session, s.session.case.random(), s.session.terms.max_model_len - 2 * s.window
    starts = [longest, *sorted(path.sample(range(longest), 2)), 0][: max(1, min(session.batch, session.step_rows // 6))]
    session.ends.update(enumerate(starts))
    while session.ends[0] < longest + s.window:
        most, slots = min(6, s.window, session.step_rows), range(len(starts))
        s.step(*(s.entry(path.randint(1, most), session.ends[slot], slot=slot) for slot in slots))


def _deep_rollback(script: Script) -> None:
    script.send(script.window, BASE)
    script.send(0, BASE + 3)


def _growing(s: Script) -> None:
    """Every draft is compared: amid rounding, a lost row shows best before the window has filled."""
    s.send(s.window, BASE - 1, generation=s.generation - 1, draft=False)
    s.watching = True
    for position in range(BASE, BASE + (4 if noise_of(s.session).is_exact else min(s.window, MOST_APPENDS))):
        s.send(1, position)


def long_decode(s: Script) -> None:
    """Slot 0 appends and rolls back for long, while a full window and a short one sit out. Then they all draft.

    Slot 3 replaces its newest rows in each STEP. Its first three never expire, so they keep whatever befalls them.
    """
    path, ends, most = s.session.case.random(), s.session.ends, min(6, s.window - 3, s.session.step_rows // 2)
    held = [s.window, s.window, 1 + s.window // 6, 3][: s.session.batch]
    for slot, rows in enumerate(held):
        s.send(rows, BASE * (slot > 0), slot=slot)
    for _ in range(LONG_DECODE):
        moving = s.entry(path.randint(0, most), ends[0] - path.choice((0, 0, 0, 1)) * (ends[0] > s.window))
        s.step(moving, *(s.entry(most, BASE + 3, slot=3, draft=path.random() < 0.5) for _ in held[3:]))
    s.send(1, ends[0])
    s.watching = True
    for slot in range(len(held)):
        s.send(1, ends[slot], slot=slot)
        # Among few rows, a wrong one stands far above rounding.
        s.send(0, ends[slot] - max(0, len(s.session.drafts[slot].window) - 3), slot=slot)


LIVE_DATA: dict[str, History] = {
    "one-row": lambda s: s.send(1),
    "partial": lambda s: s.send(3, BASE),
    "row-by-row": _in_pieces(lambda s: [1, 1, 1, 1], 0),
    "undrafted": _in_pieces(lambda s: [2, 1, 1], 0, draft=False),
    "undrafted-then-no-rows": _in_pieces(lambda s: [3, 0], 0, draft=False),
    "undrafted-full": _in_pieces(lambda s: [s.window - 1, 1], BASE, draft=False),
    "drafted-again": _in_pieces(lambda s: [s.window, 0], BASE),
    "full-from-0": lambda s: s.send(s.window),
    "full-and-aligned": lambda s: s.send(s.window, 2 * s.window),
    "slid": _slid,
    "last-slot": _in_the_last_slot,
    "at-the-end": lambda s: s.send(s.window, s.session.terms.max_model_len - s.window),
    "rolled-back": DEAD_DATA["rolled-back-then-extended"],
    "replaced": DEAD_DATA["replaced"],
}

ROUTES: dict[str, History] = {
    **{name: history for name, history in DEAD_DATA.items() if name not in ("nothing", "padding")},
    **{name: history for name, history in LIVE_DATA.items() if name not in DEAD_DATA},
    "twice-round-the-ring": _in_pieces(lambda s: [s.window - 1, 3, s.window - 1, 2], 0),
    "short-appends": _in_short_appends,
    "growing": _growing,
    "deep-rollback": _deep_rollback,
    "long-haul": _in_pieces(lambda s: [1, 2, 3] * 90, 0),
    "rollback-with-any-first-pos": _with_any_first_pos,
    "reconnected": _after_reconnecting,
    "after-other-requests": _after_other_requests,
    "beside-resets": _beside(lambda s, parity: s.session.reset(0xAAAAAAAA >> parity)),
    "after-one-reset-of-several": _after_one_reset_of_several,
    "after-every-event": _beside(_every_event),
    "in-a-batch": _in_a_batch,
    "behind-an-undrafted-entry": _behind_an_undrafted_entry,
    "in-a-full-batch": _in_a_full_batch,
    "larger-offset": lambda s: s.step(s.entry(2), extra_padding=2 * ROWS_ALIGNMENT),
    "offset-above-16-bits": lambda s: s.step(s.entry(2), extra_padding=1 << 16),
    "without-margins": lambda s: s.step(s.entry(2), margin=False),
    "with-hints": _with_hints,
    "with-new-gen": lambda s: s.send(2, new_gen=True),
}
