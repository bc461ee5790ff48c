"""Vectors of single messages: frames, and the bodies of a greedy session."""

from collections.abc import Iterator

from servecheck.spec.dspk.layouts import (
    ENTRY_RESULT,
    HEADER,
    HELLO_REPLY,
    HELLO_REQUEST,
    MAGIC,
    REPLY_HEADER,
    RESET_REQUEST,
    STEP_ENTRY,
    STEP_HEADER,
    EntryFlag,
    EntryStatus,
    FrameStatus,
    Op,
)
from servecheck.vectors.dspk import samples
from servecheck.vectors.dspk.forms import build, entry_offset, padding_offset, patched
from servecheck.vectors.dspk.outcomes import MessageVectors
from servecheck.vectors.dspk.samples import entry, step
from servecheck.vectors.store import Vector

U16, U32, U64 = 0xFFFF, 0xFFFFFFFF, 0xFFFFFFFFFFFFFFFF
F32_MAX, F32_TINY, F32_TENTH = (2 - 2**-23) * 2**127, 2**-149, 13421773 * 2**-27
_ORDER = "Fields in the wrong order, width or byte order."
_RESERVED = "Reading reserved bytes as part of a field."


def vectors() -> Iterator[Vector]:
    for section in (_frames, _hellos, _hello_replies, _resets, _stats, _steps, _malformed_steps, _step_replies):
        yield from section()


def _frames() -> Iterator[Vector]:
    frame, rule = MessageVectors("frame", samples.FRAME), "dspk.frame.unreadable"
    yield frame.valid("ping", _ORDER)
    for name, op, message, form in (
        ("hello", Op.HELLO, "hello", samples.HELLO),
        ("hello-reply", Op.HELLO, "hello_reply", samples.HELLO_REPLY),
        ("step", Op.STEP, "step", samples.STEP),
        ("step-reply", Op.STEP, "step_reply", samples.STEP_REPLY),
        ("reset", Op.RESET, "reset", samples.RESET),
        ("stats-reply", Op.STATS, "stats", {"stats": {"steps": 3}}),
    ):
        yield frame.valid(name, "A wrong op or body_len.", {"op": int(op), "body": build(message, form).hex()})
    yield frame.valid("stats", "Refusing an empty body.", {"op": int(Op.STATS)})
    for status in list(FrameStatus)[1:]:
        body = build("hello_reply", samples.HELLO_REPLY).hex() if status <= FrameStatus.CONFIG_MISMATCH else ""
        changes = {"op": int(Op.HELLO if body else Op.STEP), "status": int(status), "body": body}
        yield frame.valid(f"status-{status.name.lower()}", "A status with the wrong number.", changes)
    yield from frame.integer_ends(HEADER, ("seq", "session"))

    ping, reset = frame.data, build("frame", {**samples.FRAME, "op": Op.RESET, "body": "01000000"})
    for name, number in ("zero", 0), ("unknown", 6), ("high-byte", 0x100 + Op.PING), ("max", U16):
        data = patched(ping, HEADER, op=number)
        yield frame.either(f"op-{name}", "Decoding an unknown op as a known one.", data, "dspk.frame.unknown-op")
    for name, number in ("unknown", 10), ("negative", -1), ("min", -(1 << 31)), ("max", U32 >> 1):
        data = patched(ping, HEADER, status=number)
        yield frame.either(f"status-{name}", "An unchecked or unsigned status.", data, "dspk.frame.header")
    yield frame.either("flags-set", _RESERVED, patched(ping, HEADER, flags=U32))

    yield frame.invalid("empty", "Reading a header that is not there.", b"", rule, "length")
    yield frame.invalid("short-header", "Reading past the end of the frame.", ping[:-1], rule, "length")
    swapped = int.from_bytes(MAGIC.to_bytes(4, "little"), "big")
    for name, magic in ("first-byte", MAGIC ^ 1), ("last-byte", MAGIC ^ 1 << 24), ("big-endian", swapped):
        data = patched(ping, HEADER, magic=magic)
        yield frame.invalid(f"magic-{name}", "Not checking all of the magic.", data, rule, "magic")
    for name, version in ("zero", 0), ("two", 2), ("high-byte", 0x101):
        data, statuses = patched(ping, HEADER, version=version), (FrameStatus.MALFORMED, FrameStatus.BAD_VERSION)
        yield frame.invalid(f"version-{name}", "Not checking all of the version.", data, rule, "version", *statuses)
    for name, length in ("zero", 0), ("low", 3), ("high", 5), ("high-half", 4 + (1 << 16)), ("max", U32):
        data = patched(reset, HEADER, body_len=length)
        yield frame.invalid(f"body-len-{name}", "Trusting or ignoring body_len.", data, rule, "body_len")


def _names(made: MessageVectors, field: str, size: int, rule: str) -> Iterator[Vector]:
    yield made.valid("name-empty", "Padding kept as part of the name.", {field: ""})
    yield made.valid("name-full", "Assuming that a NUL always follows the name.", {field: "n" * size})
    yield made.valid("name-spaces", "Trimming more than NUL from the name.", {field: " a b "})
    zeros = {"drafter_identity": "00" * 16 + "ab" + "00" * 15, "markov_identity": "ff" + "00" * 31}
    yield made.valid("identity-with-nul", "An identity treated as a C string.", zeros)
    data = build(made.message, {**made.base, field: "caf\xe9\xff"})
    yield made.either("name-not-ascii", "A text decoding exception instead of the codec's own error.", data, rule)


def _hellos() -> Iterator[Vector]:
    hello = MessageVectors("hello", samples.HELLO)
    yield hello.valid("typical", _ORDER)
    yield hello.valid("sampled", "sample_mode and payload_kind swapped.", {"sample_mode": 2, "tp_size": 8})
    yield hello.valid("one-tap", "A tap list of fixed length.", {"n_taps": 1, "tap_layer_ids": [9, 0, 0, 0]})
    yield hello.valid("four-taps", "Losing or sorting tap ids.", {"n_taps": 4, "tap_layer_ids": [U32, 0, 1 << 31, 7]})
    numbers = "num_spec window hidden row_bytes noise_token_id vocab_size max_model_len max_slots max_rows_per_step"
    yield from hello.integer_ends(HELLO_REQUEST, [*numbers.split(), "tp_size"])
    yield hello.valid("widest-versions", "A signed version range.", {"proto_min": 0, "proto_max": U32})
    yield from _names(hello, "client_name", 48, "dspk.hello.accept")
    data = build("hello", {**samples.HELLO, "tap_layer_ids": [37, 38, 39, 40]})
    yield hello.unusual("unused-tap-set", "Validating tap ids that are not in use.", data, "dspk.hello.accept")
    yield hello.either("reserved-set", _RESERVED, patched(hello.data, HELLO_REQUEST, reserved=U32))
    for field, name, value, rule in (
        ("proto_min", "max", U32, "dspk.hello.version"),
        ("proto_max", "min", 0, "dspk.hello.version"),
        ("n_taps", "five", 5, "dspk.hello.config"),
        ("n_taps", "max", U32, "dspk.hello.config"),
        ("payload_kind", "max", U32, "dspk.hello.config"),
        ("sample_mode", "max", U32, "dspk.hello.config"),
    ):
        data = patched(hello.data, HELLO_REQUEST, **{field: value})
        yield hello.either(f"{field}-{name}", f"Using {field} unchecked.", data, rule)
    yield from hello.wrong_lengths("dspk.hello.length", without_name=144)


def _hello_replies() -> Iterator[Vector]:
    reply, rule = MessageVectors("hello_reply", samples.HELLO_REPLY), "dspk.hello.reply"
    yield reply.valid("typical", _ORDER)
    yield reply.valid("all-capabilities", "Dropping a defined capability.", {"capabilities": 15})
    for field in "max_slots", "max_rows_per_step", "window", "num_spec":
        yield reply.valid(f"{field}-max", f"{field} stored in a type that cannot hold every u32.", {field: U32})
        data = patched(reply.data, HELLO_REPLY, **{field: 0})
        yield reply.either(f"{field}-min", f"Dividing by {field}.", data, rule)
    yield from _names(reply, "worker_name", 40, "dspk.hello.name")
    yield reply.either("proto-max", "A signed proto.", patched(reply.data, HELLO_REPLY, proto=U32), rule)
    data = patched(reply.data, HELLO_REPLY, capabilities=U32 - 2)
    yield reply.either("unknown-capabilities", "Tripping over a new capability.", data, "dspk.hello.capabilities")
    yield from reply.wrong_lengths(rule, without_name=88)


def _resets() -> Iterator[Vector]:
    reset, rule = MessageVectors("reset", samples.RESET), "dspk.reset.length"
    yield reset.valid("typical", _ORDER)
    yield from reset.integer_ends(RESET_REQUEST, ["slot_mask"])
    yield from reset.wrong_lengths(rule)
    yield reset.invalid("eight-bytes", "A 64-bit mask.", reset.data + bytes(4), rule, "body_len")


def _stats() -> Iterator[Vector]:
    stats, rule = MessageVectors("stats", {"stats": {"steps": 12, "mean_ms": 1.5}}), "dspk.stats.json"
    yield stats.valid("typical", "A wrapper or a terminator around the JSON.")
    yield stats.valid("no-keys", "Counting on certain keys.", {"stats": {}})
    yield stats.valid("nested", "Allowing only numbers.", {"stats": {"a": [1, {"b": None}], "c": True, "d": '"\\\n'}})
    yield stats.valid("not-ascii", "Text that is not UTF-8.", {"stats": {"caf\xe9": "\u4e16\U0001f600"}})
    yield stats.unusual("white-space", "Refusing white space around the object.", b' {\r\n\t"a" : 1 }\n', rule)
    for name, catches, data in (
        ("empty", "Reading an empty body as an empty JSON object.", b""),
        ("cut", "A JSON parser's exception instead of the codec's own error.", b'{"steps": 1'),
        ("array", "Accepting any JSON value.", b"[1]"),
        ("null", "Accepting any JSON value.", b"null"),
        ("two-objects", "Stopping after the first value.", b"{}{}"),
        ("nul-terminated", "Reading the body as a C string.", b"{}\0"),
        ("nan", "A parser that accepts text which is not strict JSON.", b'{"mean": NaN}'),
        ("latin-1", "Not checking the encoding.", b'{"name": "caf\xe9"}'),
        ("utf-16", "Guessing the encoding.", '{"a": 1}'.encode("utf-16-le")),
    ):
        yield stats.invalid(name, catches, data, rule, "body")


def _steps() -> Iterator[Vector]:
    made = MessageVectors("step", samples.STEP, samples.LIMITS)
    yield made.valid("typical", _ORDER)
    yield made.valid("no-padding", "Padding a STEP that is already aligned.", step(entry(1, 2, 9)))
    yield made.valid("no-rows", "Refusing a STEP that ends at rows_offset.", step(entry(1, 0, 9), entry(0, 0, 5)))
    full = step(entry(3, 8, 8), entry(1, 0, 4), entry(2, 7, 30), entry(0, 1, 1))
    yield made.valid("at-the-limits", "Limits that are off by one, or sorted entries.", full)
    for flag in EntryFlag:
        yield made.valid(f"flag-{str(flag.name).lower()}", "A flag on the wrong bit.", {"entries.0.req_flags": +flag})
    yield made.valid("all-entry-flags", "Flags read as an enum.", {"entries.1.req_flags": sum(EntryFlag)})
    yield made.valid("no-flags", "Flags that are always set.", {"step_flags": 0, "entries.0.req_flags": 0})
    yield from made.integer_ends(STEP_HEADER, ["step_id"])
    names = "k_window", "n_out", "generation", "first_pos", "anchor_token", "anchor_pos"
    yield from made.integer_ends(STEP_ENTRY, names, "entries.1.")
    wide = made.within(max_slots=256)
    yield wide.valid("slot-max", "A signed slot.", {"entries.0.slot": 255})
    yield wide.valid("slots-64-apart", "Detecting repeated slots with too narrow a bit mask.", {"entries.0.slot": 64})
    many = {**step(entry(0, 300, 300)), "row_bytes": 2, "rows": "803f" * 300}
    yield made.within(row_bytes=2, max_rows_per_step=512).valid("300-rows", "A count of rows held in a byte.", many)
    huge = {**step(entry(0, 0, 1)), "row_bytes": U32}
    yield made.within(row_bytes=U32).valid("row-bytes-max", "A signed or narrow row_bytes.", huge)

    for offset in 192, 1024:
        data = build("step", samples.STEP, rows_offset=offset)
        yield made.unusual(
            f"offset-{offset}",
            "Computing the start of the rows instead of reading rows_offset.",
            data,
            "dspk.step.larger-offset",
        )
    data, padding = made.data, padding_offset(samples.STEP)
    yield made.either("reserved-set", _RESERVED, patched(data, STEP_HEADER, reserved=U64))
    yield made.either("padding-set", "Padding taken for rows.", data[:padding] + b"\xff" * 32 + data[padding + 32 :])
    yield made.either(
        "unknown-step-flags", "Any flag taken for SAMPLED.", patched(data, STEP_HEADER, step_flags=U16 - 2)
    )
    data = patched(data, STEP_ENTRY, entry_offset(0), req_flags=0xFA)
    yield made.either("unknown-entry-flags", "Tripping over a new flag.", data)


def _malformed_steps() -> Iterator[Vector]:
    made = MessageVectors("step", samples.STEP, samples.LIMITS)
    data, rows = made.data, bytes.fromhex(samples.STEP["rows"])
    head, second, length = data[: -len(rows)], entry_offset(1), "dspk.step.length"
    cuts = {"short_header": 31, "cut_in_entries": second + 7, "cut_in_padding": 100, "rows_missing": len(head)}
    yield from made.wrong_lengths(length, **cuts)
    yield made.invalid("one-row-long", "Counting rows from the length.", data + bytes(6), length, "body_len")
    far = patched(data, STEP_HEADER, rows_offset=U32 - 63)
    yield made.invalid("offset-past-end", "Trusting rows_offset.", far, length, "body_len")
    wraps = patched(build("step", step(entry(0, 0, 1))), STEP_HEADER, n_rows=1 << 16, row_bytes=1 << 16)
    wraps = patched(wraps, STEP_ENTRY, entry_offset(0), n_rows=1 << 16)
    roomy = made.within(row_bytes=1 << 16, max_rows_per_step=1 << 16)
    yield roomy.invalid("length-wraps", "n_rows * row_bytes worked out in 32 bits.", wraps, length, "body_len")

    empty = patched(head[: entry_offset(0)], STEP_HEADER, n_req=0, n_rows=0, rows_offset=64) + bytes(32)
    yield made.invalid("no-entry", "Accepting an empty batch.", empty, "dspk.step.no-entry", "n_req")
    for name, offset in ("unaligned", 129), ("multiple-of-32", 96), ("inside-entries", 64), ("zero", 0):
        moved = patched(head, STEP_HEADER, rows_offset=offset).ljust(offset, b"\0")
        if offset < padding_offset(samples.STEP):  # enough rows to cover the entries, so that the length is right
            moved = patched(patched(moved, STEP_HEADER, n_rows=16), STEP_ENTRY, second, n_rows=15)
            moved = moved.ljust(256, b"\0")[: offset + 16 * 6]
        else:
            moved = moved[:offset] + rows
        yield made.invalid(f"offset-{name}", "Not checking rows_offset.", moved, "dspk.step.offset", "rows_offset")
    for name, size in ("smaller", 4), ("larger", 8), ("zero", 0):
        other = patched(head, STEP_HEADER, row_bytes=size) + bytes(3 * size)
        yield made.invalid(f"row-bytes-{name}", "Trusting row_bytes.", other, "dspk.step.row-bytes", "row_bytes")
    for name, first, last in ("low", 1, 1), ("high", 1, 3), ("wraps", U32, 4), ("high-half", 1, 2 + (1 << 16)):
        other = patched(patched(data, STEP_ENTRY, entry_offset(0), n_rows=first), STEP_ENTRY, second, n_rows=last)
        yield made.invalid(f"row-sum-{name}", "Not adding up the entries' rows.", other, "dspk.step.row-sum", "n_rows")

    three = build("step", step(entry(1, 1, 5), entry(0, 0, 5), entry(2, 1, 5)))
    for name, slot, rule, catches in (
        ("repeated-next", 0, "dspk.step.repeated-slot", "Not looking for a repeated slot."),
        ("repeated-apart", 1, "dspk.step.repeated-slot", "Comparing only neighbouring slots."),
        ("at-limit", 4, "dspk.step.slot-range", "A slot limit that is missing or off by one."),
        ("255", 255, "dspk.step.slot-range", "A signed slot."),
    ):
        yield made.invalid(
            f"slot-{name}", catches, patched(three, STEP_ENTRY, entry_offset(2), slot=slot), rule, "slot"
        )
    rule, capacity = "dspk.step.capacity", FrameStatus.CAPACITY
    too_many = build("step", step(entry(0, 8, 8), entry(1, 8, 8), entry(2, 1, 8)))
    yield made.invalid("too-many-rows", "A row limit that is missing.", too_many, rule, "n_rows", capacity)
    # One slot of these is bound to be out of range too, and the second body is also too short.
    for name, body in (
        ("too-many-entries", build("step", step(*(entry(slot, 0, 1) for slot in range(5))))),
        ("n-req-max", patched(data, STEP_HEADER, n_req=U16)),
    ):
        yield made.invalid(name, "Trusting n_req.", body, rule, "n_req", capacity, FrameStatus.MALFORMED)


def _step_replies() -> Iterator[Vector]:
    made, rule = MessageVectors("step_reply", samples.STEP_REPLY), "dspk.reply.length"
    yield made.valid("typical", _ORDER)
    yield made.valid("no-margins", "Margins that are always there.", {"reply_flags": 0, "margin": None})
    four = step(*(entry(slot, 1, 9) for slot in range(4)))
    for num_spec in 1, 4, 8:
        form = samples.reply(four, *[(EntryStatus.OK, 8)] * 4, num_spec=num_spec, margins=True)
        yield made.valid(
            f"num-spec-{num_spec}", "A hard-coded N, or arrays ordered by position instead of by entry.", form
        )
    form = samples.reply(step(entry(0, 1, 9, n_out=2)), (EntryStatus.OK, 8), num_spec=257)
    yield made.valid("num-spec-257", "num_spec held in a byte.", form)
    for status in list(EntryStatus)[1:]:
        rows = 2 if status is EntryStatus.PARTIAL_WINDOW else 0
        form = samples.reply(step(entry(0, 1, 9)), (status, rows))
        yield made.valid(f"status-{status.name.lower()}", "A status with the wrong number.", form)
    yield from made.integer_ends(REPLY_HEADER, ("step_id", "worker_us", "recv_to_send_us"))
    yield from made.integer_ends(ENTRY_RESULT, ("window_rows", "generation"), "entries.1.")
    yield made.valid("token-max", "A token held in a float or in 16 bits.", {"draft_ids.0.1": U32 >> 1})
    floats = {"confidence.0.0": F32_TINY, "confidence.0.1": F32_TENTH, "confidence.0.2": 1.0, "margin.0.0": F32_MAX}
    yield made.valid("float-ends", "Floats that pass through a narrower type or too few digits.", floats)

    data, entries_at = made.data, REPLY_HEADER.sizeof()
    yield made.either("reserved-set", _RESERVED, patched(data, REPLY_HEADER, reserved=U64))
    yield made.either(
        "unknown-flags", "Any flag taken for a section.", patched(data, REPLY_HEADER, reply_flags=U32 - 2)
    )
    unknown = patched(data, ENTRY_RESULT, entries_at, status=U16)
    yield made.either("status-max", "A status used as an index.", unknown, "dspk.reply.known-status")
    negative = build("step_reply", {**samples.STEP_REPLY, "draft_ids": [[-(1 << 31), -1, 0, 0, 0], [0] * 5]})
    yield made.either("token-min", "An unsigned token.", negative, "dspk.reply.token")
    bare = patched(data[:entries_at], REPLY_HEADER, n_req=0)
    yield made.either("no-entry", "Tripping over empty blocks.", bare, "dspk.reply.echo")

    cuts = {"short_header": 31, "header_only": 32, "cut_in_statuses": 44, "cut_in_tokens": 60, "cut_in_confidence": 100}
    yield from made.wrong_lengths(rule, **cuts, margins_missing=len(data) - 40)
    for name, catches, changes in (
        ("margins-without-flag", "Finding margins by the length.", {"reply_flags": 0}),
        ("n-req-low", "Ignoring bytes after the message.", {"n_req": 1}),
        ("n-req-high", "Trusting n_req.", {"n_req": 3}),
        ("n-req-high-byte", "n_req held in a byte.", {"n_req": 0x102}),
        ("num-spec-low", "Ignoring bytes after the message.", {"num_spec": 4}),
        ("num-spec-high", "Trusting num_spec.", {"num_spec": 6}),
        ("counts-max", "Allocating before the length is checked.", {"n_req": U16, "num_spec": U16}),
    ):
        yield made.invalid(name, catches, patched(data, REPLY_HEADER, **changes), rule, "body_len")
