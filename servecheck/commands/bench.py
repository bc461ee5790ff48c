"""`servecheck bench`."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from servecheck.commands.common import command_line
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.traffic import ProfileName, Seed, Timeout, WorkerUrl
from servecheck.conformance.dspk.deployment.bench import DEFAULT_ROUNDS, Bench
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.settings import Settings
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted
from servecheck.reports.sections.bench import add_timings

app = command_line()
_REDRAW_SECONDS = 0.25


@app.command()
def bench(
    worker: WorkerUrl,
    profile: ProfileName = None,
    deadline_ms: Annotated[float, typer.Option(metavar="MS", help="How long the engine waits for a reply.")] = 50,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"Timed rounds per batch shape. Default: {DEFAULT_ROUNDS}.")
    ] = None,
    duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Soak test: also watch for decay.")] = None,
    ping: Annotated[bool, typer.Option("--ping", help="Time only PINGs, without opening a session.")] = False,
    timeout: Timeout = 10,
    seed: Seed = 0,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Time a DSPK worker under simulated engine traffic, in each batch shape, and check every reply.

    Without --ping, this ends the session of any engine that is using the worker. It stops if the engine takes the
    worker back. Exit code: 0 nothing failed, 1 a p99 misses the deadline or another rule is broken, 2 bad usage or it
    could not run.
    """
    if rounds is not None and duration is not None:
        raise UsageError("give --rounds or --duration, not both")
    for option, value in ("--deadline-ms", deadline_ms), ("--duration", duration):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{option} must be a number above 0, not {value:g}")
    run = Bench(TimedConnection(Settings(worker=worker, profile=profile, timeout=timeout, seed=seed)), deadline_ms)
    check_outputs({Format.JSON: json, Format.HTML: html}, [profile])
    with _progress(run) as show:
        report = run.run(rounds, duration, show, ping=ping)
    add_timings(report, run)
    conclude(report, json, html)


@contextlib.contextmanager
def _progress(run: Bench) -> Iterator[Callable[[float], None]]:
    """A bar that is redrawn only between requests. The usual one redraws on a thread, which would distort the times."""
    console, drawn_at = Console(stderr=True), 0.0
    with Progress(console=console, transient=True, auto_refresh=False, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("warming up", total=1)

        def show(share: float) -> None:
            nonlocal drawn_at
            if not bar.disable and time.monotonic() - drawn_at > _REDRAW_SECONDS:
                missed = sum(run.missed(each.round_trips) for each in run.shapes.values())
                bar.update(task, completed=share, description=f"{counted(missed, 'round')} missed", refresh=True)
                drawn_at = time.monotonic()

        yield show
