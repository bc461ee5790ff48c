"""Judges a client by the requests that it sends and the replies that it got."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from servecheck.conformance.dspk.judge.reading import Reading, read_exchange, rule_against_using
from servecheck.conformance.dspk.judge.request import (
    HANDSHAKE,
    RESERVED_ZERO,
    WELL_FORMED,
    malformed,
    read_request,
    shape_faults,
)
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import (
    FATAL,
    NEW_GEN,
    Entry,
    EntryResult,
    Header,
    Missing,
    Step,
    Terms,
    generation_distance,
)
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, Op
from servecheck.spec.layout import name_of

REMEMBERED_CONNECTIONS = 256
_HASHED_BYTES = 4096
REMEMBERED_STEPS = 4096
RESYNC = "dspk.client.resync"
_NEITHER_OLDER_NOR_NEWER = -(1 << 31)


class _RebuildReason(NamedTuple):
    """Why a slot has to be rebuilt, and the rule that the client breaks if it does not rebuild it."""

    cause: str
    rule: str = RESYNC


@dataclass
class _Slot:
    """The positions [lo, end) that the client has sent in a slot's current generation, whether or not they arrived."""

    generation: int
    used_at: int = 0
    lo: int = 0
    end: int = 0
    reason: _RebuildReason | None = None
    """Set while the client's next entry for this slot has to be a rebuild."""
    was_reset: bool = False

    def record(self, entry: Entry, terms: Terms) -> None:
        if entry.req_flags & NEW_GEN or entry.generation != self.generation:
            self.lo = self.end = 0
        self.generation, self.was_reset = entry.generation, False
        if any(shape_faults(entry, terms)):
            return
        if entry.n_rows:
            joins = self.lo < self.end and entry.first_pos <= self.end
            self.end = entry.anchor_pos
            self.lo = max(min(self.lo, entry.first_pos) if joins else entry.first_pos, self.end - terms.window)
        else:
            self.end = min(self.end, entry.anchor_pos)


@dataclass
class _Session:
    id: int
    started_at: int
    last_seq: int
    terms: Terms | None = None
    slots: dict[int, _Slot] = field(default_factory=dict)


@dataclass
class _Connection:
    opened_at: int
    session: _Session | None = None
    hello_checked: bool = False
    """True once a HELLO was accepted here, or once its absence was reported, so that it is reported only once."""
    unanswered: bool = False
    hello_problem: str = ""
    """What was wrong with the answer to the last HELLO. While this is set, the client may not send a STEP."""


class _FatalStatus(NamedTuple):
    """A request that got a fatal status."""

    link: _Connection
    session: int
    hello: bytes
    status: str


class ClientJudge:
    """Judges a client from the wire. Pass it every exchange in the order of the requests. Its memory use is bounded.

    Set `sees_engine` if all the traffic is from one client, and the caller checks the rows of each rebuild itself.
    """

    def __init__(self, *, sees_engine: bool = False) -> None:
        self.exercised: set[str] = set()
        self.last: Reading | None = None
        """The last exchange, if its request could be read."""
        self._sees_engine = sees_engine
        self._fatal: _FatalStatus | None = None
        self._clock = 0
        self._connections: OrderedDict[int, _Connection] = OrderedDict()
        self._highest_forgotten: int | None = None
        self._current: _Session | None = None
        self._stale: _Session | None = None
        self._sent: OrderedDict[tuple[int, bytes], int] = OrderedDict()

    def observe(
        self,
        connection: int,
        request: Buffer,
        reply: Buffer | None,
        *,
        pipelined: bool = False,
        missing: Missing = Missing.LOST,
    ) -> list[Finding]:
        """Judge one exchange, and return a finding for each rule that it breaks. The keywords are as in `Exchange`."""
        self._clock, self.last = self._clock + 1, None
        link = self._connection(connection)
        findings: dict[str, Finding] = {}
        faults = (fault.finding() for fault in self._request(link, request, reply, missing))
        for finding in (*self._outstanding_faults(link, pipelined), *faults):
            findings.setdefault(finding.rule, finding)
        link.unanswered = reply is None and missing is Missing.LOST
        if not findings:
            return []
        self.exercised.update(findings)
        # Show only the request. The reply has fields of the same names, and the report would mark the wrong one.
        shown = describe(request, reply=False)
        return [replace(finding, where=shown.title[2:], exchange=(shown,)) for finding in findings.values()]

    def doubt(self) -> None:
        """Forget any fatal or STALE_GENERATION status, since traffic was missed or the client may not have read it."""
        self._stale = self._fatal = None

    def _connection(self, number: int) -> _Connection:
        if number not in self._connections:
            forgotten = self._highest_forgotten is not None and number <= self._highest_forgotten
            self._connections[number] = _Connection(0 if forgotten else self._clock, hello_checked=forgotten)
        self._connections.move_to_end(number)
        if len(self._connections) > REMEMBERED_CONNECTIONS:
            oldest, _ = self._connections.popitem(last=False)
            self._highest_forgotten = max(oldest, self._highest_forgotten or oldest)
        return self._connections[number]

    def _outstanding_faults(self, link: _Connection, pipelined: bool) -> Iterator[Finding]:
        rule = "dspk.client.one-outstanding"
        if link.opened_at < self._clock:
            self.exercised.add(rule)
        if pipelined or link.unanswered:
            yield Finding(rule, "a wait for the reply, or a new connection", "another request first")

    def _request(
        self, link: _Connection, request: Buffer, reply: Buffer | None, missing: Missing
    ) -> Iterator[CodecError]:
        self.exercised.add(WELL_FORMED)
        try:
            header, body = codec.decode_frame(request)
        except CodecError as error:
            yield malformed(error)
            return
        self.exercised.update((RESERVED_ZERO, "dspk.client.session", "dspk.client.hello-first"))
        current = self._current if self._current and self._current.id == header.session else None
        session = current if header.op == Op.HELLO else current or link.session
        step, faults = read_request(header, body, session.terms if session else None)
        yield from faults
        yield from self._header_faults(link, session, header)
        reading = self.last = read_exchange(header, body, step, reply, session.terms if session else None)
        lost = reply is None and missing is not Missing.UNSEEN
        if header.op in (Op.HELLO, Op.STEP):
            yield from self._after_fatal(link, reading, body)
        if header.op == Op.HELLO:
            self._hello(link, session, reading, lost)
        elif session and header.op == Op.RESET:
            _reset(session, body, reading.status)
        elif step:
            if link.hello_problem:
                yield CodecError(HANDSHAKE, "op", f"other than STEP after {link.hello_problem}", "STEP")
                link.hello_problem = ""
            if session:
                yield from self._repeat_faults(session, header, body)
                yield from self._entry_faults(link, session, step, reading, lost)
        if session and reading.status == FrameStatus.NO_SESSION:
            for slot in session.slots.values():
                slot.reason = slot.reason or (None if slot.was_reset else _RebuildReason("NO_SESSION"))

    def _after_fatal(self, link: _Connection, reading: Reading, body: Buffer) -> Iterator[CodecError]:
        """Report a HELLO or STEP that follows a fatal status.

        Two things are allowed: a new session on a new connection, which may come from another engine, and a HELLO with
        other values, which may follow a corrected configuration.
        """
        rule, header = "dspk.client.fatal", reading.header
        hello = bytes(body) if header.op == Op.HELLO else b""
        if (fatal := self._fatal) and (self._sees_engine or link is fatal.link or header.session == fatal.session):
            self._fatal = None
            if not (hello and fatal.hello and hello != fatal.hello):
                yield CodecError(rule, "op", f"other than HELLO or STEP after {fatal.status}", name_of(Op, header.op))
        if reading.status in FATAL:
            self.exercised.add(rule)
            self._fatal = _FatalStatus(link, header.session, hello, name_of(FrameStatus, reading.status))

    def _header_faults(self, link: _Connection, session: _Session | None, header: Header) -> Iterator[CodecError]:
        if header.op not in (Op.HELLO, Op.PING) and not link.hello_checked:
            link.hello_checked = True
            expected = "HELLO, as none was accepted on this connection"
            yield CodecError("dspk.client.hello-first", "op", expected, name_of(Op, header.op))
        if not header.session:
            yield CodecError("dspk.client.session", "session", "other than 0", 0)
        elif session and session.id != header.session:
            yield CodecError("dspk.client.session", "session", f"{session.id}, as in the HELLO", header.session)
        if session and session.id == header.session:
            self.exercised.add("dspk.client.seq")
            if header.seq <= session.last_seq:
                yield CodecError("dspk.client.seq", "seq", f"above {session.last_seq}", header.seq)
            session.last_seq = header.seq

    def _hello(self, link: _Connection, session: _Session | None, reading: Reading, lost: bool) -> None:
        header = reading.header
        if reading.status in (FrameStatus.OK, None):  # as in the worker, an old session id that returns starts afresh
            link.session = self._current = session = session or _Session(header.session, self._clock, header.seq)
            link.hello_checked, session.terms = True, reading.terms
        if reading.flaw:
            link.hello_problem = f"a wrong reply to the HELLO ({reading.flaw})"
        else:
            # If no HELLO was ever accepted here, a STEP breaks `hello-first` instead, and is not reported twice.
            link.hello_problem = "a HELLO that failed" if (lost or reading.status) and link.hello_checked else ""
        if link.hello_problem:
            self.exercised.add(HANDSHAKE)

    def _repeat_faults(self, session: _Session, header: Header, body: Buffer) -> Iterator[CodecError]:
        if session.slots:
            self.exercised.add("dspk.client.no-repeat")
        key = session.started_at, _fingerprint(body)
        if (seq := self._sent.pop(key, None)) is not None:
            yield CodecError("dspk.client.no-repeat", "step_id", "of a new STEP", f"the body of seq {seq} again")
        self._sent[key] = header.seq
        if len(self._sent) > REMEMBERED_STEPS:
            self._sent.popitem(last=False)

    def _entry_faults(
        self, link: _Connection, session: _Session, step: Step, reading: Reading, lost: bool
    ) -> Iterator[CodecError]:
        if not (terms := session.terms):
            return
        if self._stale:
            rule = "dspk.client.new-session-after-stale"
            self.exercised.add(rule)
            if self._stale is session:
                yield CodecError(rule, "session", "to be a new one after STALE_GENERATION", session.id)
        results = reading.reply.entries if reading.reply else [EntryResult()] * len(step.entries)
        self._stale = session if any(each.status == EntryStatus.STALE_GENERATION for each in results) else None
        failure = _reason_from_step(reading, lost)
        for index, (entry, result) in enumerate(zip(step.entries, results, strict=True)):
            slot, part = session.slots.setdefault(entry.slot, _Slot(entry.generation)), f"entries[{index}]."
            if 0 < slot.used_at < self._clock:
                yield from self._generation_faults(slot, entry, result.status, part)
                reconnected = link.opened_at > slot.used_at and not slot.was_reset
                if reason := slot.reason or (_RebuildReason("a reconnect") if reconnected else None):
                    self.exercised.update((RESYNC, reason.rule))
                    count_rows = not self._sees_engine and step.header.n_rows < terms.limits.max_rows
                    yield from _rebuild_faults(slot, entry, terms, count_rows, part, reason)
            slot.record(entry, terms)
            slot.used_at, slot.reason = self._clock, failure or _reason_from_entry(slot, result)

    def _generation_faults(self, slot: _Slot, entry: Entry, status: int, part: str) -> Iterator[CodecError]:
        rule = "dspk.client.generation"
        self.exercised.add(rule)
        # A RESET should make the worker forget the slot's generation. If it did, any generation may follow.
        forgotten = slot.was_reset and status != EntryStatus.STALE_GENERATION
        if _NEITHER_OLDER_NOR_NEWER < generation_distance(entry.generation, slot.generation) < 0 and not forgotten:
            yield CodecError(rule, f"{part}generation", f"{slot.generation} or a newer one", entry.generation)


def _reason_from_step(reading: Reading, lost: bool) -> _RebuildReason | None:
    """Why all slots of this STEP have to be rebuilt, or None if the STEP succeeded."""
    if reading.flaw:
        return _RebuildReason(f"a reply that breaks {reading.flaw.rule}", rule_against_using(reading.flaw))
    return _RebuildReason(f"a {'lost' if lost else 'refused'} STEP") if lost or reading.status else None


def _reason_from_entry(slot: _Slot, result: EntryResult) -> _RebuildReason | None:
    """Why this entry's result obliges the client to rebuild the slot, or None if it does not."""
    if result.status != EntryStatus.PARTIAL_WINDOW:
        return _RebuildReason(name_of(EntryStatus, result.status)) if result.status else None
    sent = slot.end - slot.lo
    return (
        _RebuildReason(f"PARTIAL_WINDOW with {result.window_rows} of {sent} rows")
        if result.window_rows < sent
        else None
    )


def _rebuild_faults(
    slot: _Slot, entry: Entry, terms: Terms, count_rows: bool, part: str, reason: _RebuildReason
) -> Iterator[CodecError]:
    cause, rule = reason
    if not entry.req_flags & NEW_GEN:
        yield CodecError(rule, f"{part}req_flags", f"with NEW_GEN after {cause}", name_of(EntryFlag, entry.req_flags))
    if not count_rows or entry.anchor_pos <= 0:
        return
    oldest = max(slot.lo, entry.anchor_pos - terms.window)
    # Require the oldest rows only if this entry continues the window that we saw. Otherwise a gap or a rollback, in a
    # round that never reached the wire, may have shortened the window.
    goes_on = entry.generation == slot.generation and entry.first_pos <= slot.end < entry.anchor_pos
    if not entry.n_rows:
        yield CodecError(rule, f"{part}n_rows", f"to cover the window after {cause}", 0)
    elif goes_on and oldest < entry.first_pos:
        yield CodecError(rule, f"{part}first_pos", f"{oldest}, the window's start, after {cause}", entry.first_pos)


def _reset(session: _Session, body: Buffer, status: int | None) -> None:
    if len(body) == codec.RESET.size and status in (FrameStatus.OK, None):
        mask = codec.decode_reset(body)
        for number, slot in session.slots.items():
            if mask >> number & 1:
                slot.lo, slot.end, slot.reason, slot.was_reset = 0, 0, None, True


def _fingerprint(body: Buffer) -> bytes:
    """A cheap digest of a STEP: its first and last 4 KiB, and the sum of its 64-bit words.

    The first bytes hold the step_id, entries and seeds. Hashing all the rows would take a third of the tap's CPU time.
    """
    total = np.frombuffer(body, np.uint64, len(body) // 8).sum()
    return hashlib.sha256(b"".join([body[:_HASHED_BYTES], body[-_HASHED_BYTES:], total.tobytes()])).digest()
