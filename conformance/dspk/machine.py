"""A Hypothesis state machine that drives a worker through random conversations. The judge checks each reply."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from servecheck.conformance.cases import Violation
from servecheck.conformance.dspk.drafts.comparison import ANY_ROUTE_RULE, differ, is_certain
from servecheck.conformance.dspk.drafts.noise import Noise, noise_of
from servecheck.conformance.dspk.driver.target import TakenOverError
from servecheck.conformance.dspk.entries import U32_MAX, Planned, entry
from servecheck.conformance.dspk.scenarios.events import EVENTS
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.messages import APPLIED
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import EntryFlag

SHRINK_ACTIONS, SHRINK_SECONDS = 2000, 30.0
"""Shrinking ends after so many actions, so that it repeats; the time only bounds it for a slow worker."""
LONGEST_SHOWN = 16
HALF = 1 << 31


class Move(NamedTuple):
    """An entry, relative to its slot's last one. The first value of each strategy is the plainest."""

    slot: int
    generations_ahead: int
    positions_ahead: int
    rows: int
    """Negative for that many below W + 2."""
    anchor_error: int
    flags: int
    n_out: int


def _one_of(*values: int) -> st.SearchStrategy[int]:
    return st.sampled_from(values)


MOVES = st.builds(
    Move,
    slot=_one_of(0, 1, -1, 2),
    generations_ahead=_one_of(0, 0, 0, 0, 0, 0, 0, 1, 1, -1, HALF - 1, HALF + 1),
    positions_ahead=_one_of(0, 0, 0, 0, 0, -1, -1, -2, -5, 1, 2, 200, -200),
    rows=_one_of(1, 1, 1, 2, 2, 3, 0, 0, 0, 6, -2, -3, -1),
    anchor_error=_one_of(*[0] * 12, 1, -1),
    flags=_one_of(2, 2, 2, 2, 2, 0, 0, 3, 1, 6, 7),
    n_out=_one_of(0, 0, 1, 2, 255),
)


Action = Callable[["Conversation"], object]


@dataclass
class Search:
    """What outlives one conversation: the session, and the shortest failure so far."""

    session: Session
    finding: Finding | None = None
    shortest: list[Action] = field(default_factory=list)
    deadline: float = float("inf")
    actions_since_failure: int = 0
    exact: Noise | None = None
    """Set if one draft can be held against another. A worker that rounds needs the many windows of other cases."""

    def __post_init__(self) -> None:
        has_real_drafts = self.session.window >= 4 and not self.session.facts.profile.test_double
        if has_real_drafts and (noise := noise_of(self.session)).is_exact:
            self.exact = noise

    @property
    def is_over(self) -> bool:
        """Shrinking is cut short by making every later conversation empty."""
        return self.session.lost or self.actions_since_failure > SHRINK_ACTIONS or time.monotonic() > self.deadline

    def failed(self, actions: list[Action], finding: Finding) -> None:
        self.deadline = min(self.deadline, time.monotonic() + SHRINK_SECONDS)
        if self.finding is None or len(actions) <= len(self.shortest):
            self.shortest = actions
            self.finding = replace(self.session.case.locate(finding), exchange=tuple(self.session.evidence()))

    def prune(self) -> None:
        """Drop each action that the failure does not need. Hypothesis simplifies values well, but often keeps steps."""
        self.actions_since_failure = 0
        for index in reversed(range(1, len(self.shortest) - 1)):
            with contextlib.suppress(Violation):
                conversation = Conversation(self)
                for action in self.shortest[1:index] + self.shortest[index + 1 :]:
                    conversation.act(action)


class Conversation(RuleBasedStateMachine):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search, self.session = search, search.session
        self.generations: dict[int, int] = {}
        self.actions: list[Action] = []
        self.session.transcript = deque(maxlen=LONGEST_SHOWN)
        self.act(lambda c: c.session.restart())

    def act(self, action: Action) -> None:
        if self.search.is_over:
            return
        self.actions.append(action)
        self.search.actions_since_failure += self.search.finding is not None
        try:
            action(self)
        except Violation as violation:
            self.search.failed(self.actions, violation.finding)
            raise
        except TakenOverError:
            self.search.deadline = 0  # ends the search; the case reports the takeover when it concludes

    def planned(self, move: Move, first_generation: int, rows_left: int) -> Planned:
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
            n_out=session.num_spec * bool(move.n_out) if session.sampled else min(move.n_out, session.num_spec),
            mask=int(move.n_out > 1),
        )

    def _step(self, moves: list[Move], first_generation: int, margin: bool, redraft: bool) -> None:
        session, batch = self.session, dict[int, Planned]()
        for move in moves[: session.batch]:
            rows_left = session.step_rows - sum(each.wire.n_rows for each in batch.values())
            batch.setdefault(move.slot % session.slots, self.planned(move, first_generation, rows_left))
        margin = margin and not session.sampled
        for each, result in zip(batch.values(), session.step(*batch.values(), margin=margin).entries, strict=True):
            if result.status in APPLIED:
                self.generations[each.wire.slot] = each.wire.generation
        for slot, draft in list(session.drafts.items()) if redraft else ():
            if draft.window and (noise := self.search.exact):
                wire = draft.entry
                fields: dict[str, Any] = {
                    "slot": slot,
                    "generation": wire.generation,
                    "anchor_token": wire.anchor_token,
                    "mask": batch[slot].mask,
                }
                session.load(draft.window, wire.anchor_pos - len(draft.window), new_gen=True, margin=margin, **fields)
                if value := is_certain(noise, *(pair := (draft, session.drafts[slot]))):
                    differ(noise, pair, value, "the same draft when the window is sent again", rule=ANY_ROUTE_RULE)

    @rule(
        moves=st.lists(MOVES, min_size=1, max_size=4),
        first=_one_of(1, U32_MAX, HALF),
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
        """A RESET, or with mask 0 a new session."""
        self.act(lambda c: c.session.reset(mask) if mask else c.session.restart())
