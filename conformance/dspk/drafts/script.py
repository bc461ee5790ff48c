"""A history is a way to arrive at some drafts. It says only where rows go, and a Script fills them in.

Plays with the same number get the same data. A Change then replaces some of it, and leaves every shape as it was.
"""

import random
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from servecheck.conformance.cases import undecided
from servecheck.conformance.dspk.drafts.distance import mask_of
from servecheck.conformance.dspk.entries import GENERATION, ROW_IDS, Planned, Row, entry
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.reference.dspk.messages import StepReply

BASE = 499
"""A position whose window wraps around a ring of any usual size."""
_ROW_STRIDE = 2 * 7919
"""With the 1 that changes a row's parity it is odd, so that the rows of a play are all different."""
_GENERATIONS = 1 << 14
"""More than a history and its plain routes use."""
LARGER_OFFSET_RULE = "dspk.step.larger-offset"

Place = tuple[int, int]
"""A STEP's number in its history, and a slot."""


def other_row(row: int) -> int:
    return (row + ROW_IDS // 2) % ROW_IDS


class Change(NamedTuple):
    rows: Container[int] = ()
    """Counted in the order in which the history sends them."""
    edit: Callable[[int], Row] = other_row
    anchors: Container[int] = ()
    """The slots that get another anchor token."""
    dead: bool = False
    """Whether all else that no draft may depend on changes too."""
    run: int = 1
    """How many rows on end have one parity, which is the sign of a loud row."""


UNCHANGED = Change()
EVERY_ROW = range(1 << 30)


class Script:
    def __init__(self, session: Session, number: int, change: Change, mask: int) -> None:
        self.session, self.window, self.mask = session, session.window, mask
        self.drafts: dict[Place, Draft] = {}
        """Those of the last STEP; or of every STEP since `watching` was set."""
        self.watching = False
        self.sent: dict[Row, int] = {}
        """The index of each row."""
        self.edges: set[int] = set()
        """The first and the last row of each entry."""
        # The generation is dead data too, but part of a draw's key.
        self.generation = GENERATION + _GENERATIONS * session.plays + 2 * (change.dead and not mask)
        self._change, self._steps = change, 0
        data = random.Random(f"{session.case.seed}:{session.case.id}:{number}")
        self._token, self.key = data.getrandbits(62), data.getrandbits(30) + 1
        # A row's parity differs from its neighbours', and from that of what the play before has left in its place.
        self._first_row = 2 * data.randrange(ROW_IDS) + number
        self._dead = random.Random(data.random() + change.dead)

    def dead_token(self) -> int:
        return self._dead.randrange(self.session.terms.vocab_size)

    def dead_byte(self) -> int:
        """Two of these make an ordinary bfloat16."""
        return 0x3C + 3 * self._change.dead

    def anchor(self, slot: int) -> int:
        return (self._token + 7919 * slot + 17 * (slot in self._change.anchors)) % self.session.terms.vocab_size

    def rows(self, count: int) -> list[Row]:
        indices, (changed, edit, _, _, run) = range(len(self.sent), len(self.sent) + count), self._change
        rows = [(self._first_row + _ROW_STRIDE * index + index // run) % ROW_IDS for index in indices]
        self.sent.update(zip(rows, indices, strict=True))
        self.edges.update(indices[:1], indices[-1:])
        return [edit(row) if index in changed else row for index, row in zip(indices, rows, strict=True)]

    def entry(self, rows: int, first_pos: int = 0, *, slot: int = 0, **fields: Any) -> Planned:
        """With no rows, a rollback to `first_pos`."""
        own = {"generation": self.generation, "anchor_token": self.anchor(slot), "mask": self.mask, "seed": self.key}
        fields = own | fields
        return entry(rows=self.rows(rows), first_pos=first_pos, slot=slot, **fields)

    def step(self, *entries: Planned, **options: Any) -> StepReply:
        self._steps += 1
        if options.get("extra_padding") and self.session.case.is_broken(LARGER_OFFSET_RULE):
            options["extra_padding"] = 0
        reply = self.session.step(*entries, **{"margin": self.session.has_margin, "step_id": self._steps} | options)
        made = {(self._steps, slot): draft for slot, draft in self.session.drafts.items() if draft.window}
        self.drafts = self.drafts | made if self.watching else made
        return reply

    def send(self, rows: int, first_pos: int = 0, *, margin: bool = True, **fields: Any) -> None:
        """Any number of rows into one slot, in as few STEPs as the limits allow."""
        most = min(self.window, self.session.step_rows)
        for start in range(0, max(rows, 1), most):
            planned = self.entry(min(most, rows - start), first_pos + start, **fields)
            self.step(planned, margin=margin and self.session.has_margin)
            fields["new_gen"] = False

    def last_place(self) -> Place:
        """That of the last draft in the lowest slot."""
        if not self.drafts:
            undecided("the worker has emptied the window that this case is about")
        return max(self.drafts, key=lambda place: (place[0], -place[1]))

    def last_draft(self) -> Draft:
        return self.drafts[self.last_place()]

    def held(self, place: Place) -> list[int]:
        """The indices of the rows in a draft's window, oldest first. Only for a play without a change."""
        return [self.sent[row] for row in self.drafts[place].window if row in self.sent]


History = Callable[[Script], object]


def _restart_with_key(script: Script) -> None:
    """In a session of the same id the keyed draw gives the same tokens, so q can be compared at every position."""
    script.session.restart()
    script.session.restart(script.key)


def play(
    session: Session, history: History, number: int, change: Change = UNCHANGED, mask: int = 0, *, alike: bool = True
) -> Script:
    """Run a history on empty slots. `mask` is that of its entries, unless they have their own.

    Plays are `alike` if each has a new session. A newer generation saves that request.
    """
    session.needs(window=4)
    session.plays = 0 if alike or change.dead or mask else session.plays + 1
    session.ends.clear()
    script = Script(session, number, change, mask)
    with session.setting_up():
        if mask:
            _restart_with_key(script)
        elif not session.plays:
            session.restart()
        history(script)
    return script


def masks(session: Session) -> tuple[int, ...]:
    """The kinds of entry that a worker drafts."""
    return (0, 1) if session.sampled else (0,)


def in_one_piece(rows: int, first_pos: int = BASE) -> History:
    return lambda s: s.send(rows, first_pos)


def by_plain_route(script: Script, places: Iterable[Place]) -> dict[Place, Draft]:
    """The full drafts for the same windows and anchors, each sent alone and in one piece.

    A greedy one goes into another slot. A sampled one keeps its slot and all else that its draws are keyed by.
    """
    session, plain, used = script.session, {}, dict[int, int]()
    with session.setting_up():
        for place in sorted(places, key=lambda place: (-mask_of(script.drafts[place]), place)):
            (wire, window, *_), mask = script.drafts[place], mask_of(script.drafts[place])
            slot = wire.slot if mask else int(wire.slot == 0 < session.slots - 1)
            generation = wire.generation if mask else _GENERATIONS * session.plays + _GENERATIONS // 2
            if mask and (not used or generation < used.get(slot, 0)):
                _restart_with_key(script)
            used[slot] = generation
            fields: dict[str, Any] = {"anchor_token": wire.anchor_token, "mask": mask, "seed": script.key}
            fields |= {"slot": slot, "generation": generation, "new_gen": True, "margin": session.has_margin}
            session.load(window, wire.anchor_pos - len(window), step_id=place[0], **fields)
            plain[place] = session.drafts[slot]
    return plain
