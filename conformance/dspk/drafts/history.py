"""Runs a history: a function that sends a fixed sequence of requests, and so arrives at some drafts.

A history says only which positions get rows. A HistoryRun fills in the data, which it derives from a dataset number.
Two runs with the same number send the same data, unless a DataChange replaces some of it. The shapes never change.
"""

import random
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from servecheck.conformance.cases import undecided
from servecheck.conformance.dspk.drafts.distance import mask_of
from servecheck.conformance.dspk.entries import GENERATION, ROW_IDS, PlannedEntry, Row, entry
from servecheck.conformance.dspk.session import Session, WorkerDraft
from servecheck.reference.dspk.messages import StepReply

BASE = 499
"""A window that starts at this position wraps around the end of a ring buffer of any usual size."""
_PRIME = 7919
"""Spreads row numbers and anchor tokens over their ranges."""
_GENERATIONS = 1 << 14
"""The generations that are set aside for each history in a shared session. None uses nearly as many."""
LARGER_OFFSET_RULE = "dspk.step.larger-offset"

DraftKey = tuple[int, int]
"""Identifies one draft in a history by the number of its STEP, from 1, and its slot."""


def other_row(row: int) -> int:
    return (row + ROW_IDS // 2) % ROW_IDS


class DataChange(NamedTuple):
    """What to replace in a run's data. The default replaces nothing."""

    rows: Container[int] = ()
    """The indices of the rows to replace, counted in the order in which the history sends them."""
    edit: Callable[[int], Row] = other_row
    """Gives the replacement for a row."""
    anchors: Container[int] = ()
    """The slots that get another anchor token."""
    dead: bool = False
    """Whether to change everything else that a draft must ignore too: generations, earlier anchors and padding."""
    run: int = 1
    """How many consecutive rows get numbers of the same parity. The parity decides the sign of an amplified row."""


UNCHANGED = DataChange()
EVERY_ROW = range(1 << 30)


class HistoryRun:
    """One run of a history. The history calls `send` and `step`, and the drafts that it gets are kept in `drafts`."""

    def __init__(self, session: Session, dataset: int, change: DataChange, mask: int) -> None:
        self.session, self.window, self.mask = session, session.window, mask
        self.drafts: dict[DraftKey, WorkerDraft] = {}
        self.keeps_all_drafts = False
        """Until the history sets this, `drafts` holds only those of the latest STEP."""
        self.sent: dict[Row, int] = {}
        """For each row, its index in the order of sending."""
        self.edges: set[int] = set()
        """The indices of the first and the last row of each entry."""
        self.generation = GENERATION + _GENERATIONS * session.histories_run
        if change.dead and not mask:  # a sampled entry's generation is part of the key of its draws, so it must stay
            self.generation += 2
        self.change, self.steps = change, 0
        data = random.Random(f"{session.case.seed}:{session.case.id}:{dataset}")
        self._token, self.key = data.getrandbits(62), data.getrandbits(30) + 1
        # The parity alternates between datasets, so a row differs in sign from what the last run left in its place.
        self._first_row = 2 * data.randrange(ROW_IDS) + dataset
        self._dead = random.Random(data.random() + change.dead)

    def dead_token(self) -> int:
        """A random token id that differs in a run whose dead data is changed."""
        return self._dead.randrange(self.session.terms.vocab_size)

    def dead_byte(self) -> int:
        """A padding byte that differs in a run whose dead data is changed. Two of them make an ordinary bfloat16."""
        return 0x3F if self.change.dead else 0x3C

    def anchor(self, slot: int) -> int:
        return (
            self._token + _PRIME * slot + (17 if slot in self.change.anchors else 0)
        ) % self.session.terms.vocab_size

    def rows(self, count: int) -> list[Row]:
        """The next rows of this run. No two are the same."""
        indices, (changed, edit, _, _, run) = range(len(self.sent), len(self.sent) + count), self.change
        rows = [(self._first_row + 2 * _PRIME * index + index // run) % ROW_IDS for index in indices]
        self.sent.update(zip(rows, indices, strict=True))
        self.edges.update(indices[:1], indices[-1:])
        return [edit(row) if index in changed else row for index, row in zip(indices, rows, strict=True)]

    def entry(self, rows: int, first_pos: int = 0, *, slot: int = 0, **fields: Any) -> PlannedEntry:
        """An entry with this run's data. With 0 rows it is a rollback to `first_pos`."""
        own: dict[str, Any] = {"generation": self.generation, "anchor_token": self.anchor(slot), "mask": self.mask}
        fields = own | {"seed": self.key} | fields
        return entry(rows=self.rows(rows), first_pos=first_pos, slot=slot, **fields)

    def step(self, *entries: PlannedEntry, **options: Any) -> StepReply:
        self.steps += 1
        if options.get("extra_padding") and self.session.case.is_broken(LARGER_OFFSET_RULE):
            options["extra_padding"] = 0
        reply = self.session.step(*entries, **{"margin": self.session.has_margin, "step_id": self.steps} | options)
        made = {(self.steps, slot): draft for slot, draft in self.session.drafts.items() if draft.window}
        self.drafts = self.drafts | made if self.keeps_all_drafts else made
        return reply

    def send(self, rows: int, first_pos: int = 0, *, margin: bool = True, **fields: Any) -> StepReply:
        """Send any number of rows to one slot, in as few STEPs as the limits allow."""
        most = min(self.window, self.session.step_rows)
        for start in range(0, max(rows, 1), most):
            planned = self.entry(min(most, rows - start), first_pos + start, **fields)
            reply = self.step(planned, margin=margin and self.session.has_margin)
            fields["new_gen"] = False
        return reply

    def last_key(self) -> DraftKey:
        """The key of the draft for the lowest slot in the last STEP that gave any."""
        if not self.drafts:
            undecided("the worker has emptied the window that this case is about")
        return max(self.drafts, key=lambda key: (key[0], -key[1]))

    def last_draft(self) -> WorkerDraft:
        return self.drafts[self.last_key()]

    def window_of(self, key: DraftKey) -> list[int]:
        """The indices of the rows in a draft's window, oldest first. Rows that a DataChange replaced are left out."""
        return [self.sent[row] for row in self.drafts[key].window if row in self.sent]

    def restart_with_key(self) -> None:
        """Open a new session whose id depends only on the dataset.

        The id is part of the key of a sampled draw. So every run draws the same tokens, and its q can be compared at
        every position. A session with another id comes first, since a HELLO with the current id would keep the slots.
        """
        self.session.restart()
        self.session.restart(self.key)


History = Callable[[HistoryRun], object]


def run_history(
    session: Session,
    history: History,
    dataset: int,
    change: DataChange = UNCHANGED,
    mask: int = 0,
    shared: bool = False,
) -> HistoryRun:
    """Run a history on empty slots. `mask` is 1 for sampled entries and 0 for greedy ones, unless an entry has its own.

    The slots are emptied by a new session or, if it may be `shared`, by a newer generation, which saves a request.
    """
    session.needs(window=4)
    session.histories_run = session.histories_run + 1 if shared and not (change.dead or mask) else 0
    session.ends.clear()
    run = HistoryRun(session, dataset, change, mask)
    with session.setting_up():
        if mask:
            run.restart_with_key()
        elif not session.histories_run:
            session.restart()
        history(run)
    return run


def masks(session: Session) -> tuple[int, ...]:
    """The kinds of entry that the worker drafts: 0 for greedy ones, and in a sampled session 1 for sampled ones."""
    return (0, 1) if session.sampled else (0,)


def in_one_piece(rows: int, first_pos: int = BASE) -> History:
    return lambda s: s.send(rows, first_pos)


def drafts_in_one_piece(run: HistoryRun, keys: Iterable[DraftKey]) -> dict[DraftKey, WorkerDraft]:
    """Send the window and anchor of each of these drafts again, alone and in one piece, and return the new drafts.

    A greedy one goes into another slot. A sampled one keeps its slot and everything else that its draws are keyed by.
    """
    session, drafts, generations = run.session, {}, dict[int, int]()
    with session.setting_up():
        for key in sorted(keys, key=lambda key: (-mask_of(run.drafts[key]), key)):
            (wire, window, *_), mask = run.drafts[key], mask_of(run.drafts[key])
            slot = wire.slot if mask else int(wire.slot == 0 and session.slots > 1)
            generation = wire.generation if mask else _GENERATIONS * session.histories_run + _GENERATIONS // 2
            if mask and (not generations or generation < generations.get(slot, 0)):
                run.restart_with_key()
            generations[slot] = generation
            fields: dict[str, Any] = {"anchor_token": wire.anchor_token, "mask": mask, "seed": run.key}
            fields |= {"slot": slot, "generation": generation, "new_gen": True, "margin": session.has_margin}
            session.load(window, wire.anchor_pos - len(window), step_id=key[0], **fields)
            drafts[key] = session.drafts[slot]
    return drafts
