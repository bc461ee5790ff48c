"""Converts between a message's bytes and its *form*: the JSON object that the vectors and codec adapters use for it.

The conversion uses only the `construct` layouts, so it does not depend on any codec. A form has the layout's field
names, without constants, reserved fields, padding, and the counts and lengths that follow from the rest. 64-bit numbers
are strings, names are text, and other bytes are hex.
"""

import copy
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

import construct

from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import ReplyFlag, StepFlag
from servecheck.spec.layout import Field, Layout, fields
from servecheck.spec.pp3q.layouts import SAMPLE_META, TRAILER_HEADER

Form: TypeAlias = dict[str, Any]

MESSAGES = (
    *("frame", "hello", "hello_reply", "reset", "stats"),
    *("step", "step_reply", "sampled_step", "sampled_step_reply"),
)
FIXED = {"hello": layouts.HELLO_REQUEST, "hello_reply": layouts.HELLO_REPLY, "reset": layouts.RESET_REQUEST}
DEFINED_BITS = {
    "step_flags": sum(StepFlag),
    "req_flags": sum(layouts.EntryFlag),
    "reply_flags": sum(ReplyFlag),
    "capabilities": sum(layouts.Capability),
}
TEXTS = "client_name", "worker_name", "service", "text"
_IMPLIED = "body_len", "payload_len", "n_req", "rows_offset"


def stated_fields(layout: Layout) -> list[Field]:
    """The fields of a fixed layout that a form has."""
    implied = (*_IMPLIED, "n_rows") if layout is layouts.STEP_HEADER else _IMPLIED
    return [field for field in fields(layout) if field.default is None and field.name not in implied]


def integer_range(field: Field) -> tuple[int, int]:
    span = 1 << 8 * struct.calcsize("<" + field.code)
    return (0, span - 1) if field.code.isupper() else (-span // 2, span // 2 - 1)


def as_json(field: Field, value: Any) -> Any:
    if field.code == "s":
        return value.rstrip(b"\0").decode("latin-1") if field.name in TEXTS else value.hex()
    return str(value) if field.code in "qQ" else list(value) if field.length > 1 else int(value)


def _from_json(field: Field, value: Any) -> Any:
    if field.code == "s":
        return value.encode("latin-1") if field.name in TEXTS else bytes.fromhex(value)
    return value if field.length > 1 else int(value)


def form_of(layout: Layout, values: Mapping[str, Any]) -> Form:
    return {field.name: as_json(field, values[field.name]) for field in stated_fields(layout)}


def completed(layout: Layout, form: Form) -> Form:
    """The form, with a zero for each field that it lacks. So the vectors still build after a layout gains a field."""
    missing = [field for field in stated_fields(layout) if field.name not in form]
    return form | {f.name: as_json(f, f.blank.ljust(f.length, b"\0") if f.code == "s" else f.blank) for f in missing}


def values_of(layout: Layout, form: Form) -> dict[str, Any]:
    """Convert a form's JSON values into the values that the layout's `build` takes."""
    return {field.name: _from_json(field, form[field.name]) for field in stated_fields(layout)}


def build(message: str, form: Form, *, rows_offset: int | None = None) -> bytes:
    """The message's bytes. A STEP gets the smallest `rows_offset` unless one is given."""
    if message in FIXED:
        return bytes(FIXED[message].build(values_of(FIXED[message], form)))
    if message == "stats":
        return json.dumps(form["stats"], ensure_ascii=False).encode()
    if message == "frame":
        body = bytes.fromhex(form["body"])
        return bytes(layouts.FRAME.build({"header": values_of(layouts.HEADER, form), "body": body}))
    return _build_reply(form) if message.endswith("reply") else _build_step(form, rows_offset)


def entry_offset(index: int) -> int:
    return int(layouts.STEP_HEADER.sizeof() + index * layouts.STEP_ENTRY.sizeof())


def padding_offset(step: Form) -> int:
    return int(entry_offset(len(step["entries"])) + len(step["metas"]) * SAMPLE_META.sizeof())


def _build_step(form: Form, rows_offset: int | None) -> bytes:
    parts = {
        "header": values_of(layouts.STEP_HEADER, form) | {"rows_offset": rows_offset or 0},
        "entries": [values_of(layouts.STEP_ENTRY, entry) for entry in form["entries"]],
        "metas": [values_of(SAMPLE_META, meta) for meta in form["metas"]],
    }
    return bytes(layouts.STEP_REQUEST.build({**parts, "rows": bytes.fromhex(form["rows"])}))


def _build_reply(form: Form) -> bytes:
    blank_header = values_of(TRAILER_HEADER, completed(TRAILER_HEADER, {}))
    trailer = form["trailer"] and {"header": blank_header, **form["trailer"]}
    header = values_of(layouts.REPLY_HEADER, form)
    entries = [values_of(layouts.ENTRY_RESULT, entry) for entry in form["entries"]]
    return bytes(layouts.STEP_REPLY.build({**form, "header": header, "entries": entries, "trailer": trailer}))


def parse(message: str, data: bytes, limits: Form | None = None) -> Form | None:
    """The form that a decoder must return for these bytes, or None if they are malformed."""
    try:
        if message in FIXED:
            whole = construct.Struct("body" / FIXED[message], construct.Terminated)
            return _without_free_values(form_of(FIXED[message], whole.parse(data).body))
        if message == "stats":
            stats = json.loads(data.decode(), parse_constant=_not_json)
            return {"stats": stats} if isinstance(stats, dict) else None
        if message == "frame":
            frame = layouts.FRAME.parse(data)
            return {**form_of(layouts.HEADER, frame.header), "body": frame.body.hex()}
        return _parse_reply(data) if message.endswith("reply") else _parse_step(data, limits)
    except (construct.ConstructError, ValueError, RecursionError):
        return None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _without_free_values(form: Form) -> Form:
    """Drop the fields that a decoder may return in any way: names that are not NUL-padded ASCII, and unused tap ids."""
    free = {name for name in TEXTS if not form.get(name, "").isascii() or "\0" in form.get(name, "")}
    if "n_taps" in form and any(form["tap_layer_ids"][form["n_taps"] :]):
        free.add("tap_layer_ids")
    return {name: value for name, value in form.items() if name not in free}


def _parse_step(data: bytes, limits: Form | None) -> Form | None:
    step = layouts.STEP_REQUEST.parse(data)
    if limits and (
        step.header.row_bytes != limits["row_bytes"]
        or step.header.n_rows > limits["max_rows_per_step"]
        or any(entry.slot >= limits["max_slots"] for entry in step.entries)
    ):
        return None
    return {
        **form_of(layouts.STEP_HEADER, step.header),
        "entries": [form_of(layouts.STEP_ENTRY, entry) for entry in step.entries],
        "metas": [form_of(SAMPLE_META, meta) for meta in step.metas],
        "rows": step.rows.hex(),
    }


def _parse_reply(data: bytes) -> Form:
    reply = layouts.STEP_REPLY.parse(data)
    return {
        **form_of(layouts.REPLY_HEADER, reply.header),
        "entries": [form_of(layouts.ENTRY_RESULT, entry) for entry in reply.entries],
        **{name: _plain(reply[name]) for name in ("draft_ids", "confidence", "margin")},
        "trailer": reply.trailer and {name: _plain(reply.trailer[name]) for name in ("mask", "ids", "q")},
    }


def _plain(value: Any) -> Any:
    return [_plain(each) for each in value] if isinstance(value, list) else value


def changed(form: Form, changes: Mapping[str, Any]) -> Form:
    """A copy with other values at paths such as `entries.0.slot`."""
    result = copy.deepcopy(form)
    for path, value in changes.items():
        *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
        holder: Any = result
        for part in parents:
            holder = holder[part]
        holder[last] = value
    return result


def patched(data: bytes, layout: Layout, at: int = 0, **values: Any) -> bytes:
    """Overwrite fields of the fixed layout that starts at byte `at`, even with values that `build` would refuse."""
    result, by_name = bytearray(data), {field.name: field for field in fields(layout)}
    for name, value in values.items():
        struct.pack_into("<" + by_name[name].format, result, at + by_name[name].offset, value)
    return bytes(result)


def sealed(covered: bytes) -> bytes:
    """Append the correct CRC to a sampled reply that has none yet."""
    return covered + bytes(construct.Int32ul.build(zlib.crc32(covered)))


def resealed(body: bytes) -> bytes:
    return sealed(body[: -construct.Int32ul.sizeof()])
