"""Greedy drafts as a black box: what they may depend on, and what they must."""

from collections.abc import Callable

from servecheck.conformance.cases import fail, not_applicable, require, rule, undecided
from servecheck.conformance.dspk.comparison import (
    Pairs,
    by_plain_route,
    differ,
    difference,
    require_agreement,
    require_no_effect,
)
from servecheck.conformance.dspk.dead_data import DEAD_DATA
from servecheck.conformance.dspk.entries import ROW_IDS, Row, entry, row_data
from servecheck.conformance.dspk.routes import LIVE_DATA, ROUTES
from servecheck.conformance.dspk.script import BASE, History, Script, play
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.conformance.dspk.variants import each
from servecheck.conformance.dspk.walk import Place, Walk
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.messages import APPLIED

TRIES = 24
"""A real drafter may round one row's effect away in one window, or in several."""
MOST_ROWS = 128
WALKS = 14
Edit = Callable[[int, Row], Row]


def other_row(row: Row) -> Row:
    return (int(row) + ROW_IDS // 2) % ROW_IDS


class Probe:
    """Tells whether a change to a history's live rows ever changes its draft. The shapes stay the same."""

    def __init__(self, session: Session, history: History) -> None:
        self._session, self._history = session, history
        self.live_rows = play(session, history, 0)[1].live_rows
        self._unchanged = {0: self._values()}

    def notices(self, edit: Edit, tries: int = TRIES) -> bool:
        for number in range(tries):
            if number not in self._unchanged:
                play(self._session, self._history, number)
                self._unchanged[number] = self._values()
            play(self._session, self._history, number, edit=edit)
            if self._values() != self._unchanged[number]:
                return True
        return False

    def require_row(self, index: int) -> None:
        if not self.notices(lambda at, row: other_row(row) if at == index else row):
            expected = f"row {index} of the window's {self.live_rows}, counted from the oldest, to affect the draft"
            fail(expected, f"the same draft with another row there, in {TRIES} windows", field="entries[0].draft_ids")

    def _values(self) -> list[object]:
        return [draft.values for draft in self._session.drafts.values()]


def require_a_drafter_that_reads_rows(session: Session) -> None:
    histories = (LIVE_DATA[name] for name in ("one-row", "row-by-row", "slid"))
    if not any(Probe(session, history).notices(lambda at, row: other_row(row), tries=2) for history in histories):
        undecided("the drafter ignores its rows, as a test double may")


@rule("dspk.draft.dead-data")
@each("history", DEAD_DATA)
def test_dead_data_has_no_effect(session: Session, history: History) -> None:
    require_no_effect(session, history)


@rule("dspk.draft.live-data")
def test_every_row_of_a_full_window_counts(session: Session) -> None:
    require_a_drafter_that_reads_rows(session)
    probe = Probe(session, lambda s: s.send(s.live(s.window), BASE))
    inner = session.random.sample(range(1, session.window - 1), min(session.window, MOST_ROWS) - 2)
    for index in (0, session.window - 1, *sorted(inner)):
        probe.require_row(index)


@rule("dspk.draft.live-data")
@each("history", LIVE_DATA)
def test_live_rows_count(session: Session, history: History) -> None:
    require_a_drafter_that_reads_rows(session)
    probe = Probe(session, history)
    for index in range(probe.live_rows):
        if index < 2 or index >= probe.live_rows - 2:
            probe.require_row(index)


@rule("dspk.draft.any-route")
@each("history", ROUTES)
def test_route_does_not_matter(session: Session, history: History) -> None:
    def trial(number: int) -> Pairs:
        drafts = play(session, history, number)[0]
        return [(draft, by_plain_route(session, draft)) for draft in drafts.values()]

    require_agreement(session, trial, "by this route as with the window sent in one piece")


@rule("dspk.draft.any-route")
@each("walk", {"short-windows": Walk(120, full_windows=False), "full-windows": Walk(12, full_windows=True)})
def test_drafts_along_a_random_walk(session: Session, walk: Walk, servecheck_settings: Settings) -> None:
    """Among hundreds of drafts some will flip by rounding, so a flip counts only if it recurs in every walk."""
    session.needs(window=4)
    walk = walk._replace(steps=walk.steps * servecheck_settings.effort)
    suspects: dict[Place, int] | None = None
    for number in range(1, WALKS + 1):
        still = {}
        for at, (one, other) in walk.pairs(session, None if suspects is None else set(suspects)).items():
            found = difference(one, other, session.facts.profile)
            if found and (suspects is None or suspects[at] == found.position or found.trials_needed == 1):
                still[at] = found.position
                if found.trials_needed == 1 or number == WALKS:
                    window = f"{len(one.window)} rows before position {one.entry.anchor_pos}"
                    differ(one, other, f"for slot {at[1]} in STEP {at[0]} of the walk as for its {window} in one piece")
        if not (suspects := still):
            return


def _with_n_out(session: Session, n_outs: list[int]) -> None:
    """One STEP with an entry for each n_out, against the full draft of each window."""

    def history(s: Script) -> None:
        s.step(*(s.entry(s.live(1), slot=slot, n_out=n_out) for slot, n_out in enumerate(n_outs)))

    def trial(number: int) -> Pairs:
        drafts = play(session, history, number)[0]
        require(len(drafts) == len(n_outs), "a draft for each entry", "an entry that was refused")
        return [(draft, by_plain_route(session, draft)) for draft in drafts.values()]

    require_agreement(session, trial, f"with n_out {', '.join(map(str, n_outs))} as with n_out 0")


@rule("dspk.draft.prefix")
def test_n_out_keeps_the_prefix(session: Session) -> None:
    for n_out in range(session.num_spec if session.sampled else 1, session.num_spec + 1):
        _with_n_out(session, [n_out])


@rule("dspk.draft.prefix")
def test_each_entry_has_its_own_n_out(session: Session) -> None:
    session.needs(slots=2)
    if session.sampled:
        not_applicable("a sampled session drafts every position")
    for n_outs in ([1, 0], [0, 1], [session.num_spec, max(1, session.num_spec - 1)]):
        _with_n_out(session, n_outs)


@rule("dspk.entry.large-n-out")
def test_n_out_above_n(session: Session) -> None:
    if session.sampled:
        not_applicable("a sampled session should refuse such an n_out")
    for n_out in sorted({min(session.num_spec + 1, 255), 255}):
        assert session.step(entry(n_out=n_out)).entries[0].status in APPLIED
        _with_n_out(session, [n_out])


@rule("dspk.draft.partial-window")
def test_partial_window_is_drafted(session: Session) -> None:
    def is_blank(draft: Draft) -> bool:
        return not any(any(values) for values in draft.values)

    def always_blank(first_pos: int) -> bool:
        return all(is_blank(play(session, lambda s: s.send(s.live(2), first_pos), n)[0][0]) for n in range(4))

    if always_blank(0):
        undecided("the drafter gives only zeros, even for a complete window")
    require(not always_blank(BASE), "a draft", "only zeros", field="entries[0].draft_ids")


@rule("dspk.draft.whole-input")
def test_each_tap_counts(session: Session) -> None:
    require_a_drafter_that_reads_rows(session)
    size, taps = session.terms.limits.row_bytes, session.facts.hello.n_taps
    probe = Probe(session, lambda s: s.send(s.live(2)))
    for tap in range(taps):

        def edit(_: int, row: Row, start: int = tap * size // taps, end: int = (tap + 1) * size // taps) -> Row:
            old, new = row_data(row, size), row_data(other_row(row), size)
            return b"".join((old[:start], new[start:end], old[end:]))

        require(probe.notices(edit), f"tap {tap} to affect the draft", f"the same draft in {TRIES} windows")


@rule("dspk.draft.whole-input")
def test_anchor_token_counts(session: Session) -> None:
    require_a_drafter_that_reads_rows(session)
    rows, seen = session.any_rows(2), set()
    for token in session.random.sample(range(session.terms.vocab_size), TRIES):
        with session.setting_up():
            session.step(entry(rows=rows, anchor_token=token, new_gen=True), margin=session.has_margin)
        seen.add(session.drafts[0].values)
        if len(seen) > 1:
            return
    fail("the anchor token to affect the draft", f"the same draft for {TRIES} tokens")
