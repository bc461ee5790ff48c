"""Prints warnings, errors and progress on stderr."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO

from servecheck.reference.progress import Advance, ignore_progress
from servecheck.reference.text import printable


def complain(message: str) -> None:
    _say("error", message)


def warn(message: str) -> None:
    _say("warning", message)


def _say(label: str, message: str) -> None:
    lines = "\n".join(printable(line, 2000) for line in message.split("\n"))
    print(f"servecheck: {label}: {lines}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(description: str, total: float | None, stream: TextIO | None = None) -> Iterator[Advance]:
    """A progress bar, if stderr (or `stream`) is a terminal. Yields the function that advances it."""
    stream = stream or sys.stderr
    if not stream.isatty():
        yield ignore_progress
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(file=stream), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(description)), total=total)
        yield lambda amount: bar.advance(task, amount)
