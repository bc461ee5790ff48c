"""The `construct` layouts of every DSPK message and of both transports. All numbers are little-endian.

Each layout has `parse(data)`, which returns a container of its fields, and `build(values)`, which returns bytes. Both
raise `construct.ConstructError` for a message that does not fit the layout. docs/layouts.md has examples.
"""

from enum import IntEnum, IntFlag
from typing import Any

from construct import (
    Array,
    Bytes,
    Check,
    Const,
    Default,
    Float32l,
    GreedyBytes,
    If,
    Int8ul,
    Int16ul,
    Int32sl,
    Int32ul,
    Int64sl,
    Int64ul,
    Prefixed,
    Struct,
    Tell,
    Terminated,
    this,
)

from servecheck.spec.layout import AutoFill, Named, padded_text
from servecheck.spec.pp3q.layouts import SAMPLE_META, TRAILER

MAGIC = 0x31505344
WIRE_VERSION = 1
MAX_TAPS = 4
ROWS_ALIGNMENT = 64
MAX_FRAME = 16 << 20

OFL_MAGIC = 0x314C464F
OFL_VERSION = 1
OFL_BACKEND = 1
OFL_BACKEND_RDMA = 2
OFL_SERVICE = b"dspark-v1"
OFL_MAX_RESPONSE = 65536
OFL_REFUSED = -11
OFL_ECHO_OP = 0
OFL_PORT = 18620


class Op(IntEnum):
    """The operation that a frame requests or answers."""

    HELLO = 1
    STEP = 2
    RESET = 3
    STATS = 4
    PING = 5


class FrameStatus(IntEnum):
    """The result of a whole request."""

    OK = 0
    BAD_VERSION = 1
    IDENTITY_MISMATCH = 2
    CONFIG_MISMATCH = 3
    NO_SESSION = 4
    STALE_SEQ = 5
    MALFORMED = 6
    CAPACITY = 7
    INTERNAL = 8
    UNSUPPORTED_OP = 9


class EntryStatus(IntEnum):
    """The result of one entry of a STEP."""

    OK = 0
    PARTIAL_WINDOW = 1
    STALE_GENERATION = 2
    BAD_ENTRY = 3
    INTERNAL = 4


class EntryFlag(IntFlag):
    """The bits of an entry's `req_flags`."""

    NEW_GEN = 1
    NEED_DRAFT = 2
    RESYNC = 4


class StepFlag(IntFlag):
    WANT_MARGIN = 1
    SAMPLED = 2


class ReplyFlag(IntFlag):
    HAS_MARGIN = 1
    SAMPLED = 2


class Capability(IntFlag):
    """The bits by which a worker's HELLO reply says what it supports."""

    TAPS_BF16 = 1
    MAINX_BF16 = 2
    HAS_MARGIN = 4
    TOP32 = 8


class SampleMode(IntEnum):
    GREEDY = 1
    TOP32 = 2


class PayloadKind(IntEnum):
    TAPS_BF16 = 1
    MAINX_BF16 = 2


class OflKind(IntEnum):
    HELLO = 1
    HELLO_ANSWER = 2
    REQUEST = 3
    RESPONSE = 4


HEADER = Struct(
    "magic" / Const(MAGIC, Int32ul) * "`DSP1` on the wire.",
    "version" / Const(WIRE_VERSION, Int16ul),
    "op" / Named(Int16ul, Op) * "An Op.",
    "seq" / Int64ul * "Rises with each request of a session.",
    "session" / Int32ul * "Chosen by the client; never 0.",
    "body_len" / Int32ul * "The bytes that follow the header.",
    "status" / Named(Int32sl, FrameStatus) * "A FrameStatus in a reply; 0 in a request.",
    "flags" / Default(Int32ul, 0) * "None is defined.",
)

HELLO_REQUEST = Struct(
    "proto_min" / Int32ul * "The oldest wire version that the client speaks.",
    "proto_max" / Int32ul * "The newest wire version that it speaks.",
    "num_spec" / Int32ul * "N, the draft tokens of one entry.",
    "window" / Int32ul * "W, the rows that a slot keeps.",
    "hidden" / Int32ul * "The target model's hidden size.",
    "n_taps" / Int32ul * "How many of its layers make a row.",
    "tap_layer_ids" / Array(MAX_TAPS, Int32ul) * "Those layers, in order. Only the first `n_taps` count.",
    "payload_kind" / Named(Int32ul, PayloadKind) * "A PayloadKind.",
    "row_bytes" / Int32ul * "2 * `n_taps` * `hidden` for TAPS_BF16.",
    "noise_token_id" / Int32ul * "The token that fills the drafter's query positions after the anchor.",
    "vocab_size" / Int32ul * "The number of tokens. Token ids are from 0 to one below this.",
    "max_model_len" / Int32ul * "The highest `anchor_pos` of this session.",
    "max_slots" / Int32ul * "The slots that the client needs.",
    "max_rows_per_step" / Int32ul * "The most rows that it will send in one STEP.",
    "sample_mode" / Named(Int32ul, SampleMode) * "A SampleMode.",
    "tp_size" / Int32ul * "The client's tensor-parallel size, for information.",
    "reserved" / Default(Int32ul, 0),
    "drafter_identity" / Bytes(32) * "A digest that identifies the drafter's weights.",
    "markov_identity" / Bytes(32) * "A digest of the drafter's Markov head, which biases each token by the one before.",
    "client_name" / padded_text(48) * "ASCII, padded with NUL.",
)

HELLO_REPLY = Struct(
    "proto" / Int32ul * "The wire version that the worker speaks.",
    "max_slots" / Int32ul * "Slots are numbered from 0 to one below this.",
    "max_rows_per_step" / Int32ul * "The most rows in one STEP.",
    "capabilities" / Named(Int32ul, Capability) * "Capability bits.",
    "window" / Int32ul * "W.",
    "num_spec" / Int32ul * "N.",
    "drafter_identity" / Bytes(32) * "The worker's own.",
    "markov_identity" / Bytes(32) * "The worker's own.",
    "worker_name" / padded_text(40) * "ASCII, padded with NUL.",
)

STEP_HEADER = Struct(
    "step_id" / Int64ul * "Any value; the reply echoes it.",
    "n_req" / Int16ul * "The number of entries.",
    "step_flags" / Named(Int16ul, StepFlag) * "StepFlag bits.",
    "n_rows" / Int32ul * "The rows of all entries together.",
    "row_bytes" / Int32ul * "As in the HELLO.",
    "rows_offset" / Int32ul * "Where the rows start, from the start of the body.",
    "reserved" / Default(Int64ul, 0),
)

STEP_ENTRY = Struct(
    "slot" / Int8ul * "The request slot.",
    "req_flags" / Named(Int8ul, EntryFlag) * "EntryFlag bits.",
    "k_window" / Int8ul * "The draft tokens that the engine last verified, for information.",
    "n_out" / Int8ul * "How many draft tokens the client will use; 0 means N.",
    "generation" / Int32ul * "Distinguishes the successive requests that use this slot.",
    "first_pos" / Int64sl * "The position of this entry's first row.",
    "n_rows" / Int32ul * "This entry's rows.",
    "anchor_token" / Int32sl * "The token that the draft continues.",
    "anchor_pos" / Int64sl * "That token's position: one past the last row.",
)

REPLY_HEADER = Struct(
    "step_id" / Int64ul * "The request's.",
    "n_req" / Int16ul * "The request's.",
    "num_spec" / Int16ul * "N.",
    "reply_flags" / Named(Int32ul, ReplyFlag) * "ReplyFlag bits.",
    "worker_us" / Int32ul * "Time spent drafting, for information.",
    "recv_to_send_us" / Int32ul * "Time from request to reply, for information.",
    "reserved" / Default(Int64ul, 0),
)

ENTRY_RESULT = Struct(
    "status" / Named(Int16ul, EntryStatus) * "An EntryStatus.",
    "window_rows" / Int16ul * "The rows in the slot's window after this entry.",
    "generation" / Int32ul * "The entry's.",
)

RESET_REQUEST = Struct("slot_mask" / Int32ul * "Bit i empties slot i.")


def _with_header(message: Any, **derived: int) -> Any:
    return {**message, "header": {**message["header"], **derived}}


def _complete_frame(frame: Any) -> Any:
    body = frame.get("body", b"")
    return _with_header({**frame, "body": body}, body_len=len(body), status=frame["header"].get("status", 0))


def _complete_step(step: Any) -> Any:
    entries, metas = step["entries"], step.get("metas", [])
    end = STEP_HEADER.sizeof() + len(entries) * STEP_ENTRY.sizeof() + len(metas) * SAMPLE_META.sizeof()
    offset = max(step["header"].get("rows_offset", 0), end + -end % ROWS_ALIGNMENT)
    step = {**step, "metas": metas, "padding": bytes(offset - end)}
    return _with_header(step, n_req=len(entries), n_rows=sum(each["n_rows"] for each in entries), rows_offset=offset)


def _complete_reply(reply: Any) -> Any:
    n_req, trailer = len(reply["entries"]), reply.get("trailer")
    counts = {"n": n_req, "depth": reply["header"]["num_spec"]}
    trailer = trailer and _with_header({"header": {}, **trailer}, **counts)
    return _with_header({"margin": None, **reply, "trailer": trailer}, n_req=n_req)


FRAME = AutoFill(Struct("header" / HEADER, "body" / Bytes(this.header.body_len), Terminated), _complete_frame)

_STEP_REQUEST = Struct(
    "header" / STEP_HEADER,
    Check(this.header.n_req > 0),
    "entries" / Array(this.header.n_req, STEP_ENTRY),
    "metas" / Array(lambda ctx: ctx.header.n_req if ctx.header.step_flags & StepFlag.SAMPLED else 0, SAMPLE_META),
    "padding_start" / Tell,
    Check(lambda ctx: ctx.header.rows_offset >= ctx.padding_start and ctx.header.rows_offset % ROWS_ALIGNMENT == 0),
    Check(lambda ctx: sum(entry["n_rows"] for entry in ctx.entries) == ctx.header.n_rows),
    Check(lambda ctx: len({entry["slot"] for entry in ctx.entries}) == ctx.header.n_req),
    Check(lambda ctx: all(meta["mask"] in (0, 1) for meta in ctx.metas)),
    "padding" / Bytes(this.header.rows_offset - this.padding_start),
    "rows" / Bytes(this.header.n_rows * this.header.row_bytes),
    Terminated,
)
STEP_REQUEST = AutoFill(_STEP_REQUEST, _complete_step)


def _for_each_position(value: Any) -> Any:
    return Array(this.header.n_req, Array(this.header.num_spec, value))


_STEP_REPLY = Struct(
    "header" / REPLY_HEADER,
    "entries" / Array(this.header.n_req, ENTRY_RESULT),
    "draft_ids" / _for_each_position(Int32sl),
    "confidence" / _for_each_position(Float32l),
    "margin" / If(this.header.reply_flags & ReplyFlag.HAS_MARGIN, _for_each_position(Float32l)),
    "trailer" / If(this.header.reply_flags & ReplyFlag.SAMPLED, TRAILER),
    Terminated,
)
STEP_REPLY = AutoFill(_STEP_REPLY, _complete_reply)

TCP_PREFIX = Struct("length" / Int32ul * "The bytes of the frame that follows.")
TCP_MESSAGE = Prefixed(TCP_PREFIX.length.subcon, GreedyBytes)

OFL_HEADER = Struct(
    "magic" / Const(OFL_MAGIC, Int32ul) * "`OFL1` on the wire.",
    "version" / Const(OFL_VERSION, Int16ul),
    "kind" / Named(Int16ul, OflKind) * "An OflKind.",
    "op" / Named(Int16ul, Op) * "The DSPK op; 0 asks for an echo.",
    "nseg" / Const(0, Int16ul),
    "status" / Int32sl * "In a response: 0, or negative with no payload.",
    "req_id" / Int64ul * "Rises with each request of a connection.",
    "generation" / Int64ul * "The DSPK seq.",
    "payload_len" / Int32ul * "The bytes that follow the header.",
    "resp_max" / Int32ul * "In a request: the largest response payload that the client takes.",
    "unused" / Default(Bytes(12), bytes(12)) * "Zero.",
    "reserved" / Default(Int32ul, 0),
    "t_server_ns" / Int64ul * "Time in the server, for information.",
)

OFL_HELLO = Struct(
    "backend" / Int32ul * "1 for TCP, 2 for RDMA.",
    "max_req" / Int32ul * "The largest request payload.",
    "max_resp" / Int32ul * "The largest response payload.",
    "max_inflight" / Int32ul * "The requests that may await a response together; at least 1.",
    "qpn" / Default(Int32ul, 0) * "RDMA: the number of the queue pair. TCP: zero.",
    "psn" / Default(Int32ul, 0) * "RDMA: the first packet sequence number. TCP: zero.",
    "gid" / Default(Bytes(16), bytes(16)) * "RDMA: the address of the port. TCP: zero.",
    "mtu" / Default(Int32ul, 0) * "RDMA: the MTU of the path. TCP: zero.",
    "status" / Int32sl * "In the answer: 0 if accepted, or OFL_REFUSED.",
    "service" / padded_text(64) * "ASCII, padded with NUL.",
    "text" / padded_text(128) * "In a refusal, the reason. A client may put its host name here.",
)

OFL_MESSAGE = AutoFill(
    Struct("header" / OFL_HEADER, "payload" / Bytes(this.header.payload_len)),
    lambda message: _with_header(message, payload_len=len(message["payload"])),
)
