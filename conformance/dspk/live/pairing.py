"""Matches the requests and replies that pass a tap, and gives them out in the order in which the requests began.

This module does no I/O. The relay reports the bytes and closes that it sees, and collects the finished exchanges.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from servecheck.conformance.dspk.judge.ofl import OflJudge, carries_frame
from servecheck.conformance.dspk.judge.request import WELL_FORMED
from servecheck.conformance.dspk.live.splitting import Piece, Splitter
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import Header, Missing
from servecheck.reference.dspk.transport import OflHeader
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import OflKind

MAX_WAIT_SECONDS = 2.0
"""How long an unanswered request may hold up the answered ones that are queued behind it."""
MAX_QUEUED_BYTES = 48 << 20
MAX_QUEUED_CALLS = 1024
ONE_REPLY = "dspk.frame.one-reply"


@dataclass(eq=False)
class _Call:
    """One message from the client, from its first byte on, and the worker's reply to it."""

    connection: int
    pipelined: bool = False
    request: Piece | None = None
    reply: Buffer | None = None
    missing: Missing = Missing.LOST
    faults: list[Finding] = field(default_factory=list)
    finished: bool = False
    """The reply has arrived, or none is expected any more."""
    early_reply: Piece | None = None
    """A reply that arrived before the last byte of the request."""
    queued: bool = False
    rdma: bool = False
    sent_at: float | None = None
    round_trip_ms: float | None = None
    abandoned: bool = False

    @property
    def envelope(self) -> OflHeader | None:
        return self.request.envelope if self.request else None

    @property
    def frame(self) -> Buffer | None:
        """The DSPK request, or None if the message is incomplete or is meant for the ofl transport itself."""
        is_frame = not self.envelope or carries_frame(self.envelope)
        return self.request.payload if self.request and is_frame else None

    @property
    def is_handshake(self) -> bool:
        return self.envelope is not None and self.envelope.kind == OflKind.HELLO

    @property
    def size(self) -> int:
        return len(self.request.payload or b"" if self.request else b"") + len(self.reply or b"")


@dataclass
class _Connection:
    number: int
    requests: Splitter
    replies: Splitter
    ofl: OflJudge
    arriving: _Call | None = None
    """The request that has only partly arrived."""
    unanswered: deque[_Call] = field(default_factory=deque)
    client_closed: bool = False
    worker_may_close: bool = False
    """The client has closed, or has sent something invalid that a worker may answer by closing."""
    unpaired: Missing | None = None
    """Set once replies can no longer be matched with requests. Later requests get it as the reason for no reply."""


class Pairer:
    """Tell it what each connection carries, and collect the exchanges from `ready`. Its memory is bounded."""

    def __init__(self, *, ofl: bool) -> None:
        self.exercised: set[str] = set()
        self._ofl, self._framing_rule = ofl, "dspk.ofl.response" if ofl else "dspk.tcp.framing"
        self._connections: dict[int, _Connection] = {}
        self._opened = 0
        self._queue: deque[_Call] = deque()
        self.now: float | None = None
        """When the bytes that are reported next arrived, in seconds since 1970. Without it exchanges have no times."""
        self._blocked_since: tuple[_Call, float] | None = None

    def open(self) -> int:
        """Register a new connection, and return its number."""
        self._opened += 1
        splitters = Splitter(ofl=self._ofl), Splitter(ofl=self._ofl)
        self._connections[self._opened] = _Connection(self._opened, *splitters, OflJudge(self.exercised))
        return self._opened

    def from_client(self, connection: int, data: Buffer) -> None:
        link, rest = self._connections[connection], memoryview(data)
        while rest and not (link.requests.broken or link.ofl.over_rdma):
            if not link.arriving:
                pipelined = any(not call.is_handshake for call in link.unanswered)
                link.arriving = self._enqueue(_Call(connection, pipelined, sent_at=self.now))
            piece, rest = link.requests.take(rest)
            if piece:
                self._request(link, link.arriving, piece)

    def from_worker(self, connection: int, data: Buffer) -> None:
        link, rest = self._connections[connection], memoryview(data)
        while rest and not link.unpaired:
            if not link.unanswered and not (link.arriving and not link.arriving.early_reply):
                got = f"bytes that start with {rest[:16].hex()}"
                self._blame_worker(link, Finding(ONE_REPLY, "no data until the next request", got))
                return
            piece, rest = link.replies.take(rest)
            if piece and piece.problem:
                self._blame_worker(link, Finding(self._framing_rule, *piece.problem))
            elif piece and link.unanswered:
                self._reply(link, piece)
            elif piece and link.arriving:
                link.arriving.early_reply = piece

    def is_in_a_request(self, connection: int) -> bool:
        return connection in self._connections and self._connections[connection].arriving is not None

    def client_ended(self, connection: int) -> None:
        link = self._connections[connection]
        link.client_closed = link.worker_may_close = True
        if link.arriving:  # an incomplete frame is not a request, so it gets no reply
            link.arriving.finished = True

    def worker_ended(self, connection: int) -> None:
        link = self._connections[connection]
        is_replaced = connection < self._opened  # a worker may close a connection when a newer one arrives
        if link.unanswered and not (link.worker_may_close or is_replaced or link.unanswered[0].is_handshake):
            if link.replies.between_messages:
                fault = Finding(ONE_REPLY, "a reply", "a connection that the worker closed")
            else:
                fault = Finding(self._framing_rule, *link.replies.truncation())
            self._blame_worker(link, fault, Missing.LOST)
        self._stop_pairing(link, Missing.LOST)

    def close(self, connection: int) -> None:
        self.client_ended(connection)
        self._stop_pairing(self._connections.pop(connection), Missing.LOST)

    def ready(self, now: float) -> Iterator[Exchange]:
        """The finished exchanges at the front of the queue. `now` is in seconds, on any clock."""
        while self._queue and (self._queue[0].finished or self._has_waited_enough(now)):
            call = self._queue.popleft()
            exchange = Exchange(call.connection, call.frame, faults=tuple(call.faults), rdma=call.rdma)
            if call.frame is not None:
                missing = call.missing if call.finished else Missing.UNSEEN
                exchange = replace(exchange, reply=call.reply, pipelined=call.pipelined, missing=missing)
                sent_at = call.sent_at and round(call.sent_at, 6)
                yield replace(exchange, sent_at=sent_at, round_trip_ms=call.round_trip_ms, abandoned=call.abandoned)
            elif call.faults or call.rdma:
                yield replace(exchange, missing=Missing.UNSEEN) if call.request and call.request.problem else exchange
            call.queued, call.faults = False, []
            if call.request and not call.is_handshake:
                call.request = Piece(call.envelope, None)  # free the payload, although a reply may still come

    def _has_waited_enough(self, now: float) -> bool:
        """Whether to give out the first call without its reply, because the queue is full or others are waiting."""
        if len(self._queue) > MAX_QUEUED_CALLS or sum(call.size for call in self._queue) > MAX_QUEUED_BYTES:
            return True
        if not any(call.finished for call in self._queue):
            return False
        if not self._blocked_since or self._blocked_since[0] is not self._queue[0]:
            self._blocked_since = self._queue[0], now
        return now - self._blocked_since[1] >= MAX_WAIT_SECONDS

    def _enqueue(self, call: _Call) -> _Call:
        if not call.queued:
            call.queued = True
            self._queue.append(call)
        return call

    def _request(self, link: _Connection, call: _Call, piece: Piece) -> None:
        link.arriving, call.request = None, piece
        self._enqueue(call)
        if piece.problem:
            call.faults.append(Finding(WELL_FORMED, *piece.problem))
        elif piece.envelope and piece.payload is not None:
            call.faults += link.ofl.request_faults(piece.envelope, piece.payload)
        if call.faults or (call.frame is not None and header_of(call.frame) is None):
            link.worker_may_close = True
        if call.pipelined and call.frame is None:  # for a DSPK frame, the client's judge reports this
            call.faults.append(Finding("dspk.client.one-outstanding", "a wait for the reply", "another message first"))
        if piece.problem or link.unpaired:
            call.finished, call.missing = True, link.unpaired or Missing.UNSEEN
            return
        link.unanswered.append(call)
        if call.early_reply:
            self._reply(link, call.early_reply)
        if len(link.unanswered) > MAX_QUEUED_CALLS:
            self._stop_pairing(link, Missing.UNSEEN)

    def _reply(self, link: _Connection, piece: Piece) -> None:
        self.exercised.add(self._framing_rule)
        for _ in range(_count_skipped(link.unanswered, piece) + 1):
            call = link.unanswered.popleft()
            call.finished = True
        if call.is_handshake:
            self._enqueue(call)  # even a late answer matters, because it may switch the connection to RDMA
        if not call.queued:
            return
        if piece.envelope and call.envelope and call.request:
            sent, got = call.request.payload or b"", piece.payload or b""
            call.faults += link.ofl.response_faults(call.envelope, sent, piece.envelope, got)
        if piece.envelope and piece.envelope.status < 0:
            call.missing = Missing.REFUSED
        else:
            call.reply, call.abandoned = piece.payload, link.client_closed
            if self.now is not None and call.sent_at is not None:
                call.round_trip_ms = round(1000 * (self.now - call.sent_at), 3)
        if link.ofl.over_rdma:
            call.rdma = True
            self._stop_pairing(link, Missing.UNSEEN)

    def _blame_worker(self, link: _Connection, fault: Finding, missing: Missing = Missing.UNSEEN) -> None:
        if link.unanswered and link.unanswered[0].queued:
            link.unanswered[0].faults.append(fault)
        elif not link.requests.broken:  # otherwise the worker may be answering a request that we could not parse
            self._enqueue(_Call(link.number, faults=[fault], finished=True))
        self._stop_pairing(link, missing)

    def _stop_pairing(self, link: _Connection, missing: Missing) -> None:
        link.unpaired = link.unpaired or missing
        while link.unanswered:
            call = link.unanswered.popleft()
            call.finished, call.missing = True, missing


def header_of(frame: Buffer | None) -> Header | None:
    """A frame's header, or None if there is no frame or it cannot be decoded."""
    try:
        return codec.decode_frame(frame or b"")[0]
    except CodecError:
        return None


def _count_skipped(unanswered: deque[_Call], reply: Piece) -> int:
    """How many requests the worker has skipped, judging by the op, seq and session that its reply echoes."""
    if len(unanswered) > 1 and unanswered[0].queued and (echo := header_of(reply.payload)):
        for count, sent in enumerate(header_of(call.frame) for call in unanswered):
            if sent and (sent.op, sent.seq, sent.session) == (echo.op, echo.seq, echo.session):
                return count
    return 0
