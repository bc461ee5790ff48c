"""What the edits of the variants call, where one line is not enough."""

import random
import zlib

from servecheck.reference.dspk import codec
from servecheck.reference.wire import CodecError

_random = random.Random(1)


def sometimes(rate):
    return _random.random() < rate


def ignoring(rule, body, limits):
    step, faults = codec.read_step(body, limits)
    for fault in faults:
        if fault.rule != rule or step is None:
            raise fault
    return step


def last_fault_wins(body, limits):
    step, faults = codec.read_step(body, limits)
    if faults:
        raise faults[-1]
    return step


def refusing(is_refused, body, limits):
    step = codec.decode_step(body, limits)
    if is_refused(step):
        raise CodecError("", "", "", "")
    return step


def applying_first(worker, body, limits):
    """Applies the first entry before it has checked the rest."""
    step, faults = codec.read_step(body, limits)
    if faults and step and step.entries and step.entries[0].slot < limits.max_slots:
        worker._slots[step.entries[0].slot].generation = step.entries[0].generation
    return codec.decode_step(body, limits)


def repaired(frame, **fields):
    if len(frame) < codec.HEADER.size:
        return frame
    return with_header(frame, **fields)


def with_header(frame, **fields):
    return codec.HEADER.pack(codec.HEADER.unpack(frame)._replace(**fields)) + bytes(frame[codec.HEADER.size :])


def with_reply_header(reply, **fields):
    return reply._replace(header=reply.header._replace(**fields))


def resealed(body, old, new):
    covered = body[:-4].replace(old, new, 1)
    return covered + zlib.crc32(covered).to_bytes(4, "little")
