"""Statistics of live traffic for an operator: round-trip times, failures, and how many draft tokens were accepted."""

import contextlib
from collections import Counter, defaultdict
from typing import NamedTuple

from servecheck.conformance.dspk.live.pairing import header_of
from servecheck.conformance.dspk.live.timings import Timeline, Timings
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import APPLIED, NEW_GEN, Entry, Missing, StepReply
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, Op

_RESYNC = int(EntryFlag.RESYNC)
_MAX_BATCH = 256
"""Larger batches are counted as this size, so that a faulty client cannot make the table grow without limit."""


class _LastEntry(NamedTuple):
    session: int
    entry: Entry
    draft_tokens: int
    failed: bool


class TrafficStatistics:
    """Counts rounds, where a round is one STEP and its reply. Its memory does not grow with the traffic."""

    def __init__(self) -> None:
        self.rounds = self.failed_rounds = self.entries = self.resyncs = self.drafts = self.partial_windows = 0
        self.accepted: Counter[int] = Counter()
        """For each number of tokens, in how many drafts the engine accepted exactly that many."""
        self.offered = 0
        """How many tokens of the drafts in `accepted` the engine checked."""
        self.round_trips, self.worker_times, self.timeline = Timings(), Timings(), Timeline()
        self.by_shape: dict[tuple[int, str], Timings] = defaultdict(Timings)
        """Round trips by the STEP's number of entries and its kind, which is `decode` or `prefill`."""
        self._slots: dict[int, _LastEntry] = {}
        self._began: float | None = None

    def add(self, exchange: Exchange) -> None:
        if exchange.restart:
            self._slots.clear()
        with contextlib.suppress(CodecError):
            header, body = codec.decode_frame(exchange.request or b"")
            if header.op == Op.STEP and exchange.missing is not Missing.UNSEEN:
                step = codec.read_step(body)[0]
                self._add_round(exchange, header.session, list(step.entries) if step else [])
            elif header.op == Op.RESET and (reply := header_of(exchange.reply)) and reply.status == FrameStatus.OK:
                mask = codec.decode_reset(body)
                self._slots = {slot: last for slot, last in self._slots.items() if not mask >> slot & 1}

    def _add_round(self, exchange: Exchange, session: int, entries: list[Entry]) -> None:
        answer = _step_reply(exchange.reply, len(entries))
        reply = None if exchange.abandoned else answer
        statuses = [result.status for result in reply.entries] if reply else [EntryStatus.INTERNAL] * len(entries)
        failed = not any(status in APPLIED for status in statuses)
        self.rounds, self.failed_rounds = self.rounds + 1, self.failed_rounds + failed
        for entry, status in zip(entries, statuses, strict=True):
            tokens = entry.consumed(status, reply.header.num_spec if reply else 0)
            self._add_entry(session, entry)
            self._slots[entry.slot] = _LastEntry(session, entry, tokens, status not in APPLIED)
            self.drafts += bool(tokens)
            self.partial_windows += bool(tokens) and status == EntryStatus.PARTIAL_WINDOW
        if answer and answer.header.worker_us:
            self.worker_times.add(answer.header.worker_us / 1000)
        # A reply that the client did not wait for is timed too. Otherwise the worst times would be missing.
        ms = exchange.round_trip_ms if answer else None
        if ms is not None:
            kind = "prefill" if any(entry.req_flags & NEW_GEN for entry in entries) else "decode"
            self.by_shape[min(len(entries), _MAX_BATCH), kind].add(ms)
            self.round_trips.add(ms)
        if exchange.sent_at is not None:
            self._began = exchange.sent_at if self._began is None else self._began
            if ms is not None:
                self.timeline.add(exchange.sent_at - self._began, ms)
            if failed:
                self.timeline.add(exchange.sent_at - self._began, None)

    def _add_entry(self, session: int, entry: Entry) -> None:
        self.entries += 1
        last = self._slots.get(entry.slot)
        self.resyncs += bool(entry.req_flags & _RESYNC or (last and _looks_like_resync(last, session, entry)))
        if not last or entry.req_flags & NEW_GEN:
            return
        # The entry after a draft has one row for the draft's anchor, and one for each token that the engine accepted.
        same_request = (last.session, last.entry.generation) == (session, entry.generation)
        offered = min(entry.k_window or last.draft_tokens, last.draft_tokens)
        if offered and same_request and entry.first_pos == last.entry.anchor_pos and 0 < entry.n_rows <= offered + 1:
            self.accepted[entry.n_rows - 1] += 1
            self.offered += offered


def _looks_like_resync(last: _LastEntry, session: int, entry: Entry) -> bool:
    """The RESYNC flag is optional. Without it, a resync shows as a NEW_GEN whose rows continue the last window."""
    continues = last.entry.first_pos < entry.anchor_pos and entry.first_pos <= last.entry.anchor_pos
    has_cause = last.failed or last.session != session or last.entry.generation == entry.generation
    return bool(entry.req_flags & NEW_GEN) and continues and has_cause


def _step_reply(frame: Buffer | None, entries: int) -> StepReply | None:
    """The body of the reply, if it is OK and has a result for each entry."""
    with contextlib.suppress(CodecError):
        header, body = codec.decode_frame(frame or b"")
        if header.status == FrameStatus.OK and len((reply := codec.read_step_reply(body)[0]).entries) == entries:
            return reply
    return None
