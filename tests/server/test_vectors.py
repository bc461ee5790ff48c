"""The golden vectors agree with the reference server and with the suite's judge."""

import pytest

from servecheck.conformance.server.judge import judge_answer
from servecheck.conformance.server.stops import permitted_cuts
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.request import Request
from servecheck.reference.openai.response import Flaw
from servecheck.reference.server import text
from servecheck.vectors.store import load


def each(group):
    return pytest.mark.parametrize("vector", load("server", group), ids=lambda vector: vector.id)


def token_bytes(token):
    return bytes.fromhex(token or "")


@each("replies")
def test_the_reference_gives_each_reply(vector, monkeypatch):
    monkeypatch.setattr(text, "text_bytes", token_bytes)
    reply, streamed = text.ReplyText(vector.input["stop"]), ""
    for taken, token in enumerate(vector.input["tokens"], 1):
        is_stopped = reply.add(token, may_stop=True) or token is None
        reason = "stop" if is_stopped else "length" if taken == vector.input["max_tokens"] else None
        streamed += reply.take(finished=bool(reason))
        if reason:
            break
    assert {"text": streamed, "finish_reason": reason, "tokens_taken": taken} == vector.expect


@each("replies")
def test_the_suite_permits_each_reply(vector):
    free = b"".join(map(token_bytes, vector.input["tokens"][: vector.input["max_tokens"]])).decode()
    assert [free[:cut] for cut in permitted_cuts(free, vector.input["stop"]) or [None]] == [vector.expect["text"]]


@each("responses")
@pytest.mark.parametrize("piece", [1, 1 << 20])
def test_the_judge_finds_the_broken_rules_however_the_bytes_are_cut(vector, piece):
    request, body = Request(**vector.input["request"]), vector.input["body"].encode()
    answer = Answer(request, "http://server", request.body("m"))
    try:
        for start in range(0, len(body), piece):
            answer.feed(body[start : start + piece], 0)
        answer.close(0)
        broken = [finding.rule for finding in judge_answer(answer, room=256)]
    except Flaw:
        broken = ["server.stream.answered"]
    assert broken == vector.expect["broken"]
