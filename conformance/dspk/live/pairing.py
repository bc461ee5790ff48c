"""Turns the bytes that pass a tap into exchanges, in the order in which their requests began. Free of I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from servecheck.conformance.dspk.judge.ofl import OflJudge, carries_frame
from servecheck.conformance.dspk.judge.request import WELL_FORMED
from servecheck.conformance.dspk.live.splitting import Piece, Splitter
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.dspk.transport import OflHeader
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import OflKind

PATIENCE = 2.0
"""The seconds for which an unanswered request may hold up the answered ones behind it."""
MAX_HELD_BYTES = 48 << 20
MAX_HELD_TURNS = 1024
ONE_REPLY = "dspk.frame.one-reply"


@dataclass(eq=False)
class _Turn:
    """One message of the client's, from its first byte on, and what came back."""

    connection: int
    pipelined: bool = False
    request: Piece | None = None
    reply: Buffer | None = None
    missing: Missing = Missing.LOST
    faults: list[Finding] = field(default_factory=list)
    settled: bool = False
    """No reply is awaited any more."""
    early_reply: Piece | None = None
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
        is_frame = self.request and (not self.envelope or carries_frame(self.envelope))
        return self.request.payload if self.request and is_frame else None

    @property
    def is_handshake(self) -> bool:
        return self.envelope is not None and self.envelope.kind == OflKind.HELLO

    @property
    def size(self) -> int:
        return len(self.request.payload or b"" if self.request else b"") + len(self.reply or b"")


@dataclass
class _Link:
    number: int
    requests: Splitter
    replies: Splitter
    ofl: OflJudge
    arriving: _Turn | None = None
    awaiting: deque[_Turn] = field(default_factory=deque)
    hung_up: bool = False
    may_close: bool = False
    """The client has hung up, or sent something that a worker may answer by hanging up."""
    deaf: Missing | None = None
    """Once replies can no longer be paired with requests: what later requests are marked with."""


class Wiretap:
    """Tell it what each connection carries, and collect the exchanges from `ready`. What it holds is bounded."""

    def __init__(self, *, ofl: bool) -> None:
        self.exercised: set[str] = set()
        self._ofl, self._framing = ofl, "dspk.ofl.response" if ofl else "dspk.tcp.framing"
        self._links: dict[int, _Link] = {}
        self._opened = 0
        self._queue: deque[_Turn] = deque()
        self.now: float | None = None
        """When the next bytes arrived, in seconds since 1970. Exchanges have times if this is kept up to date."""
        self._held_up: tuple[_Turn, float] | None = None

    def open(self) -> int:
        """Returns the new connection's number."""
        self._opened += 1
        splitters = Splitter(ofl=self._ofl), Splitter(ofl=self._ofl)
        self._links[self._opened] = _Link(self._opened, *splitters, OflJudge(self.exercised))
        return self._opened

    def from_client(self, connection: int, data: Buffer) -> None:
        link, rest = self._links[connection], memoryview(data)
        while rest and not (link.requests.broken or link.ofl.over_rdma):
            turn = link.arriving or self._begin(link)
            piece, rest = link.requests.take(rest)
            if piece:
                self._request(link, turn, piece)

    def from_worker(self, connection: int, data: Buffer) -> None:
        link, rest = self._links[connection], memoryview(data)
        while rest and not link.deaf:
            if not link.awaiting and not (link.arriving and not link.arriving.early_reply):
                self._blame_worker(link, Finding(ONE_REPLY, "silence until the next request", _excerpt(rest)))
                return
            piece, rest = link.replies.take(rest)
            if piece and piece.problem:
                self._blame_worker(link, Finding(self._framing, *piece.problem))
            elif piece and link.awaiting:
                self._reply(link, piece)
            elif piece and link.arriving:
                link.arriving.early_reply = piece

    def is_in_a_request(self, connection: int) -> bool:
        return connection in self._links and self._links[connection].arriving is not None

    def client_ended(self, connection: int) -> None:
        link = self._links[connection]
        link.hung_up = link.may_close = True
        if link.arriving:  # half a frame is no request
            link.arriving.settled = True

    def worker_ended(self, connection: int) -> None:
        link = self._links[connection]
        evicted = connection < self._opened
        if link.awaiting and not (link.may_close or evicted or link.awaiting[0].is_handshake):
            if link.replies.between_messages:
                fault = Finding(ONE_REPLY, "a reply", "a connection that the worker closed")
            else:
                fault = Finding(self._framing, *link.replies.shortfall())
            self._blame_worker(link, fault, Missing.LOST)
        self._stop_pairing(link, Missing.LOST)

    def close(self, connection: int) -> None:
        self.client_ended(connection)
        self._stop_pairing(self._links.pop(connection), Missing.LOST)

    def ready(self, now: float) -> Iterator[Exchange]:
        """The exchanges that are complete and have nothing before them. `now` is any clock's seconds."""
        while self._queue and (self._queue[0].settled or self._out_of_patience(now)):
            turn = self._queue.popleft()
            turn.queued = False
            if turn.frame is not None:
                missing = turn.missing if turn.settled else Missing.UNSEEN
                seen = turn.connection, turn.frame, turn.reply, turn.pipelined, missing, tuple(turn.faults)
                sent_at = turn.sent_at and round(turn.sent_at, 6)
                yield Exchange(*seen, sent_at=sent_at, round_trip_ms=turn.round_trip_ms, abandoned=turn.abandoned)
            elif turn.faults or turn.rdma:
                missing = Missing.UNSEEN if turn.request and turn.request.problem else Missing.LOST
                yield Exchange(turn.connection, None, missing=missing, faults=tuple(turn.faults), rdma=turn.rdma)
            turn.faults = []
            if turn.request and not turn.is_handshake:
                turn.request = Piece(turn.envelope, None)

    def _out_of_patience(self, now: float) -> bool:
        if len(self._queue) > MAX_HELD_TURNS or sum(turn.size for turn in self._queue) > MAX_HELD_BYTES:
            return True
        if not any(turn.settled for turn in self._queue):
            return False
        if not self._held_up or self._held_up[0] is not self._queue[0]:
            self._held_up = self._queue[0], now
        return now - self._held_up[1] >= PATIENCE

    def _enqueue(self, turn: _Turn) -> _Turn:
        if not turn.queued:
            turn.queued = True
            self._queue.append(turn)
        return turn

    def _begin(self, link: _Link) -> _Turn:
        pipelined = any(not turn.is_handshake for turn in link.awaiting)
        link.arriving = self._enqueue(_Turn(link.number, pipelined, sent_at=self.now))
        return link.arriving

    def _request(self, link: _Link, turn: _Turn, piece: Piece) -> None:
        link.arriving, turn.request = None, piece
        self._enqueue(turn)
        if piece.problem:
            turn.faults.append(Finding(WELL_FORMED, *piece.problem))
        elif piece.envelope and piece.payload is not None:
            turn.faults += link.ofl.request_faults(piece.envelope, piece.payload)
        if turn.faults or (turn.frame is not None and _identity(turn.frame) is None):
            link.may_close = True
        if turn.pipelined and turn.frame is None:
            turn.faults.append(Finding("dspk.client.one-outstanding", "a wait for the reply", "another message first"))
        if piece.problem or link.deaf:
            turn.settled, turn.missing = True, link.deaf or Missing.UNSEEN
            return
        link.awaiting.append(turn)
        if turn.early_reply:
            self._reply(link, turn.early_reply)
        if len(link.awaiting) > MAX_HELD_TURNS:
            self._stop_pairing(link, Missing.UNSEEN)

    def _reply(self, link: _Link, piece: Piece) -> None:
        self.exercised.add(self._framing)
        for _ in range(_skipped(link.awaiting, piece)):
            link.awaiting.popleft().settled = True
        turn = link.awaiting.popleft()
        turn.settled = True
        if turn.is_handshake:
            self._enqueue(turn)  # however late its answer is, it says whether the frames will be seen
        if not turn.queued:
            return
        if piece.envelope and turn.envelope and turn.request:
            sent, got = turn.request.payload or b"", piece.payload or b""
            turn.faults += link.ofl.response_faults(turn.envelope, sent, piece.envelope, got)
        if piece.envelope and piece.envelope.status < 0:
            turn.missing = Missing.REFUSED
        else:
            turn.reply, turn.abandoned = piece.payload, link.hung_up
            if self.now is not None and turn.sent_at is not None:
                turn.round_trip_ms = round(1000 * (self.now - turn.sent_at), 3)
        if link.ofl.over_rdma:
            turn.rdma = True
            self._stop_pairing(link, Missing.UNSEEN)

    def _blame_worker(self, link: _Link, fault: Finding, missing: Missing = Missing.UNSEEN) -> None:
        if link.awaiting and link.awaiting[0].queued:
            link.awaiting[0].faults.append(fault)
        elif not link.requests.broken:  # otherwise this may be the answer to something that could not be read
            self._enqueue(_Turn(link.number, faults=[fault], settled=True))
        self._stop_pairing(link, missing)

    def _stop_pairing(self, link: _Link, missing: Missing) -> None:
        link.deaf = link.deaf or missing
        while link.awaiting:
            turn = link.awaiting.popleft()
            turn.settled, turn.missing = True, missing


def _identity(frame: Buffer | None) -> tuple[int, int, int] | None:
    """What a reply echoes of a readable frame."""
    try:
        header, _ = codec.decode_frame(frame or b"")
    except CodecError:
        return None
    return header.op, header.seq, header.session


def _skipped(awaiting: deque[_Turn], reply: Piece) -> int:
    """How many requests the worker passed over, if this reply echoes a later one than the first."""
    if len(awaiting) == 1 or not awaiting[0].queued or (echoed := _identity(reply.payload)) is None:
        return 0
    return next((count for count, turn in enumerate(awaiting) if _identity(turn.frame) == echoed), 0)


def _excerpt(data: memoryview) -> str:
    return f"bytes that start with {data[:16].hex()}"
