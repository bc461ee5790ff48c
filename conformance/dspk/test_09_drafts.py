"""Drafts as a black box: what they may depend on, and what they must. In sampled mode, q counts as a draft."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from servecheck.conformance.cases import not_applicable, require, rule, undecided
from servecheck.conformance.dspk.drafts.comparison import (
    ANY_ROUTE_RULE,
    DEAD_DATA_RULE,
    LIVE_DATA_RULE,
    RUNS,
    require_any_route,
)
from servecheck.conformance.dspk.drafts.dead_data import DEAD_DATA
from servecheck.conformance.dspk.drafts.live_rows import (
    reads_rows,
    require_a_drafter_that_reads_rows,
    require_rows,
)
from servecheck.conformance.dspk.drafts.noise import noise_of
from servecheck.conformance.dspk.drafts.routes import LIVE_DATA, ROUTES, long_decode
from servecheck.conformance.dspk.drafts.script import (
    BASE,
    EVERY_ROW,
    Change,
    History,
    Place,
    Script,
    in_one_piece,
    masks,
    other_row,
    play,
)
from servecheck.conformance.dspk.drafts.twins import Twins
from servecheck.conformance.dspk.drafts.walk import Walk
from servecheck.conformance.dspk.entries import Row, entry, row_data
from servecheck.conformance.dspk.scenarios.variants import each
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.messages import APPLIED

MOST_ROWS = 128
WALKS, WALKS_IF_NOISY, WALKS_IF_EXACT = 42, 30, 9
"""In each of three cases. Noise makes a walk dearer; without rounding, one comparison sees all that the probes do."""


@rule(DEAD_DATA_RULE)
@each("history", DEAD_DATA)
def test_dead_data_has_no_effect(session: Session, history: History) -> None:
    for mask in masks(session):
        Twins(session, history, mask).require_no_effect(windows=1 if noise_of(session).is_hash else 2)


def _require_rows(session: Session, history: History, mask: int, ages: Callable[[int], list[int]]) -> None:
    """`ages` picks rows from a window of some size, newest first."""
    require_a_drafter_that_reads_rows(session)
    twins = Twins(session, history, mask)
    held = twins.first.held(place := twins.first.last_place())[::-1]
    if lost := [probe for age in ages(len(held)) for probe in require_rows(twins, {place[1]: held[age]})]:
        undecided(f"in a window of {len(held)} rows, the effect of {lost[0]} is lost in the worker's rounding")


def _both_ends(rows: int) -> list[int]:
    return [age for age in range(rows) if age < 2 or age >= rows - 2]


@rule(LIVE_DATA_RULE)
def test_every_row_of_a_full_window_counts(session: Session) -> None:
    def ages(rows: int) -> list[int]:
        return [0, *sorted(session.random.sample(range(1, rows - 1), min(rows, MOST_ROWS) - 2)), rows - 1]

    _require_rows(session, in_one_piece(session.window), 0, ages)


@rule(LIVE_DATA_RULE)
@each("history", LIVE_DATA)
def test_live_rows_count(session: Session, history: History) -> None:
    for mask in reversed(masks(session)):
        _require_rows(session, history, mask, _both_ends)


@rule(ANY_ROUTE_RULE)
@each("history", ROUTES)
def test_route_does_not_matter(session: Session, history: History) -> None:
    for mask in masks(session):
        require_any_route(session, history, mask, runs=RUNS[: 2 - mask])


def _with_n_out(session: Session, n_outs: list[int]) -> None:
    """One STEP with an entry for each n_out, against the full draft of each window."""

    def history(s: Script) -> None:
        s.step(*(s.entry(1, slot=slot, n_out=n_out) for slot, n_out in enumerate(n_outs)))

    first = play(session, history, 0)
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
        session.restart()  # the comparison below leaves newer generations behind
        assert session.step(entry(n_out=n_out)).entries[0].status in APPLIED
        _with_n_out(session, [n_out])


@rule("dspk.draft.partial-window")
def test_partial_window_is_drafted(session: Session) -> None:
    def always_blank(first_pos: int) -> bool:
        drafts = (play(session, in_one_piece(2, first_pos), number).last_draft() for number in range(4))
        return not any(any(values) for draft in drafts for values in draft.values)

    if always_blank(0):
        undecided("the drafter gives only zeros, even for a complete window")
    require(not always_blank(BASE), "a draft", "only zeros", field="entries[0].draft_ids")


def _skip_if_rows_are_ignored(session: Session) -> None:
    if not reads_rows(session):
        session.case.rests_on(LIVE_DATA_RULE)
        undecided("no row moves a draft by more than the worker's own noise")


def _require_effect(session: Session, change: Change, what: str) -> None:
    twins = Twins(session, in_one_piece(2, 0))
    shows = any(not twins.silent(change, twins.first.drafts, start) for start in (0, 12, 24))
    noise = twins.noise.near(twins.first.last_draft())
    require(shows, f"{what} to affect the draft", f"no effect beyond a repeat's. With this worker {noise}")


@rule("dspk.draft.whole-input")
def test_each_tap_counts(session: Session) -> None:
    _skip_if_rows_are_ignored(session)
    size, taps = session.terms.limits.row_bytes, session.facts.hello.n_taps

    def with_other_tap(tap: int, row: int) -> Row:
        old, new = row_data(row, size), row_data(other_row(row), size)
        start, end = tap * size // taps, (tap + 1) * size // taps
        return b"".join((old[:start], new[start:end], old[end:]))

    for tap in range(taps):
        _require_effect(session, Change(EVERY_ROW, partial(with_other_tap, tap)), f"tap {tap}")


@rule("dspk.draft.whole-input")
def test_anchor_token_counts(session: Session) -> None:
    _skip_if_rows_are_ignored(session)
    _require_effect(session, Change(anchors=(0,)), "the anchor token")


def _likely_victim(script: Script, place: Place, kind: int, path: random.Random) -> int:
    """The oldest row, the newest, one at an end of an entry, or one in the first or last cell of a ring."""
    held, end = script.held(place), script.drafts[place].entry.anchor_pos
    at_the_wrap = [row for at, row in enumerate(held, end - len(held)) if (at + 1) % script.window < 2]
    return path.choice((held[:1], held[-1:], sorted(script.edges.intersection(held)), at_the_wrap)[kind] or held)


@rule(DEAD_DATA_RULE, LIVE_DATA_RULE, ANY_ROUTE_RULE)
@each("full_windows", {"short-windows": 0.0, "all-sizes": 0.5, "full-windows": 1.0})
def test_random_histories(session: Session, full_windows: float, servecheck_settings: Settings) -> None:
    """Short walks over all positions and batches. In each, dead data is changed, live rows are, and the route is."""
    noise, path, reads = noise_of(session), session.case.random(), reads_rows(session)
    walks = WALKS_IF_EXACT if (exact := noise.is_exact) else WALKS if noise.repeats_exactly else WALKS_IF_NOISY
    for number in range(walks * servecheck_settings.effort):
        walk = Walk(1 + number % 3, full_windows, number, anywhere=True, used_rings=not exact and number % 4 > 0)
        twins = Twins(session, walk, masks(session)[-1])
        slots = sorted({slot for _, slot in twins.first.drafts})
        if not exact:
            twins.require_no_effect(path.sample(slots, len(slots) - (number % 2 and len(slots) > 1)))
        for kind in ([number % 2] if exact else range(4)) if reads else ():
            places = {place[1]: place for place in path.sample(sorted(twins.first.drafts), len(twins.first.drafts))}
            require_rows(
                twins, {slot: _likely_victim(twins.first, place, kind, path) for slot, place in places.items()}
            )
        runs = (RUNS[number % 4 == 3],)
        require_any_route(session, walk, masks(session)[-1], first=twins.first, rule=ANY_ROUTE_RULE, runs=runs)


@rule(DEAD_DATA_RULE, LIVE_DATA_RULE, ANY_ROUTE_RULE)
def test_long_decode_beside_idle_slots(session: Session) -> None:
    twins = Twins(session, long_decode, mask := masks(session)[-1])
    if not twins.noise.is_exact:
        first = {place[1]: place for place in sorted(twins.first.drafts, reverse=True)}
        twins.require_no_effect(first)
        if reads_rows(session):
            require_rows(twins, {slot: twins.first.held(place)[-1] for slot, place in first.items()})
    require_any_route(session, long_decode, mask, first=twins.first, rule=ANY_ROUTE_RULE, runs=RUNS)


@rule(ANY_ROUTE_RULE)
@each("walk", {"short-windows": Walk(120, full_windows=0), "full-windows": Walk(12, full_windows=1)})
def test_drafts_along_a_random_walk(session: Session, walk: Walk, servecheck_settings: Settings) -> None:
    require_any_route(session, replace(walk, steps=walk.steps * servecheck_settings.effort), masks(session)[-1])
