"""A Hypothesis state machine that drives a worker through random conversations. The judge checks each reply."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from servecheck.conformance.cases import Violation
from servecheck.conformance.dspk.drafts import ANY_ROUTE
from servecheck.conformance.dspk.drafts.comparison import require_equal_if_exact
from servecheck.conformance.dspk.drafts.noise import noise_of
from servecheck.conformance.dspk.driver.target import TakenOverError
from servecheck.conformance.dspk.entries import U32_MAX, PlannedEntry, entry
from servecheck.conformance.dspk.judge.slot import HALF_CYCLE
from servecheck.conformance.dspk.scenarios.events import EVENTS
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.evidence.conditions import Search
from servecheck.reference.dspk.messages import APPLIED
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import EntryFlag

LONGEST_SHOWN = 16


class Move(NamedTuple):
    """An entry, described relative to the last one that its slot has accepted."""

    slot: int
    generations_ahead: int
    positions_ahead: int
    rows: int
    """A negative number counts back from W + 2, so that -1 is one row too many and -2 a full window."""
    anchor_error: int
    flags: int
    n_out: int


def _one_of(*values: int) -> st.SearchStrategy[int]:
    return st.sampled_from(values)


MOVES = st.builds(
    Move,
    slot=_one_of(0, 1, -1, 2),
    generations_ahead=_one_of(0, 0, 0, 0, 0, 0, 0, 1, 1, -1, HALF_CYCLE - 1, HALF_CYCLE + 1),
    positions_ahead=_one_of(0, 0, 0, 0, 0, -1, -1, -2, -5, 1, 2, 200, -200),
    rows=_one_of(1, 1, 1, 2, 2, 3, 0, 0, 0, 6, -2, -3, -1),
    anchor_error=_one_of(*[0] * 12, 1, -1),
    flags=_one_of(2, 2, 2, 2, 2, 0, 0, 3, 1, 6, 7),
    n_out=_one_of(0, 0, 1, 2, 255),
)
"""A value that is listed several times is picked more often."""

Action = Callable[["RandomConversation"], object]


@dataclass
class Campaign:
    """What all the conversations of one case share: the session, and the first failure with the actions before it."""

    session: Session
    finding: Finding | None = None
    actions: list[Action] = field(default_factory=list)
    stopped: bool = False
    """Once set, the conversations that Hypothesis still generates send nothing."""

    def shrink(self) -> None:
        """Replay the failing conversation with fewer and fewer actions. `finding` ends up as that of the shortest."""

        def fails(actions: list[Action]) -> bool:
            self.stopped = False
            conversation = RandomConversation(self)
            for action in actions:
                conversation.act(action)
            return self.stopped

        with Search(self.actions[1:], fails) as search:
            search.drop_parts(list, lambda _, kept: None if self.session.lost else kept)


class RandomConversation(RuleBasedStateMachine):
    def __init__(self, campaign: Campaign) -> None:
        super().__init__()
        self.campaign, self.session = campaign, campaign.session
        self.generations: dict[int, int] = {}
        self.actions: list[Action] = []
        self.session.transcript = deque(maxlen=LONGEST_SHOWN)
        self.act(lambda c: c.session.restart())

    def act(self, action: Action) -> None:
        if self.campaign.stopped:
            return
        self.actions.append(action)
        try:
            action(self)
        except Violation as violation:
            finding = replace(self.session.case.locate(violation.finding), exchange=tuple(self.session.evidence()))
            self.campaign.finding, self.campaign.actions, self.campaign.stopped = finding, self.actions, True
        except TakenOverError:
            self.campaign.stopped = True  # the case reports this when it concludes

    def planned(self, move: Move, first_generation: int, rows_left: int) -> PlannedEntry:
        session = self.session
        slot = move.slot % session.slots
        rows = min(move.rows if move.rows >= 0 else max(0, session.window + 2 + move.rows), rows_left)
        first_pos = max(-1, session.ends[slot] + move.positions_ahead)
        return entry(
            slot=slot,
            generation=(self.generations.get(slot, first_generation) + move.generations_ahead) % (1 << 32),
            first_pos=first_pos,
            rows=rows,
            anchor_pos=first_pos + rows + move.anchor_error,
            anchor_token=session.random.randrange(session.terms.vocab_size),
            draft=False,
            flags=move.flags,
            n_out=session.num_spec if session.sampled and move.n_out else min(move.n_out, session.num_spec),
            mask=int(move.n_out > 1),
        )

    def _step(self, moves: list[Move], first_generation: int, margin: bool, redraft: bool) -> None:
        """Send a STEP. With `redraft`, send each drafted window again in one piece, and compare the two drafts."""
        session, batch = self.session, dict[int, PlannedEntry]()
        for move in moves[: session.batch]:
            rows_left = session.step_rows - sum(each.wire.n_rows for each in batch.values())
            batch.setdefault(move.slot % session.slots, self.planned(move, first_generation, rows_left))
        margin = margin and not session.sampled
        for each, result in zip(batch.values(), session.step(*batch.values(), margin=margin).entries, strict=True):
            if result.status in APPLIED:
                self.generations[each.wire.slot] = each.wire.generation
        for slot, draft in list(session.drafts.items()) if redraft and compares_drafts(session) else ():
            if window := draft.window:
                wire = draft.entry
                fields: dict[str, Any] = {"slot": slot, "generation": wire.generation, "mask": batch[slot].mask}
                fields |= {"anchor_token": wire.anchor_token, "new_gen": True, "margin": margin}
                session.load(window, wire.anchor_pos - len(window), **fields)
                expected = "the same draft when the window is sent again"
                require_equal_if_exact(session, (draft, session.drafts[slot]), expected, ANY_ROUTE)

    @rule(
        moves=st.lists(MOVES, min_size=1, max_size=4),
        first=_one_of(1, U32_MAX, HALF_CYCLE),
        margin=st.booleans(),
        redraft=st.booleans(),
    )
    def step(self, moves: list[Move], first: int, margin: bool, redraft: bool) -> None:
        self.act(lambda c: c._step(moves, first, margin, redraft))

    @rule(move=MOVES)
    def step_with_one_entry(self, move: Move) -> None:
        self.act(lambda c: c._step([move], 1, margin=False, redraft=False))

    @rule(name=st.sampled_from(list(EVENTS)), slot=_one_of(0, 1))
    def event(self, name: str, slot: int) -> None:
        self.act(lambda c: EVENTS[name](c.session, c.planned(Move(slot, 1, 9, 1, 0, EntryFlag.NEW_GEN, 0), 1, 1)))

    @rule(mask=_one_of(1, 2, 1, 2, U32_MAX, 0))
    def wipe(self, mask: int) -> None:
        """Send a RESET or, for mask 0, open a new session."""
        self.act(lambda c: c.session.reset(mask) if mask else c.session.restart())


def compares_drafts(session: Session) -> bool:
    """Whether one pair of drafts can decide anything. For a worker that rounds, the cases on drafts use many pairs."""
    return session.window >= 4 and not session.facts.profile.test_double and noise_of(session).is_exact
