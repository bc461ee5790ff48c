"""The frame header: unreadable frames, unknown ops, echoed fields and reserved bits."""

import contextlib
from collections.abc import Callable

from servecheck.conformance.cases import each, rule
from servecheck.conformance.dspk.driver.link import ECHOED_BYTES
from servecheck.conformance.dspk.entries import FILLED, U32_MAX, U64_MAX, destructive_entry, entry
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.codec import HEADER, encode_reset, encode_step
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import MAGIC, EntryStatus, FrameStatus, Op

MakeFrame = Callable[[Session], bytes]
USUAL_ANSWER_SECONDS = 0.1


def send_unreadable(session: Session, frame: bytes) -> None:
    """Send a frame that the worker cannot parse. It may answer, close the connection or ignore the frame.

    A PING is sent after it. If the PING's reply comes first, the frame was ignored and its answer is not merely late.
    """
    connection, ping, replies = session.connection, session.ping_frame(), list[bytes]()
    session.transcript.append((frame, None))
    with session.expecting("a reply or a close"), contextlib.suppress(ConnectionError):
        connection.stream.received = 0
        connection.send(frame)
        pinged = session.target.address.scheme == "tcp" and not session.is_readable(USUAL_ANSWER_SECONDS)
        if pinged:
            connection.send(ping)
        replies.append(connection.receive())
        if not replies[0].startswith(ping[:ECHOED_BYTES]):
            if not pinged:
                connection.send(ping)
            replies.append(connection.receive())
    session.transcript.pop()
    if replies and not replies[0].startswith(ping[:ECHOED_BYTES]):
        session.judged(frame, replies.pop(0))
    else:
        session.unanswered(frame)
        if replies:
            session.case.note(Finding("dspk.frame.unreadable-answer", "MALFORMED or a close", "silence"))
    if replies:
        session.judged(ping, replies[0])
    else:
        session.reconnect()


def _off_by(change: int) -> MakeFrame:
    def make(session: Session) -> bytes:
        body = encode_step(session.build(destructive_entry()))
        return session.frame(Op.STEP, body, body_len=len(body) + change)

    return make


@rule("dspk.frame.unreadable", "dspk.frame.unreadable-answer")
@each(
    "make",
    {
        "empty": lambda s: b"",
        "one-byte": lambda s: s.frame(Op.PING)[:1],
        "header-one-short": lambda s: s.frame(Op.PING)[:-1],
        "magic-first-byte": lambda s: s.step_frame(destructive_entry(), magic=MAGIC ^ 1),
        "magic-last-byte": lambda s: s.step_frame(destructive_entry(), magic=MAGIC ^ 3 << 24),
        "magic-big-endian": lambda s: s.step_frame(
            destructive_entry(), magic=int.from_bytes(MAGIC.to_bytes(4), "little")
        ),
        "magic-of-a-ping": lambda s: s.frame(Op.PING, magic=0),
        "version-0": lambda s: s.step_frame(destructive_entry(), version=0),
        "version-2": lambda s: s.step_frame(destructive_entry(), version=2),
        "version-257": lambda s: s.step_frame(destructive_entry(), version=257),
        "version-of-a-hello": lambda s: s.frame(Op.HELLO, s.hello_body(), session=s.other_id(), version=2),
        "body-len-low": _off_by(-1),
        "body-len-high": _off_by(1),
        "body-len-top-bit": _off_by(1 << 31),
        "body-len-0": lambda s: s.frame(Op.RESET, encode_reset(U32_MAX), body_len=0),
        "body-missing": lambda s: s.frame(Op.PING, body_len=U32_MAX),
        "bytes-after-the-body": lambda s: s.step_frame(destructive_entry()) + b"\0",
    },
)
def test_unreadable_frame_is_not_applied(session: Session, make: MakeFrame) -> None:
    session.fill()
    send_unreadable(session, make(session))
    assert session.window_rows() == FILLED


@rule("dspk.frame.survives")
def test_random_bytes(session: Session) -> None:
    for size in (HEADER.size, 33, 224, 5000):
        send_unreadable(session, session.random.randbytes(size))
    assert session.send(entry()).status == FrameStatus.OK


@rule("dspk.frame.survives")
@each("op", {op.name.lower(): op for op in Op})
def test_random_bodies(session: Session, op: Op) -> None:
    """The judge checks that each of these bodies gets a status that the rules permit."""
    session.judge_decides = True
    for size in (1, 4, 31, 32, 64, 191, 192, 1000):
        session.request(op, session.random.randbytes(size))
    assert session.hello().status == FrameStatus.OK


@rule("dspk.frame.unknown-op")
@each("op", {"0": 0, "6": 6, "step-plus-256": Op.STEP + 256, "ping-plus-256": Op.PING + 256, "top": 0xFFFF})
def test_unknown_op(session: Session, op: int) -> None:
    session.fill()
    assert session.request(op).status == FrameStatus.UNSUPPORTED_OP
    assert session.request(op, encode_step(session.build(destructive_entry()))).status == FrameStatus.UNSUPPORTED_OP
    assert session.window_rows() == FILLED


@rule("dspk.frame.unknown-op")
def test_unknown_op_outside_the_session(session: Session) -> None:
    assert session.request(6, session=session.other_id()).status in (FrameStatus.UNSUPPORTED_OP, FrameStatus.NO_SESSION)


@rule("dspk.frame.echo", "dspk.frame.header", "dspk.frame.one-reply", "dspk.frame.reserved-zero")
@each("session_id,seq", {"lowest": (1, 0), "top-bits": (1 << 31, 1 << 63), "highest": (U32_MAX, U64_MAX - 8)})
def test_every_kind_of_reply_has_a_true_header(session: Session, session_id: int, seq: int) -> None:
    """The judge checks each header."""
    session.restart(session_id, seq)
    session.judge_decides = True
    session.step(entry())
    for op in (Op.STATS, Op.PING, 0xFFFF, Op.RESET, Op.HELLO):
        session.request(op)
    session.hello(proto_min=2)
    session.reset(seq=seq + 1)
    session.reset(session=session_id ^ 6, seq=U64_MAX)
    assert session.reset().header.seq == seq + 8


def _with_reserved_bits(session: Session, *, padding: bool = False, flags: int = 0, **header: int) -> bytes:
    step = session.build(entry(first_pos=FILLED, flags=flags), extra_padding=64 if padding else 0)
    changes = {name: getattr(step.header, name) | bits for name, bits in header.items()}
    step = step._replace(header=step.header._replace(**changes))
    return session.step_frame(step._replace(padding=b"\x3f" * len(step.padding)) if padding else step)


@rule("dspk.frame.reserved-ignored")
@each(
    "make",
    {
        "header-flags": lambda s: s.step_frame(entry(first_pos=FILLED), flags=U32_MAX),
        "header-status": lambda s: s.step_frame(entry(first_pos=FILLED), status=-1),
        "step-reserved": lambda s: _with_reserved_bits(s, reserved=U64_MAX),
        "step-flags": lambda s: _with_reserved_bits(s, step_flags=0xFFFC),
        "entry-flags": lambda s: _with_reserved_bits(s, flags=0xF8),
        "padding": lambda s: _with_reserved_bits(s, padding=True),
    },
)
def test_reserved_bits_in_a_step(session: Session, make: MakeFrame) -> None:
    session.fill()
    result = session.step_reply(session.exchange(make(session))).entries[0]
    assert result.status == EntryStatus.OK
    assert result.window_rows == FILLED + 1


@rule("dspk.frame.reserved-ignored")
def test_reserved_bits_in_a_hello(session: Session) -> None:
    assert session.hello(session=session.other_id(), reserved=U32_MAX).status == FrameStatus.OK
