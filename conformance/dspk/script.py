"""A history is a way to arrive at a window. It ends with a STEP that drafts.

A history takes its rows from a Script. Two runs with the same number get the same live rows in the same shapes, and
differ in the dead ones alone.
"""

import random
from collections.abc import Callable
from typing import Any

from servecheck.conformance.dspk.entries import GENERATION, ROW_IDS, Planned, Row, entry
from servecheck.conformance.dspk.session import Draft, Session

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
