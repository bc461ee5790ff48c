"""The checks of a single request that do not depend on earlier requests."""

from collections.abc import Iterator

import numpy as np

from servecheck.reference.dspk.codec import decode_hello, decode_reset, read_step
from servecheck.reference.dspk.messages import NEED_DRAFT, Entry, Header, Step, Terms
from servecheck.reference.dspk.validation import undefined_bits
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import EntryFlag, Op, StepFlag

WELL_FORMED, RESERVED_ZERO = "dspk.client.well-formed", "dspk.client.reserved-zero"
HANDSHAKE = "dspk.client.handshake"


def read_request(header: Header, body: Buffer, terms: Terms | None) -> tuple[Step | None, list[CodecError]]:
    """Return the decoded STEP (None for another op, or if it is unreadable), and all faults of the request."""
    step, faults = None, [*_nonzero(status=header.status, flags=header.flags)]
    try:
        if header.op == Op.STEP:
            step, errors = read_step(body, terms.limits if terms else None)
            faults += map(malformed, errors)
            faults += _step_faults(step, terms) if step else ()
        elif header.op == Op.HELLO:
            faults += _hello_faults(body)
        elif header.op == Op.RESET:
            decode_reset(body)
        elif header.op not in (Op.STATS, Op.PING):
            faults.append(CodecError(WELL_FORMED, "op", "to be a defined one", header.op))
        elif body:
            faults.append(CodecError(WELL_FORMED, "body_len", 0, len(body)))
    except CodecError as error:
        faults.append(malformed(error))
    return step, faults


def malformed(error: CodecError) -> CodecError:
    """Turn a decoding error into a violation of the client's rule `dspk.client.well-formed`."""
    return CodecError(WELL_FORMED, error.field, error.expected, error.actual)


def shape_faults(entry: Entry, terms: Terms | None, part: str = "") -> Iterator[CodecError]:
    """The faults in an entry's positions and row count. `part` is a prefix for the field names."""
    if terms and entry.n_rows > terms.window:
        yield CodecError(WELL_FORMED, f"{part}n_rows", f"at most {terms.window}", entry.n_rows)
    if entry.n_rows and entry.first_pos < 0:
        yield CodecError(WELL_FORMED, f"{part}first_pos", "at least 0", entry.first_pos)
    if entry.n_rows and entry.anchor_pos != entry.first_pos + entry.n_rows:
        yield CodecError(WELL_FORMED, f"{part}anchor_pos", entry.first_pos + entry.n_rows, entry.anchor_pos)
    if terms and not 0 <= entry.anchor_pos <= terms.max_model_len:
        yield CodecError(WELL_FORMED, f"{part}anchor_pos", f"from 0 to {terms.max_model_len}", entry.anchor_pos)


def _nonzero(part: str = "", **values: int) -> Iterator[CodecError]:
    return (CodecError(RESERVED_ZERO, part + name, 0, value) for name, value in values.items() if value)


def _hello_faults(body: Buffer) -> Iterator[CodecError]:
    hello = decode_hello(body)
    yield from _nonzero(reserved=hello.reserved)
    name, _, padding = hello.client_name.partition(b"\0")
    if not name.isascii():
        yield CodecError(WELL_FORMED, "client_name", "in ASCII", name)
    if any(padding):
        yield CodecError(RESERVED_ZERO, "client_name", "padded with NUL", hello.client_name.rstrip(b"\0"))


def _step_faults(step: Step, terms: Terms | None) -> Iterator[CodecError]:
    flags = step.header.step_flags
    yield from _nonzero(reserved=step.header.reserved)
    if undefined_bits(flags, StepFlag):
        yield CodecError(RESERVED_ZERO, "step_flags", "without undefined bits", hex(flags))
    if nonzero := np.count_nonzero(np.frombuffer(step.padding, np.uint8)):
        yield CodecError(RESERVED_ZERO, "padding", "of zeros", f"{nonzero} other bytes")
    if terms and bool(flags & StepFlag.SAMPLED) != terms.sampled:
        yield CodecError(WELL_FORMED, "step_flags", f"with{'' if terms.sampled else 'out'} SAMPLED", hex(flags))
    if terms and terms.sampled and flags & StepFlag.WANT_MARGIN:
        yield CodecError(WELL_FORMED, "step_flags", "without WANT_MARGIN in a sampled session", hex(flags))
    for index, meta in enumerate(step.metas):
        yield from _nonzero(f"entries[{index}].", reserved=meta.reserved)
    for index, entry in enumerate(step.entries):
        part = f"entries[{index}]."
        if undefined_bits(entry.req_flags, EntryFlag):
            yield CodecError(RESERVED_ZERO, f"{part}req_flags", "without undefined bits", hex(entry.req_flags))
        yield from shape_faults(entry, terms, part)
        if terms and entry.req_flags & NEED_DRAFT and not 0 <= entry.anchor_token < terms.vocab_size:
            yield CodecError(
                WELL_FORMED, f"{part}anchor_token", f"from 0 to {terms.vocab_size - 1}", entry.anchor_token
            )
        if terms and terms.sampled and entry.n_out not in (0, terms.num_spec):
            yield CodecError(WELL_FORMED, f"{part}n_out", f"0 or {terms.num_spec} in a sampled session", entry.n_out)
