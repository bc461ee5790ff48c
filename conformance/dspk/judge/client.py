"""Judges a client by the requests that it sends and the replies that it got."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from servecheck.conformance.dspk.judge.reading import Reading, read_exchange
from servecheck.conformance.dspk.judge.request import (
    HANDSHAKE,
    RESERVED_ZERO,
    WELL_FORMED,
    malformed,
    read_request,
    shape_faults,
)
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.describe import describe, name_of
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

REMEMBERED_CONNECTIONS = 256
_HASHED_BYTES = 4096
REMEMBERED_STEPS = 4096
RESYNC = "dspk.client.resync"
_NEITHER_OLDER_NOR_NEWER = -(1 << 31)


class _Debt(NamedTuple):
    """Why a slot has to be rebuilt."""

    cause: str
    rule: str = RESYNC


@dataclass
class _Slot:
    """What the client has sent in a slot's generation, whether or not it arrived: the positions [lo, end)."""

    generation: int
    used_at: int = 0
    lo: int = 0
    end: int = 0
    debt: _Debt | None = None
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
    """A HELLO was accepted, or the lack of one was reported."""
    unanswered: bool = False
    objection: str = ""
    """Why no STEP may follow the last HELLO."""


class _Stop(NamedTuple):
    """A request that got a fatal status."""

    link: _Connection
    session: int
    hello: bytes
    status: str


class ClientJudge:
    """Feed it every exchange, in the order of the requests. Its memory does not grow with the traffic.

    With `sees_engine`, the caller knows that all the traffic is one client's, and judges the rows of a rebuild itself.
    """

    def __init__(self, *, sees_engine: bool = False) -> None:
        self.exercised: set[str] = set()
        self.last: Reading | None = None
        """The last exchange, if its request could be read."""
        self._sees_engine = sees_engine
        self._stop: _Stop | None = None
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
        """The first breach of each rule that this request breaks. The keywords are those of a capture's line."""
        self._clock, self.last = self._clock + 1, None
        link = self._connection(connection)
        findings: dict[str, Finding] = {}
        for finding in (
            *self._turn(link, pipelined),
            *(fault.finding() for fault in self._request(link, request, reply, missing)),
        ):
            findings.setdefault(finding.rule, finding)
        link.unanswered = reply is None and missing is Missing.LOST
        if not findings:
            return []
        self.exercised.update(findings)
        # The reply is left out: its fields have the same names, and one of them would be marked as the culprit.
        shown = describe(request, reply=False)
        return [replace(finding, where=shown.title[2:], exchange=(shown,)) for finding in findings.values()]

    def doubt(self) -> None:
        """Some traffic was missed, or a reply may not have been read: ask for nothing that only a status calls for."""
        self._stale = self._stop = None

    def _connection(self, number: int) -> _Connection:
        if number not in self._connections:
            forgotten = self._highest_forgotten is not None and number <= self._highest_forgotten
            self._connections[number] = _Connection(0 if forgotten else self._clock, hello_checked=forgotten)
        self._connections.move_to_end(number)
        if len(self._connections) > REMEMBERED_CONNECTIONS:
            oldest, _ = self._connections.popitem(last=False)
            self._highest_forgotten = max(oldest, self._highest_forgotten or oldest)
        return self._connections[number]

    def _turn(self, link: _Connection, pipelined: bool) -> Iterator[Finding]:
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
        yield from self._envelope(link, session, header)
        reading = self.last = read_exchange(header, body, step, reply, session.terms if session else None)
        lost = reply is None and missing is not Missing.UNSEEN
        if header.op in (Op.HELLO, Op.STEP):
            yield from self._after_fatal(link, reading, body)
        if header.op == Op.HELLO:
            self._hello(link, session, reading, lost)
        elif session and header.op == Op.RESET:
            _reset(session, body, reading.status)
        elif step:
            if link.objection:
                yield CodecError(HANDSHAKE, "op", f"other than STEP after {link.objection}", "STEP")
                link.objection = ""
            if session:
                yield from self._once(session, header, body)
                yield from self._entries(link, session, step, reading, lost)
        if session and reading.status == FrameStatus.NO_SESSION:
            for slot in session.slots.values():
                slot.debt = slot.debt or (None if slot.was_reset else _Debt("NO_SESSION"))

    def _after_fatal(self, link: _Connection, reading: Reading, body: Buffer) -> Iterator[CodecError]:
        """On the wire, another session on another connection may be another engine, and another HELLO a mended one."""
        rule, header = "dspk.client.fatal", reading.header
        hello = bytes(body) if header.op == Op.HELLO else b""
        if (stop := self._stop) and (self._sees_engine or link is stop.link or header.session == stop.session):
            self._stop = None
            if not (hello and stop.hello and hello != stop.hello):
                yield CodecError(rule, "op", f"other than HELLO or STEP after {stop.status}", name_of(Op, header.op))
        if reading.status in FATAL:
            self.exercised.add(rule)
            self._stop = _Stop(link, header.session, hello, name_of(FrameStatus, reading.status))

    def _envelope(self, link: _Connection, session: _Session | None, header: Header) -> Iterator[CodecError]:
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
        if reading.status in (FrameStatus.OK, None):  # an earlier id starts afresh, as it does in the worker
            link.session = self._current = session = session or _Session(header.session, self._clock, header.seq)
            link.hello_checked, session.terms = True, reading.terms
        if reading.flaw:
            link.objection = f"a wrong reply to the HELLO ({reading.flaw})"
        else:
            # Before any HELLO is accepted, a STEP breaks hello-first.
            link.objection = "a HELLO that failed" * bool((lost or reading.status) and link.hello_checked)
        if link.objection:
            self.exercised.add(HANDSHAKE)

    def _once(self, session: _Session, header: Header, body: Buffer) -> Iterator[CodecError]:
        if session.slots:
            self.exercised.add("dspk.client.no-repeat")
        key = session.started_at, _fingerprint(body)
        if (seq := self._sent.pop(key, None)) is not None:
            yield CodecError("dspk.client.no-repeat", "step_id", "of a new STEP", f"the body of seq {seq} again")
        self._sent[key] = header.seq
        if len(self._sent) > REMEMBERED_STEPS:
            self._sent.popitem(last=False)

    def _entries(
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
        failure = _failure(reading, lost)
        for index, (entry, result) in enumerate(zip(step.entries, results, strict=True)):
            slot, part = session.slots.setdefault(entry.slot, _Slot(entry.generation)), f"entries[{index}]."
            if 0 < slot.used_at < self._clock:
                yield from self._generation(slot, entry, result.status, part)
                reconnected = link.opened_at > slot.used_at and not slot.was_reset
                if debt := slot.debt or (_Debt("a reconnect") if reconnected else None):
                    self.exercised.update((RESYNC, debt.rule))
                    count_rows = not self._sees_engine and step.header.n_rows < terms.limits.max_rows
                    yield from _rebuild_faults(slot, entry, terms, count_rows, part, debt)
            slot.record(entry, terms)
            slot.used_at, slot.debt = self._clock, failure or _loss(slot, result)

    def _generation(self, slot: _Slot, entry: Entry, status: int, part: str) -> Iterator[CodecError]:
        rule = "dspk.client.generation"
        self.exercised.add(rule)
        # A worker should forget a generation at RESET, and a client may start again if it did.
        forgotten = slot.was_reset and status != EntryStatus.STALE_GENERATION
        if _NEITHER_OLDER_NOR_NEWER < generation_distance(entry.generation, slot.generation) < 0 and not forgotten:
            yield CodecError(rule, f"{part}generation", f"{slot.generation} or a newer one", entry.generation)


def _failure(reading: Reading, lost: bool) -> _Debt | None:
    """What a whole STEP leaves owing."""
    if reading.flaw:
        return _Debt(f"a reply that breaks {reading.flaw.rule}", "dspk.client.invalid-reply")
    return _Debt(f"a {'lost' if lost else 'refused'} STEP") if lost or reading.status else None


def _loss(slot: _Slot, result: EntryResult) -> _Debt | None:
    """What an entry's result leaves owing."""
    if result.status != EntryStatus.PARTIAL_WINDOW:
        return _Debt(name_of(EntryStatus, result.status)) if result.status else None
    sent = slot.end - slot.lo
    return _Debt(f"PARTIAL_WINDOW with {result.window_rows} of {sent} rows") if result.window_rows < sent else None


def _rebuild_faults(
    slot: _Slot, entry: Entry, terms: Terms, count_rows: bool, part: str, debt: _Debt
) -> Iterator[CodecError]:
    cause, rule = debt
    if not entry.req_flags & NEW_GEN:
        yield CodecError(rule, f"{part}req_flags", f"with NEW_GEN after {cause}", name_of(EntryFlag, entry.req_flags))
    if not count_rows or entry.anchor_pos <= 0:
        return
    oldest = max(slot.lo, entry.anchor_pos - terms.window)
    # After a gap or a rollback, rounds that never reached the wire may have shortened the window.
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
                slot.lo, slot.end, slot.debt, slot.was_reset = 0, 0, None, True


def _fingerprint(body: Buffer) -> bytes:
    """Its ends hold the step_id, the entries and any seeds. Hashing all the rows would be a third of a tap's time."""
    total = np.frombuffer(body, np.uint64, len(body) // 8).sum()
    return hashlib.sha256(b"".join([body[:_HASHED_BYTES], body[-_HASHED_BYTES:], total.tobytes()])).digest()
