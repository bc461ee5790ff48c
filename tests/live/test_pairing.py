import json

import pytest

from servecheck.conformance.dspk.live import pairing
from servecheck.conformance.dspk.live.audit import Side
from servecheck.conformance.dspk.live.pairing import Pairer
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.dspk.transport import OFL_HEADER, OFL_HELLO, OflHeader, OflHello
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import OflKind, Op
from servecheck.vectors.dspk.script import Script, rows
from tests.dspk.frames import TINY, hello_frame, rows_at, step_frame
from tests.live.support import audited, broken

ONE_REPLY = "dspk.frame.one-reply"
RDMA = OflHello(backend=2, qpn=77, psn=5, gid=b"\xfe\x80", mtu=4096)


def tcp(frame):
    return len(frame).to_bytes(4, "little") + frame


def ofl(kind, payload=b"", **fields):
    return OFL_HEADER.pack(OflHeader(kind=kind, payload_len=len(payload))._replace(**fields)) + payload


def ping(seq):
    return codec.encode_frame(Op.PING, seq, 11)


def collected(tap, now=0.0):
    """Through a capture's JSON, which must lose nothing."""
    return [Exchange.from_json(json.loads(json.dumps(exchange.to_json()))) for exchange in tap.ready(now)]


def played(*events, is_ofl=False):
    tap = Pairer(ofl=is_ofl)
    number = tap.open()
    for who, data in events:
        if data is None:
            (tap.client_ended if who == ">" else tap.worker_ended)(number)
        else:
            (tap.from_client if who == ">" else tap.from_worker)(number, data)
    tap.close(number)
    return collected(tap)


def faults(exchanges):
    return [fault.rule for exchange in exchanges for fault in exchange.faults]


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_any_split_gives_the_same_exchanges(size):
    script, events = Script(), []
    script.hello()
    script.step(rows(0, 2, 2))
    script.raw(b"", codec.FrameStatus.MALFORMED)
    for exchange in script.exchanges:
        for who, data in ((">", tcp(exchange.request)), ("<", tcp(exchange.reply))):
            events += [(who, data[at : at + size]) for at in range(0, len(data), size)]
    assert played(*events) == script.exchanges


def test_one_byte_of_the_next_request_is_pipelining():
    first, second = tcp(ping(1)), tcp(ping(2))
    exchanges = played((">", first + second[:1]), ("<", first), (">", second[1:]), ("<", second))
    assert [exchange.pipelined for exchange in exchanges] == [False, True]


def test_a_skipped_reply_does_not_shift_the_rest():
    exchanges = played((">", tcp(ping(1)) + tcp(ping(2))), ("<", tcp(ping(2))))
    assert [exchange.reply for exchange in exchanges] == [None, ping(2)]
    assert broken(exchanges, Side.WORKER) == {ONE_REPLY}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([("<", None)], [ONE_REPLY]),
        ([("<", tcp(ping(1))[:-1]), ("<", None)], ["dspk.tcp.framing"]),
        ([("<", b"\xff\xff\xff\xff" + bytes(99))], ["dspk.tcp.framing"]),
        ([("<", tcp(ping(1)) * 2)], [ONE_REPLY]),
        ([(">", None), ("<", None)], []),
        ([("<", tcp(ping(1))), ("<", None), (">", tcp(ping(2)))], []),
        ([("<", tcp(ping(1))), (">", tcp(b"junk")), ("<", None)], []),
        ([("<", tcp(ping(1))), (">", tcp(ping(2))[:9]), ("<", None)], []),
        ([("<", tcp(ping(1))), (">", b"\xff" * 9), ("<", tcp(ping(0))), ("<", None)], ["dspk.client.well-formed"]),
    ],
)
def test_who_is_blamed_for_what_follows_a_request(events, expected):
    assert faults(played((">", tcp(ping(1))), *events)) == expected


def test_a_client_that_a_stray_reply_misleads_is_not_blamed():
    script = Script()
    script.hello()
    ((hello, answer),) = [(tcp(each.request), tcp(each.reply)) for each in script.exchanges]
    exchanges = played((">", hello), ("<", answer * 2), (">", tcp(ping(2))), (">", tcp(ping(3))))
    assert broken(exchanges) == {ONE_REPLY}


def test_a_worker_may_answer_before_the_request_has_all_arrived():
    request = tcp(ping(1))
    assert played((">", request[:-1]), ("<", request), (">", request[-1:])) == [Exchange(1, ping(1), ping(1))]


def test_a_request_lost_to_a_newer_connection_comes_first_and_is_nobody_s_fault():
    tap = Pairer(ofl=False)
    tap.from_client(tap.open(), tcp(ping(1))[:5])
    tap.from_client(tap.open(), tcp(ping(2)))
    tap.from_worker(2, tcp(ping(2)))
    assert collected(tap) == []
    tap.from_client(1, tcp(ping(1))[5:])
    tap.worker_ended(1)
    assert collected(tap) == [Exchange(1, ping(1)), Exchange(2, ping(2), ping(2))]


def test_a_silent_connection_holds_up_the_others_only_for_a_while():
    tap = Pairer(ofl=False)
    tap.from_client(tap.open(), tcp(ping(1)))
    assert collected(tap, 0) == collected(tap, 1000) == []
    tap.from_client(tap.open(), tcp(ping(2)))
    tap.from_worker(2, tcp(ping(2)))
    assert collected(tap, 1000) == []
    given_up = Exchange(1, ping(1), missing=Missing.UNSEEN)
    assert collected(tap, 1000 + pairing.MAX_WAIT_SECONDS) == [given_up, Exchange(2, ping(2), ping(2))]
    tap.from_worker(1, tcp(ping(1)))
    tap.from_client(1, tcp(ping(3)))
    tap.from_worker(1, tcp(ping(3)))
    assert collected(tap) == [Exchange(1, ping(3), ping(3))]


@pytest.mark.parametrize(("size", "count", "held"), [(0, 1500, 0), (1 << 20, 60, 48)])
def test_unanswered_requests_are_not_kept_without_bound(size, count, held):
    tap, seen = Pairer(ofl=False), 0
    number = tap.open()
    for seq in range(count):
        tap.from_client(number, tcp(codec.encode_frame(Op.PING, seq, 1, bytes(size))))
        seen += sum(1 for _ in tap.ready(0))
    assert seen >= count - held


def handshake(hello=None, **answer):
    hello = hello or OflHello()
    asked, answered = OFL_HELLO.pack(hello), OFL_HELLO.pack(hello._replace(**answer))
    return [(">", ofl(OflKind.HELLO, asked)), ("<", ofl(OflKind.HELLO_ANSWER, answered))]


def call(payload, back, asked=None, **response):
    fields = {"op": Op.PING, "req_id": 1, "generation": 7, "resp_max": 65536} | (asked or {})
    return [(">", ofl(OflKind.REQUEST, payload, **fields)), ("<", ofl(OflKind.RESPONSE, back, **fields | response))]


def test_ofl_yields_only_the_frames():
    events = *handshake(), *call(b"hi", b"hi", {"op": 0}), *call(ping(7), ping(7)), *call(ping(7), b"", status=-3)
    assert played(*events, is_ofl=True) == [
        Exchange(1, ping(7), ping(7)),
        Exchange(1, ping(7), missing=Missing.REFUSED),
    ]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (handshake(status=-11), ["ofl.handshake"]),
        ([handshake()[0], ("<", ofl(OflKind.RESPONSE))], ["ofl.handshake"]),
        ([handshake()[0], ("<", None)], []),
        (handshake(OflHello(service=b"x"), status=-11, text=b"no"), ["client.well-formed"]),
        (handshake(OflHello(service=b"x"), status=-11), ["client.well-formed", "ofl.refusal"]),
        (handshake(OflHello(max_resp=65537)), ["client.well-formed", "ofl.refusal"]),
        (handshake(max_req=0, max_resp=65535), ["ofl.granted-limits"] * 2),
        (handshake(max_inflight=0), ["ofl.granted-limits"]),
        (handshake(max_inflight=2), ["ofl.granted-limits"]),
        (handshake(OflHello(max_req=99, max_inflight=8), max_req=100, max_inflight=1), []),
        (handshake(OflHello(max_inflight=8), status=-11, text=b"too deep"), []),
        (handshake(OflHello(max_inflight=8), status=-11), ["ofl.refusal"]),
        (handshake(OflHello(max_inflight=0)), ["client.well-formed"]),
        (handshake(OflHello(backend=3)), ["client.well-formed", "ofl.refusal"]),
        (handshake(RDMA), []),
        (handshake(RDMA, status=-11, text=b"no RDMA here"), []),
        (handshake(OflHello(mtu=1)), ["client.reserved-zero"]),
        (call(ping(7), ping(7)), ["client.well-formed"]),
        ([(">", tcp(bytes(99))), ("<", None)], ["client.well-formed"]),
        ([*handshake(), *call(ping(7), ping(7), req_id=2)], ["ofl.response"]),
        ([*handshake(), *call(ping(7), ping(7), generation=0)], ["ofl.response"]),
        ([*handshake(), *call(ping(7), ping(7), status=-1)], ["ofl.response"]),
        ([*handshake(), *call(ping(7), ping(7), magic=0)], ["ofl.response"]),
        ([*handshake(), *call(ping(7), b"", payload_len=(1 << 32) - 1)], ["ofl.response"]),
        ([*handshake(), *call(b"hi", b"ho", {"op": 0})], ["ofl.echo"]),
        ([*handshake(), *call(ping(8), ping(8))], ["client.well-formed"]),
        ([*handshake(), *call(ping(7), ping(7), {"reserved": 1})], ["client.reserved-zero"]),
    ],
)
def test_ofl_faults(events, expected):
    assert faults(played(*events, is_ofl=True)) == [f"dspk.{rule}" for rule in expected]


def test_only_an_accepted_rdma_handshake_hides_the_traffic():
    hidden = played(*handshake(RDMA), (">", b"R" * 99), ("<", b"R"), is_ofl=True)
    assert hidden == [Exchange(1, None, rdma=True)]
    assert "never crosses the socket" in audited([*hidden, Exchange(2, ping(7), ping(7))], Side.CLIENT).why_inconclusive
    assert played(*handshake(RDMA, status=-11, text=b"no"), is_ofl=True) == []


def test_a_session_may_be_evicted_over_rdma():
    worker = Worker(TINY)
    accepted = Exchange(2, hello_frame(1), worker.handle(hello_frame(1)))
    worker.handle(hello_frame(1, session=8))
    evicted = Exchange(2, step := step_frame(2, rows_at(0, 1)), worker.handle(step))
    assert broken([accepted, evicted], Side.WORKER)
    assert not broken([Exchange(1, None, rdma=True), accepted, evicted], Side.WORKER)
