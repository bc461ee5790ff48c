"""A failing conversation in a form that can be edited and sent again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from servecheck.conformance.cases import undecided
from servecheck.conformance.dspk.drafts.history import HistoryRun
from servecheck.conformance.dspk.driver.transcript import LoggedExchange, opened_session, status_of, valid_step
from servecheck.conformance.dspk.entries import GENERATION, U32_MAX, PlannedEntry
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Entry, SampleMeta
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, FrameStatus, Op, StepFlag
from servecheck.spec.layout import name_of

NEW_SESSION, NEW_CONNECTION = "a HELLO for a new session", "a reconnect"
EntryKey = tuple[int, int]
"""Identifies an entry by the index of its request in the conversation, and its slot."""


class StepRequest(NamedTuple):
    """A well-formed STEP without the data of its rows, which is generated each time that it is sent."""

    entries: tuple[PlannedEntry, ...]
    margin: bool = False
    extra_padding: int = 0
    step_id: int = 1


class ResetRequest(NamedTuple):
    mask: int


class OtherRequest(NamedTuple):
    """Any other event. A `frame` is sent as it was, with its seq and session id adapted to the new session."""

    name: str
    frame: bytes = b""
    seq_ahead: int = 0
    """1 if the request had a new seq. If it reused an old one: its seq minus the last accepted seq, so 0 or less."""
    own_session: bool = True
    status: int | None = None

    @property
    def opens_session(self) -> bool:
        return self.name == NEW_SESSION

    def send(self, session: Session) -> None:
        if self.opens_session:
            session.restart()
        elif self.name == NEW_CONNECTION:
            session.disconnect()
        else:
            header, body = codec.decode_frame(self.frame)
            seq = None if self.seq_ahead > 0 else max(0, session.seq + self.seq_ahead)
            reply = session.request(header.op, body, seq=seq, session=None if self.own_session else header.session)
            if reply.status != self.status:
                undecided("without the requests before it, this one is treated differently")


Request = StepRequest | ResetRequest | OtherRequest


class Conversation(NamedTuple):
    """Requests for a new session. The failure shows in the last one, at its entry for `slot`: the target."""

    requests: tuple[Request, ...]
    slot: int
    position: int | None = None
    """If the failure is that a row has no effect, the position of that row."""

    def send(self, s: HistoryRun) -> None:
        """Send the requests. The method has the signature of a `History`, so experiments on drafts can run it."""
        for index, request in enumerate(self.requests):
            if isinstance(request, StepRequest):
                entries = [self._filled(s, index, each) for each in request.entries]
                s.step(*entries, margin=request.margin, extra_padding=request.extra_padding, step_id=request.step_id)
            elif isinstance(request, ResetRequest):
                s.session.reset(request.mask)
            else:
                request.send(s.session)

    def _filled(self, s: HistoryRun, index: int, planned: PlannedEntry) -> PlannedEntry:
        """Give the entry this run's row data.

        If the run varies the data that a draft must ignore, the generation and the anchor token are varied too.
        """
        wire, vocabulary = planned.wire, s.session.terms.vocab_size
        wire = wire._replace(generation=(wire.generation + s.generation - GENERATION) & U32_MAX)
        if s.change.dead and (index, wire.slot) != self.target_key and 0 <= wire.anchor_token < vocabulary:
            wire = wire._replace(anchor_token=(wire.anchor_token + 1) % vocabulary)
        return planned._replace(wire=wire, rows=s.rows(wire.n_rows))

    @property
    def target_key(self) -> EntryKey:
        return len(self.requests) - 1, self.slot

    @property
    def last(self) -> StepRequest:
        step = self.requests[-1]
        assert isinstance(step, StepRequest)
        return step

    @property
    def target(self) -> Entry:
        return self.entries()[self.target_key].wire

    def entries(self) -> dict[EntryKey, PlannedEntry]:
        """Every entry, in the order of sending."""
        steps = ((index, step) for index, step in enumerate(self.requests) if isinstance(step, StepRequest))
        return {(index, each.wire.slot): each for index, step in steps for each in step.entries}

    @property
    def size(self) -> int:
        """The number of its entries and rows together."""
        return sum(1 + each.wire.n_rows for each in self.entries().values())

    def slots(self) -> list[int]:
        return list(dict.fromkeys(slot for _, slot in self.entries()))

    def with_requests(self, requests: Sequence[Request]) -> "Conversation | None":
        """A copy with these requests, up to the last STEP that has an entry for `slot`. None if there is none."""
        kept = [each for each in requests if not isinstance(each, StepRequest) or each.entries]
        while kept and not (isinstance(kept[-1], StepRequest) and self.slot in (e.wire.slot for e in kept[-1].entries)):
            kept.pop()
        return self._replace(requests=tuple(kept)) if kept else None

    def with_entries(self, entries: Mapping[EntryKey, PlannedEntry]) -> "Conversation | None":
        """The same requests with these entries in place of all the present ones."""
        by_request: dict[int, list[PlannedEntry]] = {}
        for (index, _), planned in entries.items():
            by_request.setdefault(index, []).append(planned)
        return self.with_requests(
            [
                each._replace(entries=tuple(by_request.get(index, ()))) if isinstance(each, StepRequest) else each
                for index, each in enumerate(self.requests)
            ]
        )

    def with_fields(self, key: EntryKey, **fields: Any) -> "Conversation | None":
        """A copy in which some fields of one entry are changed."""
        entries = self.entries()
        planned = entries[key]._replace(mask=fields.pop("mask", entries[key].mask))
        return self.with_entries(entries | {key: planned._replace(wire=planned.wire._replace(**fields))})

    def with_last(self, **fields: Any) -> "Conversation":
        return self._replace(requests=(*self.requests[:-1], self.last._replace(**fields)))

    def with_each_entry(self, edit: Callable[[Entry], Entry]) -> "Conversation":
        def edited(request: Request) -> Request:
            if not isinstance(request, StepRequest):
                return request
            return request._replace(entries=tuple(each._replace(wire=edit(each.wire)) for each in request.entries))

        return self._replace(requests=tuple(map(edited, self.requests)))

    def in_slots(self, moves: Mapping[int, int]) -> "Conversation":
        """A copy that uses other slots. `moves` maps each slot in use to its new slot."""
        moved = self.with_each_entry(lambda wire: wire._replace(slot=moves[wire.slot]))
        requests = (
            ResetRequest(sum(1 << new for old, new in moves.items() if each.mask >> old & 1) & U32_MAX)
            if isinstance(each, ResetRequest) and each.mask != U32_MAX
            else each
            for each in moved.requests
        )
        return self._replace(requests=tuple(requests), slot=moves[self.slot])

    def at_positions(self, move: Callable[[int], int], slots: Sequence[int], longest: int) -> "Conversation | None":
        """Map each position of these slots. None if a position that was valid leaves the range from 0 to `longest`.

        An entry that had rows and is left without any is dropped.
        """
        entries = {}
        for key, planned in self.entries().items():
            wire = planned.wire
            start, end = span(wire)
            if wire.slot in slots and 0 <= start <= end <= longest:
                if move(start) < 0 or move(end) > longest:
                    return None
                rows, anchor = move(end) - move(start), wire.anchor_pos + move(end) - end
                wire = wire._replace(first_pos=move(start) if rows else wire.first_pos, n_rows=rows, anchor_pos=anchor)
            if wire.n_rows or not planned.wire.n_rows:
                entries[key] = planned._replace(wire=wire)
        position = move(self.position) if self.position is not None and self.slot in slots else self.position
        return self._replace(position=position).with_entries(entries)


def span(entry: Entry) -> tuple[int, int]:
    """The position of an entry's first row, and that after its last one. For a rollback, its anchor twice."""
    return (entry.first_pos, entry.first_pos + entry.n_rows) if entry.n_rows else (entry.anchor_pos, entry.anchor_pos)


def requests_of(log: Sequence[LoggedExchange]) -> Iterator[Request]:
    """The requests of some logged exchanges. The last of them must be a well-formed STEP."""
    session, seq, connection = None, 0, log[0].connection
    for exchange in log:
        if exchange.connection != connection:
            connection = exchange.connection
            yield OtherRequest(NEW_CONNECTION)
        if (status := status_of(exchange.reply)) is None and exchange is not log[-1]:
            continue
        try:
            header, body = codec.decode_frame(exchange.request)
        except CodecError:
            continue
        if (step := valid_step(exchange.request)) and (status == FrameStatus.OK or exchange is log[-1]):
            metas = step.metas or [SampleMeta()] * len(step.entries)
            entries = (PlannedEntry(wire, None, m.mask, m.seed) for wire, m in zip(step.entries, metas, strict=True))
            margin, extra = step.header.step_flags & StepFlag.WANT_MARGIN, len(step.padding) // ROWS_ALIGNMENT
            yield StepRequest(tuple(entries), bool(margin), extra * ROWS_ALIGNMENT, step.header.step_id)
        elif opened_session(exchange) not in (None, session):
            yield OtherRequest(NEW_SESSION)
        elif header.op == Op.RESET and status == FrameStatus.OK and len(body) == codec.RESET.size:
            yield ResetRequest(codec.decode_reset(body))
        else:
            refusal = f" that gets {name_of(FrameStatus, status)}" if status else ""
            name = f"a {name_of(Op, header.op)} request{refusal}"
            is_own = session in (None, header.session)
            yield OtherRequest(name, bytes(exchange.request), min(header.seq - seq, 1), is_own, status)
        if status == FrameStatus.OK and header.op != Op.PING:
            session, seq = header.session, header.seq
