"""The `session` fixture's value: a new DSPK session on the worker under test, with helpers that send requests."""

import contextlib
import mmap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.cases import Case, Violation, not_applicable, require, undecided
from servecheck.conformance.dspk.driver.discovery import WorkerFacts
from servecheck.conformance.dspk.driver.link import ONE_REPLY, Link, Reply, is_must
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.driver.transcript import LoggedExchange
from servecheck.conformance.dspk.entries import (
    FILLED,
    GENERATION,
    ROW_IDS,
    U32_MAX,
    PlannedEntry,
    Row,
    entry,
    row_views,
)
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import APPLIED, Entry, SampleMeta, Step, StepReply
from servecheck.reference.findings import Finding
from servecheck.reference.pp3q.trailer import trailer_size
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_MAX_RESPONSE, Capability, EntryStatus, FrameStatus, Op

_FRAME_OVERHEAD = 1 << 14
"""The bytes that are kept free in a frame for its headers, 256 entries and their sampling metadata."""
_LARGE_FRAME, _ROW_BYTES_KEPT = 1 << 16, 64
_BLANK = memoryview(mmap.mmap(-1, MAX_FRAME))
"""Stands in for a STEP's rows where only their length matters."""


class WorkerDraft(NamedTuple):
    """The draft that a worker returned for one entry, together with the rows that were in the slot's window."""

    entry: Entry
    window: tuple[Row, ...]
    tokens: tuple[int, ...]
    confidence: tuple[float, ...]
    margin: tuple[float, ...]
    exchange: LoggedExchange | None = None
    """The STEP that returned it, with the requests before that."""

    @property
    def values(self) -> tuple[tuple[float, ...], ...]:
        return self.tokens, self.confidence, self.margin


class SampledWorkerDraft(WorkerDraft):
    """A draft whose tokens were sampled. For each position it has the candidate `ids` and their probabilities `q`."""

    ids: NDArray[np.int32]
    q: NDArray[np.float32]


class SuspectDraft(NamedTuple):
    """The draft at which a case has failed, for the diagnosis."""

    rule: str
    draft: WorkerDraft
    other: WorkerDraft | None = None
    """The draft that it should have been equal to."""
    position: int | None = None
    """The position of a row that should have affected it."""


class Session(Link):
    """One case's session. Every reply is checked against the rules, and a method raises Violation to end the case.

    The `session` fixture makes it from the worker (`target`), what is known about the worker (`facts`) and the running
    `case`. `terms` has the limits and capabilities that the worker's HELLO reply has settled.
    """

    def __init__(self, target: WorkerTarget, facts: WorkerFacts, case: Case) -> None:
        super().__init__(target, case)
        self.facts, self.terms, self.random = facts, facts.terms, case.random()
        self.id = self.seq = 0
        self.window, self.num_spec, self.sampled = self.terms.window, self.terms.num_spec, self.terms.sampled
        self.slots = min(self.terms.limits.max_slots, 256)
        self.frame_rows = (MAX_FRAME - _FRAME_OVERHEAD) // self.terms.limits.row_bytes
        """How many rows fit into the largest frame, regardless of the worker's own limit."""
        self.step_rows = min(self.terms.limits.max_rows, self.frame_rows)
        self.batch = min(self.slots, self.step_rows, self._entries_per_reply())
        """The most entries, of one row each, that one STEP can hold."""
        self.has_margin = bool(self.terms.capabilities & Capability.HAS_MARGIN) and not self.sampled
        self.ends: dict[int, int] = defaultdict(int)
        """For each slot, where its window ends: the anchor_pos of the last entry that was applied."""
        self.drafts: dict[int, WorkerDraft] = {}
        """The drafts of the last STEP, by slot."""
        self.histories_run = 0
        """How many histories have run since the last new session id. Each one must use newer generations."""
        self.suspect_draft: SuspectDraft | None = None
        self.worker_log: list[str] = []
        """Set by `conclude` after a failure: what the worker has written that may explain it."""
        self._log_at_start = target.log()
        self.crash: Finding | None = None
        """Set by `conclude` if the worker has died or stopped answering."""
        self._rows: dict[int, dict[int, Row]] = defaultdict(lambda: defaultdict(int))
        self._open = self._said_hello_again = False

    def _entries_per_reply(self) -> int:
        if self.target.address.scheme == "tcp":
            return self.slots
        size = codec.ENTRY_RESULT.size + 12 * self.num_spec + (trailer_size(1, self.num_spec) if self.sampled else 0)
        return (OFL_MAX_RESPONSE - codec.HEADER.size - codec.REPLY_HEADER.size) // size

    def open(self) -> None:
        with self.setting_up():
            self.restart()
        self._open = True

    def other_id(self) -> int:
        """A random session id that is neither 0 nor the current one."""
        return (self.id + self.random.randrange(1 << 30)) % ((1 << 31) - 1) + 1

    def restart(self, session: int | None = None, seq: int = 1, **changes: Any) -> None:
        """Open a new session, with a random id unless one is given. `changes` override fields of the HELLO."""
        self.id, self.seq = session or self.other_id(), seq
        self.ends.clear()
        self._expect_ok(self.hello(seq=seq, **changes))

    def reconnect(self, *, reset: bool = False) -> None:
        """Continue this session on a new connection. With `reset`, the old one ends with a TCP RST."""
        self.disconnect(reset=reset)
        self._expect_ok(self.hello())

    def needs(self, *, slots: int = 1, window: int = 1, step_rows: int = 1) -> None:
        """Skip the case if the worker's limits are below these."""
        if self.batch < slots:
            not_applicable(f"the worker takes fewer than {slots} entries in a STEP")
        if self.step_rows < step_rows:
            not_applicable(f"{step_rows} rows do not fit into one STEP")
        if self.window < window:
            undecided(f"this case needs a window of {window} rows")

    def frame(self, op: int, *body: Buffer, seq: int | None = None, session: int | None = None, **header: int) -> bytes:
        """Encode a request, by default with the next seq and the current session id. `header` overrides fields."""
        if seq is None:
            seq = self.seq = self.seq + 1
        head, *parts = codec.frame_parts(op, seq, self.id if session is None else session, *body)
        return b"".join([codec.HEADER.pack(codec.HEADER.unpack(head)._replace(**header)) if header else head, *parts])

    def request(self, op: int, *body: Buffer, **header: Any) -> Reply:
        """Send one request, and return the reply's `status`, `header` and `body`, even if it is a refusal.

        `body` is the request's body, in any number of parts. `header` overrides fields such as `seq` or `session`.
        Raises Violation if no readable reply comes.
        """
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

    def build(self, *entries: PlannedEntry, **options: Any) -> Step:
        """Make a greedy or sampled STEP, as the session requires, without sending it. `step` lists the options."""
        rows = (row for each in entries for row in each.rows or self.any_rows(each.wire.n_rows))
        return self._with_rows(b"".join(row_views(rows, self.terms.limits.row_bytes)), entries, **options)

    def _with_rows(
        self, rows: Buffer, entries: Sequence[PlannedEntry], margin: bool = False, extra_padding: int = 0, **header: int
    ) -> Step:
        seeds = [self.random.getrandbits(63) if each.seed is None else each.seed for each in entries]
        step = codec.make_step(
            self.random.getrandbits(31),
            [each.wire for each in entries],
            rows,
            self.terms.limits.row_bytes,
            want_margin=margin,
            metas=[SampleMeta(seed, each.mask) for seed, each in zip(seeds, entries, strict=True) if self.sampled],
            extra_padding=extra_padding,
        )
        return step._replace(header=step.header._replace(**header)) if header else step

    def step_frame(self, step: Step | PlannedEntry, **header: Any) -> bytes:
        return self.frame(Op.STEP, *codec.step_parts(step if isinstance(step, Step) else self.build(step)), **header)

    def send(self, step: Step | PlannedEntry, **header: Any) -> Reply:
        """Send a STEP and return the reply, whether the worker accepts the STEP or refuses it."""
        return self.exchange(self.step_frame(step, **header))

    def step(self, *entries: PlannedEntry, padding_byte: int = 0, **options: Any) -> StepReply:
        """Send the entries in one STEP and return the decoded reply. Raises Violation if the STEP is refused.

        The options are `margin` to ask for margins, `extra_padding` in bytes, which is filled with `padding_byte`, and
        fields of the STEP's header. If the rows exceed the worker's limit, the case ends as not applicable.
        """
        self.needs(step_rows=sum(each.wire.n_rows for each in entries))
        entries = tuple(each._replace(rows=each.rows or self.any_rows(each.wire.n_rows)) for each in entries)
        rows = row_views((row for each in entries for row in each.rows or ()), self.terms.limits.row_bytes)
        step = self._with_rows(_BLANK[: sum(map(len, rows))], entries, **options)
        if padding_byte:
            step = step._replace(padding=bytes([padding_byte]) * len(step.padding))
        self.seq += 1
        header, tables, _ = codec.frame_parts(Op.STEP, self.seq, self.id, *codec.step_parts(step))
        reply = self.step_reply(self._exchange_in_parts([header, tables, *rows]))
        self._track(entries, reply)
        return reply

    def _exchange_in_parts(self, parts: list[Buffer]) -> Reply:
        """Send a frame without copying a large one: a run sends gigabytes of rows, which only the worker reads.

        The judge and the transcript get a frame of the same length that is blank after the start of the first row.
        It is a new memory mapping, whose untouched pages cost nothing.
        """
        if (size := sum(map(len, parts))) < _LARGE_FRAME:
            return self.exchange(b"".join(parts))
        record = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        record.write(b"".join([*parts[:2], *(row[:_ROW_BYTES_KEPT] for row in parts[2:3])]))
        return self.exchange(memoryview(record), parts)

    def step_reply(self, answer: Reply) -> StepReply:
        """Decode the reply to a STEP, which must be OK. The entries' statuses become EntryStatus members."""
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

    def _track(self, entries: Sequence[PlannedEntry], reply: StepReply) -> None:
        """Update `ends` and `drafts` from a STEP's reply."""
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
                self.drafts[wire.slot] = draft = WorkerDraft(wire, window, tokens, confidence, margin, self.latest)
                if mask and trailer:
                    self.drafts[wire.slot] = draft = SampledWorkerDraft(*draft)
                    draft.ids, draft.q = trailer.ids[index], trailer.q[index]

    def load(
        self, rows: int | Sequence[Row], first_pos: int = 0, *, margin: bool = False, step_id: int = 0, **fields: Any
    ) -> StepReply:
        """Send any number of rows to one slot, in as few STEPs as the limits allow. Returns the last reply."""
        rows, most = self.any_rows(rows) if isinstance(rows, int) else rows, min(self.window, self.step_rows)
        for start in range(0, len(rows), most):
            planned = entry(rows=rows[start : start + most], first_pos=first_pos + start, **fields)
            reply = self.step(planned, margin=margin, step_id=step_id or self.random.getrandbits(31))
            fields["new_gen"] = False
        return reply

    def fill(self, rows: int = FILLED, first_pos: int = 0, **fields: Any) -> None:
        """Set a slot up with `rows` random rows from `first_pos` on. `fields` are those of `entry`, such as `slot`.

        Returns nothing. A wrong reply raises Violation under the rule that it breaks, and not under the case's rule.
        """
        self.needs(window=FILLED + 1)
        with self.setting_up():
            self.load(rows, first_pos, **fields)

    def window_rows(self, slot: int = 0, generation: int = GENERATION) -> int:
        """Count the rows in a window that is not full, by appending one more and reading the reply."""
        result = self.step(entry(slot=slot, generation=generation, first_pos=self.ends[slot])).entries[0]
        expected = f"the slot to accept an entry of generation {generation}"
        require(result.status in APPLIED, expected, EntryStatus(result.status).name, field="entries[0].status")
        return result.window_rows - 1

    def conclude(self) -> None:
        """End the case: check with a PING that no stray reply is pending, and after a lost reply look for a crash."""
        self.target.stop_if_taken_over()
        case, lost = self.case, self.lost
        unrelated = {each.rule for each in case.findings[: -1 if lost else None]}  # a lost reply is the last finding
        if self._open and not lost:
            self._closing_ping()
        elif self._open and self._stimulus_unanswered() and lost and is_must(case.rules[0]):
            # Not answering the request under test breaks the case's own rule, so report that one as the cause.
            case.note(replace(lost, rule=case.rules[0]))
            case.effects |= {lost.rule} - {*case.rules}
        if self.deferred and not any(each.rule in case.rules and is_must(each.rule) for each in case.findings):
            case.note(self.deferred)
        if case.findings and self._said_hello_again:
            # If another client had taken the worker, that HELLO opened an empty session without any sign of it.
            self.target.require_sole_client()
        evidence = case.findings[0].exchange if case.findings else ()
        self.disconnect()
        if self.lost and (death := self.target.recover()):
            crash = Finding("dspk.frame.survives", "a worker that keeps running", death.how, exchange=evidence)
            others = [each for each in case.findings if each.rule != crash.rule]
            self.crash, self.worker_log, case.findings = crash, death.log, [crash, *others]
            case.effects |= {each.rule for each in others} - unrelated
        elif case.findings:
            self.worker_log = self.target.errors_since(self._log_at_start)

    def _stimulus_unanswered(self) -> bool:
        """Whether the worker gave no reply to a request that the case sent after its set-up."""
        return self.lost is not None and self.lost.rule == ONE_REPLY and not self.judge_decides

    def rules_under_test(self) -> set[str]:
        """The rules that fail this case even if an earlier case has broken them: its own, and a crash or a hang."""
        events = self.crash, self.lost if self._stimulus_unanswered() else None
        return {*self.case.rules, *(finding.rule for finding in events if finding)}

    def _closing_ping(self) -> None:
        ping = self.ping_frame()
        try:
            with contextlib.suppress(CodecError):
                header, _ = codec.decode_frame(self.round_trip(ping))
                in_step = header.op == Op.PING or header.seq == codec.HEADER.unpack(ping).seq
                require(in_step, "the reply to a PING", "one more reply before it", rule=ONE_REPLY)
        except Violation as violation:
            self.case.note(violation.finding)
