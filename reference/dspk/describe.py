"""Describes a frame field by field, even a malformed one. The field names match those in a CodecError."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.transport import OFL_HEADER, OFL_HELLO, OflHeader
from servecheck.reference.findings import Message
from servecheck.reference.pp3q import trailer
from servecheck.reference.text import printable
from servecheck.reference.wire import Buffer, CodecError, Packer
from servecheck.spec.dspk.layouts import FrameStatus, OflKind, Op, ReplyFlag, StepFlag
from servecheck.spec.layout import name_of

Fields: TypeAlias = Iterator[tuple[str, str]]


class _Detail(NamedTuple):
    """Limits on how much is shown of each part of a frame whose size the sender controls."""

    entries: int
    positions: int
    support: int
    raw_bytes: int
    characters: int


_BRIEF = _Detail(entries=16, positions=8, support=3, raw_bytes=32, characters=300)
_FULL = _Detail(entries=256, positions=64, support=32, raw_bytes=256, characters=65536)


def describe(frame: Buffer, *, reply: bool, full: bool = False) -> Message:
    """Describe a request or reply as far as it can be read. It never raises, and the result's size is bounded.

    Unless `full` is set, long parts such as a trailer's ids and q are abbreviated.
    """
    arrow, detail, view = "<" if reply else ">", _FULL if full else _BRIEF, memoryview(frame)
    if len(view) < codec.HEADER.size:
        return Message(f"{arrow} too short for a header", (("length", str(len(view))), ("bytes", _raw(view, detail))))
    header, body = codec.HEADER.unpack(view), view[codec.HEADER.size :]
    op = name_of(Op, header.op)
    title = f"{arrow} {f'op {op}' if op.isdigit() else op} seq {header.seq}"
    if reply:
        title += f" {name_of(FrameStatus, header.status)}"
    fields = list(_record(codec.HEADER, header))
    if header.body_len != len(body):
        fields.append(("length", str(len(view))))
    if body:
        fields += _body(header.op, body, reply, detail)
    return Message(title, tuple(fields))


def describe_ofl(envelope: OflHeader, payload: Buffer = b"") -> Message:
    """Describe an ofl header, and its payload if that is a handshake or an echo and not a DSPK frame."""
    fields = [*_record(OFL_HEADER, envelope)]
    if envelope.kind in (OflKind.HELLO, OflKind.HELLO_ANSWER) and len(payload) == OFL_HELLO.size:
        fields += _read(OFL_HELLO, payload, 0, "handshake.")
    elif payload:
        fields.append(("payload", _raw(memoryview(payload), _BRIEF)))
    return Message(f"ofl {name_of(OflKind, envelope.kind)}", tuple(fields))


def _body(op: int, body: memoryview, reply: bool, detail: _Detail) -> Fields:
    if op == Op.STEP:
        return _step_reply(body, detail) if reply else _step(body, detail)
    if op == Op.HELLO:
        return _fixed(codec.HELLO_REPLY if reply else codec.HELLO, body, detail)
    if op == Op.RESET and not reply:
        return _fixed(codec.RESET, body, detail)
    if op == Op.STATS and reply:
        text = str(body[: 4 * detail.characters + 4], "utf-8", "backslashreplace")
        return iter([("body", printable(text[: detail.characters]) + ("..." if len(text) > detail.characters else ""))])
    return iter([("body", _raw(body, detail))])


def _fixed(packer: Packer[Any], body: memoryview, detail: _Detail) -> Fields:
    if len(body) >= packer.size:
        yield from _read(packer, body)
    if len(body) != packer.size:
        yield "body", _raw(body, detail)


def _step(body: memoryview, detail: _Detail) -> Fields:
    if len(body) < codec.STEP_HEADER.size:
        yield "body", _raw(body, detail)
        return
    header = codec.STEP_HEADER.unpack(body)
    yield from _record(codec.STEP_HEADER, header)
    metas_at = codec.STEP_HEADER.size + header.n_req * codec.ENTRY.size
    meta_size = codec.META.size if header.step_flags & StepFlag.SAMPLED else 0
    shown = min(header.n_req, detail.entries, (len(body) - codec.STEP_HEADER.size) // codec.ENTRY.size)
    for index in range(shown):
        part = f"entries[{index}]."
        yield from _read(codec.ENTRY, body, codec.STEP_HEADER.size + index * codec.ENTRY.size, part)
        if meta_size and metas_at + (index + 1) * meta_size <= len(body):
            yield from _read(codec.META, body, metas_at + index * meta_size, part)
    yield from _not_shown(header.n_req - shown)
    if padding := body[metas_at + header.n_req * meta_size : header.rows_offset]:
        yield "padding", _raw(padding, detail) if np.frombuffer(padding, np.uint8).any() else f"{len(padding)} zeros"
    if rows := body[header.rows_offset :]:
        yield "rows", _raw(rows, detail)


def _step_reply(body: memoryview, detail: _Detail) -> Fields:
    if len(body) >= codec.REPLY_HEADER.size:
        yield from _read(codec.REPLY_HEADER, body)
    try:
        reply, end = codec.read_step_reply(body)
    except CodecError:
        yield "body", _raw(body, detail)
        return
    n, depth, sampled = reply.header.n_req, reply.header.num_spec, reply.header.reply_flags & ReplyFlag.SAMPLED
    trailer_end = end + trailer.trailer_size(n, depth)
    whole = sampled and len(body) >= trailer_end - trailer.CRC_BYTES
    arrays = trailer.trailer_views(body, end, n, depth) if whole else None
    for index, result in enumerate(reply.entries[: detail.entries]):
        part = f"entries[{index}]."
        yield from _record(codec.ENTRY_RESULT, result, part)
        for name in ("draft_ids", "confidence", "margin"):
            if (values := getattr(reply, name)) is not None:
                yield part + name, _numbers(values[index], detail)
        if arrays is not None:
            yield part + "mask", str(arrays.mask[index])
            yield part + "ids", _numbers(arrays.ids[index], detail, detail.support)
            yield part + "q", _numbers(arrays.q[index], detail, detail.support) if arrays.q[index].any() else "all 0"
    yield from _not_shown(n - detail.entries)
    if sampled and len(body) >= end + trailer.HEADER.size:
        yield from _read(trailer.HEADER, body, end, "trailer.")
    if sampled and len(body) >= trailer_end:
        yield "trailer.crc", f"{int.from_bytes(body[trailer_end - trailer.CRC_BYTES : trailer_end], 'little'):#010x}"
        end = trailer_end
    if len(body) > end:
        yield "body", f"goes on with {_raw(body[end:], detail)}"


def _not_shown(entries: int) -> Fields:
    if entries > 0:
        yield "entries", f"{entries} more, not shown"


def _read(packer: Packer[Any], data: Buffer, offset: int = 0, part: str = "") -> Fields:
    return _record(packer, packer.unpack(data, offset), part)


def _record(packer: Packer[Any], record: Any, part: str = "") -> Fields:
    for (name, *_, names), value in zip(packer.fields, record, strict=True):
        if names:
            text = name_of(names, value)
        elif isinstance(value, bytes):
            text = value.hex() if name.endswith("_identity") else repr(value.rstrip(b"\0"))[1:]
        elif name in ("magic", "slot_mask"):
            text = f"{value:#010x}"
        else:
            text = str(list(value) if isinstance(value, tuple) else value)
        yield part + name, text


def _numbers(values: NDArray[Any], detail: _Detail, width: int = 0) -> str:
    """Format one entry's array. It has a value for each draft position, or a row of which `width` values are shown."""
    if values.ndim == 2:
        cells = [_numbers(row, detail, width) for row in values[: detail.positions]]
    else:
        cells = [
            f"{v:.4g}" if detail is _BRIEF and v.dtype.kind == "f" else str(v)
            for v in values[: width or detail.positions]
        ]
    return f"[{' '.join(cells)}{' ...' if len(cells) < len(values) else ''}]"


def _raw(data: memoryview, detail: _Detail) -> str:
    return f"{len(data)} bytes {data[: detail.raw_bytes].hex()}{'...' if len(data) > detail.raw_bytes else ''}".rstrip()
