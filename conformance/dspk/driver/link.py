"""One case's connection to the worker. Every exchange on it is recorded as evidence and checked by the judge."""

import contextlib
import re
import select
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import Case, Violation
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.driver.transcript import LoggedExchange, in_short, status_of
from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.conformance.dspk.judge.slot import SlotModel
from servecheck.conformance.dspk.judge.worker import WorkerJudge, place
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import Header, Step
from servecheck.reference.dspk.transport import Connection, OflHello, OflRefusedError
from servecheck.reference.findings import Finding, Message
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import HEADER, FrameStatus, Op
from servecheck.spec.layout import fields
from servecheck.spec.rules import Level, find_rule

SHOWN_EXCHANGES = 6
ECHOED_BYTES = next(field.offset for field in fields(HEADER) if field.name == "body_len")
"""The first bytes of a reply's header are a copy of the request's. This is their number."""
MAX_LOGGED = 4096
"""After this many exchanges the log starts anew, which bounds the memory that a long case takes."""
ONE_REPLY = "dspk.frame.one-reply"
_GARBLED = ("dspk.frame.header", "dspk.frame.echo", "dspk.reply.length", "pp3q.trailer.header", "pp3q.trailer.crc")
"""After a reply that breaks one of these rules, the rest of the byte stream cannot be trusted."""


class Reply(NamedTuple):
    status: FrameStatus
    header: Header
    body: memoryview


class WrongStatus(NamedTuple):
    """A status or row count that the rules do not permit, with the details that are needed to reproduce it."""

    finding: Finding
    step: Step | None
    entry_index: int | None
    """The index in `step` of the entry that got the wrong result; None if the status of the whole frame is wrong."""
    slot: SlotModel | None
    """A copy of what the judge knew about that entry's slot."""
    events: frozenset[str]
    """The session's `events` so far: the rules under which earlier requests had to leave the slots unchanged."""
    earlier_findings: int
    """How many findings the case had before this one."""


def is_must(rule_id: str) -> bool:
    return find_rule(rule_id).level is Level.MUST


def with_log(finding: Finding, log: list[str]) -> Finding:
    lines = ["The end of the worker's log:", *log] if log else []
    return replace(finding, exchange=(*finding.exchange, *map(Message, lines)))


class Link:
    """Sends frames to the worker, and turns what is wrong with the replies into findings of the case.

    A malformed reply is recorded at once, since the rule that it breaks is certain. For a wrong status the judge can
    only guess the rule, so that finding is deferred: it is dropped if one of the case's own checks fails as well.
    """

    def __init__(self, target: WorkerTarget, case: Case) -> None:
        self.target, self.case, self.judge = target, case, WorkerJudge()
        self.judge_decides = False
        """If set, a wrong status is not deferred: it ends the case at once, under the rule that the judge names."""
        self.ofl_hello = OflHello()
        """The handshake that the next ofl connection will send."""
        self.lost: Finding | None = None
        """Set once a reply is missing or garbled, to the finding that says so."""
        self.transcript: deque[tuple[Buffer, bytes | None] | str] = deque(maxlen=SHOWN_EXCHANGES)
        """The latest requests with their replies, and remarks for the reader in between."""
        self.latest: LoggedExchange | None = None
        """The end of the log of all the case's exchanges, from which a failure can be replayed."""
        self.judge_findings: dict[str, tuple[Finding, LoggedExchange]] = {}
        """For each rule that a reply or the lack of one has broken, the first such finding and its exchange."""
        self._connection: Connection | None = None
        self._is_displaced = False
        """Whether to reconnect: the check for other clients connects too, and a tcp worker then closes our socket."""
        self._connections = self._logged = 0
        self._last_echo: bytes | None = None
        self.deferred: Finding | None = None
        self.wrong_status: WrongStatus | None = None
        """The first status that breaks a MUST or, if there is none, the first that breaks a SHOULD."""
        self.format_rules: set[str] = set()
        """The rules that malformed replies have broken."""
        case.exchange, case.locate = self.evidence, self._locate

    @property
    def must_violation(self) -> Finding | None:
        """The finding of `wrong_status`, if it breaks a MUST."""
        return wrong.finding if (wrong := self.wrong_status) and is_must(wrong.finding.rule) else None

    @property
    def connection(self) -> Connection:
        if self._is_displaced:
            self.disconnect()
        if self._connection is None:
            with self.expecting("a connection"):
                self._connection = self.target.connect(self.ofl_hello)
            self._connections += 1
        return self._connection

    def disconnect(self, *, reset: bool = False) -> None:
        if connection := self.abandon():
            connection.stream.close(reset=reset)

    def abandon(self) -> Connection | None:
        """Return the current connection without closing it. The next request opens a new one."""
        connection, self._connection, self._is_displaced = self._connection, None, False
        self.transcript.append("(a new connection)")
        return connection

    @contextlib.contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Turn a timeout, a closed connection or a transport error in the block into a Violation."""
        try:
            yield
        except CodecError as error:
            self.target.has_answered = True
            self._lose(error.finding())
        except OSError as error:
            stream, got = self._connection.stream if self._connection else None, (error.strerror or str(error)).lower()
            if isinstance(error, TimeoutError):
                self.target.timeouts += 1
                got = f"nothing within {self.target.timeout_text}"
            elif isinstance(error, ConnectionResetError | BrokenPipeError):
                self.target.require_sole_client()
                got = "a closed connection"
            if stream and stream.received and not isinstance(error, OflRefusedError):
                self.target.has_answered = True
                rule = "dspk.tcp.framing" if self.target.address.scheme == "tcp" else "dspk.ofl.response"
                self._lose(Finding(rule, "a whole message", f"its first {stream.received} bytes, then {got}"))
            self._lose(Finding(ONE_REPLY, what, got))
        if what != "a connection":
            self.target.has_answered = True

    def _lose(self, finding: Finding) -> NoReturn:
        self.lost = replace(self._locate(finding), exchange=tuple(self.evidence()))
        if self.transcript and not isinstance(last := self.transcript[-1], str):
            self._log(*last, [self.lost])
        self.disconnect()
        raise Violation(self.lost) from None

    def _log(self, request: Buffer, reply: bytes | None, findings: list[Finding]) -> None:
        self._logged += 1
        previous = self.latest if self._logged % MAX_LOGGED else None
        self.latest = LoggedExchange(request, reply, self._connections, previous)
        for finding in findings:
            self.judge_findings.setdefault(finding.rule, (finding, self.latest))

    def exchange(self, frame: Buffer, parts: Sequence[Buffer] = ()) -> Reply:
        raw = self.round_trip(frame, parts)
        self.transcript.pop()
        return self.judged(frame, raw)

    def round_trip(self, frame: Buffer, parts: Sequence[Buffer] = ()) -> bytes:
        """Send a frame and return the reply's bytes. The exchange is recorded, but the judge does not see it.

        If `parts` are given, they are sent, and `frame` only stands for them in the record.
        """
        connection = self.connection
        self.transcript.append((frame, None))
        with self.expecting("a reply"):
            connection.stream.received = 0
            connection.stream.write_gathered(connection.wrap(*parts or [frame]))
            raw = connection.receive()
        self.transcript[-1] = frame, raw
        earlier, self._last_echo = self._last_echo, bytes(frame[:ECHOED_BYTES])
        if raw[:ECHOED_BYTES] == earlier != self._last_echo:
            self._lose(Finding(ONE_REPLY, "the reply to this request", "a second reply to the previous one"))
        return raw

    def receive(self, frame: bytes) -> Reply:
        """Read and judge the reply to a frame that the case has written to the connection itself."""
        self.transcript.append((frame, None))
        with self.expecting("a reply"):
            raw = self.connection.receive()
        self.transcript.pop()
        return self.judged(frame, raw)

    def is_readable(self, seconds: float) -> bool:
        return bool(select.select([self.connection.stream.socket], [], [], seconds)[0])

    def unanswered(self, frame: bytes) -> None:
        """Record a frame that got no reply, in a situation where the rules allow that."""
        self.transcript.append((frame, None))
        self.judge.observe(self._connections, frame, None)

    def judged(self, frame: Buffer, raw: bytes) -> Reply:
        """Show the judge an exchange, record what it finds, and return the decoded reply."""
        self.transcript.append((frame, raw))
        if self._has_lost_session(raw):
            self.target.require_sole_client()
            self._is_displaced = self.target.address.scheme == "tcp"
        malformed, statuses = self.judge.examine(self._connections, frame, raw)
        self._log(frame, raw, malformed + statuses)
        musts = [replace(each, exchange=tuple(self.evidence())) for each in statuses if is_must(each.rule)]
        if (musts and not self.must_violation) or (statuses and not self.wrong_status):
            self.wrong_status = self._with_details((musts or statuses)[0], frame)
        for finding in malformed:
            is_new_must = is_must(finding.rule) and finding.rule not in self.format_rules
            if musts and is_new_must and finding.field.endswith(".window_rows"):
                self.case.effects.add(finding.rule)  # a wrong window can also be too large: that is the same fault
            else:
                self.format_rules.add(finding.rule)
            if finding.rule in _GARBLED:
                self.lost = finding
                raise Violation(finding)
            self.case.note(finding)
        for finding in statuses:
            if finding.rule == "dspk.frame.internal" and self.judge_decides:
                # INTERNAL is only a warning in live traffic, but these requests are valid and must be accepted.
                raise Violation(replace(finding, rule="dspk.step.accept"))
            if not is_must(finding.rule):
                self.case.note(finding)
            elif self.judge_decides:
                raise Violation(finding)
        self.deferred = self.deferred or next(iter(musts), None)
        header, body = read_reply(raw)
        return Reply(FrameStatus(header.status), header, body)

    def _has_lost_session(self, reply: bytes) -> bool:
        """Whether the reply is NO_SESSION for the session that we opened last."""
        if status_of(reply) != FrameStatus.NO_SESSION or self.judge.session is None:
            return False
        return codec.HEADER.unpack(reply).session == self.judge.session.id

    def _with_details(self, finding: Finding, frame: Buffer) -> WrongStatus:
        header, body = codec.decode_frame(frame)
        step = codec.read_step(body)[0] if header.op == Op.STEP else None
        model, index, slot = self.judge.session, None, None
        if model and step and (named := re.match(r"entries\[(\d+)", finding.field)):
            index = int(named[1])
            slot = replace(model.slot(step.entries[index].slot))
        return WrongStatus(
            finding, step, index, slot, frozenset(model.events if model else ()), len(self.case.findings)
        )

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Set `judge_decides` for the block, so that a failure in set-up is not blamed on the case's own rule.

        If the block raises, the flag stays set. That is how later code knows that the case ended during set-up.
        """
        before, self.judge_decides = self.judge_decides, True
        yield
        self.judge_decides = before

    def evidence(self) -> list[Message]:
        """The transcript for a report. Ordinary exchanges are abbreviated, but the last reply shows every field."""
        messages: list[Message] = []
        for item in self.transcript:
            messages += [Message(item)] if isinstance(item, str) else in_short(*item)
        if self.transcript and not isinstance(last := self.transcript[-1], str):
            if not messages[-2].title.startswith("> STEP"):
                messages[-2] = describe(last[0], reply=False)
            if last[1] is not None:
                messages[-1] = describe(last[1], reply=True)
        return messages

    def _locate(self, finding: Finding) -> Finding:
        """Fill in a finding's `where` from the last exchange, and its `field` from the deferred finding."""
        last = self.transcript[-1] if self.transcript else ""
        if isinstance(last, str) or finding.where:
            return finding
        field = finding.field or (self.deferred.field if self.deferred else "")
        if self.deferred and finding.expected.isdigit() and self.deferred.exchange == tuple(self.evidence()):
            # A failed assert gives only two bare numbers. The judge's wording says what they count.
            finding = replace(finding, expected=self.deferred.expected, actual=self.deferred.actual)
        with contextlib.suppress(CodecError):
            return replace(finding, field=field, where=place(*codec.decode_frame(last[0]), field))
        return replace(finding, field=field)

    def ping_frame(self) -> bytes:
        """A PING whose seq and session id spell "PING", so that its reply cannot be mistaken for any other."""
        return codec.encode_frame(Op.PING, 0x50494E47, 0x50494E47)
