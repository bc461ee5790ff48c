"""A fresh session on the worker under test, as each case gets it."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.cases import Case, Violation, not_applicable, require, undecided
from servecheck.conformance.dspk.driver.discovery import Facts
from servecheck.conformance.dspk.driver.link import Link, Reply, is_must, with_log
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.entries import GENERATION, HELD, ROW_IDS, U32_MAX, Planned, Row, entry, rows_data
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import APPLIED, Entry, SampleMeta, Step, StepReply
from servecheck.reference.findings import Finding
from servecheck.reference.pp3q.trailer import trailer_size
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_MAX_RESPONSE, Capability, EntryStatus, FrameStatus, Op

_FRAME_OVERHEAD = 1 << 14
"""Room for a frame's headers, 256 entries and their metas."""


class Draft(NamedTuple):
    """An entry's consumed positions, and what they should be a function of."""

    entry: Entry
    window: tuple[Row, ...]
    tokens: tuple[int, ...]
    confidence: tuple[float, ...]
    margin: tuple[float, ...]

    @property
    def values(self) -> tuple[tuple[float, ...], ...]:
        return self.tokens, self.confidence, self.margin


class SampledDraft(Draft):
    ids: NDArray[np.int32]
    q: NDArray[np.float32]


class Session(Link):
    def __init__(self, target: WorkerTarget, facts: Facts, case: Case) -> None:
        super().__init__(target, case)
        self.facts, self.terms, self.random = facts, facts.terms, case.random()
        self.id = self.seq = 0
        self.window, self.num_spec, self.sampled = self.terms.window, self.terms.num_spec, self.terms.sampled
        self.slots = min(self.terms.limits.max_slots, 256)
        self.frame_rows = (MAX_FRAME - _FRAME_OVERHEAD) // self.terms.limits.row_bytes
        """The rows that fit into a frame, whatever the worker's limit."""
        self.step_rows = min(self.terms.limits.max_rows, self.frame_rows)
        self.batch = min(self.slots, self.step_rows, self._entries_per_reply())
        """The entries of one row each that a STEP can have."""
        self.has_margin = bool(self.terms.capabilities & Capability.HAS_MARGIN) and not self.sampled
        self.ends: dict[int, int] = defaultdict(int)
        """For each slot, the anchor of the last entry that was applied."""
        self.drafts: dict[int, Draft] = {}
        """The drafts of the last STEP, by slot."""
        self.plays = 0
        """The histories that have shared this session."""
        self._rows: dict[int, dict[int, Row]] = defaultdict(lambda: defaultdict(int))
        self._open = self._said_hello_again = False

    def _entries_per_reply(self) -> int:
        if self.target.address.scheme == "tcp":
            return self.slots
        each = codec.ENTRY_RESULT.size + 12 * self.num_spec + trailer_size(1, self.num_spec) * self.sampled
        return (OFL_MAX_RESPONSE - codec.HEADER.size - codec.REPLY_HEADER.size) // each

    def open(self) -> None:
        with self.setting_up():
            self.restart()
        self._open = True

    def other_id(self) -> int:
        return (self.id + self.random.randrange(1 << 30)) % ((1 << 31) - 1) + 1

    def restart(self, session: int | None = None, seq: int = 1, **changes: Any) -> None:
        """Start a new session."""
        self.id, self.seq = session or self.other_id(), seq
        self.ends.clear()
        self._expect_ok(self.hello(seq=seq, **changes))

    def reconnect(self, *, reset: bool = False) -> None:
        """Go on with this session over a new connection, as a client would."""
        self.disconnect(reset=reset)
        self._expect_ok(self.hello())

    def needs(self, *, slots: int = 1, window: int = 1, step_rows: int = 1) -> None:
        """End the case if the worker is too small for it."""
        if self.batch < slots:
            not_applicable(f"the worker takes fewer than {slots} entries in a STEP")
        if self.step_rows < step_rows:
            not_applicable(f"{step_rows} rows do not fit into one STEP")
        if self.window < window:
            undecided(f"this case needs a window of {window} rows")

    def frame(self, op: int, *body: Buffer, seq: int | None = None, session: int | None = None, **header: int) -> bytes:
        """A request with the next seq, unless told otherwise. `header` overrides fields."""
        if seq is None:
            seq = self.seq = self.seq + 1
        head, *parts = codec.frame_parts(op, seq, self.id if session is None else session, *body)
        return b"".join([codec.HEADER.pack(codec.HEADER.unpack(head)._replace(**header)) if header else head, *parts])

    def request(self, op: int, *body: Buffer, **header: Any) -> Reply:
        return self.exchange(self.frame(op, *body, **header))

    def hello_body(self, **changes: Any) -> bytes:
        return codec.encode_hello(self.facts.hello._replace(**changes))

    def hello(self, *, session: int | None = None, seq: int | None = None, **changes: Any) -> Reply:
        self._said_hello_again |= self.judge.session is not None and self.judge.session.id == (session or self.id)
        return self.request(Op.HELLO, self.hello_body(**changes), session=session, seq=seq)

    def reset(self, slot_mask: int = U32_MAX, **header: Any) -> Reply:
        return self.request(Op.RESET, codec.encode_reset(slot_mask), **header)

    def any_rows(self, count: int) -> list[Row]:
        return list(self.random.choices(range(ROW_IDS), k=count))

    def build(self, *entries: Planned, margin: bool = False, extra_padding: int = 0, **header: int) -> Step:
        """A STEP in the session's mode. `header` overrides fields of its header."""
        size = self.terms.limits.row_bytes
        rows = [row for each in entries for row in each.rows or self.any_rows(each.wire.n_rows)]
        seeds = [self.random.getrandbits(63) if each.seed is None else each.seed for each in entries]
        step = codec.make_step(
            self.random.getrandbits(31),
            [each.wire for each in entries],
            rows_data(rows, size),
            size,
            want_margin=margin,
            metas=[SampleMeta(seed, each.mask) for seed, each in zip(seeds, entries, strict=True) if self.sampled],
            extra_padding=extra_padding,
        )
        return step._replace(header=step.header._replace(**header))

    def step_frame(self, step: Step | Planned, **header: Any) -> bytes:
        return self.frame(Op.STEP, *codec.step_parts(step if isinstance(step, Step) else self.build(step)), **header)

    def send(self, step: Step | Planned, **header: Any) -> Reply:
        """A STEP that may well be refused."""
        return self.exchange(self.step_frame(step, **header))

    def step(self, *entries: Planned, padding_byte: int = 0, **options: Any) -> StepReply:
        """A STEP that must be accepted."""
        if (rows := sum(each.wire.n_rows for each in entries)) > self.step_rows:
            self.needs(step_rows=rows)
        entries = tuple(each._replace(rows=each.rows or self.any_rows(each.wire.n_rows)) for each in entries)
        step = self.build(*entries, **options)
        reply = self.step_reply(self.send(step._replace(padding=bytes([padding_byte]) * len(step.padding))))
        self._track(entries, reply)
        return reply

    def step_reply(self, answer: Reply) -> StepReply:
        """The body of the reply to an accepted STEP, with its statuses by name."""
        self._expect_ok(answer)
        try:
            reply = codec.decode_step_reply(answer.body)
        except CodecError as error:
            raise Violation(error.finding()) from None
        for finding in self.case.findings:
            if finding.field in ("n_req", "num_spec") or finding.rule == "dspk.reply.known-status":
                raise Violation(finding)
        return reply._replace(entries=[each._replace(status=EntryStatus(each.status)) for each in reply.entries])

    def _expect_ok(self, reply: Reply) -> None:
        require(reply.status == FrameStatus.OK, "OK", reply.status.name, field="status")

    def _track(self, entries: Sequence[Planned], reply: StepReply) -> None:
        self.drafts = {}
        for index, ((wire, rows, mask, _), result) in enumerate(zip(entries, reply.entries, strict=True)):
            if result.status not in APPLIED:
                continue
            self.target.has_applied = True
            self.ends[wire.slot], known = wire.anchor_pos, self._rows[wire.slot]
            known.update(enumerate(rows or (), wire.first_pos))
            if depth := wire.consumed(result.status, self.num_spec):
                window = tuple(map(known.__getitem__, range(wire.anchor_pos - result.window_rows, wire.anchor_pos)))
                arrays, trailer = (reply.draft_ids, reply.confidence, reply.margin), reply.trailer
                tokens, confidence, margin = (() if a is None else tuple(a[index, :depth].tolist()) for a in arrays)
                self.drafts[wire.slot] = draft = Draft(wire, window, tokens, confidence, margin)
                if mask and trailer:
                    self.drafts[wire.slot] = draft = SampledDraft(*draft)
                    draft.ids, draft.q = trailer.ids[index], trailer.q[index]

    def load(
        self, rows: int | Sequence[Row], first_pos: int = 0, *, margin: bool = False, step_id: int = 0, **fields: Any
    ) -> StepReply:
        """Any number of rows into one slot, in as few STEPs as the limits allow."""
        rows, most = self.any_rows(rows) if isinstance(rows, int) else rows, min(self.window, self.step_rows)
        for start in range(0, len(rows), most):
            planned = entry(rows=rows[start : start + most], first_pos=first_pos + start, **fields)
            reply = self.step(planned, margin=margin, step_id=step_id or self.random.getrandbits(31))
            fields["new_gen"] = False
        return reply

    def fill(self, rows: int = HELD, first_pos: int = 0, **fields: Any) -> None:
        """Set a slot up. What goes wrong here is put down to the rule that the model names."""
        self.needs(window=HELD + 1)
        with self.setting_up():
            self.load(rows, first_pos, **fields)

    def window_rows(self, slot: int = 0, generation: int = GENERATION) -> int:
        """The rows in a window that is not full, found by adding one where the last applied entry ended."""
        result = self.step(entry(slot=slot, generation=generation, first_pos=self.ends[slot])).entries[0]
        expected = f"the slot to go on in generation {generation}"
        require(result.status in APPLIED, expected, EntryStatus(result.status).name, field="entries[0].status")
        return result.window_rows - 1

    def conclude(self) -> None:
        """Prove with a PING that nothing else is on the stream and that the worker lives; if not, see to it."""
        self.target.stop_if_taken_over()
        # A lost reply ends a case, so it is the last finding.
        earlier = {each.rule for each in self.case.findings[: -1 if self.lost else None]}
        if not self.lost and self._open:
            try:
                self._closing_ping()
            except Violation as violation:
                self.case.note(violation.finding)
        elif self.lost and self._open and not self.trusting_model and is_must(self.case.rules[0]):
            with contextlib.suppress(StopIteration):
                silence = next(each for each in self.case.findings if each.rule == "dspk.frame.one-reply")
                self.case.note(replace(silence, rule=self.case.rules[0]))
                self.case.effects |= {silence.rule} - {*self.case.rules}
        self.release_held_back()
        if self.case.findings and self._said_hello_again:
            # If another client had taken the worker, that HELLO opened an empty session without any sign of it.
            self.target.require_sole_client()
        evidence = tuple(self.case.findings[0].exchange if self.case.findings else ())
        self.disconnect()
        if self.lost and (death := self.target.recover()):
            died = Finding("dspk.frame.survives", "a worker that goes on", death.how, exchange=evidence)
            others = [each for each in self.case.findings if each.rule != died.rule]
            self.case.findings = [with_log(each, death.log) for each in (died, *others)]
            self.case.effects |= {each.rule for each in others} - earlier

    def _closing_ping(self) -> None:
        ping = self.ping_frame()
        raw = self.round_trip(ping)
        with contextlib.suppress(CodecError):
            header, _ = codec.decode_frame(raw)
            if header.op != Op.PING and header.seq != codec.HEADER.unpack(ping).seq:
                self.case.note(Finding("dspk.frame.one-reply", "the reply to a PING", "one more reply before it"))
