"""DSPK messages as named tuples. A fixed-size message gets its fields from its layout, in `wire/records.py`."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.pp3q.trailer import Trailer
from servecheck.reference.wire import Buffer, records
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, SampleMode

# Plain ints for the hot path, since each operation on an IntFlag takes about a microsecond.
NEW_GEN, NEED_DRAFT = int(EntryFlag.NEW_GEN), int(EntryFlag.NEED_DRAFT)
APPLIED = (EntryStatus.OK, EntryStatus.PARTIAL_WINDOW)
FATAL = FrameStatus.BAD_VERSION, FrameStatus.IDENTITY_MISMATCH, FrameStatus.CONFIG_MISMATCH, FrameStatus.UNSUPPORTED_OP


Header = records.Header
HelloReply = records.HelloReply
StepHeader = records.StepHeader
SampleMeta = records.SampleMeta
ReplyHeader = records.ReplyHeader
EntryResult = records.EntryResult
Reset = records.Reset


class Hello(records.Hello):
    """The body of a HELLO request, with the fields of the layout HELLO_REQUEST. `Profile.hello` makes one."""

    __slots__ = ()

    @property
    def shape(self) -> dict[str, object]:
        """The fields on which client and worker must agree."""
        names = "num_spec", "window", "hidden", "n_taps", "row_bytes", "noise_token_id", "vocab_size", "sample_mode"
        return {name: getattr(self, name) for name in names} | {"tap_layer_ids": self.tap_layer_ids[: self.n_taps]}


class Entry(records.Entry):
    """One slot's part of a STEP, with the fields of the layout STEP_ENTRY."""

    __slots__ = ()

    def consumed(self, status: int, num_spec: int) -> int:
        """How many draft tokens this entry gets if its result has this status: 0, its `n_out`, or all `num_spec`."""
        if self.req_flags & NEED_DRAFT and status in APPLIED:
            return min(self.n_out or num_spec, num_spec)
        return 0


class Step(NamedTuple):
    """The body of a STEP request. `make_step` builds one from its entries and rows."""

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


class StepReply(NamedTuple):
    """The body of a STEP reply. `margin` and `trailer` are None if the reply does not have them."""

    header: ReplyHeader
    entries: Sequence[EntryResult]
    draft_ids: NDArray[np.int32]
    """[n_req, num_spec], like `confidence` and `margin`."""
    confidence: NDArray[np.float32]
    margin: NDArray[np.float32] | None = None
    trailer: Trailer | None = None


class Limits(NamedTuple):
    """The session's limits, against which a STEP is checked when it is decoded."""

    row_bytes: int
    max_slots: int
    max_rows: int


class Terms(NamedTuple):
    """The values that an accepted HELLO fixes for its session."""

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
    """No reply arrived."""
    REFUSED = "refused"
    """The ofl transport answered with an error in its place."""
    UNSEEN = "unseen"
    """The tap stopped waiting, so a reply may have come. With no request, requests may have been missed too."""


def generation_distance(generation: int, base: int) -> int:
    """How far `generation` is ahead of `base`, modulo 2^32: negative if older, and -2^31 if exactly opposite."""
    return (generation - base + (1 << 31)) % (1 << 32) - (1 << 31)
