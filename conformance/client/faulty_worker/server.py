"""Serves a worker on tcp:// or ofl://, and injects the planned faults into its responses."""

import contextlib
import math
import random
import selectors
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from servecheck.conformance.client.faulty_worker.injection import (
    AfterReply,
    DoesNotApply,
    ForgetfulWorker,
    PlannedFault,
    Response,
    SlowReading,
    Trigger,
)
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
OPENING_SECONDS = 10.0
"""How long the spec lets a client wait for a connect, a handshake or a HELLO that gets no answer."""
MAX_CONNECTIONS = 64
"""Above this the oldest connection is closed, so that a client which leaks them cannot use up our file descriptors."""
_TICK_SECONDS, _CHUNK = 0.05, 1 << 18
_TRIGGERS: dict[int, Trigger] = {Op.HELLO: Trigger.HELLO, Op.STEP: Trigger.STEP}


@dataclass(eq=False)
class ClientConnection:
    """The server's state for one connection."""

    number: int
    stream: Stream
    requests: Splitter
    ofl: OflJudge
    open: bool = True
    evicted: bool = False
    """True once a newer connection has taken over. This one is then read only to see whether the client closes it."""
    slow_reading: SlowReading | None = None
    burst_left: float = 0
    resume_at: float | None = None
    """While a slow reader pauses: the time at which it reads again."""
    has_extra_bytes: bool = False
    """True after stray bytes were sent. They may spoil the next reply too, so no fault is injected into that one."""
    awaited: Trigger | None = None
    """The kind of request whose response has not been sent completely yet."""
    exchange: Exchange | None = None
    """The exchange to report when that response has been sent, or lost."""
    fault: str = ""
    outbox: deque[tuple[float, bytes]] = field(default_factory=deque)
    after_reply: AfterReply = AfterReply.NONE
    never_completes: bool = False
    """True if the injected fault withholds all or part of the response."""


class ChaosServer:
    """One thread serves every connection, so that exchanges are reported in the order in which they happened.

    `on_exchange` is called with each exchange and the name of the fault injected into it, or an empty name.
    `deadline` is the client's deadline in seconds; faults that delay a response pause for a share of it.
    """

    def __init__(
        self,
        worker: ForgetfulWorker,
        address: Address,
        on_exchange: Callable[[Exchange, str], None],
        *,
        deadline: float,
        seed: int = 0,
    ) -> None:
        self._listener, self.address = listen(address)
        self.worker = worker
        self.clients: list[ClientConnection] = []
        self.done: Counter[str] = Counter()
        """How often each fault has been injected, by name."""
        self.connections = 0
        self.last_fault_at = time.monotonic()
        """The monotonic time at which the worker last misbehaved."""
        self.slowed: set[int] = set()
        """The numbers of the connections on which the client has written to a slow reader."""
        self.exercised: set[str] = set()
        """The ids of the ofl transport's rules for which the traffic has given evidence."""
        self.planned: PlannedFault | None = None
        self._plan: Iterator[PlannedFault] = iter(())
        self._on_exchange, self._deadline, self._random = on_exchange, deadline, random.Random(seed)
        self._down_until: float | None = None
        self._stalled: ClientConnection | None = None
        self._stall_ends_at = 0.0
        """Until this time the client may be waiting for the answer to a stalled connect, handshake or HELLO."""
        self._stopping = False
        self._selector = selectors.DefaultSelector()
        self._listen()

    @property
    def healthy_since(self) -> float:
        """The time from which the client has had a chance to recover: after the last fault and any wait for it."""
        return max(self.last_fault_at, min(self._stall_ends_at, time.monotonic()))

    def plan(self, plan: Iterable[PlannedFault]) -> None:
        """Replace the faults to inject, in order. A fault that does not apply to its request is skipped."""
        self._plan = iter(plan)
        self.planned = next(self._plan, None)

    def serve(self, seconds: float = math.inf) -> None:
        """Serve for this many seconds, or until `stop` is called."""
        ends_at = time.monotonic() + seconds
        while not self._stopping and (left := ends_at - time.monotonic()) > 0:
            self._selector.select(min(self.pump(), left))

    def stop(self) -> None:
        """Make `serve` return. It may be called from a signal handler or from any thread."""
        self._stopping = True

    def close(self) -> None:
        for client in self.clients[:]:
            self._close(client)
        self._listener.close()
        self._selector.close()

    def fileno(self) -> int:
        """A file descriptor that is readable when `pump` has work, for callers with their own event loop."""
        return self._selector.fileno()

    def go_down(self, seconds: float = math.inf) -> None:
        """Close every connection, and refuse new ones for this many seconds."""
        for client in self.clients[:]:
            self._close(client)
        if self._down_until is None:
            self._selector.unregister(self._listener)
            family, place = self._listener.family, self._listener.getsockname()
            self._listener.close()
            self._listener = socket.socket(family)  # bound but not listening, which keeps the port ours
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind(place)
        self.last_fault_at = time.monotonic()
        self._down_until = self.last_fault_at + seconds

    def ignore_connections(self, seconds: float) -> None:
        """Like `go_down`, but a new connection gets no answer at all, as from a host that is switched off."""
        self.go_down(seconds)
        self._listener.listen(0)
        self._stalled, self._stall_ends_at = None, time.monotonic() + seconds + OPENING_SECONDS
        # This connection fills the accept queue, so the kernel ignores further SYNs.
        with socket.socket(self._listener.family) as filler:
            filler.connect(self._listener.getsockname())

    def end_round(self) -> list[ClientConnection]:
        """Report each STEP that still awaits its reply as lost, since the round is over. Return their connections."""
        self.pump()
        overdue = [client for client in self.clients if client.awaited is Trigger.STEP and client.exchange]
        for client in overdue:
            self._report(client, delivered=False)
        return overdue

    def come_up(self) -> None:
        if self._down_until is not None:
            self._down_until, self.last_fault_at = None, time.monotonic()
            self._listen()

    def pump(self) -> float:
        """Handle all input and all output that is due, without waiting. Return the seconds until more is due."""
        if self._down_until is not None and time.monotonic() >= self._down_until:
            self.come_up()
        if ready := {key.fileobj for key, _ in self._selector.select(0)}:
            for client in [client for client in self.clients if client.stream.socket in ready]:
                self._read(client)
            while self._listener in ready and self._down_until is None and (admitted := self._admit()):
                self._read(admitted)
        for client in self.clients[:]:
            if client.slow_reading and client.resume_at and client.resume_at <= time.monotonic():
                client.resume_at, client.burst_left = None, client.slow_reading.burst
                self._selector.register(client.stream.socket, selectors.EVENT_READ)
            self._flush(client)
        due = [client.outbox[0][0] for client in self.clients if client.outbox] + [self._down_until or math.inf]
        due += [client.resume_at for client in self.clients if client.resume_at]
        return max(0.0, min(_TICK_SECONDS, min(due) - time.monotonic()))

    def _listen(self) -> None:
        self._listener.listen()
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def _admit(self) -> ClientConnection | None:
        try:
            stream = Stream(self._listener.accept()[0], None)
        except OSError:
            return None
        stream.socket.setblocking(False)
        for old in self.clients[:]:
            self._read(old)  # first handle what the client sent before it reconnected
        for old in self.clients if self.address.scheme == "tcp" else ():  # on tcp, the newest connection wins
            self._report(old, delivered=False)
            old.evicted = True
            old.outbox.clear()
            with contextlib.suppress(OSError):
                old.stream.socket.shutdown(socket.SHUT_WR)
        if len(self.clients) >= MAX_CONNECTIONS:
            self._close(self.clients[0])
        self.connections += 1
        client = ClientConnection(
            self.connections, stream, Splitter(ofl=self.address.scheme == "ofl"), OflJudge(self.exercised)
        )
        self.clients.append(client)
        self._selector.register(stream.socket, selectors.EVENT_READ)
        response = Response(self.worker, b"", None, self._deadline, self._random)
        if name := self._inject(response, Trigger.CONNECTION):
            self._on_exchange(Exchange(client.number, None), name)
            self._close(client, reset=response.after_reply is AfterReply.RESET)
        return client

    def _read(self, client: ClientConnection) -> None:
        if client.slow_reading and not client.outbox:
            self._read_slowly(client, client.slow_reading)
        while client.open and not client.slow_reading:
            try:
                data = memoryview(client.stream.socket.recv(_CHUNK))
            except BlockingIOError:
                return
            except OSError:  # a TCP reset: the client closed without reading all of our reply
                self._close(client)
                self._on_exchange(Exchange(client.number, None, missing=Missing.UNSEEN), "")
                return
            if not data:
                self._close(client)
            while data and client.open and not client.evicted:
                piece, data = client.requests.take(data)
                if piece:
                    self._answer(client, piece)

    def _read_slowly(self, client: ClientConnection, how: SlowReading) -> None:
        """Discard one chunk. If the burst is used up, only peek at it, and start a pause."""
        if client.resume_at or not client.open:
            return
        must_pause = client.burst_left <= 0
        try:
            size = len(client.stream.socket.recv(_CHUNK, socket.MSG_PEEK if must_pause else 0))
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            self._close(client)
        elif must_pause:
            # A fixed size keeps the kernel from enlarging the buffer until it holds the rest of the client's write.
            client.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK)
            self.slowed.add(client.number)
            client.resume_at = time.monotonic() + how.pause * self._deadline
            self._selector.unregister(client.stream.socket)
        client.burst_left -= size

    def _answer(self, client: ClientConnection, piece: Piece) -> None:
        if piece.problem:
            self._on_exchange(Exchange(client.number, None, faults=(Finding(WELL_FORMED, *piece.problem),)), "")
            self._close(client)
            return
        envelope, request = piece.envelope, bytes(piece.payload or b"")
        faults = tuple(client.ofl.request_faults(envelope, request)) if envelope else ()
        response, trigger = self._normal_response(envelope, request)
        is_frame, pipelined = not envelope or carries_frame(envelope), client.awaited in _TRIGGERS.values()
        for other in self.clients if trigger else [client]:  # a new request means that earlier replies came too late
            self._report(other, delivered=False)
        self._end_stall()
        client.fault = self._inject(response, trigger) if trigger and not client.has_extra_bytes else ""
        if client.fault and trigger is not Trigger.STEP and response.planned and response.planned.fault.stalls:
            self._stalled, self._stall_ends_at = client, time.monotonic() + OPENING_SECONDS
        if envelope and response.envelope and trigger is Trigger.HANDSHAKE:
            # The findings are about our own answer, and are dropped. The call tells the judge how the handshake ended.
            list(client.ofl.response_faults(envelope, request, response.envelope, response.reply))
        pieces, due = response.deliver(response.wire()), client.outbox[-1][0] if client.outbox else time.monotonic()
        for pause, part in pieces:
            client.outbox.append((due := due + pause, part))
        reply = response.reply if is_frame and not response.missing else None
        missing = response.missing or Missing.LOST
        client.exchange = Exchange(client.number, request if is_frame else None, reply, pipelined, missing, faults)
        client.awaited, client.never_completes = trigger, response.missing is Missing.LOST
        client.has_extra_bytes, client.after_reply = response.has_extra_bytes, response.after_reply
        client.slow_reading = response.slow_reading

    def _end_stall(self) -> None:
        self._stall_ends_at = min(self._stall_ends_at, time.monotonic())

    def _normal_response(self, envelope: OflHeader | None, request: bytes) -> tuple[Response, Trigger | None]:
        """The response that the reference server would give, and the trigger that this request counts as."""
        response = Response(self.worker, request, None, self._deadline, self._random)
        if envelope and envelope.kind == OflKind.HELLO and len(request) == OFL_HELLO.size:
            offer = OFL_HELLO.unpack(request)
            objection = offer.objection()
            answer = offer._replace(max_inflight=1, status=OFL_REFUSED if objection else 0, text=objection.encode())
            response.envelope, response.reply = OflHeader(kind=OflKind.HELLO_ANSWER), OFL_HELLO.pack(answer)
            return response, Trigger.HANDSHAKE
        if envelope:
            response.envelope = OflHeader(
                kind=OflKind.RESPONSE, op=envelope.op, req_id=envelope.req_id, generation=envelope.generation
            )
            if not carries_frame(envelope):
                response.reply = request
                return response, None
        try:
            return response, _TRIGGERS.get(codec.decode_frame(request)[0].op)
        except CodecError:
            return response, None

    def _inject(self, response: Response, trigger: Trigger) -> str:
        """Inject the next planned fault if it is due. Return its name, or an empty string."""
        if not (planned := self.planned) or planned.fault.trigger is not trigger:
            return ""
        if planned.skip:
            self.planned = planned._replace(skip=planned.skip - 1)
            return ""
        response.planned = planned
        try:
            planned.fault.inject(response)
        except (DoesNotApply, CodecError):  # CodecError: the client's request is malformed
            self.planned = planned._replace(tries=planned.tries - 1) if planned.tries > 1 else next(self._plan, None)
            return ""
        self.planned = next(self._plan, None)
        self.done[planned.fault.name] += 1
        if not planned.fault.harmless:
            self.last_fault_at = time.monotonic()
        return planned.fault.name

    def _flush(self, client: ClientConnection) -> None:
        while client.outbox and client.outbox[0][0] <= time.monotonic():
            _, part = client.outbox.popleft()
            try:
                sent = client.stream.socket.send(part)
            except BlockingIOError:
                sent = 0
            except OSError:
                self._close(client)
                return
            if sent < len(part):
                client.outbox.appendleft((time.monotonic() + _TICK_SECONDS / 10, part[sent:]))
            elif not client.outbox:
                self._finish(client)

    def _finish(self, client: ClientConnection) -> None:
        if not client.never_completes:
            self._report(client, delivered=True)
            client.awaited = None
        if client.after_reply is AfterReply.DOWN:
            self.go_down(DOWN_SECONDS)
        elif client.after_reply is not AfterReply.NONE:
            self._close(client, reset=client.after_reply is AfterReply.RESET)

    def _report(self, client: ClientConnection, *, delivered: bool) -> None:
        if exchange := client.exchange:
            client.exchange = None
            seen = exchange if delivered else replace(exchange, reply=None, missing=Missing.LOST)
            self._on_exchange(seen, client.fault)

    def _close(self, client: ClientConnection, *, reset: bool = False) -> None:
        if client.open:
            self._report(client, delivered=False)
            if client.awaited and client.fault and client.never_completes:
                self.last_fault_at = time.monotonic()
            client.open = False
            client.outbox.clear()
            self.clients.remove(client)
            if client is self._stalled:
                self._end_stall()
            if not client.resume_at:
                self._selector.unregister(client.stream.socket)
            client.stream.close(reset=reset)
