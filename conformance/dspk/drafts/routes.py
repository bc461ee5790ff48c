"""Histories that bring a window's rows to the worker in different ways, which this package calls routes.

`s.send(n, p)` sends n rows from position p, and `s.send(0, p)` rolls the window back to position p.
"""

import itertools
from collections.abc import Callable
from typing import Any

from servecheck.conformance.dspk.drafts.dead_data import DEAD_DATA_HISTORIES
from servecheck.conformance.dspk.drafts.history import BASE, History, HistoryRun
from servecheck.conformance.dspk.drafts.noise import noise_of
from servecheck.conformance.dspk.scenarios.events import EVENTS
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag

MOST_APPENDS = 72
LONG_DECODE = 132
"""STEPs in the long decode: enough to wrap a ring buffer several times, and to trip a likely limit on idle slots."""


def _in_pieces(s: HistoryRun, sizes: list[int], first_pos: int, **earlier: Any) -> None:
    """Append entries of these sizes. `earlier` are fields for all of them but the last."""
    for size in sizes[:-1]:
        s.send(size, first_pos, **earlier)
        first_pos += size
    s.send(sizes[-1], first_pos)


def _after_reconnecting(s: HistoryRun) -> None:
    s.send(2)
    s.session.reconnect()
    s.send(1, 2)


def _after_other_requests(s: HistoryRun) -> None:
    s.send(2)
    s.session.reset(2)
    s.session.hello(session=s.session.other_id(), proto_min=2, proto_max=2)
    s.send(1, 2)


def _beside(disturb: Callable[[HistoryRun, int], object]) -> History:
    """Put short windows into every second slot, at both ends of a ring buffer. `disturb` must leave them unchanged."""

    def history(s: HistoryRun) -> None:
        for parity, first_pos in itertools.product((0, 1), (0, 2 * s.window - 2)):
            if slots := range(parity, min(s.session.batch, s.session.step_rows // 3, 4), 2):
                s.step(*(s.entry(3, first_pos, slot=slot, new_gen=True, draft=False) for slot in slots))
                disturb(s, parity)
                s.keeps_all_drafts = True
                s.step(*(s.entry(0, first_pos + 3, slot=slot) for slot in slots))

    return history


def _after_one_reset_of_several(s: HistoryRun) -> None:
    s.session.needs(slots=2)
    slots = range(min(s.session.batch, 4))
    for mask in (0b1111, 0b1110):
        for slot in slots:
            s.send(s.window, slot=slot, draft=False)
        s.session.reset(mask)
        s.keeps_all_drafts = True
        s.step(*(s.entry(1, 2, slot=slot) for slot in slots if mask >> slot & 1))


def _every_event(s: HistoryRun, slot: int) -> None:
    for event in EVENTS.values():
        event(s.session, s.entry(1, slot=slot))


def _in_a_batch(s: HistoryRun) -> None:
    s.session.needs(slots=2)
    path = s.session.case.random()
    slots = path.sample(range(s.session.slots), min(s.session.batch, s.session.step_rows // 2, 4))
    s.step(*(s.entry(1 + at % 2, 10 * at, slot=slot, draft=at > 0) for at, slot in enumerate(slots)))
    batch = [s.entry(2 - at % 3, s.session.ends[slot], slot=slot) for at, slot in enumerate(slots)]
    s.step(*batch[::-1])


def _behind_an_undrafted_entry(s: HistoryRun) -> None:
    s.session.needs(slots=2)
    s.step(s.entry(2, slot=1, draft=False), s.entry(1))


def _in_a_full_batch(s: HistoryRun) -> None:
    slots = range(max(1, min(s.session.batch, s.session.step_rows // s.window, 4)))
    s.step(*(s.entry(s.window, BASE + slot, slot=slot) for slot in slots))


def _in_short_appends(s: HistoryRun) -> None:
    """Build full windows from short appends only. A small error in each append then adds up to more than rounding."""
    session, path, longest = s.session, s.session.case.random(), s.session.terms.max_model_len - 2 * s.window
    starts = [longest, *sorted(path.sample(range(longest), 2)), 0][: max(1, min(session.batch, session.step_rows // 6))]
    session.ends.update(enumerate(starts))
    while session.ends[0] < longest + s.window:
        most, slots = min(6, s.window, session.step_rows), range(len(starts))
        s.step(*(s.entry(path.randint(1, most), session.ends[slot], slot=slot) for slot in slots))


def _growing(s: HistoryRun) -> None:
    """Append row by row and keep every draft. With a worker that rounds, a lost row shows best in a short window."""
    s.send(s.window, BASE - 1, generation=s.generation - 1, draft=False)
    s.keeps_all_drafts = True
    for position in range(BASE, BASE + (4 if noise_of(s.session).is_exact else min(s.window, MOST_APPENDS))):
        s.send(1, position)


def long_decode(s: HistoryRun) -> None:
    """Slot 0 appends and rolls back for many STEPs, while slots 1 and 2 stay idle. Then every slot drafts.

    Slot 3 replaces its newest rows in each STEP. Its first three rows never expire, so any damage to them remains.
    """
    path, ends, most = s.session.case.random(), s.session.ends, min(6, s.window - 3, s.session.step_rows // 2)
    held = [s.window, s.window, 1 + s.window // 6, 3][: s.session.batch]
    for slot, rows in enumerate(held):
        s.send(rows, BASE if slot else 0, slot=slot)
    for _ in range(LONG_DECODE):
        rows, back = path.randint(0, most), path.choice((0, 0, 0, 1))
        moving = s.entry(rows, ends[0] - (back if ends[0] > s.window else 0))
        s.step(moving, *(s.entry(most, BASE + 3, slot=3, draft=path.random() < 0.5) for _ in held[3:]))
    s.send(1, ends[0])
    s.keeps_all_drafts = True
    for slot in range(len(held)):
        s.send(1, ends[slot], slot=slot)
        # Roll back to three rows, among which a wrong one has an effect far above rounding.
        s.send(0, ends[slot] - max(0, len(s.session.drafts[slot].window) - 3), slot=slot)


LIVE_DATA_HISTORIES: dict[str, History] = {
    "one-row": lambda s: s.send(1),
    "partial": lambda s: s.send(3, BASE),
    "row-by-row": lambda s: _in_pieces(s, [1, 1, 1, 1], 0),
    "undrafted": lambda s: _in_pieces(s, [2, 1, 1], 0, draft=False),
    "undrafted-then-no-rows": lambda s: _in_pieces(s, [3, 0], 0, draft=False),
    "undrafted-full": lambda s: _in_pieces(s, [s.window - 1, 1], BASE, draft=False),
    "drafted-again": lambda s: _in_pieces(s, [s.window, 0], BASE),
    "full-from-0": lambda s: s.send(s.window),
    "full-and-aligned": lambda s: s.send(s.window, 2 * s.window),
    "slid": lambda s: _in_pieces(s, [s.window, 1, 1, 1], BASE),
    "last-slot": lambda s: s.send(s.window, BASE, slot=s.session.slots - 1),
    "at-the-end": lambda s: s.send(s.window, s.session.terms.max_model_len - s.window),
    "rolled-back": DEAD_DATA_HISTORIES["rolled-back-then-extended"],
    "replaced": DEAD_DATA_HISTORIES["replaced"],
}

ROUTES: dict[str, History] = {
    **{name: history for name, history in DEAD_DATA_HISTORIES.items() if name not in ("nothing", "padding")},
    **{name: history for name, history in LIVE_DATA_HISTORIES.items() if name not in DEAD_DATA_HISTORIES},
    "twice-round-the-ring": lambda s: _in_pieces(s, [s.window - 1, 3, s.window - 1, 2], 0),
    "short-appends": _in_short_appends,
    "growing": _growing,
    "deep-rollback": lambda s: (s.send(s.window, BASE), s.send(0, BASE + 3)),
    "long-haul": lambda s: _in_pieces(s, [1, 2, 3] * 90, 0),
    "rollback-with-any-first-pos": lambda s: (s.send(3), s.step(s.entry(0, -77, anchor_pos=2))),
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
    "with-hints": lambda s: (s.send(2), s.send(1, 2, flags=EntryFlag.RESYNC, k_window=1)),
    "with-new-gen": lambda s: s.send(2, new_gen=True),
}
