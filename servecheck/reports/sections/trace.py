"""Shows the result of `trace report` as text and as a plot."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from servecheck.reference.text import printable
from servecheck.reference.trace.analysis.capacity import Curve
from servecheck.reference.trace.analysis.summary import TraceReport
from servecheck.reports.plots import plot_file
from servecheck.reports.tables import print_table

_BINS = 40


def print_summary(summary: dict[str, Any]) -> None:
    def spread(name: str) -> str:
        return ", ".join(f"{key} {round(value, 1):.12g}" for key, value in (summary[name] or {}).items()) or "none"

    rate, hit_rate, span = summary["request_rate"], summary["prefix_hit_rate"], summary["arrival_span_seconds"]
    dropped = (f"{count} {reason.replace('_', ' ')}" for reason, count in summary["dropped_requests"].items())
    hits = "{hit_tokens} of {prompt_tokens} prompt tokens; blocks of {block_size}, no eviction".format_map(summary)
    lines = {
        "requests": "{requests} of {source_requests}, at threshold {sampling_u_max:g}".format_map(summary),
        "dropped": printable(", ".join(dropped)),
        "request rate": f"{rate:.4g}/s over {span:g} s" if rate else "none, since all requests arrive at once",
        "input length": spread("input_length"),
        "output length": spread("output_length"),
        "sessions": str(summary["sessions"]),
        "session length": spread("requests_per_session"),
        "prefix hit rate": "none" if hit_rate is None else f"{hit_rate:.2%} ({hits})",
    }
    if waiting := summary.get("waiting_requests"):
        lines["request rate"] += f", if replies took no time ({waiting} of the requests wait for an earlier reply)"
    print("\n".join(f"{label:17}{value}" for label, value in lines.items()))
    if cache := summary.get("finite_cache"):
        rates = [(f"{row['capacity_tokens']:,}", f"{row['hit_rate'] or 0:.2%}") for row in cache["rows"]]
        needs = [(share, f"{tokens:,}") for share, tokens in cache["needed_tokens"].items()]
        for table in [("LRU cache, in tokens", "hit rate"), *rates], [("share of the hits", "tokens needed"), *needs]:
            print()
            print_table(table)


def plot(report: TraceReport, path: Path) -> None:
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
