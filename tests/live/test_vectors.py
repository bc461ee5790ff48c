import pytest

from servecheck.conformance.dspk.live.audit import Side
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op
from servecheck.vectors import store
from tests.live.support import WIRE_RULES, audited, broken, violations


def each(group):
    return pytest.mark.parametrize("vector", store.load("dspk", group), ids=lambda vector: vector.id)


@each("conversations")
def test_the_reference_worker_gives_what_the_definition_states(vector):
    worker = Worker(load_profile(vector.input["profile"]), sampled=vector.input["sampled"])
    for request, expected in zip(vector.input["requests"], vector.expect["replies"], strict=True):
        reply = worker.handle(bytes.fromhex(request["hex"]))
        header, body = codec.decode_frame(reply)
        assert FrameStatus(header.status).name == expected["status"]
        assert header.op == Op.HELLO or reply.hex() == expected["hex"]
        assert ("entries" in expected) == ((header.op, header.status) == (Op.STEP, FrameStatus.OK))
        if "entries" in expected:
            for result, entry in zip(codec.decode_step_reply(body).entries, expected["entries"], strict=True):
                assert EntryStatus(result.status).name == entry["status"]
                assert entry["window_rows"] in (result.window_rows, None)


@each("conversations")
def test_the_worker_judge_accepts_each_conversation(vector):
    exchanges = [
        Exchange(request["connection"], bytes.fromhex(request["hex"]), bytes.fromhex(reply["hex"]))
        for request, reply in zip(vector.input["requests"], vector.expect["replies"], strict=True)
    ]
    assert broken(exchanges, Side.WORKER) == set()


@each("audits")
def test_the_judges_give_each_verdict(vector):
    audit = audited(map(Exchange.from_json, vector.input["capture"]))
    assert violations(audit) == dict.fromkeys(vector.expect["broken"], 1)
    assert not audit.why_inconclusive
    assert set(vector.rules) <= audit.exercised


def test_each_client_rule_has_a_faulty_capture_and_a_legal_one():
    # A capture with an invalid reply fails for the worker's sake, and a vector has no verdict for a SHOULD.
    wanted = {"failed": WIRE_RULES - {"dspk.client.fatal"}}
    wanted["passed"] = wanted["failed"] - {"dspk.client.invalid-reply"}
    for verdict in ("passed", "failed"):
        vectors = [vector for vector in store.load("dspk", "audits") if vector.expect["verdict"] == verdict]
        assert wanted[verdict] <= {rule for vector in vectors for rule in vector.rules}
