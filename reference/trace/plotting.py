"""A report as a picture."""

from collections import Counter
from pathlib import Path

from servecheck.reference.plots import save_figure
from servecheck.reference.trace.reporting import TraceReport

_BINS = 40


def plot(report: TraceReport, path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    summary = report.summary
    figure = Figure(figsize=(10, 6.5), dpi=90, layout="constrained")
    figure.suptitle(f"{summary['requests']:,} requests at threshold {summary['sampling_u_max']:g}")
    (rate, lengths), (hits, sessions) = figure.subplots(2, 2)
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
    save_figure(figure, path)
