"""Judges a client by the requests that it sends and the replies that it got."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.describe import describe, name_of
from servecheck.reference.dspk.judge.request import RESERVED_ZERO, WELL_FORMED, malformed, read_request, shape_faults
from servecheck.reference.dspk.messages import NEW_GEN, Entry, Header, Missing, Step, Terms, generation_distance
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, Op

REMEMBERED_CONNECTIONS = 256
REMEMBERED_STEPS = 4096
_NEITHER_OLDER_NOR_NEWER = -(1 << 31)


@dataclass
class _Slot:
    """What the client has sent in a slot's generation, whether or not it arrived: the positions [lo, end)."""

    generation: int
    used_at: int = 0
    lo: int = 0
    end: int = 0
    resync_cause: str = ""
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


class ClientJudge:
    """Feed it every exchange, in the order of the requests. Its memory does not grow with the traffic."""

    def __init__(self) -> None:
        self.exercised: set[str] = set()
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
        self._clock += 1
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
        status, answer = _outcome(reply)
        if header.op == Op.HELLO:
            if status in (FrameStatus.OK, None):
                self._hello(link, session, header, body, answer)
        elif session and header.op == Op.RESET:
            _reset(session, body, status)
        elif session and step:
            yield from self._once(session, header, body)
            if terms := session.terms:
                lost = reply is None and missing is not Missing.UNSEEN
                yield from self._entries(link, session, terms, step, _entry_statuses(answer))
                if lost or status not in (FrameStatus.OK, None):
                    for entry in step.entries:
                        session.slots[entry.slot].resync_cause = f"a {'lost' if lost else 'refused'} STEP"

    def _envelope(self, link: _Connection, session: _Session | None, header: Header) -> Iterator[CodecError]:
        if header.op != Op.HELLO and not link.hello_checked:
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

    def _hello(self, link: _Connection, session: _Session | None, header: Header, body: Buffer, answer: Buffer) -> None:
        """A HELLO that was accepted, or may have been. An earlier id starts afresh, as it does in the worker."""
        link.session = self._current = session = session or _Session(header.session, self._clock, header.seq)
        link.hello_checked = True
        with contextlib.suppress(CodecError):
            session.terms = Terms.agreed(codec.decode_hello(body), codec.decode_hello_reply(answer))

    def _once(self, session: _Session, header: Header, body: Buffer) -> Iterator[CodecError]:
        if session.slots:
            self.exercised.add("dspk.client.no-repeat")
        key = session.started_at, hashlib.sha256(body).digest()
        if (seq := self._sent.pop(key, None)) is not None:
            yield CodecError("dspk.client.no-repeat", "step_id", "of a new STEP", f"the body of seq {seq} again")
        self._sent[key] = header.seq
        if len(self._sent) > REMEMBERED_STEPS:
            self._sent.popitem(last=False)

    def _entries(
        self, link: _Connection, session: _Session, terms: Terms, step: Step, statuses: Sequence[int]
    ) -> Iterator[CodecError]:
        if self._stale:
            rule = "dspk.client.new-session-after-stale"
            self.exercised.add(rule)
            if self._stale is session:
                yield CodecError(rule, "session", "to be a new one after STALE_GENERATION", session.id)
        self._stale = session if EntryStatus.STALE_GENERATION in statuses else None
        for index, entry in enumerate(step.entries):
            status = statuses[index] if len(statuses) == len(step.entries) else EntryStatus.OK
            slot = session.slots.setdefault(entry.slot, _Slot(entry.generation))
            if 0 < slot.used_at < self._clock:
                yield from self._generation(slot, entry, status, f"entries[{index}].")
                reconnected = link.opened_at > slot.used_at and not slot.was_reset
                if cause := slot.resync_cause or "a reconnect" * reconnected:
                    self.exercised.add("dspk.client.resync")
                    batch_is_full = step.header.n_rows >= terms.limits.max_rows
                    yield from _resync_faults(slot, entry, terms, batch_is_full, f"entries[{index}].", cause)
            slot.record(entry, terms)
            slot.used_at, slot.resync_cause = self._clock, name_of(EntryStatus, status) if status else ""

    def _generation(self, slot: _Slot, entry: Entry, status: int, part: str) -> Iterator[CodecError]:
        rule = "dspk.client.generation"
        self.exercised.add(rule)
        # A worker should forget a generation at RESET, and a client may start again if it did.
        forgotten = slot.was_reset and status != EntryStatus.STALE_GENERATION
        if _NEITHER_OLDER_NOR_NEWER < generation_distance(entry.generation, slot.generation) < 0 and not forgotten:
            yield CodecError(rule, f"{part}generation", f"{slot.generation} or a newer one", entry.generation)


def _resync_faults(
    slot: _Slot, entry: Entry, terms: Terms, batch_is_full: bool, part: str, cause: str
) -> Iterator[CodecError]:
    rule = "dspk.client.resync"
    if not entry.req_flags & NEW_GEN:
        yield CodecError(rule, f"{part}req_flags", f"with NEW_GEN after {cause}", name_of(EntryFlag, entry.req_flags))
    if batch_is_full or entry.anchor_pos <= 0:
        return
    oldest = max(slot.lo, entry.anchor_pos - terms.window)
    if not entry.n_rows:
        yield CodecError(rule, f"{part}n_rows", f"to cover the window after {cause}", 0)
    elif entry.generation == slot.generation and oldest < min(slot.end, entry.first_pos):
        yield CodecError(rule, f"{part}first_pos", f"{oldest}, the window's start, after {cause}", entry.first_pos)


def _reset(session: _Session, body: Buffer, status: int | None) -> None:
    if len(body) == codec.RESET.size and status in (FrameStatus.OK, None):
        mask = codec.decode_reset(body)
        for number, slot in session.slots.items():
            if mask >> number & 1:
                slot.lo, slot.end, slot.resync_cause, slot.was_reset = 0, 0, "", True


def _outcome(reply: Buffer | None) -> tuple[int | None, Buffer]:
    """A reply's status and body. There is no status if no client could tell what became of the request."""
    try:
        header, body = codec.decode_frame(reply or b"")
    except CodecError:
        return None, b""
    return header.status, body if header.status == FrameStatus.OK else b""


def _entry_statuses(answer: Buffer) -> list[int]:
    try:
        return [result.status for result in codec.read_step_reply(answer)[0].entries]
    except CodecError:
        return []
