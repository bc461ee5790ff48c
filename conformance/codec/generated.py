"""Random valid messages and exchanges, random damage to a message, and single defects in an exchange."""

import itertools
import math
import random
import string
import struct
from collections.abc import Iterator
from typing import NamedTuple

from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import Capability, EntryFlag, EntryStatus, FrameStatus, Op, ReplyFlag, StepFlag
from servecheck.spec.layout import Field, Layout
from servecheck.spec.pp3q.layouts import DEPTHS, MASS, SAMPLE_META, SUPPORT
from servecheck.vectors.dspk import samples
from servecheck.vectors.dspk.forms import Form, as_json, build, integer_range, stated_fields
from servecheck.vectors.dspk.replies import ReplySample

_F32, _BITS = struct.Struct("<f"), struct.Struct("<I")
_ONE_BITS, _INFINITY_BITS = 0x3F800000, 0x7F800000


class GeneratedMessage(NamedTuple):
    message: str
    form: Form
    limits: Form | None = None

    def question(self, data: bytes | None = None) -> Form:
        """The adapter request that decodes this message, or that decodes `data` in its place."""
        data = build(self.message, self.form) if data is None else data
        return {"message": self.message, **({"limits": self.limits} if self.limits else {}), "hex": data.hex()}


def _between(rng: random.Random, lowest: int, highest: int) -> int:
    """A random integer in the range, biased towards both ends and towards small numbers."""
    small = min(max(rng.randrange(300), lowest), highest)
    return rng.choice([lowest, highest, small, rng.randint(lowest, highest), rng.randint(lowest, highest)])


def _value(rng: random.Random, field: Field) -> object:
    if field.name.endswith("_name"):
        return "".join(rng.choices(string.ascii_letters + string.punctuation, k=_between(rng, 0, field.length)))
    if field.code == "s":
        return rng.randbytes(field.length).hex()
    numbers = [_between(rng, *integer_range(field)) for _ in range(field.length)]
    return as_json(field, numbers if field.length > 1 else numbers[0])


def _record(rng: random.Random, layout: Layout, **fixed: object) -> Form:
    return {field.name: _value(rng, field) for field in stated_fields(layout)} | fixed


def _float_below(rng: random.Random, bits: int) -> float:
    return float(_F32.unpack(_BITS.pack(_between(rng, 0, bits - 1)))[0])


def sample(rng: random.Random, message: str) -> GeneratedMessage:
    match message:
        case "frame":
            op, status = int(rng.choice(list(Op))), int(rng.choice(list(FrameStatus)))
            form = _record(rng, layouts.HEADER, op=op, status=status, body=rng.randbytes(rng.randrange(300)).hex())
        case "hello":
            taps = rng.randint(1, layouts.MAX_TAPS)
            form = _record(rng, layouts.HELLO_REQUEST, proto_min=rng.randint(0, 1), n_taps=taps, payload_kind=1)
            form |= {"proto_max": form["proto_max"] or 1, "sample_mode": rng.randint(1, 2)}
            form["tap_layer_ids"][taps:] = [0] * (layouts.MAX_TAPS - taps)
        case "hello_reply":
            form = _record(rng, layouts.HELLO_REPLY, proto=1, capabilities=rng.randint(0, sum(Capability)) | 1)
            form |= {name: 1 for name, value in form.items() if value == 0}
        case "reset":
            form = _record(rng, layouts.RESET_REQUEST)
        case "stats":
            values: list[object] = [None, True, -7, 0.375, "\xe9\t", [], [1, [2]], {"a": {}}]
            form = {"stats": {key: rng.choice(values) for key in rng.sample(string.ascii_letters, rng.randrange(6))}}
        case "step" | "sampled_step":
            return _step(rng, message)
        case _:
            form = exchange(rng, sampled=message.startswith("sampled")).reply
    return GeneratedMessage(message, form)


def _step(rng: random.Random, message: str) -> GeneratedMessage:
    """A well-formed STEP. Its positions are random, so a worker would answer most entries with BAD_ENTRY."""
    sampled, max_slots, row_bytes = message == "sampled_step", rng.choice([1, 4, 4, 7, 32]), 2 * rng.randint(1, 12)
    slots = rng.sample(range(max_slots), rng.randint(1, min(max_slots, 7)))
    entries = [
        _record(rng, layouts.STEP_ENTRY, slot=slot, req_flags=rng.randint(0, sum(EntryFlag)), n_rows=rng.randrange(4))
        for slot in slots
    ]
    for entry in entries if sampled else ():
        entry["n_out"] = 0
    n_rows = sum(entry["n_rows"] for entry in entries)
    flags = int(StepFlag.SAMPLED) if sampled else rng.randint(0, StepFlag.WANT_MARGIN)
    form = _record(rng, layouts.STEP_HEADER, step_flags=flags, row_bytes=row_bytes, entries=entries)
    form["metas"] = [_record(rng, SAMPLE_META, mask=rng.randint(0, 1)) for _ in entries if sampled]
    form["rows"] = rng.randbytes(n_rows * row_bytes).hex()
    limits = {"row_bytes": row_bytes, "max_slots": max_slots, "max_rows_per_step": max(1, n_rows + rng.randrange(3))}
    return GeneratedMessage(message, form, limits)


def full_batch(rng: random.Random) -> GeneratedMessage:
    """The largest STEP of the default profile: 15.7 MB."""
    limits = {"row_bytes": 30720, "max_slots": 4, "max_rows_per_step": 512}
    form = samples.step(*(samples.entry(slot, 128, 128) for slot in range(4)))
    return GeneratedMessage("step", form | {"row_bytes": 30720, "rows": rng.randbytes(512 * 30720).hex()}, limits)


def every_slot(message: str) -> GeneratedMessage:
    """A STEP or its reply with 256 entries, to catch a count that is kept in one byte."""
    step = samples.step(*(samples.entry(slot, 0, 9) for slot in reversed(range(256))))
    if message == "step":
        return GeneratedMessage(message, step, {**samples.LIMITS, "max_slots": 256})
    return GeneratedMessage(
        message, samples.reply(step, *[(EntryStatus.BAD_ENTRY, 0)] * 255, (EntryStatus.STALE_GENERATION, 0))
    )


def exchange(rng: random.Random, *, sampled: bool) -> ReplySample:
    """A session, a STEP, and a reply that keeps every rule."""
    num_spec = rng.choice(DEPTHS) if sampled else rng.randint(1, 8)
    window, vocabulary = rng.choice([4, 128, 300]), rng.choice([SUPPORT + 8, samples.VOCABULARY, 1 << 24])
    margins_offered, margins_asked = rng.random() < 0.8, not sampled and rng.random() < 0.7
    capabilities = Capability.TAPS_BF16 + Capability.HAS_MARGIN * margins_offered + Capability.TOP32 * sampled
    session = {**samples.LIMITS, "num_spec": num_spec, "window": window, "vocab_size": vocabulary}
    session |= {"capabilities": int(capabilities), "sampled": sampled}

    entries, results = [], []
    for slot in rng.sample(range(4), rng.randint(1, 4)):
        anchor, drafts = rng.choice([rng.randint(1, window), rng.randint(1, 1 << 18)]), rng.random() < 0.8
        n_out = rng.choice([0, num_spec]) if sampled else rng.randint(0, num_spec)
        entry = samples.entry(slot, 1, anchor, EntryFlag.NEED_DRAFT * drafts, n_out)
        entries.append(entry | {"generation": rng.getrandbits(32), "anchor_token": rng.randrange(vocabulary)})
        held = rng.choice([min(window, anchor), rng.randint(1, min(window, anchor))])
        applied = EntryStatus.PARTIAL_WINDOW if drafts and held < min(window, anchor) else EntryStatus.OK
        results.append((applied, held) if rng.random() < 0.8 else (rng.choice(list(EntryStatus)[2:]), 0))
    step = samples.step(*entries, flags=StepFlag.SAMPLED if sampled else StepFlag.WANT_MARGIN * margins_asked)
    step["step_id"] = str(rng.getrandbits(64))
    step["metas"] = [_record(rng, SAMPLE_META, mask=int(rng.random() < 0.8)) for _ in entries if sampled]

    reply = samples.reply(step, *results, num_spec=num_spec, margins=margins_offered and margins_asked)
    reply |= {"worker_us": rng.getrandbits(32), "recv_to_send_us": rng.getrandbits(32)}
    made = ReplySample(session, step, reply)
    for index, count in enumerate(made.consumed()):
        reply["draft_ids"][index][:count] = [_between(rng, 0, vocabulary - 1) for _ in range(count)]
        reply["confidence"][index][:count] = [_float_below(rng, _ONE_BITS + 1) for _ in range(count)]
        if reply["margin"]:
            reply["margin"][index][:count] = [_float_below(rng, _INFINITY_BITS) for _ in range(count)]
    if sampled:
        _add_trailer(rng, made)
    return made


def _add_trailer(rng: random.Random, made: ReplySample) -> None:
    reply, vocabulary = made.reply, range(made.session["vocab_size"])
    masks = [meta["mask"] if count else 0 for meta, count in zip(made.step["metas"], made.consumed(), strict=True)]
    trailer: Form = {"mask": masks, "ids": [[] for _ in masks], "q": [[] for _ in masks]}
    for (index, mask), at in itertools.product(enumerate(masks), range(reply["num_spec"])):
        ids, q = rng.sample(vocabulary, SUPPORT), [0.0] * SUPPORT
        if mask:
            ids.sort()
            cuts = sorted(rng.choice([0, MASS, rng.randrange(MASS)]) for _ in range(SUPPORT - 1))
            q = [(high - low) / MASS for low, high in itertools.pairwise([0, *cuts, MASS])]
            reply["draft_ids"][index][at] = rng.choice([token for token, share in zip(ids, q, strict=True) if share])
        trailer["ids"][index].append(ids)
        trailer["q"][index].append(q)
    reply |= {"reply_flags": int(ReplyFlag.SAMPLED), "trailer": trailer}


def damaged(rng: random.Random, data: bytes) -> bytes:
    """Flip a bit, or overwrite, remove or add bytes. The damage is mostly near the start, where the counts are."""
    at = rng.randrange(min(len(data), rng.choice([32, 32, 128, len(data)])))
    size = min(rng.choice([1, 2, 4]), len(data) - at)
    replacement = rng.choice(
        [
            bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 : at + size],
            *(bytes(size), b"\xff" * size, rng.randbytes(size), b"", data[at : at + size] * 2),
        ]
    )
    return data[:at] + replacement + data[at + size :]


class Defect(NamedTuple):
    rule: str
    path: str
    value: object

    def applied_to(self, valid: ReplySample) -> ReplySample:
        return valid.but({self.path: self.value})

    @property
    def expect(self) -> Form:
        return {"result": "invalid", "rule": self.rule, "field": f"{self.path} = {self.value}"}


def reply_defects(rng: random.Random, valid: ReplySample) -> Iterator[Defect]:
    session, reply = valid.session, valid.reply
    index, at = rng.randrange(len(reply["entries"])), rng.randrange(session["num_spec"])
    request, count = valid.step["entries"][index], valid.consumed()[index]
    yield Defect("dspk.reply.echo", "step_id", str(int(reply["step_id"]) ^ 1 << rng.randrange(64)))
    yield Defect("dspk.reply.echo", f"entries.{index}.generation", request["generation"] ^ 1 << rng.randrange(32))
    bound = min(session["window"], int(request["anchor_pos"]))
    yield Defect("dspk.reply.window-bound", f"entries.{index}.window_rows", bound + rng.choice([1, 1 << 15]))
    if not count:
        yield Defect("dspk.reply.known-status", f"entries.{index}.status", rng.randint(max(EntryStatus) + 1, 0xFFFF))
    else:
        swapped = EntryStatus.OK if reply["entries"][index]["status"] else EntryStatus.PARTIAL_WINDOW
        yield Defect("dspk.window.partial", f"entries.{index}.status", int(swapped))
    wrong_values: tuple[tuple[str, str, list[float]], ...] = (
        ("dspk.reply.token", "draft_ids", [-1, session["vocab_size"]]),
        ("dspk.reply.confidence", "confidence", [-0.5, 1.5, math.nan]),
        ("dspk.reply.margin", "margin", [-0.5, math.inf, math.nan]),
    )
    for rule, block, values in wrong_values:
        if reply[block] and at < count:
            yield Defect(rule, f"{block}.{index}.{at}", rng.choice(values))
        elif reply[block]:
            yield Defect("dspk.reply.unconsumed-zero", f"{block}.{index}.{at}", 1)
    if reply["trailer"]:
        yield from trailer_defects(rng, valid)


def trailer_defects(rng: random.Random, valid: ReplySample) -> Iterator[Defect]:
    trailer, vocabulary = valid.reply["trailer"], valid.session["vocab_size"]
    index, at = rng.randrange(len(trailer["mask"])), rng.randrange(valid.session["num_spec"])
    ids, q, column = trailer["ids"][index][at], trailer["q"][index][at], rng.randrange(SUPPORT)
    ids_path, q_path = f"trailer.ids.{index}.{at}", f"trailer.q.{index}.{at}.{column}"
    yield Defect("pp3q.trailer.mask", f"trailer.mask.{index}", rng.choice([-1, 2, 1 << 16]))
    if not trailer["mask"][index]:
        yield Defect("pp3q.trailer.ids", f"{ids_path}.{column}", rng.choice([-1, vocabulary]))
        yield Defect("pp3q.q.unused-zero", q_path, rng.choice([1 / MASS, -1, math.nan]))
        return
    yield Defect("pp3q.trailer.ids", f"{ids_path}.{SUPPORT - 1}", vocabulary)
    yield Defect("pp3q.q.ascending", f"{ids_path}.{column}", ids[column - 1 if column else 1])
    yield Defect("pp3q.q.sum", q_path, q[column] + (-1 if q[column] > 0.5 else 1) / MASS)
    if not q[column]:
        yield Defect("pp3q.q.dyadic", q_path, rng.choice([0.25 / MASS, math.nan]))
        yield Defect("pp3q.q.token", f"draft_ids.{index}.{at}", ids[column])
