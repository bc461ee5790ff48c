"""The reference, and the layouts, against the golden vectors."""

import socket

import pytest

from servecheck.conformance.codec.judge import differences
from servecheck.reference.dspk import adapter, codec, transport
from servecheck.reference.dspk.messages import Limits
from servecheck.reference.dspk.validation import unusable_reply_faults
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk import layouts
from servecheck.spec.rules import rules_of
from servecheck.vectors.dspk import forms
from servecheck.vectors.store import load


def golden(group, *results):
    vectors = [vector for contract in ("dspk", "pp3q") for vector in load(contract, group)]
    return [vector for vector in vectors if vector.expect["result"] in results]


def each(vectors):
    return pytest.mark.parametrize("vector", vectors, ids=lambda vector: vector.id)


def assert_refused(operation, request, expect):
    with pytest.raises(CodecError) as caught:
        operation(request)
    assert (caught.value.rule, caught.value.field.rpartition(".")[2]) == (expect["rule"], expect["field"])
    assert caught.value.field in str(caught.value)
    return caught.value


@each(golden("messages", "valid", "either"))
def test_a_readable_message_gives_its_fields(vector):
    given, fields = vector.input, vector.expect["fields"]
    assert list(differences(fields, adapter.decode(given))) == []
    assert forms.parse(given["message"], bytes.fromhex(given["hex"]), given.get("limits")) == fields
    if vector.expect.get("canonical") and given["message"] != "stats":
        assert adapter.encode({"message": given["message"], "fields": fields}) == given["hex"]


@each(golden("messages", "invalid"))
def test_a_malformed_message_is_refused_for_its_one_defect(vector):
    given, expect, data = vector.input, vector.expect, bytes.fromhex(vector.input["hex"])
    assert forms.parse(given["message"], data, given.get("limits")) is None
    assert assert_refused(adapter.decode, given, expect).status.name in expect.get("statuses", ["MALFORMED"])
    if given["message"].endswith("step") and len(expect["statuses"]) == 1:
        assert [fault.rule for fault in codec.read_step(data, Limits(*given["limits"].values()))[1]] == [expect["rule"]]


@each(golden("replies", "valid", "either"))
def test_a_valid_reply_is_accepted(vector):
    assert adapter.validate_reply(vector.input)
    if "trailer" in vector.input:
        assert adapter.validate_q(vector.input | vector.input["trailer"])


@each(golden("replies", "invalid"))
def test_an_invalid_reply_is_refused_for_its_one_defect(vector, monkeypatch):
    assert_refused(adapter.validate_reply, vector.input, vector.expect)
    if "trailer" in vector.input and vector.expect["rule"] != "pp3q.trailer.present":
        assert_refused(adapter.validate_q, vector.input | vector.input["trailer"], vector.expect)
    if forms.parse("step_reply", bytes.fromhex(vector.input["hex"])):
        faults = []
        monkeypatch.setattr(adapter, "validate_step_reply", lambda *given: faults.extend(unusable_reply_faults(*given)))
        adapter.validate_reply(vector.input)
        assert {fault.rule for fault in faults} == {vector.expect["rule"]}


def test_each_rule_that_a_client_can_check_has_an_invalid_reply():
    rules = [*rules_of("dspk").values(), *rules_of("pp3q").values()]
    checkable = {r.id for r in rules if r.level == "MUST" and r.section in ("dspk.reply", "pp3q.trailer", "pp3q.q")}
    assert {vector.expect["rule"] for vector in golden("replies", "invalid")} == checkable | {"dspk.window.partial"}


def streams(name):
    return [vector for vector in load("dspk", "transports") if vector.input["transport"] == name]


@each(streams("tcp"))
def test_the_tcp_connection_splits_a_stream(vector):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = transport.connect(transport.Address("tcp", *listener.getsockname()))
        with listener.accept()[0] as peer:
            peer.sendall(bytes.fromhex(vector.input["hex"]))
    try:
        frames = [connection.receive() for _ in vector.expect["messages"]]
        assert [{"frame": frame.hex()} for frame in frames] == vector.expect["messages"]
        assert vector.input["hex"].startswith(b"".join(b"".join(connection.wrap(frame)) for frame in frames).hex())
        with pytest.raises(CodecError if vector.expect["then"] == "invalid" else ConnectionError):
            connection.receive()
        assert bool(connection.stream.received) == (vector.expect["then"] != "end")
    finally:
        connection.close()


@each(streams("ofl"))
def test_the_ofl_records_split_a_stream(vector):
    data, size = bytes.fromhex(vector.input["hex"]), transport.OFL_HEADER.size
    for message in vector.expect["messages"]:
        header = transport.OFL_HEADER.unpack(data)
        payload, data = data[size:][: header.payload_len], data[size + header.payload_len :]
        read = forms.form_of(layouts.OFL_HEADER, header._asdict()) | {"payload": payload.hex()}
        if header.kind in (layouts.OflKind.HELLO, layouts.OflKind.HELLO_ANSWER):
            read["handshake"] = forms.form_of(layouts.OFL_HELLO, transport.OFL_HELLO.unpack(payload)._asdict())
        assert read == message
    header = transport.OFL_HEADER.unpack(data) if len(data) >= size else transport.OflHeader()
    invalid = header[:2] != (layouts.OFL_MAGIC, layouts.OFL_VERSION) or header.payload_len > layouts.MAX_FRAME
    assert vector.expect["then"] == ("invalid" if invalid else "incomplete" if data else "end")
