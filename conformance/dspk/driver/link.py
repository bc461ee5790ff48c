"""One case's line to the worker. Every exchange on it is recorded, and judged by the model."""

import contextlib
import re
import select
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import Case, Violation
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.conformance.dspk.judge.slot import SlotState
from servecheck.conformance.dspk.judge.worker import WorkerJudge, place
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import Header, Step
from servecheck.reference.dspk.transport import Connection, OflHello, OflRefusedError
from servecheck.reference.findings import Finding, Message
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import HEADER, FrameStatus, Op
from servecheck.spec.layout import fields
from servecheck.spec.rules import Level, find_rule

SHOWN_EXCHANGES = 6
ECHOED_BYTES = next(field.offset for field in fields(HEADER) if field.name == "body_len")
"""A reply starts with this many bytes of its request."""
WINDOW_BOUND = "dspk.reply.window-bound"
_GARBLED = ("dspk.frame.header", "dspk.frame.echo", "dspk.reply.length", "pp3q.trailer.header", "pp3q.trailer.crc")


class Reply(NamedTuple):
    status: FrameStatus
    header: Header
    body: memoryview


class Mishap(NamedTuple):
    """A status that the model does not permit, with what it takes to try the like in a control experiment."""

    finding: Finding
    step: Step | None
    position: int | None
    """In the STEP, of the entry that it is about."""
    states: tuple[SlotState, ...]
    """Those that the entry's slot may have been in."""
    events: frozenset[str]
    earlier_findings: int


def is_must(rule_id: str) -> bool:
    return find_rule(rule_id).level is Level.MUST


def with_log(finding: Finding, log: list[str]) -> Finding:
    lines = ["(the end of the worker's log)", *log] if log else []
    return replace(finding, exchange=(*finding.exchange, *map(Message, lines)))


class Link:
    """A fault in a reply's form is noted at once, under its own rule. A wrong status is held back: if the case's own
    check fails too, the case knows better than the model which rule is behind it."""

    def __init__(self, target: WorkerTarget, case: Case) -> None:
        self.target, self.case, self.judge = target, case, WorkerJudge()
        self.trusting_model = False
        """Whether a wrong status ends the case at once, under the rule that the model names."""
        self.ofl_hello = OflHello()
        """The handshake of the next ofl connection."""
        self.lost = False
        """Whether the worker has left a request unanswered."""
        self.transcript: deque[tuple[bytes, bytes | None] | str] = deque(maxlen=SHOWN_EXCHANGES)
        self._connection: Connection | None = None
        self._connections = 0
        self._last_echo: bytes | None = None
        self.held_back: Finding | None = None
        self.wrong_status: Finding | None = None
        """The first status that breaks a MUST, held back or not."""
        self.mishap: Mishap | None = None
        """That status or, failing it, the first that breaks a SHOULD."""
        self.form_faults: set[str] = set()
        """The rules that a reply's form has broken. These are certain."""
        case.exchange, case.locate = self.evidence, self._locate

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            with self.expecting("a connection"):
                self._connection = self.target.connect(self.ofl_hello)
            self._connections += 1
        return self._connection

    def disconnect(self, *, reset: bool = False) -> None:
        if connection := self.abandon():
            connection.stream.close(reset=reset)

    def abandon(self) -> Connection | None:
        """Leave the connection open, and use a new one from now on."""
        connection, self._connection = self._connection, None
        self.transcript.append("(a new connection)")
        return connection

    @contextlib.contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Turn a hang, a close or a broken transport in the block into a broken rule."""
        try:
            yield
        except CodecError as error:
            self.target.has_answered = True
            self._lose(error.finding())
        except OSError as error:
            stream = self._connection.stream if self._connection else None
            got = f"nothing within {self.target.patience}" if isinstance(error, TimeoutError) else _reason(error)
            if isinstance(error, TimeoutError):
                self.target.hung()
            elif isinstance(error, ConnectionResetError | BrokenPipeError):
                self.target.require_sole_client()
            if stream and stream.received and not isinstance(error, OflRefusedError):
                self.target.has_answered = True
                rule = "dspk.tcp.framing" if self.target.address.scheme == "tcp" else "dspk.ofl.response"
                self._lose(Finding(rule, "a whole message", f"its first {stream.received} bytes, then {got}"))
            self._lose(Finding("dspk.frame.one-reply", what, got))
        if what != "a connection":
            self.target.has_answered = True

    def _lose(self, finding: Finding) -> NoReturn:
        self.lost = True
        finding = replace(self._locate(finding), exchange=tuple(self.evidence()))
        self.disconnect()
        raise Violation(finding) from None

    def exchange(self, frame: bytes) -> Reply:
        raw = self.round_trip(frame)
        self.transcript.pop()
        return self.judged(frame, raw)

    def round_trip(self, frame: bytes) -> bytes:
        """An exchange that is recorded but not judged."""
        connection = self.connection
        self.transcript.append((frame, None))
        with self.expecting("a reply"):
            connection.stream.received = 0
            connection.send(frame)
            raw = connection.receive()
        self.transcript[-1] = frame, raw
        earlier, self._last_echo = self._last_echo, frame[:ECHOED_BYTES]
        if raw[:ECHOED_BYTES] == earlier != self._last_echo:
            self._lose(Finding("dspk.frame.one-reply", "the reply to this request", "another reply to the one before"))
        return raw

    def receive(self, frame: bytes) -> Reply:
        """The reply to a frame that the case has written to the connection itself."""
        self.transcript.append((frame, None))
        with self.expecting("a reply"):
            raw = self.connection.receive()
        self.transcript.pop()
        return self.judged(frame, raw)

    def is_readable(self, seconds: float) -> bool:
        return bool(select.select([self.connection.stream.socket], [], [], seconds)[0])

    def unanswered(self, frame: bytes) -> None:
        """Record a whole frame that got no reply, which the rules allow here."""
        self.transcript.append((frame, None))
        self.judge.observe(self._connections, frame, None)

    def judged(self, frame: bytes, raw: bytes) -> Reply:
        self.transcript.append((frame, raw))
        if self._has_lost_session(raw):
            self.target.require_sole_client()
        form, state = self.judge.examine(self._connections, frame, raw)
        wrong = [finding for finding in state if is_must(finding.rule)]
        if (wrong and not self.wrong_status) or (state and not self.mishap):
            self.mishap = self._mishap((wrong or state)[0], frame)
        for finding in form:
            if wrong and finding.rule == WINDOW_BOUND and finding.rule not in self.form_faults:
                self.case.effects.add(finding.rule)  # a window that is wrong may well be too large
            else:
                self.form_faults.add(finding.rule)
            if finding.rule in _GARBLED:
                self.lost = True  # what follows on this connection may be out of step
                raise Violation(finding)
            self.case.note(finding)
        for finding in state:
            if finding.rule == "dspk.frame.internal" and self.trusting_model:
                # In live traffic a worker may have its reasons. These requests give it none.
                raise Violation(replace(finding, rule="dspk.step.accept"))
            if not is_must(finding.rule):
                self.case.note(finding)
                continue
            shown = replace(finding, exchange=tuple(self.evidence()))
            self.wrong_status = self.wrong_status or shown
            if self.trusting_model:
                raise Violation(finding)
            self.held_back = self.held_back or shown
        header, body = read_reply(raw)
        return Reply(FrameStatus(header.status), header, body)

    def _has_lost_session(self, reply: bytes) -> bool:
        """Whether the reply is NO_SESSION for the session that we opened last."""
        if len(reply) < codec.HEADER.size or self.judge.session is None:
            return False
        header = codec.HEADER.unpack(reply)
        return header.status == FrameStatus.NO_SESSION and header.session == self.judge.session.id

    def _mishap(self, finding: Finding, frame: bytes) -> Mishap:
        header, body = codec.decode_frame(frame)
        step = codec.read_step(body)[0] if header.op == Op.STEP else None
        model, index, states = self.judge.session, None, tuple[SlotState, ...]()
        if model and step and (named := re.match(r"entries\[(\d+)", finding.field)):
            index = int(named[1])
            states = model.slot(step.entries[index].slot).last_known
        return Mishap(finding, step, index, states, frozenset(model.events if model else ()), len(self.case.findings))

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """What goes wrong in the block is not the fault of the case's rule. After a failure the flag stays set."""
        before, self.trusting_model = self.trusting_model, True
        yield
        self.trusting_model = before

    def release_held_back(self) -> None:
        explained = any(finding.rule in self.case.rules and is_must(finding.rule) for finding in self.case.findings)
        if self.held_back and not explained:
            self.case.note(self.held_back)

    def evidence(self) -> list[Message]:
        messages = []
        for number, item in enumerate(self.transcript, 1):
            if isinstance(item, str):
                messages.append(Message(item))
                continue
            request, reply = item
            pair = [
                describe(request, reply=False),
                Message("< no reply") if reply is None else describe(reply, reply=True),
            ]
            routine = number < len(self.transcript) and "HELLO" in pair[0].title and pair[1].title.endswith(" OK")
            messages += [Message(message.title) for message in pair] if routine else pair
        return messages

    def _locate(self, finding: Finding) -> Finding:
        """Point at the last exchange, and at the field in which the model saw it go wrong."""
        last = self.transcript[-1] if self.transcript else ""
        if isinstance(last, str) or finding.where:
            return finding
        field = finding.field or (self.held_back.field if self.held_back else "")
        if self.held_back and finding.expected.isdigit() and self.held_back.exchange == tuple(self.evidence()):
            # A plain assert on a count does not say what it counts. The model does.
            finding = replace(finding, expected=self.held_back.expected, actual=self.held_back.actual)
        with contextlib.suppress(CodecError):
            return replace(finding, field=field, where=place(*codec.decode_frame(last[0]), field))
        return replace(finding, field=field)

    def ping_frame(self) -> bytes:
        """A PING that no other frame could be mistaken for."""
        return codec.encode_frame(Op.PING, 0x50494E47, 0x50494E47)


def _reason(error: OSError) -> str:
    if isinstance(error, ConnectionResetError | BrokenPipeError):
        return "a closed connection"
    return (error.strerror or str(error)).lower()
