import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

from servecheck.conformance.cases import Violation, require, rule
from servecheck.conformance.dspk.entries import HELD, U32_MAX, U64_MAX, entry, wrecker
from servecheck.conformance.dspk.link import Reply
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.dspk.target import GRACE_SECONDS
from servecheck.conformance.dspk.variants import each
from servecheck.reference.dspk.codec import ENTRY, HEADER, STEP_HEADER
from servecheck.reference.dspk.transport import (
    OFL_HEADER,
    OFL_HELLO,
    TCP_PREFIX,
    Connection,
    OflConnection,
    OflHeader,
    OflHello,
    TcpPrefix,
    open_stream,
)
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_ECHO_OP, OFL_MAX_RESPONSE, OFL_REFUSED, FrameStatus, OflKind, Op

Cutter = Callable[[int, int], Iterable[int]]
"""From the sizes of the transport's header and of the whole message to the places where it is cut."""
SPLITS: dict[str, tuple[Cutter, float]] = {
    "byte-by-byte": (lambda prefix, size: range(1, prefix + HEADER.size + 4), 0.001),
    "at-each-part": (lambda prefix, size: (prefix, prefix + HEADER.size, prefix + 2 * HEADER.size, size - 1), 0.02),
    "with-a-pause": (lambda prefix, size: (size // 2,), 0.6),
}
CUTS: dict[str, Callable[[int, int], int]] = {
    "in-the-framing": lambda prefix, size: 2,
    "after-the-framing": lambda prefix, size: prefix,
    "in-the-header": lambda prefix, size: prefix + 20,
    "after-the-entries": lambda prefix, size: prefix + HEADER.size + STEP_HEADER.size + ENTRY.size,
    "before-the-last-byte": lambda prefix, size: size - 1,
}


def write_in_pieces(connection: Connection, data: bytes, cuts: Iterable[int], pause: float) -> None:
    for start, end in itertools.pairwise([0, *cuts, len(data)]):
        time.sleep(pause if start else 0)
        connection.stream.write(data[start:end])


def check_split_step(session: Session, cutter: Cutter, pause: float) -> None:
    session.fill()
    frame = session.step_frame(entry(first_pos=HELD))
    wire = b"".join(session.connection.wrap(frame))
    session.transcript.append("(the next frame is sent in pieces)")
    with contextlib.suppress(ConnectionError):  # shows when the reply is due
        write_in_pieces(session.connection, wire, cutter(len(wire) - len(frame), len(wire)), pause)
    try:
        reply = session.receive(frame)
    except Violation as violation:  # the same frame in one piece has just been served
        raise Violation(replace(violation.finding, rule="")) from None
    assert session.step_reply(reply).entries[0].window_rows == HELD + 1


def check_disconnect(session: Session, cut: Callable[[int, int], int]) -> None:
    for reset in (False, True):
        session.fill(new_gen=True)
        frame = session.step_frame(wrecker(), seq=session.seq + 99)
        wire = b"".join(session.connection.wrap(frame))
        sent = cut(len(wire) - len(frame), len(wire))
        with session.expecting("the worker to read"):
            session.connection.stream.write(wire[:sent])
        session.transcript.append(f"(the first {sent} of a STEP's {len(wire)} bytes)")
        session.disconnect(reset=reset)
        time.sleep(0.02)  # lets the worker see the close before the new connection
        session.reconnect()
        assert session.window_rows() == HELD


def check_leaving_before_the_reply(session: Session) -> None:
    for reset in (False, True):
        frame = session.step_frame(entry(new_gen=True))
        with session.expecting("the worker to read"):
            session.connection.send(frame)
        session.unanswered(frame)
        session.disconnect(reset=reset)
        time.sleep(0.05)
        session.restart()
        assert session.send(entry()).status == FrameStatus.OK


def is_closed_within(connection: Connection, seconds: float) -> bool:
    """Whatever the worker says before it closes is skipped."""
    deadline = time.monotonic() + seconds
    try:
        while (left := deadline - time.monotonic()) > 0:
            connection.stream.socket.settimeout(left)
            if not connection.stream.socket.recv(1 << 16):
                return True
    except OSError as error:
        return not isinstance(error, TimeoutError)
    return False


@rule("dspk.tcp.any-split")
@each("cutter,pause", SPLITS)
def test_tcp_frame_in_pieces(tcp_session: Session, cutter: Cutter, pause: float) -> None:
    check_split_step(tcp_session, cutter, pause)


@rule("dspk.tcp.any-split", "dspk.tcp.framing")
@each("held_back", {"whole": 0, "and-part-of-the-next": 9})
def test_tcp_frames_in_one_piece(tcp_session: Session, held_back: int) -> None:
    session = tcp_session
    frames = [session.step_frame(entry()), session.frame(Op.PING), session.frame(Op.STATS), session.frame(Op.PING)]
    wire = b"".join(part for frame in frames for part in session.connection.wrap(frame))
    session.transcript.append("(the next four frames are sent together)")
    with contextlib.suppress(ConnectionError):
        write_in_pieces(session.connection, wire, [len(wire) - held_back], 0.02)
    replies: list[Reply] = [session.receive(frame) for frame in frames]
    assert [reply.status for reply in replies] == [FrameStatus.OK] * len(frames)


@rule("dspk.tcp.disconnect")
@each("cut", CUTS)
def test_tcp_disconnect_in_a_frame(tcp_session: Session, cut: Callable[[int, int], int]) -> None:
    check_disconnect(tcp_session, cut)


@rule("dspk.tcp.disconnect")
def test_tcp_disconnect_before_the_reply(tcp_session: Session) -> None:
    check_leaving_before_the_reply(tcp_session)


@rule("dspk.tcp.newest-wins")
@each("sent", {"idle": 0, "in-a-frame": 20})
def test_new_connection_closes_the_old(tcp_session: Session, sent: int) -> None:
    session = tcp_session
    session.fill()
    for _ in range(2):  # a worker may close only its very first connection
        with session.expecting("the worker to read"):
            session.connection.stream.write(b"".join(session.connection.wrap(session.ping_frame()))[:sent])
        with contextlib.closing(cast(Connection, session.abandon())) as old:
            assert session.hello().status == FrameStatus.OK
            seconds = min(session.target.timeout, GRACE_SECONDS)
            require(is_closed_within(old, seconds), "the old connection to be closed", f"it open after {seconds:g} s")
    assert session.window_rows() == HELD


@rule("dspk.tcp.oversize")
@each("length", {"1-gib": 1 << 30, "highest": U32_MAX})
def test_oversize_length(tcp_session: Session, length: int) -> None:
    session = tcp_session
    session.fill()
    session.transcript.append(f"(a length of {length}, and a PING)")
    with contextlib.suppress(ConnectionError):
        session.connection.stream.write(TCP_PREFIX.pack(TcpPrefix(length)), session.ping_frame())
    closed = is_closed_within(session.connection, min(session.target.timeout, GRACE_SECONDS / 2))
    session.reconnect()
    assert session.window_rows() == HELD
    require(closed, "a close", "a worker that waits for the rest")


@rule("dspk.ofl.any-split")
@each("cutter,pause", SPLITS)
def test_ofl_message_in_pieces(ofl_session: Session, cutter: Cutter, pause: float) -> None:
    check_split_step(ofl_session, cutter, pause)


@rule("dspk.ofl.disconnect")
@each("cut", CUTS)
def test_ofl_disconnect_in_a_message(ofl_session: Session, cut: Callable[[int, int], int]) -> None:
    check_disconnect(ofl_session, cut)


@rule("dspk.ofl.disconnect")
def test_ofl_disconnect_before_the_reply(ofl_session: Session) -> None:
    check_leaving_before_the_reply(ofl_session)


def handshake(session: Session, hello: OflHello, cuts: Iterable[int] = ()) -> OflHello:
    """On a connection of its own. A close may only mean that the worker still counts our last one."""
    session.disconnect()
    session.transcript.append(f"(the handshake {hello._replace(gid=b'', text=b'')})")
    wire = OFL_HEADER.pack(OflHeader(kind=OflKind.HELLO, payload_len=OFL_HELLO.size)) + OFL_HELLO.pack(hello)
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
    answer = handshake(ofl_session, OflHello(**changes))
    assert answer.status == OFL_REFUSED
    require(answer.text.strip(b"\0"), "a reason in text", "none")


@rule("dspk.ofl.response")
def test_ofl_response_echoes_in_full(ofl_session: Session) -> None:
    """The connection checks each echo. The count of requests goes past one byte."""
    for seq in (0, 1 << 32, 1 << 63, U64_MAX, *range(260)):
        assert ofl_session.request(Op.PING, seq=seq).status == FrameStatus.OK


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
    assert session.window_rows() == HELD
