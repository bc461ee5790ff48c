"""`servecheck bench`."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress

from servecheck.commands.common import command_line
from servecheck.commands.figures import GREY, over_time, print_table, table_of, time_axis, time_plots
from servecheck.commands.fitness import ProfileName, Seed, Timeout, WorkerUrl, judging, new_report
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.conformance.dspk.deployment.bench import Bench, Measured, Shape
from servecheck.conformance.dspk.deployment.timed_connection import Line
from servecheck.conformance.dspk.live.timings import Timings
from servecheck.conformance.results import Plot, Report
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.transport import Address
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

app = command_line()
ROUNDS = 100
PATIENCE_SECONDS = 10
"""Without --rounds or --duration, a run that can only fail ends after this long."""
_REDRAW_SECONDS = 0.25
_SHOWN = "kind", "requests", "rows", "rounds", "p50_ms", "p99_ms", "worst_ms", "deadline_ms", "late", "failed"


@app.command()
def bench(
    worker: WorkerUrl,
    profile: ProfileName = None,
    deadline_ms: Annotated[float, typer.Option(metavar="MS", help="How long the engine waits for a round.")] = 50,
    rounds: Annotated[int | None, typer.Option(metavar="N", min=1, help=f"For each shape. Default: {ROUNDS}.")] = None,
    duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Soak the worker for this long.")] = None,
    ping: Annotated[bool, typer.Option("--ping", help="Send PINGs alone, and no HELLO.")] = False,
    timeout: Timeout = 10,
    seed: Seed = 0,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Time a DSPK worker under an engine's traffic, in each batch shape, and judge every reply.

    Unless it only sends PINGs, it evicts the worker's engine. Exit code: 0 nothing failed, 1 a p99 misses the deadline
    or a rule is broken, 2 bad usage or it could not run.
    """
    if rounds is not None and duration is not None:
        raise UsageError("give --rounds or --duration, not both")
    for option, value in ("--deadline-ms", deadline_ms), ("--duration", duration):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{option} must be a number above 0, not {value:g}")
    report = new_report(Settings(worker=worker, profile=profile, timeout=timeout, seed=seed))
    line, shape = Line(Address.parse(worker), timeout, seed), load_profile(profile)
    check_outputs({Format.JSON: json, Format.HTML: html}, [profile])
    measuring = Bench(line, deadline_ms, seed)
    with judging(line, report), _progress(measuring) as show:
        if ping:
            line.connect(shape)
        else:
            line.discover(shape)
            line.restart()
        for done in measuring.run(None if ping else line.session):
            show(share := measuring.seconds / duration if duration else done / (rounds or ROUNDS))
            may_give_up = not (rounds or duration) and measuring.seconds > PATIENCE_SECONDS
            if done and (share >= 1 or (may_give_up and measuring.misses_for_certain(ROUNDS))):
                break
    if any(each.warm_up.rounds for each in measuring.shapes.values()):
        report.cases += measuring.cases()
        _add_figures(report, measuring)
        print_table(report.tables[0], *_SHOWN, "worker_p50_ms", "warm_up_ms")
    conclude(report, json, html)


@contextlib.contextmanager
def _progress(measuring: Bench) -> Iterator[Callable[[float], None]]:
    """Drawn between requests. The usual bar has a thread, which would draw while a round trip is being timed."""
    console, drawn_at = Console(stderr=True), 0.0
    with Progress(console=console, transient=True, auto_refresh=False, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("warming up", total=1)

        def show(share: float) -> None:
            nonlocal drawn_at
            if not bar.disable and time.monotonic() - drawn_at > _REDRAW_SECONDS:
                missed = sum(measuring.missed(each.round_trips) for each in measuring.shapes.values())
                bar.update(task, completed=share, description=f"{counted(missed, 'round')} missed", refresh=True)
                drawn_at = time.monotonic()

        yield show


def _row(shape: Shape, measured: Measured, deadline_ms: float) -> dict[str, Any]:
    timings = measured.round_trips
    return {
        "kind": shape.kind,
        "requests": shape.requests,
        "rows": shape.rows,
        "rounds": timings.rounds,
        **timings.figures(),
        "deadline_ms": deadline_ms,
        "late": timings.later_than(deadline_ms),
        "failed": timings.failed,
        "worker_p50_ms": measured.reported.percentile(50),
        "worker_p99_ms": measured.reported.percentile(99),
        "warm_up_ms": measured.warm_up.percentile(100),
    }


def _add_figures(report: Report, measuring: Bench) -> None:
    deadline_ms = measuring.deadline_ms
    rows = [_row(shape, measured, deadline_ms) for shape, measured in measuring.shapes.items()]
    timings = sum((each.round_trips for each in measuring.shapes.values()), Timings())
    warm_up = sum((each.warm_up for each in measuring.shapes.values()), Timings())
    late = timings.later_than(deadline_ms)
    report.figures = {
        "shapes": rows,
        "warm_up": {
            "summary": f"The warm-up, which does not count, was {_in_words(warm_up, measuring.warm_up_seconds)}.",
            "rounds": warm_up.rounds,
            "failed": warm_up.failed,
            **warm_up.figures(),
        },
        "round_trips": {
            "summary": f"Then came {_in_words(timings, measuring.seconds)}. "
            f"{late} missed the deadline of {deadline_ms:g} ms, and {timings.failed} brought no answer.",
            "rounds": timings.rounds,
            "seconds": round(measuring.seconds, 3),
            **timings.figures(),
            "deadline_ms": deadline_ms,
            "late": late,
            "failed": timings.failed,
        },
    }
    report.tables.append(table_of("shapes", rows))
    spans = [timings for _, timings in measuring.timeline.in_order(5) if timings.counts]
    if len(spans) > 2:
        first, last = (each.percentile(50) or 0 for each in (spans[0], spans[-1]))
        summary = f"The p50 went from {first:g} ms in the first part of the run to {last:g} ms in the last."
        report.figures["drift"] = {"summary": summary, "first_p50_ms": first, "last_p50_ms": last}
    if measuring.timeline.spans:
        report.tables.append(table_of("over_time", over_time(measuring.timeline)))
    if timings.counts and len(rows) > 1:
        report.plots.append(Plot("Round trips by batch shape", partial(_draw_shapes, rows, deadline_ms)))
    report.plots += time_plots(timings, measuring.timeline, deadline_ms)


def _in_words(timings: Timings, seconds: float) -> str:
    return f"{counted(timings.rounds, 'round')} in {seconds:.1f} s" + f": {timings}" * bool(timings.counts)


def _draw_shapes(rows: list[dict[str, Any]], deadline_ms: float, axes: "Axes") -> None:
    series: list[tuple[str, str, dict[str, Any]]] = [
        ("p50_ms", "p50", {"marker": "o"}),
        ("p99_ms", "p99", {"marker": "^"}),
        ("worst_ms", "worst", {"marker": ".", "color": GREY}),
        ("worker_p50_ms", "worker's p50", {"marker": "_"}),
    ]
    for key, label, style in series:
        values = np.array([row[key] for row in rows], float)
        # A worker that always reports 1 microsecond would squash the rest of the plot.
        if (values > np.array([row["p50_ms"] for row in rows], float) / 100).any():
            axes.plot(values, linestyle="none", markersize=4, label=label, **style)
    ticks = {at: row for at, row in enumerate(rows) if row["rows"] == 1 or row["kind"] == "prefill"}
    axes.set_xticks(list(ticks), [row["requests"] if row["kind"] == "decode" else "prefill" for row in ticks.values()])
    axes.set_xlabel("requests, each with more rows from left to right")
    axes.grid(axis="x", alpha=0.25)
    time_axis(axes, deadline_ms)
