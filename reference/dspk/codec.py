"""Encoding and decoding every DSPK message.

Decoders raise only CodecError, return views of rows and arrays instead of copies, and ignore reserved fields. Encoders
write whatever they are given, so they can also build a message that is wrong on purpose. They raise CodecError only for
a value that does not fit its field.
"""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from servecheck.reference.dspk.messages import (
    Entry,
    EntryResult,
    Header,
    Hello,
    HelloReply,
    Limits,
    ReplyHeader,
    Reset,
    SampleMeta,
    Step,
    StepHeader,
    StepReply,
)
from servecheck.reference.pp3q.trailer import F32, I32, append_trailer, decode_trailer
from servecheck.reference.wire import Buffer, CodecError, Packer, R, array_bytes, pinned
from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import MAGIC, ROWS_ALIGNMENT, WIRE_VERSION, FrameStatus, ReplyFlag, StepFlag
from servecheck.spec.pp3q.layouts import SAMPLE_META

HEADER = Packer(layouts.HEADER, Header)
HELLO = Packer(layouts.HELLO_REQUEST, Hello)
HELLO_REPLY = Packer(layouts.HELLO_REPLY, HelloReply)
STEP_HEADER = Packer(layouts.STEP_HEADER, StepHeader)
ENTRY = Packer(layouts.STEP_ENTRY, Entry)
META = Packer(SAMPLE_META, SampleMeta)
REPLY_HEADER = Packer(layouts.REPLY_HEADER, ReplyHeader)
ENTRY_RESULT = Packer(layouts.ENTRY_RESULT, EntryResult)
RESET = Packer(layouts.RESET_REQUEST, Reset)

_SAMPLED, _HAS_MARGIN, _HAS_TRAILER = int(StepFlag.SAMPLED), int(ReplyFlag.HAS_MARGIN), int(ReplyFlag.SAMPLED)
# Module-level aliases save attribute lookups on the hot path: a STEP and its reply are decoded in every round.
_new, _array, _WORD = tuple.__new__, np.ndarray, I32.itemsize
_step_values, _reply_values = STEP_HEADER.values, REPLY_HEADER.values


def encode_frame(op: int, seq: int, session: int, *body: Buffer, status: int = 0) -> bytes:
    """Return a frame: a header with these fields and the right `body_len`, followed by the parts of `body`."""
    return b"".join(frame_parts(op, seq, session, *body, status=status))


def frame_parts(op: int, seq: int, session: int, *body: Buffer, status: int = 0) -> list[Buffer]:
    """Like `encode_frame`, but return the header and the parts of `body` as a list, so that nothing is copied."""
    header = Header(op=op, seq=seq, session=session, body_len=sum(map(len, body)), status=status)
    return [HEADER.pack(header), *body]


def decode_frame(frame: Buffer) -> tuple[Header, memoryview]:
    """Return a frame's header and a view of its body. Raises CodecError for a wrong length, magic or version."""
    rule = "dspk.frame.unreadable"
    if len(frame) < HEADER.size:
        raise CodecError(rule, "length", f"at least {HEADER.size}", len(frame))
    header = HEADER.unpack(frame)
    if header.magic != MAGIC:
        raise CodecError(rule, "magic", f"{MAGIC:#010x}", f"{header.magic:#010x}")
    if header.version != WIRE_VERSION:
        raise CodecError(rule, "version", WIRE_VERSION, header.version)
    if header.body_len != len(frame) - HEADER.size:
        raise CodecError(rule, "body_len", len(frame) - HEADER.size, header.body_len)
    return header, memoryview(frame)[HEADER.size :]


def decode_whole(packer: Packer[R], body: Buffer, rule: str) -> R:
    if len(body) != packer.size:
        raise CodecError(rule, "body_len", packer.size, len(body))
    return packer.unpack(body)


def encode_hello(hello: Hello) -> bytes:
    """Return the body of a HELLO request."""
    return HELLO.pack(hello)


def decode_hello(body: Buffer) -> Hello:
    """Decode the body of a HELLO request. Raises CodecError if its length is wrong."""
    return decode_whole(HELLO, body, "dspk.hello.length")


def encode_hello_reply(reply: HelloReply) -> bytes:
    """Return the body of a reply to HELLO."""
    return HELLO_REPLY.pack(reply)


def decode_hello_reply(body: Buffer) -> HelloReply:
    """Decode the body of a reply to HELLO. Raises CodecError if its length is wrong."""
    return decode_whole(HELLO_REPLY, body, "dspk.hello.reply")


def encode_reset(slot_mask: int) -> bytes:
    """Return the body of a RESET that empties slot i for each bit i of `slot_mask`."""
    return RESET.pack(Reset(slot_mask=slot_mask))


def decode_reset(body: Buffer) -> int:
    """Return the slot mask in the body of a RESET. Raises CodecError if its length is wrong."""
    return decode_whole(RESET, body, "dspk.reset.length").slot_mask


def encode_stats(stats: dict[str, Any]) -> bytes:
    """Return the body of a reply to STATS. Raises CodecError if `stats` cannot be written as JSON."""
    try:
        return json.dumps(stats, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise CodecError("dspk.codec.encode", "body", "to be JSON", error) from None


def decode_stats(body: Buffer) -> dict[str, Any]:
    """Decode the body of a reply to STATS. Raises CodecError unless it is one JSON object in UTF-8."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        stats = json.loads(str(body, "utf-8"), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise CodecError("dspk.stats.json", "body", "to be JSON in UTF-8", error) from None
    if not isinstance(stats, dict):
        raise CodecError("dspk.stats.json", "body", "to be a JSON object", f"a {type(stats).__name__}")
    return stats


def make_step(
    step_id: int,
    entries: Sequence[Entry],
    rows: Buffer,
    row_bytes: int,
    *,
    want_margin: bool = False,
    metas: Sequence[SampleMeta] = (),
    extra_padding: int = 0,
) -> Step:
    """Build a `Step`, and derive its header from the parts. With `metas`, one for each entry, it is a sampled STEP.

    `rows` holds all entries' rows back to back. Raises CodecError if its length or the number of metas is wrong.
    """
    if not isinstance(rows, bytes):
        view = memoryview(rows)
        rows = view.cast("B") if view.nbytes else b""
    n_rows = sum(entry.n_rows for entry in entries)
    if len(rows) != n_rows * row_bytes:
        raise CodecError("dspk.step.length", "rows", f"{n_rows * row_bytes} bytes", len(rows))
    if metas and len(metas) != len(entries):
        raise CodecError("dspk.codec.encode", "metas", "one for each entry", len(metas))
    end = STEP_HEADER.size + len(entries) * ENTRY.size + len(metas) * META.size
    padding = -end % ROWS_ALIGNMENT + extra_padding
    flags = (StepFlag.WANT_MARGIN if want_margin else 0) | (StepFlag.SAMPLED if metas else 0)
    header = StepHeader(step_id, len(entries), int(flags), n_rows, row_bytes, end + padding)
    return Step(header, list(entries), list(metas), bytes(padding), rows)


def step_parts(step: Step) -> tuple[bytes, Buffer]:
    """Encode a STEP's body as two parts: everything before the rows, and the rows, which are not copied."""
    tables = [*map(ENTRY.pack, step.entries), *map(META.pack, step.metas)]
    return b"".join([STEP_HEADER.pack(step.header), *tables, step.padding]), step.rows


def encode_step(step: Step) -> bytes:
    """Return a STEP's body, with a copy of its rows."""
    return b"".join(step_parts(step))


def decode_step(body: Buffer, limits: Limits | None = None) -> Step:
    """Decode a STEP's body, or raise CodecError. With `limits`, the session's limits are checked as well."""
    step, faults = read_step(body, limits)
    if step is None or faults:
        raise faults[0]
    return step


def read_step(body: Buffer, limits: Limits | None = None) -> tuple[Step | None, list[CodecError]]:
    """Return the STEP, or None if its entries cannot be read, and a list of all its faults."""
    size, entries_at = len(body), STEP_HEADER.size
    if size < entries_at:
        return None, [CodecError("dspk.step.length", "body_len", f"at least {entries_at}", size)]
    header = _new(StepHeader, _step_values(body))
    n_req, flags, offset = header.n_req, header.step_flags, header.rows_offset
    n_rows, row_bytes = header.n_rows, header.row_bytes
    metas_at = entries_at + n_req * ENTRY.size
    padding_at = metas_at + n_req * META.size if flags & _SAMPLED else metas_at
    faults = []
    if limits and (n_req > limits.max_slots or n_rows > limits.max_rows or row_bytes != limits.row_bytes):
        faults += _limit_faults(header, limits)
    if not n_req:
        faults.append(CodecError("dspk.step.no-entry", "n_req", "at least 1", 0))
    if offset % ROWS_ALIGNMENT or offset < padding_at:
        expected = f"a multiple of {ROWS_ALIGNMENT} from {padding_at} up"
        faults.append(CodecError("dspk.step.offset", "rows_offset", expected, offset))
    if size != offset + n_rows * row_bytes:
        faults.append(CodecError("dspk.step.length", "body_len", offset + n_rows * row_bytes, size))
    if size < padding_at:
        return None, faults

    view = memoryview(body)
    entries = ENTRY.unpack_all(view[entries_at:metas_at])
    metas = META.unpack_all(view[metas_at:padding_at]) if flags & _SAMPLED else []
    slots: set[int] = set()
    total, max_slots = 0, limits.max_slots if limits else 1 << 8
    for entry in entries:
        slot = entry.slot
        if slot in slots or slot >= max_slots:
            faults.append(_slot_fault(len(slots), slot, max_slots))
            total = sum(each.n_rows for each in entries)
            break
        slots.add(slot)
        total += entry.n_rows
    if total != n_rows:
        faults.append(CodecError("dspk.step.row-sum", "n_rows", f"{total}, the sum over the entries", n_rows))
    for meta in metas:
        if meta.mask > 1:
            faults.append(CodecError("pp3q.mode.meta-mask", f"entries[{metas.index(meta)}].mask", "0 or 1", meta.mask))
            break
    return _new(Step, (header, entries, metas, view[padding_at:offset], view[offset:])), faults


def _limit_faults(header: StepHeader, limits: Limits) -> list[CodecError]:
    counts = ("n_req", header.n_req, limits.max_slots), ("n_rows", header.n_rows, limits.max_rows)
    faults = [
        CodecError("dspk.step.capacity", name, f"at most {limit}", count, FrameStatus.CAPACITY)
        for name, count, limit in counts
        if count > limit
    ]
    if header.row_bytes != limits.row_bytes:
        faults.append(CodecError("dspk.step.row-bytes", "row_bytes", limits.row_bytes, header.row_bytes))
    return faults


def _slot_fault(index: int, slot: int, max_slots: int) -> CodecError:
    if slot >= max_slots:
        return CodecError("dspk.step.slot-range", f"entries[{index}].slot", f"below {max_slots}", slot)
    return CodecError("dspk.step.repeated-slot", f"entries[{index}].slot", "not to be named twice", slot)


def encode_step_reply(reply: StepReply) -> bytes:
    """Encode a STEP reply's body. The header is written as given, so the caller must set its counts and flags."""
    parts = [REPLY_HEADER.pack(reply.header), *map(ENTRY_RESULT.pack, reply.entries)]
    parts += array_bytes("draft_ids", reply.draft_ids, I32), array_bytes("confidence", reply.confidence, F32)
    if reply.margin is not None:
        parts.append(array_bytes("margin", reply.margin, F32))
    return b"".join(parts) if reply.trailer is None else append_trailer(b"".join(parts), reply.trailer)


def decode_step_reply(body: Buffer) -> StepReply:
    """Decode a STEP reply's body and any trailer, or raise CodecError. `validate_step_reply` checks the values."""
    reply, end = read_step_reply(body)
    header = reply.header
    if header.reply_flags & _HAS_TRAILER:
        return StepReply(*reply[:-1], decode_trailer(body, end, header.n_req, header.num_spec))
    if len(body) != end:
        raise CodecError("dspk.reply.length", "body_len", end, len(body))
    return reply


def read_step_reply(body: Buffer) -> tuple[StepReply, int]:
    """Decode a STEP reply without its trailer. Also return the offset at which a trailer would start."""
    size, entries_at = len(body), REPLY_HEADER.size
    if size < entries_at:
        raise CodecError("dspk.reply.length", "body_len", f"at least {entries_at}", size)
    header = _new(ReplyHeader, _reply_values(body))
    n_req, num_spec, flags = header.n_req, header.num_spec, header.reply_flags
    shape, block = (n_req, num_spec), n_req * num_spec * _WORD
    ids_at = entries_at + n_req * ENTRY_RESULT.size
    end = ids_at + (3 if flags & _HAS_MARGIN else 2) * block
    if size < end:
        raise CodecError("dspk.reply.length", "body_len", f"at least {end}", size)
    buffer = pinned(body)
    parts = (
        header,
        ENTRY_RESULT.unpack_all(body[entries_at:ids_at]),
        _array(shape, I32, buffer, ids_at),
        _array(shape, F32, buffer, ids_at + block),
        _array(shape, F32, buffer, ids_at + 2 * block) if flags & _HAS_MARGIN else None,
        None,
    )
    return _new(StepReply, parts), end
