"""The output of `servecheck decode`: the frames of a capture or of a raw dump, field by field."""

from collections.abc import Iterator
from io import BufferedReader

from servecheck.conformance.dspk.live.dump import is_capture, read_dump
from servecheck.conformance.explain import MAX_VALUE, message_lines
from servecheck.reference.dspk.capture import read_capture
from servecheck.reference.dspk.describe import describe, describe_ofl
from servecheck.reference.errors import InputError
from servecheck.reference.findings import Message
from servecheck.reference.text import printable


def frame_lines(stream: BufferedReader, name: str, full: bool, as_reply: bool | None) -> Iterator[str]:
    """The lines to print. `as_reply` gives the direction of raw frames; if it is None, each frame's is guessed."""
    return _capture(stream, name, full) if is_capture(stream) else _dump(stream, name, full, as_reply)


def _capture(stream: BufferedReader, name: str, full: bool) -> Iterator[str]:
    for number, exchange in read_capture(stream, name):
        yield f"line {number}, connection {exchange.connection}{', pipelined' if exchange.pipelined else ''}"
        if exchange.request is not None:
            yield from _lines(describe(exchange.request, reply=False, full=full))
            if exchange.reply is None:
                yield f"    < no reply ({exchange.missing})"
            else:
                yield from _lines(describe(exchange.reply, reply=True, full=full))
        for fault in exchange.faults:
            yield f"    ! {fault.rule}: {printable(str(fault), MAX_VALUE)}"


def _dump(stream: BufferedReader, name: str, full: bool, as_reply: bool | None) -> Iterator[str]:
    asked, problem = None, ""
    for dumped in read_dump(stream, name):
        yield dumped.place
        if dumped.envelope:
            yield from _lines(describe_ofl(dumped.envelope, b"" if dumped.is_frame else dumped.payload))
        if dumped.is_frame:
            # A PING and its reply are identical, so a frame that repeats the last request is taken for its reply.
            reply = (dumped.is_reply or dumped.payload == asked) if as_reply is None else as_reply
            asked = None if reply else dumped.payload
            yield from _lines(describe(dumped.payload, reply=reply, full=full))
        if dumped.problem:
            yield f"    ! {dumped.problem}"
            problem = problem or f"{name}, {dumped.place}: {dumped.problem}"
    if problem:
        raise InputError(problem)


def _lines(message: Message) -> Iterator[str]:
    """Format a message as a report does, but print each long value whole, on a line of its own."""
    start = 0
    yield from message_lines(Message(message.title), "")
    for end, (name, value) in enumerate([*message.fields, ("", "")]):
        if len(value) > MAX_VALUE or not name:
            yield from list(message_lines(Message("", message.fields[start:end]), ""))[1:]
            start = end + 1
        if len(value) > MAX_VALUE:
            yield f"      {name.replace('.', ': ')}={printable(value)}"
