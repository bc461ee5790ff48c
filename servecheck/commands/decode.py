"""`servecheck decode`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line
from servecheck.reports.sections.frames import frame_lines

app = command_line()


class Direction(StrEnum):
    REQUEST = "request"
    REPLY = "reply"


@app.command()
def decode(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A capture, raw frames or hex text; - for stdin.")],
    full: Annotated[
        bool, typer.Option("--full", help="Print all sampled ids and probabilities, and floats unrounded.")
    ] = False,
    direction: Annotated[
        Direction | None, typer.Option("--as", case_sensitive=False, help="Read raw frames as requests or as replies.")
    ] = None,
) -> None:
    """Print DSPK frames field by field, whether or not they keep the rules.

    Raw frames and hex text may have the framing of tcp or ofl, or none. Exit code: 0 decoded, 1 the file holds
    something else or ends inside a frame, 2 bad usage.
    """
    piped, as_reply = str(file) == "-", direction is Direction.REPLY if direction else None
    with os.fdopen(sys.stdin.fileno(), "rb") if piped else file.open("rb") as stream:
        for line in frame_lines(stream, "stdin" if piped else str(file), full, as_reply):
            print(line)
