"""Reads a reply as a correct client would: it decides whether the reply is valid, and decodes what may be used."""

from typing import NamedTuple

from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Header, Step, StepReply, Terms
from servecheck.reference.dspk.validation import header_faults, hello_reply_faults, validate_step_reply
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op

INVALID_REPLY, WINDOW_STATUS = "dspk.client.invalid-reply", "dspk.client.window-status"
_MUST_MATCH = "num_spec", "window", "drafter_identity", "markov_identity"
"""The fields of an OK to a HELLO that a client has to compare with its own."""


class Reading(NamedTuple):
    """A decoded request, with those parts of its reply that a client may use."""

    header: Header
    step: Step | None = None
    status: int | None = None
    """The reply's frame status, or None if the reply is missing or invalid."""
    flaw: CodecError | None = None
    """Why the reply is invalid, if it is."""
    terms: Terms | None = None
    """The session's terms. For a HELLO, the terms that it agreed."""
    reply: StepReply | None = None


def rule_against_using(flaw: CodecError) -> str:
    """The client's rule that forbids using a reply with this flaw."""
    return WINDOW_STATUS if flaw.rule == "dspk.window.partial" else INVALID_REPLY


def read_exchange(
    header: Header, body: Buffer, step: Step | None, reply: Buffer | None, terms: Terms | None
) -> Reading:
    if reply is None:
        return Reading(header, step, terms=terms)
    try:
        answer, content = read_reply(reply)
        for fault in header_faults(header, answer):
            raise fault
        reading = Reading(header, step, answer.status, terms=terms)
        if answer.status != FrameStatus.OK:
            return reading
        if header.op == Op.HELLO and len(body) == codec.HELLO.size:
            hello, about = codec.decode_hello(body), codec.decode_hello_reply(content)
            flaw = next((fault for fault in hello_reply_faults(hello, about) if fault.field in _MUST_MATCH), None)
            return reading._replace(flaw=flaw, terms=Terms.agreed(hello, about))
        if step and terms:
            validate_step_reply(step, drafts := codec.decode_step_reply(content), terms)
            return reading._replace(reply=drafts)
    except CodecError as error:
        return Reading(header, step, flaw=error, terms=terms)
    return reading
