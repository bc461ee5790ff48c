"""Whole STEP frames: which ones a worker must accept, which it must refuse, and that a refused one is not applied."""

from typing import Any

from servecheck.conformance.cases import Violation, each, each_with_rule, not_applicable, rule
from servecheck.conformance.dspk.entries import FILLED, U32_MAX, entry
from servecheck.conformance.dspk.scenarios.malformed import MALFORMED_STEPS, MakeBody, over_capacity, with_metas
from servecheck.conformance.dspk.scenarios.offsets import require_rows_read_at_the_offset
from servecheck.conformance.dspk.session import Session
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryStatus, FrameStatus, Op


@rule("dspk.step.accept")
def test_every_batch_size_and_order(session: Session) -> None:
    for size in sorted({*range(1, min(session.batch, 8)), session.batch}):
        slots = session.random.sample(range(session.slots), size)
        for order in (sorted(slots), sorted(slots, reverse=True), slots):
            reply = session.step(*(entry(slot=slot) for slot in order))
            assert [result.status for result in reply.entries] == [EntryStatus.OK] * size


@rule("dspk.step.accept")
def test_last_slot(session: Session) -> None:
    assert session.step(entry(slot=session.slots - 1)).entries[0].status == EntryStatus.OK


@rule("dspk.step.accept")
def test_full_batch(session: Session) -> None:
    counts = [min(session.window, max(0, session.step_rows - slot * session.window)) for slot in range(session.batch)]
    reply = session.step(*(entry(slot=slot, rows=count) for slot, count in enumerate(counts) if count))
    assert [result.window_rows for result in reply.entries] == [count for count in counts if count]


@rule("dspk.step.accept")
def test_ends_of_the_vocabulary(session: Session) -> None:
    for token in (0, session.terms.vocab_size - 1, session.facts.hello.noise_token_id % session.terms.vocab_size):
        assert session.step(entry(anchor_token=token)).entries[0].status == EntryStatus.OK


@rule("dspk.step.larger-offset")
@each("extra", {"64": ROWS_ALIGNMENT, "4096": 4096, "above-16-bits": 1 << 16})
@each("rows", {"rows": 1, "no-rows": 0})
def test_larger_offset(session: Session, extra: int, rows: int) -> None:
    session.fill()
    assert session.step(entry(first_pos=FILLED, rows=rows), extra_padding=extra).entries[0].window_rows == FILLED + rows
    if rows:
        require_rows_read_at_the_offset(session, extra)


@rule("dspk.step.capacity")
def test_one_row_too_many(session: Session) -> None:
    assert session.send(over_capacity(session)).status == FrameStatus.CAPACITY


@rule("dspk.step.capacity")
def test_one_entry_too_many(session: Session) -> None:
    """Such a STEP must also repeat a slot or name one out of range, so MALFORMED applies too."""
    step = session.build(*(entry(slot=slot % 256, rows=0) for slot in range(session.slots + 1)))
    assert session.send(step).status in (FrameStatus.CAPACITY, FrameStatus.MALFORMED)


@rule("dspk.step.capacity")
@each("header", {"entries": {"n_req": 0xFFFF}, "entries-above-8-bits": {"n_req": 0x101}, "rows": {"n_rows": U32_MAX}})
def test_count_far_above_the_limit(session: Session, header: dict[str, Any]) -> None:
    assert session.send(session.build(entry(), **header)).status in (FrameStatus.CAPACITY, FrameStatus.MALFORMED)


@each_with_rule("make", MALFORMED_STEPS)
def test_malformed_step(session: Session, make: MakeBody) -> None:
    assert session.request(Op.STEP, make(session)).status == FrameStatus.MALFORMED


@rule("dspk.step.refusal-applies-nothing")
@each("make", {name: make for name, (_, make) in MALFORMED_STEPS.items()})
def test_malformed_step_applies_nothing(session: Session, make: MakeBody) -> None:
    session.fill()
    try:
        status = session.request(Op.STEP, make(session)).status
    except Violation:
        session.judge_decides = True  # no refusal came, so this failure is not about what a refusal applies
        raise
    if status == FrameStatus.OK:
        not_applicable("the worker did not refuse this STEP")
    assert session.window_rows() == FILLED


@rule("dspk.step.refusal-applies-nothing")
def test_step_over_capacity_applies_nothing(session: Session) -> None:
    session.fill()
    if session.send(over_capacity(session)).status == FrameStatus.OK:
        not_applicable("the worker did not refuse this STEP")
    assert session.window_rows() == FILLED


@rule("dspk.step.sampled-in-greedy")
def test_sampled_step_in_a_greedy_session(session: Session) -> None:
    if session.sampled:
        not_applicable("the worker is in sampled mode")
    assert session.send(with_metas(session, session.build(entry()), sampled=True)).status == FrameStatus.MALFORMED
