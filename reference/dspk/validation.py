"""The checks that a client makes on a reply. They need only the request and the session's terms."""

import math
from collections.abc import Iterator
from enum import IntFlag
from functools import lru_cache

from servecheck.reference.dspk.messages import Entry, Header, Hello, HelloReply, Step, StepReply, Terms
from servecheck.reference.pp3q.trailer import trailer_faults
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import WIRE_VERSION, Capability, EntryStatus, PayloadKind, ReplyFlag, StepFlag
from servecheck.spec.pp3q.layouts import DEPTHS


@lru_cache(256)
def undefined_bits(value: int, flags: type[IntFlag]) -> int:
    return value & ~sum(flags)


def payload_capability(payload_kind: int) -> int:
    """The capability bit that a payload kind needs; 0 for a kind that is not defined."""
    return Capability[PayloadKind(payload_kind).name] if payload_kind in set(PayloadKind) else 0


def header_faults(request: Header, reply: Header) -> Iterator[CodecError]:
    for name in ("op", "seq", "session"):
        if getattr(reply, name) != getattr(request, name):
            yield CodecError("dspk.frame.echo", name, getattr(request, name), getattr(reply, name))
    if not 0 <= reply.status <= max(layouts.FrameStatus):
        yield CodecError("dspk.frame.header", "status", "to be a defined one", reply.status)


def hello_reply_faults(hello: Hello, reply: HelloReply) -> Iterator[CodecError]:
    """An error for each way in which an OK reply to this HELLO breaks a MUST rule."""
    rule = "dspk.hello.reply"
    if reply.proto != WIRE_VERSION:
        yield CodecError(rule, "proto", WIRE_VERSION, reply.proto)
    for name in ("num_spec", "window"):
        if getattr(reply, name) != getattr(hello, name):
            yield CodecError(rule, name, getattr(hello, name), getattr(reply, name))
    for name in ("drafter_identity", "markov_identity"):
        if getattr(reply, name) != getattr(hello, name):
            yield CodecError(rule, name, getattr(hello, name).hex(), getattr(reply, name).hex())
    for name in ("max_slots", "max_rows_per_step"):
        if not getattr(reply, name):
            yield CodecError(rule, name, "at least 1", 0)
    if not reply.capabilities & payload_capability(hello.payload_kind):
        yield CodecError(rule, "capabilities", f"to cover payload kind {hello.payload_kind}", reply.capabilities)
    if hello.sample_mode == layouts.SampleMode.TOP32:
        if not reply.capabilities & Capability.TOP32:
            yield CodecError("pp3q.mode.hello", "capabilities", "to have TOP32", reply.capabilities)
        if reply.num_spec not in DEPTHS:
            yield CodecError("pp3q.mode.hello", "num_spec", " or ".join(map(str, DEPTHS)), reply.num_spec)


def validate_step_reply(step: Step, reply: StepReply, terms: Terms) -> None:
    """Check a decoded `reply` against its `step` and the session's `terms`. Raises CodecError if it is invalid."""
    for fault in unusable_reply_faults(step, reply, terms):
        raise fault


def unusable_reply_faults(step: Step, reply: StepReply, terms: Terms) -> Iterator[CodecError]:
    """Every reason why a client must not use this reply."""
    yield from step_reply_faults(step, reply, terms)
    for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=False)):
        complete = min(terms.window, entry.anchor_pos)
        right = EntryStatus.OK if result.window_rows == complete else EntryStatus.PARTIAL_WINDOW
        if entry.consumed(result.status, terms.num_spec) and result.window_rows <= complete and result.status != right:
            expected = f"{right.name}, with {result.window_rows} of {complete} rows"
            yield CodecError(
                "dspk.window.partial", f"entries[{index}].status", expected, EntryStatus(result.status).name
            )


def step_reply_faults(step: Step, reply: StepReply, terms: Terms) -> Iterator[CodecError]:
    """The faults in a reply's form and values. Whether margins are present does not matter to a client."""
    header = reply.header
    if header.step_id != step.header.step_id:
        yield CodecError("dspk.reply.echo", "step_id", step.header.step_id, header.step_id)
    if header.n_req != step.header.n_req:
        yield CodecError("dspk.reply.echo", "n_req", step.header.n_req, header.n_req)
        return
    if header.num_spec != terms.num_spec:
        yield CodecError("dspk.reply.num-spec", "num_spec", terms.num_spec, header.num_spec)
        return
    yield from _trailer_presence_faults(step, header.reply_flags, terms)
    consumed = []
    for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=True)):
        part, bound = f"entries[{index}]", min(terms.window, max(0, entry.anchor_pos))
        if result.generation != entry.generation:
            yield CodecError("dspk.reply.echo", f"{part}.generation", entry.generation, result.generation)
        if result.status > max(EntryStatus):
            yield CodecError("dspk.reply.known-status", f"{part}.status", "to be a defined one", result.status)
        if result.window_rows > bound:
            yield CodecError("dspk.reply.window-bound", f"{part}.window_rows", f"at most {bound}", result.window_rows)
        yield from _value_faults(reply, index, entry, terms)
        consumed.append(entry.consumed(result.status, terms.num_spec))
    if reply.trailer is not None:
        masks, drafted = [meta.mask for meta in step.metas] or None, [count > 0 for count in consumed]
        yield from trailer_faults(reply.trailer, reply.draft_ids, drafted, terms.vocab_size, masks, consumed=consumed)


def _trailer_presence_faults(step: Step, flags: int, terms: Terms) -> Iterator[CodecError]:
    asked = step.header.step_flags
    # A STEP whose SAMPLED flag contradicts the session should be refused. If it was accepted, allow either reply.
    if bool(flags & ReplyFlag.SAMPLED) != terms.sampled == bool(asked & StepFlag.SAMPLED):
        rule = "pp3q.trailer.present" if terms.sampled else "dspk.reply.sections"
        yield CodecError(rule, "reply_flags", f"with{'' if terms.sampled else 'out'} SAMPLED", flags)


def _value_faults(reply: StepReply, index: int, entry: Entry, terms: Terms) -> Iterator[CodecError]:
    consumed = entry.consumed(reply.entries[index].status, terms.num_spec)
    for name, rule, highest, expected in (
        ("draft_ids", "dspk.reply.token", terms.vocab_size - 1, f"from 0 to {terms.vocab_size - 1}"),
        ("confidence", "dspk.reply.confidence", 1, "from 0 to 1"),
        ("margin", "dspk.reply.margin", math.nextafter(math.inf, 0), "finite and at least 0"),
    ):
        values = getattr(reply, name)
        for position, value in enumerate(() if values is None else values[index].tolist()):
            if position < consumed and not 0 <= value <= highest:
                yield CodecError(rule, f"entries[{index}].{name}", expected, f"{value} at position {position}")
            elif position >= consumed and value != 0:
                actual = f"{value} at position {position}, which is not consumed"
                yield CodecError("dspk.reply.unconsumed-zero", f"entries[{index}].{name}", 0, actual)
