"""Checks that the tcp and ofl cases share: messages that arrive in pieces, and connections that end midway."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from servecheck.conformance.cases import Violation, require
from servecheck.conformance.dspk.entries import FILLED, GENERATION, entry
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.codec import ENTRY, HEADER, STEP_HEADER
from servecheck.reference.dspk.transport import Connection
from servecheck.spec.dspk.layouts import FrameStatus

Cutter = Callable[[int, int], Iterable[int]]
"""Takes the sizes of the transport's header and of the whole message, and returns the offsets at which to cut it."""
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
    frame = session.step_frame(entry(first_pos=FILLED))
    wire = b"".join(session.connection.wrap(frame))
    session.transcript.append("(the next frame is sent in pieces)")
    with contextlib.suppress(ConnectionError):  # a closed connection is reported when the reply is read
        write_in_pieces(session.connection, wire, cutter(len(wire) - len(frame), len(wire)), pause)
    try:
        reply = session.receive(frame)
    except Violation as violation:  # such a frame has just been served whole, so blame the case's own rule
        raise Violation(replace(violation.finding, rule="")) from None
    held = session.step_reply(reply).entries[0].window_rows
    require(held == FILLED + 1, FILLED + 1, held)


def check_disconnect(session: Session, cut: Callable[[int, int], int]) -> None:
    for reset in (False, True):
        session.fill(new_gen=True)
        frame = session.step_frame(entry(generation=GENERATION + 1, rows=2), seq=session.seq + 99)
        wire = b"".join(session.connection.wrap(frame))
        sent = cut(len(wire) - len(frame), len(wire))
        with session.expecting("the worker to read"):
            session.connection.stream.write(wire[:sent])
        session.transcript.append(f"(the first {sent} of a STEP's {len(wire)} bytes)")
        session.disconnect(reset=reset)
        time.sleep(0.02)  # lets the worker see the close before the new connection
        session.reconnect()
        held = session.window_rows()
        require(held == FILLED, FILLED, held)


def check_leaving_before_the_reply(session: Session) -> None:
    for reset in (False, True):
        frame = session.step_frame(entry(new_gen=True))
        with session.expecting("the worker to read"):
            session.connection.send(frame)
        session.unanswered(frame)
        session.disconnect(reset=reset)
        time.sleep(0.05)
        session.restart()
        status = session.send(entry()).status
        require(status == FrameStatus.OK, "OK", status.name)
