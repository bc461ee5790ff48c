"""Plots of round-trip times, and the helpers that the sections on DSPK traffic share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from servecheck.conformance.dspk.live.timings import Timeline, Timings
from servecheck.conformance.results import Plot, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RED, GREY = "#d6455d", "#8a8f98"
_PLOTTED_INTERVALS = 60


def table_of(name: str, rows: Sequence[dict[str, Any]]) -> Table:
    return Table(name, tuple(rows[0]), [tuple(row.values()) for row in rows])


def time_axis(axes: "Axes", deadline_ms: float | None) -> None:
    """Make the y axis a logarithmic scale of milliseconds, with a line at the deadline."""
    from matplotlib.ticker import LogLocator

    if deadline_ms:
        axes.axhline(deadline_ms, color=RED, linestyle="--", linewidth=1, label="deadline")
    axes.set(yscale="log", ylabel="ms")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 2000 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}" if high < 4 * low else "")
    legend_above(axes)


def legend_above(axes: "Axes") -> None:
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, fontsize="small", columnspacing=1)


def over_time(timeline: Timeline) -> list[dict[str, Any]]:
    return [
        {"from_second": second, "rounds": timings.rounds, **timings.figures(), "failed": timings.failed}
        for second, timings in timeline.in_order(_PLOTTED_INTERVALS)
    ]


def time_plots(timings: Timings, timeline: Timeline, deadline_ms: float | None = None) -> list[Plot]:
    def draw_over_time(axes: "Axes") -> None:
        intervals = over_time(timeline)
        for name in ("p50", "p99", "worst"):
            values = np.array([each[f"{name}_ms"] for each in intervals], float)
            style: dict[str, Any] = {"linestyle": "none", "color": GREY} if name == "worst" else {}
            axes.plot([each["from_second"] for each in intervals], values, marker=".", label=name, **style)
        if failed := [each["from_second"] for each in intervals if each["failed"]]:
            near_bottom = [0.03] * len(failed)
            axes.plot(failed, near_bottom, "x", color=RED, transform=axes.get_xaxis_transform(), label="failed")
        axes.set_xlabel("seconds")
        time_axis(axes, deadline_ms)

    def draw_spread(axes: "Axes") -> None:
        percents = range(1, 101)
        axes.plot(percents, np.array([timings.percentile(each) for each in percents], float), label="round trip")
        axes.set_xlabel("percentile")
        time_axis(axes, deadline_ms)

    plots = [Plot("Round trips over time", draw_over_time)] if timeline.intervals else []
    plots.append(Plot("Round trips by percentile", draw_spread))
    return plots if timings.counts else []
