"""The checks of a worker's reply that need only the request and the session's terms, and not the slots' state."""

from collections.abc import Iterator
from dataclasses import replace

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import APPLIED, Header, Hello, HelloReply, Step, StepReply, Terms
from servecheck.reference.dspk.validation import hello_reply_faults, step_reply_faults, undefined_bits
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import WIRE_VERSION, Capability, EntryFlag, FrameStatus, Op, ReplyFlag, StepFlag

WITH_HELLO_BODY = FrameStatus.BAD_VERSION, FrameStatus.IDENTITY_MISMATCH, FrameStatus.CONFIG_MISMATCH


def read_reply(reply: Buffer) -> tuple[Header, memoryview]:
    """Like `decode_frame`, but an error names the worker's rule `dspk.frame.header`."""
    try:
        return codec.decode_frame(reply)
    except CodecError as error:
        raise CodecError("dspk.frame.header", error.field, error.expected, error.actual) from None


def has_reserved_bits(header: Header, message: Hello | Step | None) -> bool:
    """Whether a request sets something that senders must leave zero, and receivers should ignore."""
    if header.flags or header.status:
        return True
    if isinstance(message, Hello):
        return bool(message.reserved)
    return message is not None and bool(
        message.header.reserved
        or undefined_bits(message.header.step_flags, StepFlag)
        or any(undefined_bits(entry.req_flags, EntryFlag) for entry in message.entries)
        or any(meta.reserved for meta in message.metas)
        or bytes(message.padding).strip(b"\0")
    )


def simple_body_findings(header: Header, body: memoryview) -> Iterator[Finding]:
    """Check a reply's header flags, and the body of a reply to PING or STATS."""
    if header.flags:
        yield Finding("dspk.frame.reserved-zero", "flags 0", str(header.flags), field="flags")
    if header.status == FrameStatus.OK and header.op == Op.PING and body:
        yield Finding("dspk.ping.ok", "an empty body", f"{len(body)} bytes", field="body_len")
    if header.status == FrameStatus.OK and header.op == Op.STATS:
        try:
            codec.decode_stats(body)
        except CodecError as error:
            yield error.finding()


def hello_body_findings(hello: Hello, status: int, body: memoryview, known: HelloReply | None) -> Iterator[Finding]:
    """Check the body of a reply to HELLO. `known` is the body of the worker's last OK to a HELLO, if there was one."""
    if status != FrameStatus.OK and status not in WITH_HELLO_BODY:
        return
    rule = "dspk.hello.reply" if status == FrameStatus.OK else "dspk.hello.refusal-body"
    try:
        about = codec.decode_hello_reply(body)
    except CodecError as error:
        yield replace(error.finding(), rule=rule)
        return
    name = about.worker_name.rstrip(b"\0")
    if b"\0" in name or not name.isascii():
        yield Finding("dspk.hello.name", "ASCII and then only NUL", repr(name), field="worker_name")
    if unknown := undefined_bits(about.capabilities, Capability):
        yield Finding("dspk.hello.capabilities", "no undefined bit", f"{unknown:#x}", field="capabilities")
    if status == FrameStatus.OK:
        yield from (fault.finding() for fault in hello_reply_faults(hello, about))
        return
    own = known or about._replace(proto=WIRE_VERSION)
    for field in ("proto", "capabilities", "window", "num_spec", "drafter_identity", "markov_identity"):
        if (actual := getattr(about, field)) != (expected := getattr(own, field)):
            shown = [value.hex() if isinstance(value, bytes) else value for value in (expected, actual)]
            yield CodecError(rule, field, shown[0], shown[1]).finding()


def step_body_findings(step: Step, reply: StepReply, terms: Terms) -> Iterator[Finding]:
    yield from (fault.finding() for fault in step_reply_faults(step, reply, terms))
    flags = reply.header.reply_flags
    margins = bool(step.header.step_flags & StepFlag.WANT_MARGIN and terms.capabilities & Capability.HAS_MARGIN)
    # A sampled STEP with WANT_MARGIN should be refused. If it was accepted, allow either reply.
    if bool(flags & ReplyFlag.HAS_MARGIN) != margins and not (terms.sampled and margins):
        expected = "reply_flags with HAS_MARGIN" if margins else "reply_flags without HAS_MARGIN"
        yield Finding("dspk.reply.sections", expected, str(flags), field="reply_flags")
    if reply.header.reserved:
        yield Finding("dspk.frame.reserved-zero", "reserved 0", str(reply.header.reserved), field="reserved")
    if unknown := undefined_bits(flags, ReplyFlag):
        yield Finding("dspk.frame.reserved-zero", "no undefined flag", f"{unknown:#x}", field="reply_flags")
    for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=False)):
        if result.status not in APPLIED and result.window_rows:
            field = f"entries[{index}].window_rows"
            yield Finding("dspk.entry.error-rows-zero", "window_rows 0", str(result.window_rows), field=field)
        if reply.trailer and reply.trailer.mask[index] == 1 and not entry.consumed(result.status, terms.num_spec):
            yield Finding("pp3q.trailer.undrafted-mask", "mask 0", "1", field=f"entries[{index}].mask")
