"""Drafts as a black box: what they may depend on, and what they must. In sampled mode, q counts as a draft."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from servecheck.conformance.cases import each, not_applicable, require, rule, undecided
from servecheck.conformance.dspk.drafts import ANY_ROUTE, DEAD_DATA, LIVE_DATA
from servecheck.conformance.dspk.drafts import history as histories
from servecheck.conformance.dspk.drafts.comparison import SIGN_RUNS, require_any_route
from servecheck.conformance.dspk.drafts.dead_data import DEAD_DATA_HISTORIES
from servecheck.conformance.dspk.drafts.history import BASE, EVERY_ROW, DataChange, DraftKey, History, HistoryRun
from servecheck.conformance.dspk.drafts.live_rows import reads_rows, require_a_drafter_that_reads_rows, require_rows
from servecheck.conformance.dspk.drafts.noise import noise_of
from servecheck.conformance.dspk.drafts.paired_runs import QUICK_LOOK, PairedRuns
from servecheck.conformance.dspk.drafts.routes import LIVE_DATA_HISTORIES, ROUTES, long_decode
from servecheck.conformance.dspk.drafts.sweep import ROWS, every_slot_in_every_range
from servecheck.conformance.dspk.drafts.walk import Walk
from servecheck.conformance.dspk.entries import Row, entry, row_data
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.messages import APPLIED

MOST_ROWS = 128
WALKS, WALKS_IF_NOISY, WALKS_IF_EXACT = 42, 30, 9
"""The random histories in each of three cases.

A worker whose repeats differ needs more requests for each, so it gets fewer. One that does not round at all gets the
fewest, since comparing routes then finds every kind of fault.
"""


@rule(DEAD_DATA)
@each("history", DEAD_DATA_HISTORIES)
def test_dead_data_has_no_effect(session: Session, history: History) -> None:
    for mask in histories.masks(session):
        PairedRuns(session, history, mask).require_no_effect(datasets=1 if noise_of(session).is_hash else 2)


def _require_rows(session: Session, history: History, mask: int, ages: Callable[[int], list[int]]) -> None:
    """Check some rows of the history's last window. `ages` takes its size and picks them; the newest has age 0."""
    require_a_drafter_that_reads_rows(session)
    runs = PairedRuns(session, history, mask)
    held = runs.first.window_of(key := runs.first.last_key())[::-1]
    if lost := [probe for age in ages(len(held)) for probe in require_rows(runs, {key[1]: held[age]})]:
        undecided(f"in a window of {len(held)} rows, the effect of {lost[0]} is lost in the worker's rounding")


def _both_ends(rows: int) -> list[int]:
    return [age for age in range(rows) if age < 2 or age >= rows - 2]


@rule(LIVE_DATA)
def test_every_row_of_a_full_window_counts(session: Session) -> None:
    def ages(rows: int) -> list[int]:
        return [0, *sorted(session.random.sample(range(1, rows - 1), min(rows, MOST_ROWS) - 2)), rows - 1]

    _require_rows(session, histories.in_one_piece(session.window), 0, ages)


@rule(LIVE_DATA)
@each("history", LIVE_DATA_HISTORIES)
def test_live_rows_count(session: Session, history: History) -> None:
    for mask in reversed(histories.masks(session)):
        _require_rows(session, history, mask, _both_ends)


@rule(ANY_ROUTE)
@each("history", ROUTES)
def test_route_does_not_matter(session: Session, history: History) -> None:
    for mask in histories.masks(session):
        require_any_route(session, history, mask, sign_runs=SIGN_RUNS[: 2 - mask])


def _with_n_out(session: Session, n_outs: list[int]) -> None:
    """Send one STEP with an entry for each n_out, and compare each draft with the full-length one of its window."""

    def history(s: HistoryRun) -> None:
        s.step(*(s.entry(1, slot=slot, n_out=n_out) for slot, n_out in enumerate(n_outs)))

    first = histories.run_history(session, history, 0)
    require(len(first.drafts) == len(n_outs), "a draft for each entry", "an entry that was refused")
    require_any_route(session, history, first=first)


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
        # The comparison below raises the slots' generations, so start each round in a new session.
        session.restart()
        assert session.step(entry(n_out=n_out)).entries[0].status in APPLIED
        _with_n_out(session, [n_out])


@rule("dspk.draft.partial-window")
def test_partial_window_is_drafted(session: Session) -> None:
    def always_blank(first_pos: int) -> bool:
        drafts = (
            histories.run_history(session, histories.in_one_piece(2, first_pos), number).last_draft()
            for number in range(4)
        )
        return not any(any(values) for draft in drafts for values in draft.values)

    if always_blank(0):
        undecided("the drafter gives only zeros, even for a complete window")
    require(not always_blank(BASE), "a draft", "only zeros", field="entries[0].draft_ids")


def _skip_if_rows_are_ignored(session: Session) -> None:
    if not reads_rows(session):
        session.case.rests_on(LIVE_DATA)
        undecided("no row moves a draft by more than the worker's own noise")


def _require_effect(session: Session, change: DataChange, what: str) -> None:
    runs = PairedRuns(session, histories.in_one_piece(2, 0))
    shows = any(not runs.unaffected(change, runs.first.drafts, start) for start in (0, QUICK_LOOK, 2 * QUICK_LOOK))
    noise = runs.noise.near(runs.first.last_draft())
    require(shows, f"{what} to affect the draft", f"no effect beyond the noise. With this worker {noise}")


@rule("dspk.draft.whole-input")
def test_each_tap_counts(session: Session) -> None:
    _skip_if_rows_are_ignored(session)
    size, taps = session.terms.limits.row_bytes, session.facts.hello.n_taps

    def with_other_tap(tap: int, row: int) -> Row:
        old, new = row_data(row, size), row_data(histories.other_row(row), size)
        start, end = tap * size // taps, (tap + 1) * size // taps
        return b"".join((old[:start], new[start:end], old[end:]))

    for tap in range(taps):
        _require_effect(session, DataChange(EVERY_ROW, partial(with_other_tap, tap)), f"tap {tap}")


@rule("dspk.draft.whole-input")
def test_anchor_token_counts(session: Session) -> None:
    _skip_if_rows_are_ignored(session)
    _require_effect(session, DataChange(anchors=(0,)), "the anchor token")


def _row_at_risk(run: HistoryRun, key: DraftKey, kind: int, path: random.Random) -> int:
    """Pick a row that a bug is likely to lose, by `kind`.

    0 is the oldest, 1 the newest, 2 one at either end of an entry, and 3 one in the first or last cell of a ring.
    """
    held, end = run.window_of(key), run.drafts[key].entry.anchor_pos
    at_the_wrap = [row for at, row in enumerate(held, end - len(held)) if (at + 1) % run.window < 2]
    return path.choice((held[:1], held[-1:], sorted(run.edges.intersection(held)), at_the_wrap)[kind] or held)


def _require_every_slot_in_every_range(session: Session, reads: bool) -> None:
    mask = histories.masks(session)[-1]
    for history in every_slot_in_every_range(session):
        runs = PairedRuns(session, history, mask)
        windows = {key[1]: runs.first.window_of(key) for key in runs.first.drafts}
        for index in range(ROWS) if reads else ():  # a window is shorter than ROWS if the worker has dropped rows
            require_rows(runs, {slot: rows[index % len(rows)] for slot, rows in windows.items()})
        require_any_route(session, history, mask, first=runs.first, rule=ANY_ROUTE)


@rule(DEAD_DATA, LIVE_DATA, ANY_ROUTE)
@each("full_windows", {"short-windows": 0.0, "all-sizes": 0.5, "full-windows": 1.0})
def test_random_histories(session: Session, full_windows: float, servecheck_settings: Settings) -> None:
    """Short random histories at any position and batch size, checked against the three rules on a draft's content.

    The case with short windows first tries each slot at positions from 2^k to 2^(k+1), for every k.
    """
    noise, path, reads = noise_of(session), session.case.random(), reads_rows(session)
    if not full_windows:
        _require_every_slot_in_every_range(session, reads)
    walks = WALKS_IF_EXACT if (exact := noise.is_exact) else WALKS if noise.repeats_exactly else WALKS_IF_NOISY
    for number in range(walks * servecheck_settings.effort):
        walk = Walk(1 + number % 3, full_windows, number, anywhere=True, used_rings=not exact and number % 4 > 0)
        runs = PairedRuns(session, walk, histories.masks(session)[-1])
        slots = sorted({slot for _, slot in runs.first.drafts})
        if not exact:
            runs.require_no_effect(path.sample(slots, len(slots) - (number % 2 and len(slots) > 1)))
        for kind in ([number % 2] if exact else range(4)) if reads else ():
            keys = {key[1]: key for key in path.sample(sorted(runs.first.drafts), len(runs.first.drafts))}
            require_rows(runs, {slot: _row_at_risk(runs.first, key, kind, path) for slot, key in keys.items()})
        sign_runs = SIGN_RUNS[1:] if number % 4 == 3 else SIGN_RUNS[:1]
        require_any_route(
            session, walk, histories.masks(session)[-1], first=runs.first, rule=ANY_ROUTE, sign_runs=sign_runs
        )


@rule(DEAD_DATA, LIVE_DATA, ANY_ROUTE)
def test_long_decode_beside_idle_slots(session: Session) -> None:
    runs = PairedRuns(session, long_decode, mask := histories.masks(session)[-1])
    if not runs.noise.is_exact:
        first = {key[1]: key for key in sorted(runs.first.drafts, reverse=True)}
        runs.require_no_effect(first)
        if reads_rows(session):
            require_rows(runs, {slot: runs.first.window_of(key)[-1] for slot, key in first.items()})
    require_any_route(session, long_decode, mask, first=runs.first, rule=ANY_ROUTE, sign_runs=SIGN_RUNS)


@rule(ANY_ROUTE)
@each("walk", {"short-windows": Walk(120, full_windows=0), "full-windows": Walk(12, full_windows=1)})
def test_drafts_along_a_random_walk(session: Session, walk: Walk, servecheck_settings: Settings) -> None:
    require_any_route(
        session, replace(walk, steps=walk.steps * servecheck_settings.effort), histories.masks(session)[-1]
    )
