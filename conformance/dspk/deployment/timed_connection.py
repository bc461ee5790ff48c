"""A connection to one worker that times each exchange first, and checks it against the rules afterwards."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace

from servecheck.conformance.cases import CannotRun, Case, Violation
from servecheck.conformance.dspk.driver.discovery import Discovery, ProfileMismatchError, refused_hello
from servecheck.conformance.dspk.driver.link import Link
from servecheck.conformance.dspk.driver.target import TakenOverError, WorkerTarget
from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.conformance.dspk.live.audit import Side, TrafficAudit
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.process.service import Startup
from servecheck.conformance.results import Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import Step, StepReply
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import Address
from servecheck.reference.errors import UsageError
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op

MAX_LOST_IN_A_ROW = 3
Answer = tuple[float, memoryview | None]
"""The round trip in milliseconds, and the reply's body. That is None if the reply is a refusal, lost or unreadable."""


class TimedConnection:
    """Its methods raise CannotRun when the run cannot go on. The rules that the worker has broken are in `audit`."""

    def __init__(self, settings: Settings, role: str = "worker") -> None:
        if problem := settings.problem():
            raise UsageError(problem)
        self.settings, self.address = settings, Address.parse(settings.worker or "")
        self.name = f"the {role} at {self.address}"
        self.audit = TrafficAudit(Side.WORKER)
        self.session: Session
        self.lost_sessions = 0
        """How often a failure has made us open a new session, which empties the worker's windows."""
        self.taken_over = False
        """Whether the run ended because another client, such as a live engine, took the worker back."""
        self._case = Case(role, "dspk", (), settings.seed)
        self._link: Link
        self._peer: object = None
        self._connection_number = 1
        self._lost_in_a_row = self._pings = 0

    @contextlib.contextmanager
    def reporting(self, report: Report) -> Iterator[None]:
        """However the block ends, close the connection, and add the rules kept and broken so far to the report."""
        try:
            yield
        except CannotRun as error:
            report.errors.append(str(error))
            self.taken_over = isinstance(error, TakenOverError)
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            self.close()
        judged = self.audit.report(str(self.address))
        report.targets = judged.targets | report.targets
        report.cases += [case for case in judged.cases if case.status is not Status.NOT_APPLICABLE]

    def prepare(self, profile: Profile) -> None:
        """Get ready to send PINGs. This sends nothing; for any other request call `discover` instead."""
        target = WorkerTarget(
            self.address, None, self.settings.timeout, Startup(0, lambda _: None), refused_hello(profile)
        )
        self._link = Link(target, self._case)

    def discover(self, profile: Profile, fitting: str = "") -> Session:
        """Learn the worker's limits and mode. `fitting` names another drafter that is known to fit the profile."""
        self.prepare(profile)
        try:
            facts = Discovery(self._link, profile).facts()
            self._peer = self._link.connection.stream.socket.getpeername()
        except ProfileMismatchError as error:
            reason = f" and {fitting} differ in shape: {error.reason}" if fitting else f": {error}"
            raise CannotRun(self.name + reason) from None
        except Violation as violation:
            self._add_fault(replace(violation.finding, exchange=tuple(self._link.evidence())))
            raise CannotRun(f"no session can be opened on {self.name}: {violation}") from None
        finally:
            self.close()
        self._link = self.session = Session(self._link.target, facts, self._case)
        return self.session

    def reaches_same_worker(self, other: "TimedConnection") -> bool:
        """Whether two addresses lead to one worker, be it through another name, another interface or a proxy.

        Both get a HELLO with the same new session id and seq. A single worker must refuse the second as STALE_SEQ.
        """
        session_id = secrets.randbelow((1 << 31) - 1) + 1
        for each in self, other:
            try:
                hello = codec.encode_frame(Op.HELLO, 1, session_id, each.session.hello_body())
                status = read_reply(each.session.round_trip(hello))[0].status
            except (Violation, CodecError) as error:
                raise CannotRun(f"{each.name} no longer accepts a HELLO: {error}") from None
            each.close()
        return status == FrameStatus.STALE_SEQ or self._peer == other._peer

    def close(self) -> None:
        if hasattr(self, "_link"):
            self._link.disconnect()

    def reconnect(self) -> None:
        """Continue the session on a new connection, as an engine does after a timeout."""
        self.close()
        self._connection_number += 1
        self.hello()

    def new_session(self, session_id: int | None = None) -> None:
        session = self.session
        if session_id and session.id in (session_id, 0):
            # The worker may still have a session with this id, which a HELLO would continue. So replace that first.
            self.new_session()
        session.id, session.seq = session_id or session.other_id(), 0
        self.hello()

    def hello(self, **changed_fields: int) -> None:
        if self.request(Op.HELLO, self.session.hello_body(**changed_fields))[1] is None:
            raise CannotRun(f"{self.name} no longer accepts a HELLO")

    def request(self, op: Op, *body: Buffer) -> Answer:
        return self._exchange(op, self.session.frame(op, *body))

    def ping(self) -> Answer:
        self._pings += 1
        return self._exchange(Op.PING, codec.encode_frame(Op.PING, self._pings, 1))

    def step(self, step: Step) -> tuple[float, StepReply | None]:
        """The round trip in milliseconds, and the reply if it has a draft of the right length for each entry."""
        ms, body = self.request(Op.STEP, *codec.step_parts(step))
        with contextlib.suppress(CodecError):
            reply = codec.decode_step_reply(body or b"")
            if reply.draft_ids.shape == (len(step.entries), self.session.num_spec):
                return ms, reply
        return ms, None

    def _exchange(self, op: Op, frame: bytes) -> Answer:
        try:
            ms, raw = self._timed(frame)
        except Violation as violation:
            self._recover(op, frame, violation.finding)
            return 0, None
        self._lost_in_a_row = 0
        status, body = None, None
        with contextlib.suppress(CodecError):
            header, body = read_reply(raw)
            status = header.status
        if lost_session := status == FrameStatus.NO_SESSION and op in (Op.STEP, Op.RESET):
            self._link.target.require_sole_client()  # before the audit blames the worker for it
        self.audit.add(Exchange(self._connection_number, frame, raw))
        if lost_session:
            self.lost_sessions += 1
            self.new_session()
        return ms, body if status == FrameStatus.OK else None

    def _timed(self, frame: bytes) -> tuple[float, bytes]:
        """The message is assembled before the clock starts, so that only the write and the read are timed."""
        link, connection = self._link, self._link.connection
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
        """Record a lost reply, and continue on a new connection if the worker still answers a PING."""
        if not self._link.target.has_answered:
            raise CannotRun(f"no answer from {self.name}: expected {lost.expected}, got {lost.actual}")
        try:
            self._link.round_trip(self._link.ping_frame())
        except Violation as violation:
            got = f"{lost.actual}, and on a new connection {violation.finding.actual}"
            self._add_fault(replace(lost, rule="dspk.frame.survives", expected="a worker that stays up", actual=got))
            raise CannotRun(f"{self.name} died after {self.audit.exchanges} requests: got {got}") from None
        self.audit.add(Exchange(self._connection_number, frame, faults=(lost,)))
        self._connection_number += 1
        self._lost_in_a_row += 1
        if (lost_in_a_row := self._lost_in_a_row) == MAX_LOST_IN_A_ROW:
            raise CannotRun(f"{self.name} left {lost_in_a_row} requests in a row unanswered: got {lost.actual}")
        if op in (Op.STEP, Op.RESET):
            self.lost_sessions += 1
            self.new_session()
            self._lost_in_a_row = lost_in_a_row  # an answered HELLO does not end a series of lost STEPs

    def _add_fault(self, finding: Finding) -> None:
        self.audit.add(Exchange(self._connection_number, None, faults=(finding,)))
