"""Decoding: the right values of a well-formed message, and a clean refusal of any other."""

import pytest

from servecheck.conformance.cases import Case, rule
from servecheck.conformance.codec import generated
from servecheck.conformance.codec.golden import about, each, expecting
from servecheck.conformance.codec.judge import CodecChecker
from servecheck.reference.dspk.adapter import decode
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT
from servecheck.vectors.dspk.forms import MESSAGES, Form, build, padding_offset, parse, resealed
from servecheck.vectors.dspk.outcomes import CLEAN_ERROR, DECODE
from servecheck.vectors.store import Vector


def _invalid(question: Form) -> Form:
    """The expected result for a malformed message. The reference codec is run only to name the rule and field."""
    try:
        decode(question)
    except CodecError as error:
        return {"result": "invalid", "rule": error.rule, "field": error.field}
    return {"result": "invalid"}


def _valid(sample: generated.GeneratedMessage) -> Form:
    return {"result": "valid", "fields": sample.form}


@each("messages", expecting("valid"), DECODE)
def test_decode(codec: CodecChecker, vector: Vector) -> None:
    codec.decodes(vector.input, vector.expect, about(vector))


@each("messages", expecting("invalid"), CLEAN_ERROR)
def test_refuse(codec: CodecChecker, vector: Vector) -> None:
    codec.decodes(vector.input, vector.expect, about(vector))


@each("messages", expecting("either"), CLEAN_ERROR)
def test_decode_or_refuse(codec: CodecChecker, vector: Vector) -> None:
    codec.decodes(vector.input, vector.expect, about(vector))


@rule(DECODE)
@pytest.mark.parametrize("message", MESSAGES)
def test_decode_generated(codec: CodecChecker, servecheck_case: Case, codec_rounds: range, message: str) -> None:
    rng = servecheck_case.random()
    for number in codec_rounds:
        sample, offset = generated.sample(rng, message), None
        if message.endswith("step"):
            end = padding_offset(sample.form)
            offset = end + -end % ROWS_ALIGNMENT + ROWS_ALIGNMENT * rng.choice([0, 0, 1, 9])
        data = build(message, sample.form, rows_offset=offset)
        codec.decodes(sample.question(data), _valid(sample), f"generated message {number}")


@rule(DECODE)
@pytest.mark.parametrize("message", ["step", "step_reply"])
def test_decode_every_slot(codec: CodecChecker, message: str) -> None:
    sample = generated.every_slot(message)
    codec.decodes(sample.question(), _valid(sample), "256 entries")


@rule(DECODE)
def test_decode_full_batch(codec: CodecChecker, servecheck_case: Case) -> None:
    codec.needs("decode", "step")
    sample = generated.full_batch(servecheck_case.random())
    codec.decodes(sample.question(), _valid(sample), "a STEP of 15.7 MB")


@rule(CLEAN_ERROR)
@pytest.mark.parametrize("message", MESSAGES)
def test_refuse_truncated(codec: CodecChecker, servecheck_case: Case, codec_rounds: range, message: str) -> None:
    rng = servecheck_case.random()
    sample = generated.sample(rng, message)
    data = build(message, sample.form)
    for length in sorted({*range(min(len(data), 200)), *(rng.randrange(len(data)) for _ in codec_rounds)}):
        question = sample.question(data[:length])
        codec.decodes(question, _invalid(question), f"the first {length} of {len(data)} bytes")


@rule(CLEAN_ERROR)
@pytest.mark.parametrize("message", MESSAGES)
def test_damaged(codec: CodecChecker, servecheck_case: Case, codec_rounds: range, message: str) -> None:
    rng = servecheck_case.random()
    for number in codec_rounds:
        sample = generated.sample(rng, message)
        whole = build(message, sample.form)
        for attempt in range(2):
            data = generated.damaged(rng, whole)
            if message == "sampled_step_reply" and attempt:
                data = resealed(data)  # with a wrong CRC, the decoder would never reach its other checks
            form = parse(message, data, sample.limits)
            if form and not _is_of_kind(form, message):
                continue
            if form and message == "stats":
                form = {}  # compare no values: JSON parsers differ on repeated keys and on huge numbers
            question = sample.question(data)
            expect = _invalid(question) if form is None else {"result": "either", "fields": form}
            codec.decodes(question, expect, f"damaged message {number}")


def _is_of_kind(form: Form, message: str) -> bool:
    """Damage to a flag can turn a greedy message into a sampled one, which the adapter may not have declared."""
    return bool(form.get("metas") or form.get("trailer")) == message.startswith("sampled")


@rule(CLEAN_ERROR)
def test_refuse_endless_nesting(codec: CodecChecker) -> None:
    question = {"message": "stats", "hex": (b'{"a":' + b"[" * 60_000).hex()}
    codec.decodes(question, _invalid(question), "arrays that are opened 60,000 deep and never closed")
