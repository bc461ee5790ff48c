"""The fast paths equal the `construct` layouts, on valid and on damaged input."""

import contextlib
import random
import tracemalloc

import construct
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servecheck.conformance.codec import generated
from servecheck.conformance.codec.judge import differences
from servecheck.reference import dspk, pp3q
from servecheck.reference.dspk import CodecError, adapter, codec, transport
from servecheck.reference.pp3q import draw, trailer
from servecheck.reference.wire import Packer
from servecheck.spec.dspk import layouts
from servecheck.spec.layout import fields
from servecheck.vectors.dspk import forms, samples
from servecheck.vectors.pp3q.sampled import MIXED

PACKERS = [
    value
    for module in (codec, transport, trailer, draw)
    for value in vars(module).values()
    if isinstance(value, Packer)
]
each_packer = pytest.mark.parametrize("packer", dict.fromkeys(PACKERS), ids=lambda packer: packer.record.__name__)
each_message = pytest.mark.parametrize("message", forms.MESSAGES)
generators = st.integers(0).map(random.Random)
DECODERS = [getattr(dspk, name) for name in dspk.__all__ if name.startswith("decode_")]


@each_packer
def test_a_record_has_the_fields_of_its_layout(packer):
    assert packer.record._fields == tuple(member.name for member in packer.layout.subcons)
    assert packer.size == packer.layout.sizeof()


@each_packer
@given(rng=generators)
def test_a_packer_reads_and_writes_as_its_layout_does(packer, rng):
    constants = {field.name: field.constant for field in fields(packer.layout) if field.constant is not None}
    data = forms.patched(rng.randbytes(packer.size), packer.layout, **constants)
    record, parsed = packer.unpack(b"abc" + data, 3), packer.layout.parse(data)
    assert [list(value) if isinstance(value, tuple) else value for value in record] == [
        parsed[name] for name in record._fields
    ]
    assert packer.pack(record) == data


@each_packer
def test_a_value_that_does_not_fit_is_refused_by_name(packer):
    blank = packer.unpack(bytes(packer.size))
    for field in fields(packer.layout):
        if field.code == "s":
            misfits = [bytes(field.length + 1), "text", None]
        else:
            lowest, highest = forms.integer_range(field)
            misfits = [lowest - 1, highest + 1, 0.5, None, (1, 2)]
        for misfit in misfits:
            with pytest.raises(CodecError) as caught:
                packer.pack(blank._replace(**{field.name: misfit}))
            assert caught.value.field == field.name


@each_message
@given(rng=generators)
def test_a_valid_message_is_read_and_written_as_the_layouts_do(message, rng):
    sample = generated.sample(rng, message)
    question = sample.question()
    assert list(differences(sample.form, adapter.decode(question))) == []
    written = bytes.fromhex(adapter.encode({"message": message, "fields": sample.form}))
    assert forms.parse(message, written) == sample.form
    assert written.hex() == question["hex"] or message == "stats"


@each_message
@given(rng=generators)
def test_damage_is_taken_or_refused_as_the_layouts_do(message, rng):
    sample = generated.sample(rng, message)
    whole = forms.build(message, sample.form)
    for attempt in range(4):
        data = generated.damaged(rng, whole)
        if message == "sampled_step_reply" and attempt:
            data = forms.resealed(data)
        if (form := forms.parse(message, data, sample.limits)) is None:
            with pytest.raises(CodecError):
                adapter.decode(sample.question(data))
        else:
            assert list(differences(form, adapter.decode(sample.question(data)))) == []


@given(st.binary(max_size=300) | st.lists(st.sampled_from([0, 0, 0, 0, 1, 2, 64, 255]), min_size=32).map(bytes))
def test_any_bytes_raise_only_the_codec_error(data):
    for decode in (*DECODERS, lambda body: pp3q.decode_trailer(body, 0, 1, 4)):
        for buffer in (data, bytearray(data), memoryview(data)):
            with contextlib.suppress(CodecError):
                decode(buffer)


@pytest.mark.filterwarnings("error")
@given(rng=generators, sampled=st.booleans())
def test_validating_any_reply_raises_only_the_codec_error(rng, sampled):
    exchange = generated.exchange(rng, sampled=sampled)
    question, whole = exchange.reply_question(), exchange.body
    assert adapter.validate_reply(question)
    for _ in range(10):
        data = generated.damaged(rng, whole)
        with contextlib.suppress(CodecError):
            adapter.validate_reply(question | {"hex": (forms.resealed(data) if sampled else data).hex()})


@pytest.mark.parametrize("body", [b"[" * 100_000, b'{"a": 1' + b"0" * 100_000 + b"x}"])
def test_outsize_stats_raise_the_codec_error(body):
    with pytest.raises(CodecError):
        dspk.decode_stats(body)


def test_rows_are_never_copied():
    rows = np.zeros((512, 15360), np.uint16)
    entries = [dspk.Entry(slot=slot, n_rows=128, anchor_pos=128) for slot in range(4)]
    frame = bytearray(dspk.encode_frame(2, 1, 1, dspk.encode_step(dspk.make_step(1, entries, rows, 30720))))
    tracemalloc.start()
    try:
        sent = dspk.frame_parts(2, 1, 1, *dspk.step_parts(dspk.make_step(1, entries, rows, 30720)))
        received = dspk.decode_step(dspk.decode_frame(frame)[1], dspk.Limits(30720, 4, 512)).rows_by_entry()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 50
    rows[-1, -1], frame[-1] = 0xABAB, 0xCD
    assert (sent[-1][-1], received[3][127][-1]) == (0xAB, 0xCD)


@pytest.mark.parametrize("wrap", [lambda body: body, memoryview])
def test_a_reply_is_a_view_that_keeps_its_buffer_in_place(wrap):
    for part in (lambda reply: reply.draft_ids, lambda reply: reply.trailer.q):
        body = bytearray(MIXED.body)
        array = part(dspk.decode_step_reply(wrap(body)))
        with pytest.raises(BufferError):
            body.clear()
        body[:] = bytes(len(body))
        assert not array.any()


@pytest.mark.parametrize("tokens", [[[1 << 31]], np.array([[1 << 32]]), [[0.5]], [[1], [1, 2]], [["x"]], None])
def test_tokens_that_do_not_fit_are_refused(tokens):
    reply = dspk.decode_step_reply(forms.build("step_reply", samples.STEP_REPLY))
    with pytest.raises(CodecError, match="draft_ids"):
        dspk.encode_step_reply(reply._replace(draft_ids=tokens))


@pytest.mark.parametrize("value", [float("nan"), b"bytes"])
def test_stats_that_are_not_json_are_refused(value):
    with pytest.raises(CodecError):
        dspk.encode_stats({"a": value})


def test_the_short_ways_to_a_frame_and_a_reset_write_what_the_layouts_do():
    form = {"op": 2, "seq": "3", "session": 4, "status": 5, "body": "6162"}
    assert dspk.encode_frame(2, 3, 4, b"a", b"b", status=5) == forms.build(
        "frame", forms.completed(codec.HEADER.layout, form)
    )
    reset = forms.build("reset", forms.completed(codec.RESET.layout, {"slot_mask": 0x01020305}))
    assert (dspk.encode_reset(0x01020305), dspk.decode_reset(reset)) == (reset, 0x01020305)


@pytest.mark.parametrize(("op", "shown"), [("STEP", "STEP"), (layouts.Op.STEP, "STEP"), (2, "STEP"), (99, "99")])
def test_a_frame_builds_without_its_length_and_parses_to_names(op, shown):
    data = layouts.FRAME.build({"header": {"op": op, "seq": 3, "session": 4, "status": "CAPACITY"}, "body": b"ab"})
    parsed = layouts.FRAME.parse(data)
    assert data == dspk.encode_frame(parsed.header.op, 3, 4, b"ab", status=7)
    assert f"op = {shown}\n" in str(parsed)
    assert (parsed.header.op.name, f"{parsed.header.status}") == (shown, "CAPACITY")
    assert layouts.FRAME.parse(layouts.FRAME.build({**parsed, "body": b"abc"})).header.body_len == 3


def test_flags_parse_to_names_and_keep_their_undefined_bits():
    data = codec.ENTRY.pack(dspk.Entry(req_flags=0x83))
    parsed = layouts.STEP_ENTRY.parse(data)
    assert (str(parsed.req_flags), parsed.req_flags) == ("NEW_GEN|NEED_DRAFT|0x80", 0x83)
    assert layouts.STEP_ENTRY.build(parsed) == data
    assert layouts.STEP_ENTRY.build({**parsed, "req_flags": "RESYNC|NEW_GEN"})[1] == 5


def test_a_flag_that_is_given_by_name_selects_its_section():
    step = layouts.STEP_REQUEST.parse(forms.build("sampled_step", MIXED.step))
    named = {**step, "header": {"step_id": step.header.step_id, "step_flags": "SAMPLED", "row_bytes": 6}}
    assert layouts.STEP_REQUEST.build(named) == forms.build("sampled_step", MIXED.step)


@pytest.mark.parametrize("op", ["STPE", "HELLO|STEP", 1 << 16])
def test_an_op_that_cannot_be_built_is_refused(op):
    with pytest.raises(construct.ConstructError):
        layouts.FRAME.build({"header": {"op": op, "seq": 1, "session": 1}})
