"""Validation, of a whole STEP reply and of its trailer alone."""

from collections.abc import Callable

import pytest

from servecheck.conformance.cases import Case, rule
from servecheck.conformance.codec import generated
from servecheck.conformance.codec.generated import reply_defects, trailer_defects
from servecheck.conformance.codec.golden import about, each, expecting
from servecheck.conformance.codec.judge import CodecChecker
from servecheck.vectors.dspk.forms import Form
from servecheck.vectors.dspk.outcomes import ACCEPT_VALID, CLEAN_ERROR
from servecheck.vectors.dspk.replies import ReplySample
from servecheck.vectors.store import Vector

_DEFECTS_PER_EXCHANGE = 4
each_kind = pytest.mark.parametrize("kind", ["reply", "sampled-reply", "q"])


def _with_trailer(result: str) -> Callable[[Vector], bool]:
    return lambda vector: "trailer" in vector.input and vector.expect["result"] == result


def _is_about_margins(vector: Vector) -> bool:
    """A validator may accept these replies too. They are listed under `refuse_reply` to keep their case ids."""
    return vector.expect["result"] == "either" and "dspk.reply.sections" in vector.rules


def _validate_reply(codec: CodecChecker, given: Form, expect: Form, purpose: str) -> None:
    codec.validates("validate_reply", {key: given[key] for key in given if key != "trailer"}, expect, purpose)


def _validate_q(codec: CodecChecker, given: Form, expect: Form, purpose: str) -> None:
    question = {"message": given["message"], **given["trailer"], "hex": given["hex"]}
    codec.validates("validate_q", question, expect, purpose)


def _validate(codec: CodecChecker, kind: str, exchange: ReplySample, expect: Form, number: int) -> None:
    given = exchange.reply_question() | {"trailer": exchange.trailer_context()}
    (_validate_q if kind == "q" else _validate_reply)(codec, given, expect, f"generated exchange {number}")


@each("replies", expecting("valid"), ACCEPT_VALID)
def test_accept_reply(codec: CodecChecker, vector: Vector) -> None:
    _validate_reply(codec, vector.input, vector.expect, about(vector))


@each("replies", lambda vector: expecting("invalid")(vector) or _is_about_margins(vector), CLEAN_ERROR)
def test_refuse_reply(codec: CodecChecker, vector: Vector) -> None:
    _validate_reply(codec, vector.input, vector.expect, about(vector))


@each("replies", lambda vector: expecting("either")(vector) and not _is_about_margins(vector), CLEAN_ERROR)
def test_accept_or_refuse_reply(codec: CodecChecker, vector: Vector) -> None:
    _validate_reply(codec, vector.input, vector.expect, about(vector))


@each("replies", _with_trailer("valid"), ACCEPT_VALID)
def test_accept_q(codec: CodecChecker, vector: Vector) -> None:
    _validate_q(codec, vector.input, vector.expect, about(vector))


@each("replies", _with_trailer("invalid"), CLEAN_ERROR)
def test_refuse_q(codec: CodecChecker, vector: Vector) -> None:
    _validate_q(codec, vector.input, vector.expect, about(vector))


@rule(ACCEPT_VALID)
@each_kind
def test_accept_generated(codec: CodecChecker, servecheck_case: Case, codec_rounds: range, kind: str) -> None:
    rng = servecheck_case.random()
    for number in codec_rounds:
        _validate(codec, kind, generated.exchange(rng, sampled=kind != "reply"), {"result": "valid"}, number)


@rule(CLEAN_ERROR)
@each_kind
def test_refuse_generated(codec: CodecChecker, servecheck_case: Case, codec_rounds: range, kind: str) -> None:
    rng = servecheck_case.random()
    for number in codec_rounds:
        valid = generated.exchange(rng, sampled=kind != "reply")
        defects = list((trailer_defects if kind == "q" else reply_defects)(rng, valid))
        for defect in rng.sample(defects, min(len(defects), _DEFECTS_PER_EXCHANGE)):
            _validate(codec, kind, defect.applied_to(valid), defect.expect, number)
