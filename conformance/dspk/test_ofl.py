"""The ofl transport: its handshake, its envelopes, and connections that end midway."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from servecheck.conformance.cases import Violation, each, require, rule
from servecheck.conformance.dspk.driver.target import GRACE_SECONDS
from servecheck.conformance.dspk.entries import FILLED, U64_MAX, entry
from servecheck.conformance.dspk.scenarios import stream_checks
from servecheck.conformance.dspk.scenarios.stream_checks import CUTS, SPLITS, Cutter, write_in_pieces
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.codec import HEADER
from servecheck.reference.dspk.transport import OFL_HEADER, OFL_HELLO, OflConnection, OflHeader, OflHello, open_stream
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_ECHO_OP, OFL_MAX_RESPONSE, OFL_REFUSED, FrameStatus, OflKind, Op

DEEP_HANDSHAKES = OflHello(max_inflight=2), OflHello(max_inflight=256)
"""Handshakes that ask for several requests in flight. A worker may refuse them, or grant fewer."""


@rule("dspk.ofl.any-split")
@each("cutter,pause", SPLITS)
def test_ofl_message_in_pieces(ofl_session: Session, cutter: Cutter, pause: float) -> None:
    stream_checks.check_split_step(ofl_session, cutter, pause)


@rule("dspk.ofl.disconnect")
@each("cut", CUTS)
def test_ofl_disconnect_in_a_message(ofl_session: Session, cut: Callable[[int, int], int]) -> None:
    stream_checks.check_disconnect(ofl_session, cut)


@rule("dspk.ofl.disconnect")
def test_ofl_disconnect_before_the_reply(ofl_session: Session) -> None:
    stream_checks.check_leaving_before_the_reply(ofl_session)


def handshake(session: Session, hello: OflHello, cuts: Iterable[int] = ()) -> OflHello:
    """Send a handshake on a new connection. Retries after a close, as the worker may still count the last one."""
    session.disconnect()
    session.transcript.append(f"(the handshake {hello._replace(gid=b'', text=b'')})")
    wire = ofl_message(OflKind.HELLO, OFL_HELLO.pack(hello))
    deadline = time.monotonic() + GRACE_SECONDS
    with session.expecting("the answer to a handshake"):
        while True:
            connection = OflConnection(open_stream(session.target.address, session.target.timeout))
            with contextlib.closing(connection), contextlib.suppress(ConnectionError):
                write_in_pieces(connection, wire, cuts, 0.01)
                return connection.receive_answer()
            if time.monotonic() > deadline:
                raise ConnectionResetError
            time.sleep(0.05)


@rule("dspk.ofl.handshake")
@each(
    "changes", {"largest": {}, "smaller": {"max_req": 1 << 20, "max_resp": 1 << 14}, "with-text": {"text": b"client"}}
)
def test_ofl_handshake(ofl_session: Session, changes: dict[str, Any]) -> None:
    assert handshake(ofl_session, OflHello(**changes)).status == 0


@rule("dspk.ofl.granted-limits")
def test_ofl_grants_what_is_asked(ofl_session: Session) -> None:
    for hello in (OflHello(), OflHello(max_req=(1 << 20) + 1, max_resp=4097), *DEEP_HANDSHAKES):
        answer = handshake(ofl_session, hello)
        if answer.status and hello not in DEEP_HANDSHAKES:
            raise Violation(Finding("dspk.ofl.handshake", "status 0 in the HELLO_ANSWER", str(answer.status)))
        if not answer.status and (fault := next(hello.grant_faults(answer), None)):
            raise Violation(fault)


@rule("dspk.ofl.any-split")
def test_ofl_handshake_in_pieces(ofl_session: Session) -> None:
    assert handshake(ofl_session, OflHello(), (3, OFL_HEADER.size, OFL_HEADER.size + 100)).status == 0


@rule("dspk.ofl.refusal")
@each(
    "changes",
    {
        "service": {"service": b"other-v1"},
        "service-prefix": {"service": b"dspark-v"},
        "service-longer": {"service": b"dspark-v10"},
        "backend": {"backend": 9},
        "max-req": {"max_req": MAX_FRAME + 1},
        "max-resp": {"max_resp": OFL_MAX_RESPONSE + 1},
        "max-inflight": {"max_inflight": 2},
    },
)
def test_ofl_handshake_is_refused(ofl_session: Session, changes: dict[str, Any]) -> None:
    """A max_inflight that is too high may be lowered instead."""
    answer = handshake(ofl_session, OflHello(**changes))
    if "max_inflight" in changes and answer.status == 0:
        return
    assert answer.status == OFL_REFUSED
    require(answer.text.strip(b"\0"), "a reason in text", "none")


@rule("dspk.ofl.response")
def test_ofl_response_echoes_in_full(ofl_session: Session) -> None:
    """The connection itself checks the echoed fields. Over 256 requests show a req_id that is cut to one byte."""
    for seq in (0, 1 << 32, 1 << 63, U64_MAX, *range(260)):
        assert ofl_session.request(Op.PING, seq=seq).status == FrameStatus.OK


@rule("dspk.ofl.response")
def test_ofl_request_as_large_as_agreed(ofl_session: Session) -> None:
    session = ofl_session
    with session.setting_up():
        session.step(entry(), extra_padding=1 << 20)
    frame = session.step_frame(session.build(entry(), extra_padding=1 << 20), seq=session.seq + 2)
    session.ofl_hello = OflHello(max_req=len(frame))
    session.reconnect()
    session.transcript.append(f"(this connection's max_req is {len(frame)}, the size of the next frame)")
    assert session.exchange(frame).status == FrameStatus.OK


@rule("dspk.ofl.echo")
@each(
    "make",
    {
        "reset": lambda s: s.frame(Op.RESET, b"\xff" * 4),
        "bytes": lambda s: s.random.randbytes(1000),
        "empty": lambda s: b"",
    },
)
def test_ofl_echo_never_reaches_the_worker(ofl_session: Session, make: Callable[[Session], bytes]) -> None:
    session = ofl_session
    session.fill()
    payload = make(session)
    connection = cast(OflConnection, session.connection)
    session.transcript.append(f"(an echo of {len(payload)} bytes)")
    with session.expecting("the echo"):
        connection.stream.write(*connection.wrap(payload, op=OFL_ECHO_OP))
        echoed = connection.receive()
    require(echoed == payload, "the payload back", f"{len(echoed)} other bytes")
    assert session.window_rows() == FILLED


def is_served(session: Session, wire: bytes) -> bool:
    """Whether a new connection that sends these bytes gets an answer to the PING in them."""
    session.disconnect()
    time.sleep(0.02)
    session.transcript.append(f"(on a connection of its own: {wire.hex()})")
    heard = b""
    with session.expecting("a connection"):
        stream = open_stream(session.target.address, session.target.timeout)
    with contextlib.closing(stream), contextlib.suppress(OSError):
        stream.write(wire)
        stream.socket.settimeout(0.3)
        while len(heard) < OFL_MAX_RESPONSE and (chunk := stream.socket.recv(OFL_MAX_RESPONSE)):
            heard += chunk
    return session.ping_frame() in heard


def ofl_message(kind: OflKind, payload: bytes, /, **changes: Any) -> bytes:
    header = OflHeader(kind=kind, payload_len=len(payload))
    if kind == OflKind.REQUEST:
        frame = HEADER.unpack(payload)
        header = header._replace(op=frame.op, req_id=1, generation=frame.seq, resp_max=OFL_MAX_RESPONSE)
    return OFL_HEADER.pack(header._replace(**changes)) + payload


WRONG_HEADERS = {"magic": {"magic": 1}, "version-0": {"version": 0}, "version-2": {"version": 2}, "kind": {"kind": 9}}
HANDSHAKE = OFL_HELLO.pack(OflHello())


@rule("dspk.ofl.handshake-first")
@each(
    "opening",
    {
        "none": b"",
        "refused": ofl_message(OflKind.HELLO, OFL_HELLO.pack(OflHello(service=b"other-v1"))),
        **{name: ofl_message(OflKind.HELLO, HANDSHAKE, **changes) for name, changes in WRONG_HEADERS.items()},
    },
)
def test_ofl_request_needs_a_handshake(ofl_session: Session, opening: bytes) -> None:
    served = is_served(ofl_session, opening + ofl_message(OflKind.REQUEST, ofl_session.ping_frame()))
    require(not served, "the PING not to be served", "its reply")


@rule("dspk.ofl.unreadable")
@each("changes", WRONG_HEADERS)
def test_ofl_request_with_a_wrong_header(ofl_session: Session, changes: dict[str, Any]) -> None:
    request = ofl_message(OflKind.REQUEST, ofl_session.ping_frame(), **changes)
    served = is_served(ofl_session, ofl_message(OflKind.HELLO, HANDSHAKE) + request)
    require(not served, "the PING not to be served", "its reply")
