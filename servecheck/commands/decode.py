"""`servecheck decode`."""

import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from io import BufferedReader
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line
from servecheck.conformance.dspk.live.dump import is_capture, read_dump
from servecheck.conformance.explain import MAX_VALUE, message_lines
from servecheck.reference.dspk.capture import read_capture
from servecheck.reference.dspk.describe import describe, describe_ofl
from servecheck.reference.errors import InputError
from servecheck.reference.findings import Message
from servecheck.reference.text import printable

app = command_line()


class Direction(StrEnum):
    REQUEST = "request"
    REPLY = "reply"


@app.command()
def decode(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A capture, raw frames or hex text; - for stdin.")],
    full: Annotated[bool, typer.Option("--full", help="Show every id and q, and floats in full.")] = False,
    direction: Annotated[
        Direction | None, typer.Option("--as", case_sensitive=False, help="What frames outside a capture are.")
    ] = None,
) -> None:
    """Print DSPK frames field by field, whether or not they keep the rules.

    Raw frames and hex text may have the framing of tcp or ofl, or none. Exit code: 0 decoded, 1 the file holds
    something else or ends inside a frame, 2 bad usage.
    """
    piped = str(file) == "-"
    name = "stdin" if piped else str(file)
    with os.fdopen(sys.stdin.fileno(), "rb") if piped else file.open("rb") as stream:
        lines = _capture(stream, name, full) if is_capture(stream) else _dump(stream, name, full, direction)
        for line in lines:
            print(line)


def _capture(stream: BufferedReader, name: str, full: bool) -> Iterator[str]:
    for number, exchange in read_capture(stream, name):
        yield f"line {number}, connection {exchange.connection}{', pipelined' * exchange.pipelined}"
        if exchange.request is not None:
            yield from _lines(describe(exchange.request, reply=False, full=full))
            if exchange.reply is None:
                yield f"    < no reply ({exchange.missing})"
            else:
                yield from _lines(describe(exchange.reply, reply=True, full=full))
        for fault in exchange.faults:
            yield f"    ! {fault.rule}: {printable(str(fault), MAX_VALUE)}"


def _dump(stream: BufferedReader, name: str, full: bool, direction: Direction | None) -> Iterator[str]:
    asked, problem = None, ""
    for dumped in read_dump(stream, name):
        yield dumped.place
        if dumped.envelope:
            yield from _lines(describe_ofl(dumped.envelope, b"" if dumped.is_frame else dumped.payload))
        if dumped.is_frame:
            # The reply to a PING is the same bytes as the PING.
            reply = direction is Direction.REPLY if direction else dumped.is_reply or dumped.payload == asked
            asked = None if reply else dumped.payload
            yield from _lines(describe(dumped.payload, reply=reply, full=full))
        if dumped.problem:
            yield f"    ! {dumped.problem}"
            problem = problem or f"{name}, {dumped.place}: {dumped.problem}"
    if problem:
        raise InputError(problem)


def _lines(message: Message) -> Iterator[str]:
    """A report cuts long values short. Here each stands whole, on a line of its own."""
    start = 0
    yield from message_lines(Message(message.title), "")
    for end, (name, value) in enumerate([*message.fields, ("", "")]):
        if len(value) > MAX_VALUE or not name:
            yield from list(message_lines(Message("", message.fields[start:end]), ""))[1:]
            start = end + 1
        if len(value) > MAX_VALUE:
            yield f"      {name.replace('.', ': ')}={printable(value)}"
