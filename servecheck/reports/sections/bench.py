"""The figures, tables and plots of a bench report."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from servecheck.conformance.dspk.deployment.bench import BatchShape, Bench, ShapeTimings
from servecheck.conformance.dspk.live.timings import Timings
from servecheck.conformance.results import Plot, Report
from servecheck.reference.text import counted
from servecheck.reports.sections.round_trips import GREY, over_time, table_of, time_axis, time_plots
from servecheck.reports.tables import print_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRIFT_PARTS = 5
"""Drift compares the first and the last of up to this many equal parts of the run."""


def add_timings(report: Report, bench: Bench) -> None:
    """Add the section to the report, and print its table of shapes."""
    timings = sum((each.round_trips for each in bench.shapes.values()), Timings())
    warm_up = sum((each.warm_up for each in bench.shapes.values()), Timings())
    if not warm_up.rounds:
        return
    deadline_ms, late = bench.deadline_ms, timings.later_than(bench.deadline_ms)
    report.figures["shapes"] = rows = [_row(shape, each, deadline_ms) for shape, each in bench.shapes.items()]
    report.figures["warm_up"] = {
        "summary": f"The warm-up, which is not judged, had {_in_words(warm_up, bench.warm_up_seconds)}.",
        "rounds": warm_up.rounds,
        "failed": warm_up.failed,
        **warm_up.figures(),
    }
    report.figures["round_trips"] = {
        "summary": f"The timed run had {_in_words(timings, bench.seconds)}. "
        f"{late} missed the deadline of {deadline_ms:g} ms, and {timings.failed} got no usable reply.",
        "rounds": timings.rounds,
        "seconds": round(bench.seconds, 3),
        **timings.figures(),
        "deadline_ms": deadline_ms,
        "late": late,
        "failed": timings.failed,
    }
    report.tables.append(table := table_of("shapes", rows))
    print_columns(table, *(name for name in table.columns if name != "worker_p99_ms"))
    if len(parts := [each for _, each in bench.timeline.in_order(_DRIFT_PARTS) if each.counts]) > 2:
        first, last = parts[0].percentile(50), parts[-1].percentile(50)
        summary = f"The p50 went from {first:g} ms in the first part of the run to {last:g} ms in the last."
        report.figures["drift"] = {"summary": summary, "first_p50_ms": first, "last_p50_ms": last}
    if bench.decay:
        report.figures["decay"] = bench.decay.figure()
    if bench.timeline.intervals:
        report.tables.append(table_of("over_time", over_time(bench.timeline)))
    if timings.counts and len(rows) > 1:
        report.plots.append(Plot("Round trips by batch shape", partial(_draw_shapes, rows, deadline_ms)))
    report.plots += time_plots(timings, bench.timeline, deadline_ms)


def _row(shape: BatchShape, measured: ShapeTimings, deadline_ms: float) -> dict[str, Any]:
    return {
        "kind": shape.kind,
        "requests": shape.requests,
        "rows": shape.rows_each,
        "prefills": shape.prefills,
        "rounds": measured.round_trips.rounds,
        **measured.round_trips.figures(),
        "deadline_ms": deadline_ms,
        "late": measured.round_trips.later_than(deadline_ms),
        "failed": measured.round_trips.failed,
        "worker_p50_ms": measured.reported.percentile(50),
        "worker_p99_ms": measured.reported.percentile(99),
        "warm_up_ms": measured.warm_up.percentile(100),
    }


def _in_words(timings: Timings, seconds: float) -> str:
    return f"{counted(timings.rounds, 'round')} in {seconds:.1f} s" + (f": {timings}" if timings.counts else "")


def _draw_shapes(rows: list[dict[str, Any]], deadline_ms: float, axes: "Axes") -> None:
    series = {"p50": "o", "p99": "^", "worst": ".", "worker_p50": "_"}
    for name, marker in series.items():
        values = np.array([row[f"{name}_ms"] for row in rows], float)
        # Leave out a series far below the round trips, such as a constant worker_us of 1, which would squash the plot.
        if (values > np.array([row["p50_ms"] for row in rows], float) / 100).any():
            axes.plot(
                values, marker, markersize=4, label=name.replace("_", " "), color=GREY if name == "worst" else None
            )
    labels = [str(row["requests"] if row["kind"] == "decode" else row["kind"]) for row in rows]
    ticks = {labels.index(label): label for label in labels}
    axes.set_xticks(list(ticks), list(ticks.values()), rotation=45, horizontalalignment="right", rotation_mode="anchor")
    axes.set_xlabel("decodes by number of requests, then prefills; rows grow within each")
    axes.grid(axis="x", alpha=0.25)
    time_axis(axes, deadline_ms)
