"""PP3Q's three parts: the trailer, dyadic-24 proposals, and the keyed draw."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from servecheck.conformance.codec import generated
from servecheck.conformance.codec.generated import reply_defects
from servecheck.reference import pp3q
from servecheck.reference.dspk import adapter
from servecheck.reference.pp3q import CodecError
from servecheck.reference.pp3q.draw import philox4x32
from servecheck.spec.pp3q.layouts import MASS, SUPPORT
from servecheck.vectors.dspk.forms import changed
from servecheck.vectors.pp3q.proposals import proposal
from servecheck.vectors.pp3q.sampled import MIXED, ONE
from servecheck.vectors.store import load
from tests.codec.test_layouts import generators
from tests.codec.test_vectors import each

pytestmark = pytest.mark.filterwarnings("error")


@given(rng=generators, sampled=st.booleans())
def test_each_generated_defect_breaks_the_rule_that_it_names(rng, sampled):
    valid = generated.exchange(rng, sampled=sampled)
    for defect in reply_defects(rng, valid):
        with pytest.raises(CodecError) as caught:
            adapter.validate_reply(defect.applied_to(valid).reply_question())
        assert caught.value.rule == defect.rule


def test_a_fault_names_its_entry_and_position():
    with pytest.raises(CodecError) as caught:
        adapter.validate_reply(MIXED.but({"trailer.q.2.4.3": 0}).reply_question())
    assert str(caught.value) == "entries[2].q: expected to add up to 16777216 tickets, got 16777215 at position 4"


def test_nothing_is_sampled_past_an_n_out_that_a_worker_took():
    short = replace(ONE, step=changed(ONE.step, {"entries.0.n_out": 3})).but({"draft_ids.0.3": 0, "confidence.0.3": 0})
    assert adapter.validate_reply(short.reply_question())
    assert adapter.validate_reply(short.but({"trailer.q.0.3": [0] * SUPPORT}).reply_question())
    with pytest.raises(CodecError, match="at position 2"):
        adapter.validate_reply(short.but({"draft_ids.0.2": 1}).reply_question())


@pytest.mark.parametrize("depth", [3, 6])
def test_a_depth_other_than_4_or_5_is_refused(depth):
    shape = 1, depth, SUPPORT
    trailer = pp3q.Trailer(np.zeros(1, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    with pytest.raises(CodecError, match="depth"):
        pp3q.validate_trailer(trailer, np.zeros((1, depth), np.int32), [False], 100)


@pytest.mark.parametrize(
    "shapes", [(2, (1, 4, 32), (1, 4, 32)), (1, (1, 4, 31), (1, 4, 31)), (1, (1, 4, 32), (1, 5, 32)), (1, 32, 32)]
)
def test_a_trailer_of_the_wrong_shape_is_not_built(shapes):
    with pytest.raises(CodecError):
        pp3q.append_trailer(b"", pp3q.Trailer(*map(np.zeros, shapes)))


def tickets_by_id(logits, ids=None):
    ids, q = pp3q.dyadic24(logits, ids)
    return list(zip(ids.tolist(), (q * MASS).tolist(), strict=True))


@each(load("pp3q", "proposals"))
def test_proposal_vectors(vector):
    logits = [-math.inf if logit is None else logit for logit in vector.input["logits"]]
    assert tickets_by_id(logits) == list(zip(vector.expect["ids"], vector.expect["tickets"], strict=True))


def test_proposals_worked_by_hand():
    assert tickets_by_id([2, -999, 2, 2] + [-999] * 28)[:4] == [(0, 5592406), (1, 0), (2, 5592405), (3, 5592405)]
    assert tickets_by_id([0, 0.7] + [-999] * 30)[0][1] == pytest.approx(MASS / (1 + math.e), abs=1)


@given(st.lists(st.floats(-30, 30, width=32) | st.sampled_from([0.0, 1.0]), min_size=SUPPORT, max_size=80), generators)
@example([28.0, 28.0] + [0.0] * 30, random.Random(0))
def test_a_proposal_equals_decimal_arithmetic_in_any_order_of_ids(logits, rng):
    expected, order = list(proposal(logits).items()), rng.sample(range(len(logits)), len(logits))
    assert tickets_by_id(logits) == expected
    assert tickets_by_id([logits[token] for token in order], order) == expected


def test_logits_at_the_ends_of_f32():
    assert tickets_by_id([3e38] + [-3e38] * 31)[:2] == [(0, MASS), (1, 0)]


@pytest.mark.parametrize(
    "logits", [[0] * 31, [[0] * 32], [math.nan] + [0] * 40, [math.inf] + [0] * 40, [-math.inf] * 32]
)
def test_logits_without_a_distribution_are_refused(logits):
    with pytest.raises(CodecError, match="logits"):
        pp3q.dyadic24(logits)


@each(load("pp3q", "philox"))
def test_philox_known_answers(vector):
    low, high = vector.input["key"]
    assert list(philox4x32(high << 32 | low, tuple(vector.input["counter"]))) == vector.expect["words"]


def test_the_worked_key():
    assert pp3q.draw_key(1, 0, 1, 42) == 0x761B43677163D404


def test_the_counter_is_step_id_then_the_tagged_position():
    ticket = pp3q.draw_ticket(0x299F31D0A4093822, 0x85A308D3243F6A88, (0x03707344 ^ 0x50503301) << 32 | 0x13198A2E)
    assert ticket == 0x6CFE09  # the low 24 bits of the published answer for the digits of pi


@each(load("pp3q", "draws"))
def test_draw_vectors(vector):
    session, slot, generation, seed, step_id, anchor_pos = map(int, vector.input.values())
    key = pp3q.draw_key(session, slot, generation, seed)
    assert str(key) == vector.expect["key"]
    assert [pp3q.draw_ticket(key, step_id, anchor_pos + j) for j in range(5)] == vector.expect["tickets"]


def test_a_key_field_that_does_not_fit_is_refused():
    with pytest.raises(CodecError, match="seed"):
        pp3q.draw_key(1, 0, 1, 1 << 63)


@each(load("pp3q", "picks"))
def test_pick_vectors(vector):
    q = np.array(vector.input["tickets"], np.float32) / MASS
    assert pp3q.pick(q, vector.input["ticket"]) == vector.expect["index"]
