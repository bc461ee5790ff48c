"""What an operator wants to know of live traffic: how long rounds take, and how well they go."""

import contextlib
from collections import Counter
from typing import NamedTuple

from servecheck.conformance.dspk.live.timings import Timeline, Timings
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import APPLIED, NEW_GEN, Entry, Missing, StepReply
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, Op

_RESYNC = int(EntryFlag.RESYNC)


class _Slot(NamedTuple):
    session: int
    entry: Entry
    drafts: int
    """How many tokens the worker gave for it."""
    in_doubt: bool
    """Whether the client cannot be sure of the window since."""


class Statistics:
    """A round is a STEP. Memory does not grow with the traffic."""

    def __init__(self) -> None:
        self.rounds = self.failed_rounds = 0
        self.entries = self.resyncs = 0
        self.drafts = self.partial_windows = 0
        self.accepted: Counter[int] = Counter()
        """How many drafts had each number of their tokens accepted."""
        self.offered = 0
        """The tokens that the engine checked, of those drafts."""
        self.round_trips, self.worker_times, self.timeline = Timings(), Timings(), Timeline()
        self.by_shape: dict[tuple[int, str], Timings] = {}
        """By the number of entries, and `decode` or `prefill`."""
        self._slots: dict[int, _Slot] = {}
        self._began: float | None = None

    def add(self, exchange: Exchange) -> None:
        if exchange.restart:
            self._slots.clear()
        with contextlib.suppress(CodecError):
            header, body = codec.decode_frame(exchange.request or b"")
            if header.op == Op.STEP and exchange.missing is not Missing.UNSEEN:
                step = codec.read_step(body)[0]
                self._round(exchange, header.session, list(step.entries) if step else [])
            elif header.op == Op.RESET and _accepted_body(exchange.reply) is not None:
                mask = codec.decode_reset(body)
                self._slots = {slot: last for slot, last in self._slots.items() if not mask >> slot & 1}

    def _round(self, exchange: Exchange, session: int, entries: list[Entry]) -> None:
        answer = _step_reply(exchange.reply, len(entries))
        reply = None if exchange.abandoned else answer
        statuses = [result.status for result in reply.entries] if reply else [EntryStatus.INTERNAL] * len(entries)
        failed = not any(status in APPLIED for status in statuses)
        self.rounds, self.failed_rounds = self.rounds + 1, self.failed_rounds + failed
        for entry, status in zip(entries, statuses, strict=True):
            drafts = entry.consumed(status, reply.header.num_spec if reply else 0)
            self._follow(session, entry)
            self._slots[entry.slot] = _Slot(session, entry, drafts, status not in APPLIED)
            self.drafts += bool(drafts)
            self.partial_windows += bool(drafts) and status == EntryStatus.PARTIAL_WINDOW
        if answer and answer.header.worker_us:
            self.worker_times.add(answer.header.worker_us / 1000)
        ms = exchange.round_trip_ms if answer else None  # a late answer's too, or the worst times would be missing
        if ms is not None:
            kind = "prefill" if any(entry.req_flags & NEW_GEN for entry in entries) else "decode"
            self.by_shape.setdefault((min(len(entries), 256), kind), Timings()).add(ms)
            self.round_trips.add(ms)
        if exchange.sent_at is not None:
            self._began = exchange.sent_at if self._began is None else self._began
            for event in [ms] * (ms is not None) + [None] * failed:
                self.timeline.add(exchange.sent_at - self._began, event)

    def _follow(self, session: int, entry: Entry) -> None:
        """An entry tells what became of the draft before it: it has the anchor's row, and one for each token taken."""
        self.entries += 1
        last = self._slots.get(entry.slot)
        if entry.req_flags & NEW_GEN or not last:
            # RESYNC is optional. Without it, a rebuild still shows by its window, which goes on from the one before.
            goes_on = last and last.entry.first_pos < entry.anchor_pos and entry.first_pos <= last.entry.anchor_pos
            has_cause = last and (last.in_doubt or last.session != session or last.entry.generation == entry.generation)
            self.resyncs += bool(entry.req_flags & _RESYNC or (goes_on and has_cause))
            return
        self.resyncs += bool(entry.req_flags & _RESYNC)
        same_request = (last.session, last.entry.generation) == (session, entry.generation)
        offered = min(entry.k_window or last.drafts, last.drafts)
        if offered and same_request and entry.first_pos == last.entry.anchor_pos and 0 < entry.n_rows <= offered + 1:
            self.accepted[entry.n_rows - 1] += 1
            self.offered += offered


def _accepted_body(reply: Buffer | None) -> memoryview | None:
    with contextlib.suppress(CodecError):
        header, body = codec.decode_frame(reply or b"")
        if header.status == FrameStatus.OK:
            return body
    return None


def _step_reply(reply: Buffer | None, entries: int) -> StepReply | None:
    with contextlib.suppress(CodecError):
        if len((read := codec.read_step_reply(_accepted_body(reply) or b"")[0]).entries) == entries:
            return read
    return None
