"""A random walk of entries over a few positions where a ring wraps, so that rows meet in every combination."""

import random
from typing import NamedTuple

from servecheck.conformance.dspk.comparison import by_plain_route
from servecheck.conformance.dspk.entries import Planned, entry
from servecheck.conformance.dspk.events import EVENTS
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.reference.dspk.messages import APPLIED
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag

REACH = 6
"""How far from the wrap an entry may start."""
Place = tuple[int, int]
"""A STEP's number and a slot."""


class Walk(NamedTuple):
    steps: int
    full_windows: bool
    """Whether the slots start with full windows and mostly keep them. Those take longer to check."""

    def drafts(self, session: Session) -> dict[Place, Draft]:
        """Each call takes the same path with other rows."""
        path = random.Random(f"{session.case.seed}:{session.case.id}")
        slots = list(range(max(1, min(session.batch, 4, session.step_rows // 4))))
        generations, drafts = dict.fromkeys(slots, 10), dict[Place, Draft]()
        session.restart()
        for slot in slots:
            rows = session.window if self.full_windows else 1
            session.load(rows, 2 * session.window - rows - slot, slot=slot, generation=generations[slot])
        for number in range(self.steps):
            path.shuffle(slots)
            if path.random() < 0.2:
                EVENTS[path.choice(list(EVENTS))](session, self._entry(session, path, slots[0], generations[slots[0]]))
            batch = [self._entry(session, path, slot, generations[slot]) for slot in slots]
            padding = ROWS_ALIGNMENT * path.choice((0, 0, 1))
            reply = session.step(*batch, margin=session.has_margin, extra_padding=padding)
            for each, result in zip(batch, reply.entries, strict=True):
                if result.status in APPLIED:
                    generations[each.wire.slot] = each.wire.generation
            drafts |= {(number, slot): draft for slot, draft in session.drafts.items() if draft.window}
        return drafts

    def _entry(self, session: Session, path: random.Random, slot: int, generation: int) -> Planned:
        wrap, end = 2 * session.window, session.ends[slot]
        anywhere = max(0, wrap + path.randint(-REACH, REACH))
        near_the_end = max(0, end - path.choice((0, 0, 0, 1, 2, 3)))
        afresh = path.random() < (0 if self.full_windows else 0.25) or (end > wrap + REACH and not self.full_windows)
        first_pos = anywhere if afresh else near_the_end
        rows = min(path.choice((0, 1, 1, 2, 3, 4)), session.step_rows)
        fate = path.choices(("plain", "stale", "bad", "newer"), (16, 3, 1, 1 - self.full_windows))[0]
        new_gen = path.random() < (0.5 if fate == "stale" else 0.25 * afresh)
        return entry(
            slot=slot,
            generation=generation + {"stale": -1, "newer": 1}.get(fate, 0),
            first_pos=first_pos,
            rows=rows,
            anchor_pos=first_pos + rows + 9 * (fate == "bad" and not self.full_windows),
            anchor_token=path.randrange(session.terms.vocab_size),
            draft=path.random() < (0.5 if fate == "stale" else 0.8),
            new_gen=new_gen,
            flags=path.choice((0, 0, EntryFlag.RESYNC)),
            n_out=0 if session.sampled else path.choice((0, 0, 0, 1, session.num_spec // 2)),
            k_window=path.choice((0, 0, 1, 5)),
        )

    def pairs(self, session: Session, only: set[Place] | None) -> dict[Place, tuple[Draft, Draft]]:
        """Drafts of one walk, each with the draft of the same window sent in one piece."""
        with session.setting_up():
            drafts = self.drafts(session)
        return {
            at: (draft, by_plain_route(session, draft)) for at, draft in drafts.items() if only is None or at in only
        }
