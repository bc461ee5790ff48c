"""The reference worker: a state machine from request frames to reply frames, free of I/O."""

import logging
from collections.abc import Callable, Iterator

from servecheck import __version__
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.drafter import Batch, Context, Drafter, HashDrafter
from servecheck.reference.dspk.messages import (
    APPLIED,
    NEED_DRAFT,
    Entry,
    EntryResult,
    Header,
    Hello,
    HelloReply,
    SampleMeta,
    Step,
    Terms,
)
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.worker.drafts import DraftTable
from servecheck.reference.dspk.worker.slot import Slot
from servecheck.reference.errors import UsageError
from servecheck.reference.pp3q import draw_key, draw_ticket
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import WIRE_VERSION, Capability, EntryStatus, FrameStatus, Op, StepFlag
from servecheck.spec.pp3q.layouts import DEPTHS

_log = logging.getLogger(__name__)
_LIMITS = "max_slots", "max_rows_per_step", "max_model_len"
_Answer = tuple[FrameStatus, bytes]


class Worker:
    """The reference worker for one `profile`. Not thread-safe.

    `sampled` selects the sampled mode, and raises UsageError unless N is 4 or 5. `drafter` replaces the `HashDrafter`.
    `clock` returns nanoseconds, and is used for the two times in a STEP reply.
    """

    def __init__(
        self,
        profile: Profile,
        *,
        sampled: bool = False,
        drafter: Drafter | None = None,
        clock: Callable[[], int] = lambda: 0,
    ) -> None:
        if sampled and profile.num_spec not in DEPTHS:
            raise UsageError(f"sampled mode needs a num_spec of 4 or 5, and the profile has {profile.num_spec}")
        self._drafter, self._clock = drafter or HashDrafter(profile), clock
        self._begin_step: Callable[[Batch], None] = getattr(drafter, "begin_step", lambda batch: None)
        self._own = profile.hello(sampled=sampled)
        self._about = HelloReply(
            max_slots=profile.max_slots,
            max_rows_per_step=profile.max_rows_per_step,
            capabilities=Capability.TAPS_BF16 | Capability.HAS_MARGIN | (Capability.TOP32 if sampled else 0),
            window=profile.window,
            num_spec=profile.num_spec,
            drafter_identity=profile.drafter_identity,
            markov_identity=profile.markov_identity,
            worker_name=f"servecheck {__version__}".encode(),
        )
        self._terms = Terms.agreed(self._own, self._about)
        self._slots = [Slot() for _ in range(profile.max_slots)]
        self._session: int | None = None
        self._last_seq = self._steps = 0

    def handle(self, frame: Buffer) -> bytes:
        """Apply one request frame and return the reply frame. Malformed input gets a refusal, never an exception."""
        header = Header()
        try:
            header, body = codec.decode_frame(frame)
            status, reply = self._dispatch(header, body)
        except CodecError as error:
            status, reply = error.status, b""
            _log_unreadable(header, error)
        return codec.encode_frame(header.op, header.seq, header.session, reply, status=status)

    def _dispatch(self, header: Header, body: memoryview) -> _Answer:
        if header.op == Op.PING:
            return FrameStatus.OK, b""
        if header.op == Op.HELLO:
            return self._hello(header, codec.decode_hello(body))
        if header.op not in (Op.STEP, Op.RESET, Op.STATS):
            return FrameStatus.UNSUPPORTED_OP, b""
        if header.session != self._session:
            return FrameStatus.NO_SESSION, b""
        if header.seq <= self._last_seq:
            return FrameStatus.STALE_SEQ, b""
        self._last_seq = header.seq
        if header.op == Op.STEP:
            return self._step(header.session, codec.decode_step(body, self._terms.limits))
        if header.op == Op.RESET:
            mask = codec.decode_reset(body)
            self._slots = [Slot() if mask >> index & 1 else slot for index, slot in enumerate(self._slots)]
            return FrameStatus.OK, b""
        stats = {"steps": self._steps, "window_rows": [len(slot.rows) for slot in self._slots]}
        return FrameStatus.OK, codec.encode_stats(stats)

    def _hello(self, header: Header, hello: Hello) -> _Answer:
        about = codec.encode_hello_reply(self._about)
        if mismatch := self._mismatch(hello):
            _log.info("refused a HELLO with %s: %s", mismatch.name, "; ".join(_differences(hello, self._own)))
            return mismatch, about
        if header.session == 0:
            _log.info("refused a HELLO with MALFORMED: its session is 0")
            return FrameStatus.MALFORMED, b""
        if header.session != self._session:
            self._slots = [Slot() for _ in self._slots]
        elif header.seq <= self._last_seq:
            _log.info("refused a HELLO with STALE_SEQ: seq theirs %d, ours above %d", header.seq, self._last_seq)
            return FrameStatus.STALE_SEQ, b""
        self._session, self._last_seq = header.session, header.seq
        self._terms = Terms.agreed(hello, self._about)
        return FrameStatus.OK, about

    def _mismatch(self, hello: Hello) -> FrameStatus | None:
        own = self._own
        if not hello.proto_min <= WIRE_VERSION <= hello.proto_max:
            return FrameStatus.BAD_VERSION
        if hello.drafter_identity != own.drafter_identity or hello.markov_identity != own.markov_identity:
            return FrameStatus.IDENTITY_MISMATCH
        if hello.shape != own.shape or hello.payload_kind != own.payload_kind:
            return FrameStatus.CONFIG_MISMATCH
        for limit in _LIMITS:
            if not 1 <= getattr(hello, limit) <= getattr(own, limit):
                return FrameStatus.CONFIG_MISMATCH
        return None

    def _step(self, session: int, step: Step) -> _Answer:
        if not self._fits_mode(step):
            return FrameStatus.MALFORMED, b""
        started, table, results = self._clock(), DraftTable(len(step.entries), self._terms), []
        batch = Batch(step.header.n_rows, sum(bool(entry.req_flags & NEED_DRAFT) for entry in step.entries))
        for index, (entry, rows) in enumerate(zip(step.entries, step.rows_by_entry(), strict=True)):
            slot, meta = self._slots[entry.slot], step.metas[index] if step.metas else SampleMeta()
            try:
                if index == 0:
                    self._begin_step(batch)
                status = slot.apply(entry, rows, self._terms, self._drafter.absorb)
                if depth := entry.consumed(status, self._terms.num_spec):
                    tickets = self._tickets(session, step.header.step_id, entry, meta.seed) if meta.mask else []
                    context = Context(tuple(slot.rows), entry.anchor_token, entry.anchor_pos)
                    table.draft(index, self._drafter, context, depth, tickets)
            except Exception:  # noqa: BLE001 - a drafter that is plugged in may raise anything
                _log.exception("the drafter failed on slot %d", entry.slot)
                status, slot.rows = EntryStatus.INTERNAL, []
                table.clear(index)
            results.append(EntryResult(status, len(slot.rows) if status in APPLIED else 0, entry.generation))
        self._steps += 1
        micros = min((self._clock() - started) // 1000, 0xFFFFFFFF)
        want_margin = bool(step.header.step_flags & StepFlag.WANT_MARGIN)
        return FrameStatus.OK, codec.encode_step_reply(table.reply(step.header.step_id, results, want_margin, micros))

    def _fits_mode(self, step: Step) -> bool:
        if not self._terms.sampled:
            return not step.metas
        full_depth = all(entry.n_out in (0, self._terms.num_spec) for entry in step.entries)
        return bool(step.metas) and full_depth and not step.header.step_flags & StepFlag.WANT_MARGIN

    def _tickets(self, session: int, step_id: int, entry: Entry, seed: int) -> list[int]:
        key = draw_key(session, entry.slot, entry.generation, seed)
        return [draw_ticket(key, step_id, entry.anchor_pos + j) for j in range(self._terms.num_spec)]


def _log_unreadable(header: Header, error: CodecError) -> None:
    if header.op in (0, Op.HELLO):  # a frame without a readable header may be a HELLO too
        _log.info("refused a %s with %s: %s", "HELLO" if header.op else "frame", error.status.name, error)


def _differences(theirs: Hello, ours: Hello) -> Iterator[str]:
    """Describe every field for which a HELLO is refused, so that the user can correct them all at once."""
    if not theirs.proto_min <= WIRE_VERSION <= theirs.proto_max:
        yield f"proto_min to proto_max theirs {theirs.proto_min} to {theirs.proto_max}, ours {WIRE_VERSION}"
    wanted, own = (
        {name: getattr(hello, name).hex() for name in ("drafter_identity", "markov_identity")}
        | hello.shape
        | {"payload_kind": int(hello.payload_kind), "sample_mode": int(hello.sample_mode)}
        for hello in (theirs, ours)
    )
    yield from (f"{name} theirs {wanted[name]}, ours {own[name]}" for name in own if wanted[name] != own[name])
    for name in _LIMITS:
        if not 1 <= getattr(theirs, name) <= getattr(ours, name):
            yield f"{name} theirs {getattr(theirs, name)}, ours 1 to {getattr(ours, name)}"
