"""DSPK messages as named tuples. Those of a fixed layout have its fields, in its order."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.pp3q.trailer import Trailer
from servecheck.reference.wire import Buffer
from servecheck.spec.dspk.layouts import MAGIC, WIRE_VERSION, EntryFlag, EntryStatus, PayloadKind, SampleMode

# Plain ints: an operation on an IntFlag costs a microsecond.
NEW_GEN, NEED_DRAFT = int(EntryFlag.NEW_GEN), int(EntryFlag.NEED_DRAFT)
APPLIED = (EntryStatus.OK, EntryStatus.PARTIAL_WINDOW)


class Header(NamedTuple):
    magic: int = MAGIC
    version: int = WIRE_VERSION
    op: int = 0
    seq: int = 0
    session: int = 0
    body_len: int = 0
    status: int = 0
    flags: int = 0


class Hello(NamedTuple):
    proto_min: int = WIRE_VERSION
    proto_max: int = WIRE_VERSION
    num_spec: int = 0
    window: int = 0
    hidden: int = 0
    n_taps: int = 0
    tap_layer_ids: tuple[int, ...] = (0, 0, 0, 0)
    payload_kind: int = PayloadKind.TAPS_BF16
    row_bytes: int = 0
    noise_token_id: int = 0
    vocab_size: int = 0
    max_model_len: int = 0
    max_slots: int = 0
    max_rows_per_step: int = 0
    sample_mode: int = SampleMode.GREEDY
    tp_size: int = 1
    reserved: int = 0
    drafter_identity: bytes = b""
    markov_identity: bytes = b""
    client_name: bytes = b""

    @property
    def shape(self) -> dict[str, object]:
        """The fields on which client and worker must agree."""
        names = "num_spec", "window", "hidden", "n_taps", "row_bytes", "noise_token_id", "vocab_size", "sample_mode"
        return {name: getattr(self, name) for name in names} | {"tap_layer_ids": self.tap_layer_ids[: self.n_taps]}


class HelloReply(NamedTuple):
    proto: int = WIRE_VERSION
    max_slots: int = 0
    max_rows_per_step: int = 0
    capabilities: int = 0
    window: int = 0
    num_spec: int = 0
    drafter_identity: bytes = b""
    markov_identity: bytes = b""
    worker_name: bytes = b""


class StepHeader(NamedTuple):
    step_id: int = 0
    n_req: int = 0
    step_flags: int = 0
    n_rows: int = 0
    row_bytes: int = 0
    rows_offset: int = 0
    reserved: int = 0


class Entry(NamedTuple):
    slot: int = 0
    req_flags: int = 0
    k_window: int = 0
    n_out: int = 0
    generation: int = 0
    first_pos: int = 0
    n_rows: int = 0
    anchor_token: int = 0
    anchor_pos: int = 0

    def consumed(self, status: int, num_spec: int) -> int:
        """How many draft positions count, given the entry's status."""
        if self.req_flags & NEED_DRAFT and status in APPLIED:
            return min(self.n_out or num_spec, num_spec)
        return 0


class SampleMeta(NamedTuple):
    seed: int = 0
    mask: int = 0
    reserved: int = 0


class Step(NamedTuple):
    header: StepHeader
    entries: Sequence[Entry]
    metas: Sequence[SampleMeta]
    """One for each entry in a sampled STEP, otherwise none."""
    padding: Buffer
    rows: Buffer
    """Every entry's rows, back to back. After decoding, a view of the body."""

    def rows_by_entry(self) -> list[list[memoryview]]:
        view, size, start, result = memoryview(self.rows), self.header.row_bytes, 0, []
        for entry in self.entries:
            result.append([view[row * size : (row + 1) * size] for row in range(start, start + entry.n_rows)])
            start += entry.n_rows
        return result


class ReplyHeader(NamedTuple):
    step_id: int = 0
    n_req: int = 0
    num_spec: int = 0
    reply_flags: int = 0
    worker_us: int = 0
    recv_to_send_us: int = 0
    reserved: int = 0


class EntryResult(NamedTuple):
    status: int = 0
    window_rows: int = 0
    generation: int = 0


class StepReply(NamedTuple):
    header: ReplyHeader
    entries: Sequence[EntryResult]
    draft_ids: NDArray[np.int32]
    """[n_req, num_spec], like `confidence` and `margin`."""
    confidence: NDArray[np.float32]
    margin: NDArray[np.float32] | None = None
    trailer: Trailer | None = None


class Reset(NamedTuple):
    slot_mask: int = 0


class Limits(NamedTuple):
    """What a STEP is decoded against."""

    row_bytes: int
    max_slots: int
    max_rows: int


class Terms(NamedTuple):
    """What an accepted HELLO settles for a session."""

    limits: Limits
    num_spec: int
    window: int
    vocab_size: int
    max_model_len: int
    capabilities: int
    sampled: bool

    @classmethod
    def agreed(cls, hello: Hello, reply: HelloReply) -> "Terms":
        limits = Limits(hello.row_bytes, reply.max_slots, reply.max_rows_per_step)
        sampled = hello.sample_mode == SampleMode.TOP32
        return cls(
            limits, hello.num_spec, hello.window, hello.vocab_size, hello.max_model_len, reply.capabilities, sampled
        )


class Missing(StrEnum):
    """Why an exchange has no reply."""

    LOST = "lost"
    """None came."""
    REFUSED = "refused"
    """The ofl transport answered with an error in its place."""
    UNSEEN = "unseen"
    """The tap stopped looking for it, so one may have come. Without a request: the same goes for requests."""


def generation_distance(generation: int, base: int) -> int:
    """How far `generation` is ahead of `base` as serial numbers: negative if older, and -2^31 if neither."""
    return (generation - base + (1 << 31)) % (1 << 32) - (1 << 31)
