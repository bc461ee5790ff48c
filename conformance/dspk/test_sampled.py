"""Sampled mode (PP3Q). The judge checks every trailer and every draw; these cases provoke enough of each kind."""

from collections.abc import Callable
from typing import Any

import numpy as np

from servecheck.conformance.cases import each, not_applicable, require, rule, undecided
from servecheck.conformance.dspk.drafts.history import History, HistoryRun
from servecheck.conformance.dspk.drafts.paired_runs import PairedRuns
from servecheck.conformance.dspk.entries import FILLED, GENERATION, I64_MAX, I64_MIN, U32_MAX, U64_MAX, Row, entry
from servecheck.conformance.dspk.judge.draws import ENOUGH_BITS, FOLLOWS_Q, INDEPENDENT
from servecheck.conformance.dspk.scenarios.malformed import with_metas
from servecheck.conformance.dspk.scenarios.mixed import send_mixed_batches
from servecheck.conformance.dspk.scenarios.sampling import draw
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.codec import encode_step
from servecheck.reference.dspk.messages import Step, StepReply
from servecheck.reference.pp3q import draw_key, draw_ticket
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, Capability, FrameStatus, Op
from servecheck.spec.pp3q.layouts import DEPTHS, MASS

DRAWS = 6000
SUSPICIOUS = 2.0
"""If the evidence of a bias (a log e-value) is above this after DRAWS draws, make up to MORE_DRAWS times as many."""
MORE_DRAWS = 4
EDGE_KEY = draw_key(session=1, slot=0, generation=1, seed=42)
SEARCH_CHUNK = 1 << 14


@rule("pp3q.mode.hello")
def test_sampled_worker_says_so(sampled_session: Session) -> None:
    assert sampled_session.terms.capabilities & Capability.TOP32 == Capability.TOP32
    assert sampled_session.num_spec in DEPTHS


@rule("pp3q.mode.meta-mask")
@each("mask", {"2": 2, "3": 3, "256": 256, "top": U32_MAX})
@each("draft", {"drafted": True, "undrafted": False})
def test_meta_mask_out_of_range(sampled_session: Session, mask: int, draft: bool) -> None:
    session = sampled_session
    session.fill()
    bad = entry(slot=session.batch - 1, generation=GENERATION + 1, mask=mask, draft=draft)
    batch = [entry(generation=GENERATION + 1, new_gen=True), bad] if session.batch > 1 else [bad]
    assert session.send(session.build(*batch)).status == FrameStatus.MALFORMED
    assert session.window_rows() == FILLED


@rule("dspk.step.offset")
def test_offset_inside_the_metas(sampled_session: Session) -> None:
    """The row is all zeros, so the sampling metadata that it overlaps is still valid. Only the offset is wrong."""
    zeros = bytes(sampled_session.terms.limits.row_bytes)
    step = sampled_session.build(entry(rows=[zeros], seed=0), rows_offset=ROWS_ALIGNMENT)
    body = encode_step(step)[: ROWS_ALIGNMENT + len(step.rows)]
    assert sampled_session.request(Op.STEP, body).status == FrameStatus.MALFORMED


@rule("pp3q.mode.sampled-only")
@each(
    "make",
    {
        "not-sampled": lambda s: with_metas(s, s.build(entry()), sampled=False),
        "flag-missing": lambda s: s.build(entry(seed=0), step_flags=0),
        "want-margin": lambda s: s.build(entry(), margin=True),
        "n-out-low": lambda s: s.build(entry(n_out=s.num_spec - 1)),
        "n-out-high": lambda s: s.build(entry(n_out=s.num_spec + 1)),
    },
)
def test_step_that_does_not_fit_sampled_mode(sampled_session: Session, make: Callable[[Session], Step]) -> None:
    assert sampled_session.send(make(sampled_session)).status == FrameStatus.MALFORMED


@rule("dspk.frame.reserved-ignored")
def test_reserved_bits_in_a_meta(sampled_session: Session) -> None:
    step = sampled_session.build(entry(mask=1))
    step = step._replace(metas=[meta._replace(reserved=U32_MAX) for meta in step.metas])
    assert sampled_session.send(step).status == FrameStatus.OK


@rule("pp3q.trailer.present", "pp3q.trailer.header", "pp3q.trailer.crc")
@each("mask,draft", {"sampled": (1, True), "greedy": (0, True), "undrafted": (1, False)})
def test_every_reply_has_a_trailer(sampled_session: Session, mask: int, draft: bool) -> None:
    for size in sorted({1, sampled_session.batch}):
        reply = sampled_session.step(*(entry(slot=slot, mask=mask, draft=draft) for slot in range(size)))
        require(reply.trailer is not None, "a trailer", "none", field="reply_flags")


@rule("pp3q.trailer.mask", "pp3q.trailer.undrafted-mask", "pp3q.trailer.ids", "pp3q.q.unused-zero")
def test_trailers_of_mixed_batches(sampled_session: Session) -> None:
    send_mixed_batches(sampled_session, 72)


def _beside_sampled_entries(s: HistoryRun) -> None:
    s.session.needs(slots=2)
    s.session.restart(1 + s.dead_token())
    others = [s.entry(1, slot=slot, mask=1, seed=s.dead_token()) for slot in range(1, min(s.session.batch, 3))]
    s.step(*others[:1], s.entry(1, seed=s.dead_token()), *others[1:], step_id=s.dead_token())


def _after_a_sampled_entry(s: HistoryRun) -> None:
    s.session.restart(1 + s.dead_token())
    for mask in (1, 0):
        s.step(s.entry(1, 1 - mask, mask=mask, seed=s.dead_token()), step_id=s.dead_token())


@rule("dspk.draft.dead-data")
@each("history", {"beside-sampled": _beside_sampled_entries, "after-sampled": _after_a_sampled_entry})
def test_entry_with_mask_0_drafts_greedily(sampled_session: Session, history: History) -> None:
    """The two runs differ in session id, seed and step id. So a draft that was sampled by mistake differs too."""
    PairedRuns(sampled_session, history).require_no_effect(datasets=4)  # two draws may well give the same tokens


@rule("dspk.draft.dead-data")
def test_q_does_not_depend_on_the_key(sampled_session: Session) -> None:
    def history(s: HistoryRun) -> None:
        s.session.restart(1 + s.dead_token())
        s.step(s.entry(2, generation=s.dead_token(), seed=s.dead_token()), step_id=s.dead_token())

    PairedRuns(sampled_session, history, mask=1).require_no_effect(datasets=2)


@rule("pp3q.q.ascending", "pp3q.q.dyadic", "pp3q.q.sum", "pp3q.q.token")
def test_many_proposals(sampled_session: Session) -> None:
    draw(sampled_session, lambda: sampled_session.judge.draws.draws >= 1500)


@rule(FOLLOWS_Q, INDEPENDENT)
def test_tokens_are_drawn_from_q(sampled_session: Session, servecheck_settings: Settings) -> None:
    session, judge, planned = sampled_session, sampled_session.judge.draws, DRAWS * servecheck_settings.effort

    def is_settled() -> bool:
        if any(finding.rule in (FOLLOWS_Q, INDEPENDENT) for finding in session.case.findings):
            return True
        if judge.draws < planned:
            return False
        return judge.draws >= MORE_DRAWS * planned or max(judge.evidence().values())[0] < SUSPICIOUS

    draw(session, is_settled)
    for finding in judge.findings():
        session.case.note(finding)
    if judge.bits < ENOUGH_BITS:
        undecided(f"q had only {judge.bits:.0f} bits of entropy in {judge.draws} draws")


@rule("pp3q.draw.keyed")
def test_keyed_draw_at_the_limits(sampled_session: Session) -> None:
    session = sampled_session
    for session_id, generation, seed, step_id in (
        (1, 1, 42, 0),
        (U32_MAX, U32_MAX, -1, U64_MAX),
        (1 << 31, 1 << 31, I64_MIN, 1 << 32),
        (77, 0, I64_MAX, 1 << 63),
    ):
        session.restart(session_id)
        for first_pos in (0, session.terms.max_model_len - 1):
            slots = sorted({0, session.batch - 1}, reverse=True)
            batch = (entry(slot=slot, generation=generation, first_pos=first_pos, mask=1, seed=seed) for slot in slots)
            with session.setting_up():
                session.step(*batch, step_id=step_id)
    if "pp3q.draw.keyed" not in session.judge.exercised:
        undecided("no reply had a valid trailer")


def _draw_with(session: Session, step_id: int, rows: list[Row]) -> StepReply:
    """Draft at position 1 with the slot, generation and seed of EDGE_KEY. The session id must be 1."""
    with session.setting_up():
        return session.step(entry(generation=1, rows=rows, new_gen=True, mask=1, seed=42), step_id=step_id)


@rule("pp3q.q.token", "pp3q.draw.keyed")
@each("step_id", {"lowest": 10376301, "highest": 37681150})
def test_ends_of_the_tickets(sampled_session: Session, step_id: int) -> None:
    """These step ids give the random number 0 or 2^24 - 1, where an off-by-one picks a token of probability 0."""
    sampled_session.restart(1)
    for _ in range(24):
        _draw_with(sampled_session, step_id, sampled_session.any_rows(1))


@rule("pp3q.draw.keyed")
@each("offset", {"last-of-an-id": -1, "first-of-the-next": 0})
def test_ticket_between_two_ids(sampled_session: Session, offset: int) -> None:
    """Find a step id whose random number lies exactly on the border between two tokens, and draw with it.

    The borders are known from an earlier reply, since the q of the first position does not depend on the step id.
    """
    session, rows = sampled_session, sampled_session.any_rows(1)
    session.restart(1)
    trailer = _draw_with(session, 0, rows).trailer
    if trailer is None or session.case.findings:
        undecided("the worker does not use the keyed draw")
    edges = (np.cumsum(trailer.q[0, 0], dtype=np.float64) * MASS).astype(np.int64) + offset
    if np.count_nonzero(trailer.q[0, 0]) < 2:
        not_applicable("q has one id, so there is no edge")
    for start in range(0, 4 * MASS, SEARCH_CHUNK):
        step_ids: Any = np.arange(start, start + SEARCH_CHUNK, dtype=np.uint64)  # the draw works on arrays too
        if (hits := step_ids[np.isin(np.asarray(draw_ticket(EDGE_KEY, step_ids, 1), np.int64), edges)]).size:
            _draw_with(session, int(hits[0]), rows)
            return
    undecided("no ticket lies on an edge of this q")
