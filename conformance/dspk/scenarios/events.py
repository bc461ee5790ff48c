"""Requests that a client may send between two STEPs, and that must leave every slot unchanged."""

from collections.abc import Callable

from servecheck.conformance.dspk.entries import PlannedEntry
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.codec import encode_step
from servecheck.spec.dspk.layouts import Op

Event = Callable[[Session, PlannedEntry], object]
"""Sends one event. Those that are refused STEPs carry the given entry, which would change its slot if applied."""


def _stale_seq(session: Session, harmful: PlannedEntry) -> None:
    session.reset(0)
    session.send(harmful, seq=session.seq)
    session.reset(seq=session.seq)


def _seq_jump(session: Session, harmful: PlannedEntry) -> None:
    session.seq += 1 << 40


EVENTS: dict[str, Event] = {
    "ping": lambda s, _: s.request(Op.PING, seq=s.seq + 9),
    "stats": lambda s, _: s.request(Op.STATS),
    "hello": lambda s, _: s.hello(),
    "reconnect": lambda s, _: s.reconnect(),
    "seq-jump": _seq_jump,
    "empty-reset": lambda s, _: s.reset(0),
    "long-reset": lambda s, _: s.request(Op.RESET, b"\xff" * 8),
    "refused-hello": lambda s, _: s.hello(session=s.other_id(), markov_identity=b"other"),
    "refused-own-hello": lambda s, _: s.hello(vocab_size=1),
    "stale-seq": _stale_seq,
    "other-session": lambda s, harmful: s.send(harmful, session=s.other_id(), seq=s.seq + 9),
    "slot-twice": lambda s, harmful: s.send(s.build(harmful, harmful)),
    "unaligned": lambda s, harmful: s.send(s.build(harmful, extra_padding=8)),
    "too-long": lambda s, harmful: s.request(Op.STEP, encode_step(s.build(harmful)), b"\0"),
    "unknown-op": lambda s, harmful: s.request(9, encode_step(s.build(harmful))),
}
