"""A line to one worker. Each exchange on it is timed first, and judged afterwards."""

import contextlib
import re
import secrets
import time
from dataclasses import replace
from typing import NamedTuple

from servecheck.conformance.cases import CannotRun, Case, Violation
from servecheck.conformance.dspk.driver.discovery import Discovery, stranger
from servecheck.conformance.dspk.driver.link import Link
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.conformance.dspk.live.audit import Audit, Side
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.process.service import Startup
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import Step, StepReply
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import Address
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op

MOST_LOST_IN_A_ROW = 3


class Answer(NamedTuple):
    ms: float
    body: memoryview | None
    """None if the request was refused, or its reply lost or unreadable."""


class Line:
    """Raises CannotRun once the worker is of no more use. What it has done wrong until then is in `audit`."""

    def __init__(self, address: Address, timeout: float, seed: int, role: str = "worker") -> None:
        self.address, self.name = address, f"the {role} at {address}"
        self.audit = Audit(Side.WORKER)
        self.session: Session
        self.peer: object = None
        """The same for two lines to one worker, whatever names they know it by."""
        self.restarts = 0
        """How often the worker has been left without its windows."""
        self._timeout, self._case = timeout, Case(role, "dspk", (), seed)
        self._link: Link | None = None
        self._connections = self._lost_in_a_row = self._pings = 0

    def connect(self, profile: Profile) -> Link:
        """Sends nothing, so that it is enough for PINGs."""
        target = WorkerTarget(self.address, None, self._timeout, Startup(0, lambda _: None), stranger(profile))
        self._link = Link(target, self._case)
        return self._link

    def discover(self, profile: Profile, model: str = "") -> Session:
        """Learn the worker's terms. This evicts its engine. `model` names what the profile is known to fit."""
        link = self.connect(profile)
        try:
            facts = Discovery(link, profile).facts()
            self.peer = link.connection.stream.socket.getpeername()
        except CannotRun as error:
            if model and (misfit := re.search(r"does not fit: (.*)\. Give --profile", str(error))):
                raise CannotRun(f"{self.name} and {model} differ in shape: {misfit[1]}") from None
            raise CannotRun(str(error) if str(self.address) in str(error) else f"{self.name}: {error}") from None
        except Violation as violation:
            self._note(replace(violation.finding, exchange=tuple(link.evidence())))
            raise CannotRun(f"no session can be opened on {self.name}: {violation}") from None
        finally:
            link.disconnect()
        self._link = self.session = Session(link.target, facts, self._case)
        return self.session

    def reaches_same_worker(self, other: "Line") -> bool:
        """Whether two addresses lead to one worker, be it through another name, another interface or a proxy.

        Both get a HELLO with the same new session id and seq. One worker must refuse the second as STALE_SEQ.
        """
        session_id = secrets.randbelow((1 << 31) - 1) + 1
        for line in self, other:
            try:
                hello = codec.encode_frame(Op.HELLO, 1, session_id, line.session.hello_body())
                status = read_reply(line.session.round_trip(hello))[0].status
            except (Violation, CodecError) as error:
                raise CannotRun(f"{line.name} no longer accepts a HELLO: {error}") from None
            line.close()
        return status == FrameStatus.STALE_SEQ or self.peer == other.peer

    def close(self) -> None:
        if self._link:
            self._link.disconnect()

    def restart(self, session_id: int | None = None, **changes: int) -> None:
        """Open a new session. `changes` are to its HELLO."""
        session = self.session
        if session_id and session.id in (session_id, 0):  # it may be the worker's current one, which would go on
            self.restart()
        session.id, session.seq = session_id or session.other_id(), 0
        self.hello(**changes)

    def hello(self, **changes: int) -> None:
        if self.request(Op.HELLO, self.session.hello_body(**changes)).body is None:
            raise CannotRun(f"{self.name} no longer accepts a HELLO")

    def request(self, op: Op, *body: Buffer) -> Answer:
        return self._exchange(op, self.session.frame(op, *body))

    def ping(self) -> Answer:
        self._pings += 1
        return self._exchange(Op.PING, codec.encode_frame(Op.PING, self._pings, 1))

    def step(self, step: Step) -> tuple[float, StepReply | None]:
        """The milliseconds that it took, and a reply that fits the STEP."""
        ms, body = self.request(Op.STEP, *codec.step_parts(step))
        if body is not None:
            with contextlib.suppress(CodecError):
                reply = codec.decode_step_reply(body)
                if reply.draft_ids.shape == (len(step.entries), self.session.num_spec):
                    return ms, reply
        return ms, None

    @property
    def _open_link(self) -> Link:
        assert self._link
        return self._link

    def _exchange(self, op: Op, frame: bytes) -> Answer:
        try:
            ms, raw = self._timed(frame)
        except Violation as violation:
            self._recover(op, frame, violation.finding)
            return Answer(0, None)
        self._lost_in_a_row = 0
        self.audit.add(Exchange(self._connections + 1, frame, raw))
        with contextlib.suppress(CodecError):
            header, body = read_reply(raw)
            if header.status == FrameStatus.OK:
                return Answer(ms, body)
            if header.status == FrameStatus.NO_SESSION and op is not Op.HELLO:
                self.restarts += 1
                self.restart()
        return Answer(ms, None)

    def _timed(self, frame: bytes) -> tuple[float, bytes]:
        """The bytes are put together before the clock starts, so only the socket is in the span."""
        link = self._open_link
        connection = link.connection
        wire = b"".join(connection.wrap(frame))
        link.transcript.clear()
        link.transcript.append((frame, None))
        connection.stream.received = 0
        with link.expecting("a reply"):
            began = time.perf_counter()
            connection.stream.write(wire)
            raw = connection.receive()
            ended = time.perf_counter()
        return 1000 * (ended - began), raw

    def _recover(self, op: Op, frame: bytes, lost: Finding) -> None:
        """After a lost reply, go on over a new connection if the worker lives."""
        link = self._open_link
        if not link.target.has_answered:
            raise CannotRun(f"no answer from {self.name}: expected {lost.expected}, got {lost.actual}")
        try:
            link.round_trip(link.ping_frame())
        except Violation as violation:
            got = f"{lost.actual}, and on a new connection {violation.finding.actual}"
            self._note(replace(lost, rule="dspk.frame.survives", expected="a worker that goes on", actual=got))
            raise CannotRun(f"{self.name} died after {self.audit.exchanges} requests: got {got}") from None
        # A health probe shares the worker with its engine, whose new connection rightly displaces ours.
        displaced = op is Op.PING and self.address.scheme == "tcp" and lost.actual == "a closed connection"
        self.audit.add(Exchange(self._connections + 1, frame, faults=() if displaced else (lost,)))
        self._connections += 1
        self._lost_in_a_row += 1
        if (lost_in_a_row := self._lost_in_a_row) == MOST_LOST_IN_A_ROW:
            raise CannotRun(f"{self.name} left {lost_in_a_row} requests in a row unanswered: got {lost.actual}")
        if op in (Op.STEP, Op.RESET):
            self.restarts += 1
            self.restart()
            self._lost_in_a_row = lost_in_a_row

    def _note(self, finding: Finding) -> None:
        self.audit.add(Exchange(self._connections + 1, None, faults=(finding,)))
