"""Checks the codecs against recorded traffic, and against the baseline codecs on generated messages."""

import contextlib
import dataclasses
import json
import random
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.codec_support import baseline_parser
from servecheck.conformance.codec import generated
from servecheck.conformance.codec.generated import trailer_defects
from servecheck.reference import dspk, pp3q
from servecheck.reference.dspk import CodecError
from servecheck.reference.dspk.codec import HEADER
from servecheck.spec.dspk.layouts import FrameStatus, Op
from servecheck.vectors.dspk import forms

_BODIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], bytes]]] = {
    "hello": (dspk.decode_hello, dspk.encode_hello),
    "hello_reply": (dspk.decode_hello_reply, dspk.encode_hello_reply),
    "step": (dspk.decode_step, dspk.encode_step),
    "step_reply": (dspk.decode_step_reply, dspk.encode_step_reply),
    "reset": (dspk.decode_reset, dspk.encode_reset),
    "stats": (dspk.decode_stats, dspk.encode_stats),
}


def body_kind(op: int, status: int, is_reply: bool) -> str | None:
    requests: dict[int, str] = {Op.HELLO: "hello", Op.STEP: "step", Op.RESET: "reset"}
    replies: dict[int, str] = {Op.HELLO: "hello_reply", Op.STEP: "step_reply", Op.STATS: "stats"}
    has_body = status == FrameStatus.OK or (op == Op.HELLO and 0 < status <= FrameStatus.CONFIG_MISMATCH)
    return requests.get(op) if not is_reply else replies.get(op) if has_body else None


def is_well_formed(frame: bytes, is_reply: bool) -> bool:
    """By the `construct` layouts."""
    if (form := forms.parse("frame", frame)) is None:
        return False
    kind = body_kind(form["op"], form["status"], is_reply)
    return kind is None or forms.parse(kind, bytes.fromhex(form["body"])) is not None


def rebuilt(frame: bytes, is_reply: bool) -> bytes | None:
    """The frame decoded and encoded again, or None if it is refused."""
    try:
        header, body = dspk.decode_frame(frame)
        if kind := body_kind(header.op, header.status, is_reply):
            decode, encode = _BODIES[kind]
            body = memoryview(encode(decode(body)))
    except CodecError:
        return None
    return HEADER.pack(header._replace(body_len=len(body))) + body


def check_capture(path: Path) -> bool:
    counts, lines = Counter[str](), []
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        for side in ("request", "reply"):
            if row[side] is not None:
                frame = bytes.fromhex(row[side])
                again = rebuilt(frame, side == "reply")
                counts["decoded" if again else "malformed"] += 1
                counts["misjudged"] += bool(again) != is_well_formed(frame, side == "reply")
                row[side] = again and again.hex()
        lines.append(json.dumps(row) + "\n")
    identical = "".join(lines).encode() == path.read_bytes()
    print(f"{path.name}: {dict(counts)}{', rebuilt byte for byte' * identical}")
    return bool(counts["decoded"]) and not counts["misjudged"] and (identical or not path.stem.endswith("-session"))


def outcome(job: Callable[[], Any], *errors: type[Exception]) -> Any:
    with contextlib.suppress(*errors):
        return job()
    return None


def dspk_pairs(rng: random.Random, old: ModuleType) -> Iterator[tuple[str, object, object]]:
    """What is compared, the baseline's result, and ours."""
    data = forms.build("frame", generated.sample(rng, "frame").form)
    header, body = dspk.decode_frame(data)
    theirs = old.AppHeader.decode(data)
    yield "decode frame", dataclasses.astuple(theirs), tuple(header)
    ours = dspk.encode_frame(header.op, header.seq, header.session, body, status=header.status)
    yield "encode frame", old.reply(theirs, header.status, bytes(body)), ours

    data = forms.build("hello", generated.sample(rng, "hello").form)
    hello, theirs = dspk.decode_hello(data), old.Hello.decode(data)
    named = hello._asdict() | {"client_name": hello.client_name.rstrip(b"\0").decode()}
    yield "decode HELLO", vars(theirs) | {"reserved": 0}, named
    yield "encode HELLO", theirs.encode(), dspk.encode_hello(hello)
    about = dspk.decode_hello_reply(forms.build("hello_reply", generated.sample(rng, "hello_reply").form))
    theirs = old.hello_reply(*about[:-1], about.worker_name.rstrip(b"\0").decode())
    yield "encode HELLO reply", theirs, dspk.encode_hello_reply(about)

    for message in ("step", "sampled_step"):
        sample = generated.sample(rng, message)
        data, limits = forms.build(message, sample.form), dspk.Limits(*(sample.limits or {}).values())
        yield "decode STEP", *step_values(old, data, limits)
        # Every slot is in range here, since the baseline leaves that check to its caller.
        yield "damaged STEP", *step_values(old, generated.damaged(rng, data), limits._replace(max_slots=256))
        if not (step := dspk.decode_step(data)).metas:
            entries, head = [old.ReqEntry(**entry._asdict()) for entry in step.entries], step.header
            theirs = old.encode_step(head.step_id, entries, bytes(step.rows), head.row_bytes, head.step_flags)
            made = dspk.make_step(
                head.step_id, step.entries, step.rows, head.row_bytes, want_margin=bool(head.step_flags)
            )
            yield "encode STEP", theirs, dspk.encode_step(made)

    data = forms.build("step_reply", generated.sample(rng, "step_reply").form)
    reply = dspk.decode_step_reply(data)
    top = reply.header
    theirs = old.encode_step_reply(top.step_id, top.num_spec, *reply[1:5], top.worker_us, top.recv_to_send_us)
    yield "encode reply", theirs, dspk.encode_step_reply(reply)
    yield "decode reply", *reply_values(old, data)
    broken = generated.damaged(rng, data)
    if len(broken) < 16 or not broken[12] & old.REPLY_SAMPLED:  # this baseline knows nothing of trailers
        yield "damaged reply", *reply_values(old, broken)


def step_values(old: ModuleType, data: bytes, limits: dspk.Limits) -> tuple[object, object]:
    theirs = outcome(lambda: old.decode_step(data, *limits), old.ProtocolError, old.CapacityError)
    ours = outcome(lambda: dspk.decode_step(data, limits), CodecError)
    if theirs:
        entries = [tuple(getattr(entry, name) for name in dspk.Entry._fields) for entry in theirs.entries]
        theirs = tuple(vars(theirs).values())[:6], entries, theirs.sample_meta, theirs.rows.tobytes()
    return theirs, ours and (ours.header[:6], ours.entries, [meta[:2] for meta in ours.metas], bytes(ours.rows))


def reply_values(old: ModuleType, data: bytes) -> tuple[object, object]:
    theirs = outcome(lambda: tuple(vars(old.decode_step_reply(data)).values()), ValueError, struct.error)
    ours = outcome(lambda: dspk.decode_step_reply(data), CodecError)
    return theirs and comparable(*theirs), ours and comparable(*ours.header[:6], *ours[1:5])


def comparable(*values: Any) -> list[object]:
    return [(each.shape, each.dtype, each.tobytes()) if isinstance(each, np.ndarray) else each for each in values]


def pp3q_pairs(rng: random.Random, old: ModuleType) -> Iterator[tuple[str, object, object]]:
    valid = generated.exchange(rng, sampled=True)
    body, at = valid.body, valid.trailer_offset
    shape = len(valid.reply["entries"]), valid.reply["num_spec"]
    trailer = pp3q.decode_trailer(body, at, *shape)
    yield "decode trailer", comparable(*old.unpack_q(body, at, *shape)), comparable(*trailer)
    yield "encode trailer", old.append_q(body[:at], *trailer), pp3q.append_trailer(body[:at], trailer)
    defective = rng.choice(list(trailer_defects(rng, valid))).applied_to(valid)
    damaged = valid.sent_as(forms.resealed(body[:at] + generated.damaged(rng, body[at:])))
    for name, exchange in ("valid", valid), ("defective", defective), ("damaged", damaged):
        yield f"validate {name} trailer", *trailer_verdicts(old, exchange.body, exchange.trailer_context())


def trailer_verdicts(old: ModuleType, body: bytes, context: forms.Form) -> tuple[object, object]:
    tokens, drafted, masks = (np.array(context[name]) for name in ("draft_ids", "drafted", "masks"))
    place, checks = (body, context["offset"], *tokens.shape), (tokens, drafted, context["vocab_size"], masks)
    with np.errstate(invalid="ignore"):
        theirs = outcome(lambda: [old.validate(*old.unpack_q(*place), *checks)], ValueError)
    return theirs, outcome(lambda: [pp3q.validate_trailer(pp3q.decode_trailer(*place), *checks)], CodecError)


def main() -> int:
    parser = baseline_parser(__doc__, required=True)
    parser.add_argument("captures", type=Path, nargs="*", help="one named *-session must be rebuilt byte for byte")
    parser.add_argument("--count", type=int, default=2000, help="generated messages of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    agreed = all(list(map(check_capture, options.captures)))
    rng, compared, differing = random.Random(options.seed), Counter[str](), Counter[str]()
    for _ in range(options.count):
        for name, theirs, ours in (*dspk_pairs(rng, options.baseline), *pp3q_pairs(rng, options.pp3q_baseline)):
            compared[name] += 1
            differing[name] += theirs != ours
    for name, count in compared.items():
        print(f"{name}: {count} compared, {differing[name]} differ")
    print(f"{compared.total()} comparisons, {differing.total()} differ")
    return int(not agreed or differing.total() > 0)


if __name__ == "__main__":
    sys.exit(main())
