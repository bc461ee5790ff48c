"""The tcp transport: length prefixes, frames in pieces, and new connections that replace old ones."""

import contextlib
import time
from collections.abc import Callable
from typing import cast

from servecheck.conformance.cases import each, require, rule
from servecheck.conformance.dspk.driver.link import Reply
from servecheck.conformance.dspk.entries import FILLED, U32_MAX, entry
from servecheck.conformance.dspk.scenarios import stream_checks
from servecheck.conformance.dspk.scenarios.stream_checks import CUTS, SPLITS, Cutter, write_in_pieces
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.transport import TCP_PREFIX, Connection, TcpPrefix
from servecheck.spec.dspk.layouts import FrameStatus, Op


def is_closed_within(connection: Connection, seconds: float) -> bool:
    """Anything that the worker sends before it closes the connection is ignored."""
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
    stream_checks.check_split_step(tcp_session, cutter, pause)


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
    stream_checks.check_disconnect(tcp_session, cut)


@rule("dspk.tcp.disconnect")
def test_tcp_disconnect_before_the_reply(tcp_session: Session) -> None:
    stream_checks.check_leaving_before_the_reply(tcp_session)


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
            closed = is_closed_within(old, session.target.timeout)
            require(closed, "the old connection to be closed", f"it open after {session.target.timeout_text}")
    assert session.window_rows() == FILLED


@rule("dspk.tcp.oversize")
@each("length", {"1-gib": 1 << 30, "highest": U32_MAX})
def test_oversize_length(tcp_session: Session, length: int) -> None:
    session = tcp_session
    session.fill()
    session.transcript.append(f"(a length of {length}, and a PING)")
    with contextlib.suppress(ConnectionError):
        session.connection.stream.write(TCP_PREFIX.pack(TcpPrefix(length)), session.ping_frame())
    closed = is_closed_within(session.connection, session.target.timeout)
    session.reconnect()
    assert session.window_rows() == FILLED
    require(closed, "a close", f"a worker that still waits for the rest after {session.target.timeout_text}")
