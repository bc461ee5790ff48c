"""A report as a picture."""

from collections import Counter
from pathlib import Path
from typing import Any

from servecheck.reference.trace.analysis.capacity import Curve
from servecheck.reference.trace.analysis.summary import TraceReport
from servecheck.reports.plots import plot_file

_BINS = 40


def plot(report: TraceReport, path: Path) -> None:
    import numpy as np
    from matplotlib.ticker import MaxNLocator

    summary = report.summary
    with plot_file(path, 10, 9.75 if report.curve else 6.5) as figure:
        figure.suptitle(f"{summary['requests']:,} requests at threshold {summary['sampling_u_max']:g}")
        panels = figure.subplot_mosaic("cc;rl;hs" if report.curve else "rl;hs")
        rate, lengths, hits, sessions = (panels[name] for name in "rlhs")
        if report.curve:
            _plot_curve(panels["c"], report.curve, summary)
        if report.arrivals:
            seconds, inputs, outputs, _, hit_tokens = np.array(report.arrivals, float).T
            counts, edges = np.histogram(seconds - seconds[0], _BINS)
            rate.stairs(counts / np.diff(edges), edges + seconds[0], fill=True)
            shares = np.arange(1, len(seconds) + 1) * 100 / len(seconds)
            for label, values in (("input", inputs), ("output", outputs)):
                lengths.step(np.sort(np.maximum(values, 1)), shares, where="post", label=label)
            lengths.set_xscale("log")
            lengths.legend()
            hits.plot(seconds, 100 * hit_tokens.cumsum() / np.maximum(inputs.cumsum(), 1))
            sizes = Counter(Counter(each.session_id for each in report.arrivals).values())
            sessions.bar(list(sizes), list(sizes.values()))
            sessions.set_xlim(0, max(max(sizes), 4) + 1)
            sessions.xaxis.set_major_locator(MaxNLocator(integer=True))
        rate.set(title="Request rate", xlabel="arrival (s)", ylabel="requests/s")
        lengths.set(title="Lengths", xlabel="tokens", ylabel="requests up to this length (%)")
        hits.set(title="Prefix hit rate so far, with no eviction", xlabel="arrival (s)", ylabel="prompt tokens (%)")
        hits.set_ylim(0, 100)
        sessions.set(title="Sessions", xlabel="requests in a session", ylabel="sessions")


def _plot_curve(axes: Any, curve: Curve, summary: dict[str, Any]) -> None:
    import numpy as np
    from matplotlib.ticker import EngFormatter

    percent = 100 / max(summary["prompt_tokens"], 1)
    marked = [row["capacity_tokens"] for row in summary["finite_cache"]["rows"] if row["capacity_tokens"]]
    largest = 2 * max([curve.capacity_tokens[-1], curve.block_size, *marked])
    smallest = min([max(curve.block_size, largest // 10_000), *marked])
    sizes = np.geomspace(float(smallest), float(largest), 1000)
    axes.plot(sizes, [percent * curve.hits(int(size)) for size in sizes], label="LRU")
    axes.plot(marked, [percent * curve.hits(size) for size in marked], "o", color="C0", clip_on=False)
    axes.axhline(percent * summary["hit_tokens"], color="grey", linestyle="--", label="no eviction")
    axes.set(title="Prefix hit rate by the cache's size", xlabel="capacity (tokens)", ylabel="prompt tokens (%)")
    axes.set(xscale="log", xlim=(smallest, largest), ylim=(0, max(1, 1.1 * percent * summary["hit_tokens"])))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
