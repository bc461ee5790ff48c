"""Encoding: exactly the bytes of the layouts."""

import pytest

from servecheck.conformance.cases import Case, rule
from servecheck.conformance.codec import generated
from servecheck.conformance.codec.golden import about, each
from servecheck.conformance.codec.judge import CodecChecker
from servecheck.vectors.dspk.forms import MESSAGES
from servecheck.vectors.dspk.outcomes import ENCODE
from servecheck.vectors.store import Vector


@each("messages", lambda vector: ENCODE in vector.rules, ENCODE)
def test_encode(codec: CodecChecker, vector: Vector) -> None:
    codec.encodes(vector.input["message"], vector.expect["fields"], about(vector))


@rule(ENCODE)
@pytest.mark.parametrize("message", MESSAGES)
def test_encode_generated(codec: CodecChecker, servecheck_case: Case, codec_rounds: range, message: str) -> None:
    rng = servecheck_case.random()
    for number in codec_rounds:
        codec.encodes(message, generated.sample(rng, message).form, f"generated message {number}")


@rule(ENCODE)
@pytest.mark.parametrize("message", ["step", "step_reply"])
def test_encode_every_slot(codec: CodecChecker, message: str) -> None:
    codec.encodes(message, generated.every_slot(message).form, "256 entries")


@rule(ENCODE)
def test_encode_full_batch(codec: CodecChecker, servecheck_case: Case) -> None:
    codec.needs("encode", "step")
    codec.encodes("step", generated.full_batch(servecheck_case.random()).form, "a STEP of 15.7 MB")
