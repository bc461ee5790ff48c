"""Serves a worker on tcp:// or ofl://, with a mischief wherever the next cue says so."""

import contextlib
import math
import random
import selectors
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from servecheck.conformance.client.faulty_worker.turn import Cue, Ending, FickleWorker, Occasion, Turn, Unfit
from servecheck.conformance.dspk.judge.ofl import OflJudge, carries_frame
from servecheck.conformance.dspk.judge.request import WELL_FORMED
from servecheck.conformance.dspk.live.splitting import Piece, Splitter
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.dspk.server import listen
from servecheck.reference.dspk.transport import OFL_HELLO, Address, OflHeader, Stream
from servecheck.reference.findings import Finding
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import OFL_REFUSED, OflKind, Op

DOWN_SECONDS = 0.01
MAX_CONNECTIONS = 64
"""The oldest is closed to make room, so that a client which leaks them cannot use up the descriptors."""
_TICK_SECONDS, _CHUNK = 0.05, 1 << 18
_OCCASIONS: dict[int, Occasion] = {Op.HELLO: Occasion.HELLO, Op.STEP: Occasion.STEP}


@dataclass(eq=False)
class Link:
    """One connection."""

    number: int
    stream: Stream
    requests: Splitter
    ofl: OflJudge
    open: bool = True
    evicted: bool = False
    """A newer one has taken over. It is only watched for the client's close."""
    deaf: bool = False
    strays: bool = False
    """The client may not get to read the next reply, so that one is left alone."""
    awaited: Occasion | None = None
    """The request whose answer is not out yet."""
    exchange: Exchange | None = None
    """What to report once it is."""
    mischief: str = ""
    outbox: deque[tuple[float, bytes]] = field(default_factory=deque)
    ending: Ending = Ending.NONE
    hangs: bool = False
    """The answer will never be whole."""


class ChaosServer:
    """One thread serves every connection, so that exchanges are reported in the order in which they happened.

    `on_exchange` gets each with the name of its mischief, if it had one. `deadline` is the client's, in seconds.
    """

    def __init__(
        self,
        worker: FickleWorker,
        address: Address,
        on_exchange: Callable[[Exchange, str], None],
        *,
        deadline: float,
        seed: int = 0,
    ) -> None:
        self._listener, self.address = listen(address)
        self.worker = worker
        self.links: list[Link] = []
        self.done: Counter[str] = Counter()
        """How often it has done each mischief."""
        self.connections = 0
        self.troubled_at = time.monotonic()
        """When it last did harm."""
        self.exercised: set[str] = set()
        """The rules of the ofl transport that the traffic has put to the test."""
        self.cue: Cue | None = None
        self._cues: Iterator[Cue] = iter(())
        self._on_exchange, self._deadline, self._random = on_exchange, deadline, random.Random(seed)
        self._down_until: float | None = None
        self._stopping = False
        self._selector = selectors.DefaultSelector()
        self._listen()

    def plan(self, cues: Iterable[Cue]) -> None:
        """Follow these cues from now on. One that does not fit its request is passed over."""
        self._cues = iter(cues)
        self.cue = next(self._cues, None)

    def serve(self, seconds: float = math.inf) -> None:
        """Returns after so long, or after `stop`."""
        ends_at = time.monotonic() + seconds
        while not self._stopping and (left := ends_at - time.monotonic()) > 0:
            self._selector.select(min(self.pump(), left))

    def stop(self) -> None:
        """Safe in a signal handler, and from any thread."""
        self._stopping = True

    def close(self) -> None:
        for link in self.links[:]:
            self._close(link)
        self._listener.close()
        self._selector.close()

    def fileno(self) -> int:
        """For a caller that has its own loop: readable when `pump` has something to do."""
        return self._selector.fileno()

    def go_down(self, seconds: float = math.inf) -> None:
        """Close every connection, and refuse new ones for so long."""
        for link in self.links[:]:
            self._close(link)
        if self._down_until is None:
            self._selector.unregister(self._listener)
            family, place = self._listener.family, self._listener.getsockname()
            self._listener.close()
            self._listener = socket.socket(family)  # bound, so that nobody else gets the port
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind(place)
        self.troubled_at = time.monotonic()
        self._down_until = self.troubled_at + seconds

    def jam(self, seconds: float) -> None:
        """Like `go_down`, but a new connection gets no answer at all, as from a host that is switched off."""
        self.go_down(seconds)
        self._listener.listen(0)
        with socket.socket(self._listener.family) as filler:  # it takes the one place in the queue
            filler.connect(self._listener.getsockname())

    def give_up(self) -> list[Link]:
        """The client's round is over, so each STEP that still awaits its reply is lost. Returns their connections."""
        self.pump()
        overdue = [link for link in self.links if link.awaited is Occasion.STEP and link.exchange]
        for link in overdue:
            self._report(link, delivered=False)
        return overdue

    def come_up(self) -> None:
        if self._down_until is not None:
            self._down_until, self.troubled_at = None, time.monotonic()
            self._listen()

    def pump(self) -> float:
        """Deal with all that has arrived or is due, without waiting. Returns the seconds until more is due."""
        if self._down_until is not None and time.monotonic() >= self._down_until:
            self.come_up()
        if ready := {key.fileobj for key, _ in self._selector.select(0)}:
            for link in [link for link in self.links if link.stream.socket in ready]:
                self._read(link)
            while self._listener in ready and self._down_until is None and (admitted := self._admit()):
                self._read(admitted)
        for link in self.links[:]:
            self._flush(link)
        due = [link.outbox[0][0] for link in self.links if link.outbox] + [self._down_until or math.inf]
        return max(0.0, min(_TICK_SECONDS, min(due) - time.monotonic()))

    def _listen(self) -> None:
        self._listener.listen()
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def _admit(self) -> Link | None:
        try:
            stream = Stream(self._listener.accept()[0], None)
        except OSError:
            return None
        stream.socket.setblocking(False)
        for old in self.links[:]:
            self._read(old)  # what the client sent before it came back
        for old in self.links if self.address.scheme == "tcp" else ():  # the newest wins
            self._report(old, delivered=False)
            old.evicted = True
            old.outbox.clear()
            with contextlib.suppress(OSError):
                old.stream.socket.shutdown(socket.SHUT_WR)
        if len(self.links) >= MAX_CONNECTIONS:
            self._close(self.links[0])
        self.connections += 1
        link = Link(self.connections, stream, Splitter(ofl=self.address.scheme == "ofl"), OflJudge(self.exercised))
        self.links.append(link)
        self._selector.register(stream.socket, selectors.EVENT_READ)
        turn = Turn(self.worker, b"", None, self._deadline, self._random)
        if name := self._misbehave(turn, Occasion.CONNECTION):
            self._on_exchange(Exchange(link.number, None), name)
            self._close(link, reset=turn.ending is Ending.RESET)
        return link

    def _read(self, link: Link) -> None:
        while link.open and not link.deaf:
            try:
                data = memoryview(link.stream.socket.recv(_CHUNK))
            except BlockingIOError:
                return
            except OSError:  # a reset: the client has closed with something unread
                self._close(link)
                self._on_exchange(Exchange(link.number, None, missing=Missing.UNSEEN), "")
                return
            if not data:
                self._close(link)
            while data and link.open and not link.evicted:
                piece, data = link.requests.take(data)
                if piece:
                    self._answer(link, piece)

    def _answer(self, link: Link, piece: Piece) -> None:
        if piece.problem:
            self._on_exchange(Exchange(link.number, None, faults=(Finding(WELL_FORMED, *piece.problem),)), "")
            self._close(link)
            return
        asked, request = piece.envelope, bytes(piece.payload or b"")
        faults = tuple(link.ofl.request_faults(asked, request)) if asked else ()
        turn, occasion = self._turn(asked, request)
        is_frame, pipelined = not asked or carries_frame(asked), link.awaited in _OCCASIONS.values()
        for other in self.links if occasion else [link]:  # the client has given up on what it still awaited
            self._report(other, delivered=False)
        link.mischief = self._misbehave(turn, occasion) if occasion and not link.strays else ""
        if asked and turn.envelope and occasion is Occasion.HANDSHAKE:
            deque(link.ofl.response_faults(asked, request, turn.envelope, turn.reply), 0)  # the judge has to know it
        pieces, due = turn.deliver(turn.wire()), link.outbox[-1][0] if link.outbox else time.monotonic()
        for pause, part in pieces:
            link.outbox.append((due := due + pause, part))
        reply = turn.reply if is_frame and not turn.missing else None
        missing = turn.missing or Missing.LOST
        link.exchange = Exchange(link.number, request if is_frame else None, reply, pipelined, missing, faults)
        link.awaited, link.hangs = occasion, turn.missing is Missing.LOST
        link.strays, link.ending = turn.strays, turn.ending

    def _turn(self, asked: OflHeader | None, request: bytes) -> tuple[Turn, Occasion | None]:
        """What the reference would do with a message."""
        turn = Turn(self.worker, request, None, self._deadline, self._random)
        if asked and asked.kind == OflKind.HELLO and len(request) == OFL_HELLO.size:
            offer = OFL_HELLO.unpack(request)
            objection = offer.objection()
            answer = offer._replace(max_inflight=1, status=OFL_REFUSED * bool(objection), text=objection.encode())
            turn.envelope, turn.reply = OflHeader(kind=OflKind.HELLO_ANSWER), OFL_HELLO.pack(answer)
            return turn, Occasion.HANDSHAKE
        if asked:
            turn.envelope = OflHeader(
                kind=OflKind.RESPONSE, op=asked.op, req_id=asked.req_id, generation=asked.generation
            )
            if not carries_frame(asked):
                turn.reply = request
                return turn, None
        try:
            return turn, _OCCASIONS.get(codec.decode_frame(request)[0].op)
        except CodecError:
            return turn, None

    def _misbehave(self, turn: Turn, occasion: Occasion) -> str:
        """The name of what was done, if anything was."""
        if not (cue := self.cue) or cue.mischief.occasion is not occasion:
            return ""
        if cue.skip:
            self.cue = cue._replace(skip=cue.skip - 1)
            return ""
        turn.cue = cue
        try:
            cue.mischief.act(turn)
        except (Unfit, CodecError):  # the latter for a malformed request
            self.cue = cue._replace(tries=cue.tries - 1) if cue.tries > 1 else next(self._cues, None)
            return ""
        self.cue = next(self._cues, None)
        self.done[cue.mischief.name] += 1
        if not cue.mischief.harmless:
            self.troubled_at = time.monotonic()
        return cue.mischief.name

    def _flush(self, link: Link) -> None:
        while link.outbox and link.outbox[0][0] <= time.monotonic():
            _, part = link.outbox.popleft()
            try:
                sent = link.stream.socket.send(part)
            except BlockingIOError:
                sent = 0
            except OSError:
                self._close(link)
                return
            if sent < len(part):
                link.outbox.appendleft((time.monotonic() + _TICK_SECONDS / 10, part[sent:]))
            elif not link.outbox:
                self._finish(link)

    def _finish(self, link: Link) -> None:
        if not link.hangs:
            self._report(link, delivered=True)
            link.awaited = None
        if link.ending is Ending.DOWN:
            self.go_down(DOWN_SECONDS)
        elif link.ending is Ending.DEAF:
            link.deaf = True
            self._selector.unregister(link.stream.socket)
        elif link.ending is not Ending.NONE:
            self._close(link, reset=link.ending is Ending.RESET)

    def _report(self, link: Link, *, delivered: bool) -> None:
        if exchange := link.exchange:
            link.exchange = None
            seen = exchange if delivered else replace(exchange, reply=None, missing=Missing.LOST)
            self._on_exchange(seen, link.mischief)

    def _close(self, link: Link, *, reset: bool = False) -> None:
        if link.open:
            self._report(link, delivered=False)
            if link.awaited and link.mischief and link.hangs:
                self.troubled_at = time.monotonic()
            link.open = False
            link.outbox.clear()
            self.links.remove(link)
            if not link.deaf:
                self._selector.unregister(link.stream.socket)
            link.stream.close(reset=reset)
