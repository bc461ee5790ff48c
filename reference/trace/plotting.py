"""A report as a picture."""

from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from servecheck.reference.errors import UsageError
from servecheck.reference.files import atomic_path
from servecheck.reference.trace.reporting import TraceReport

_KINDS = (".png", ".svg", ".pdf")
_BINS = 40


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise UsageError(f"{path}: a plot's name must end in {', '.join(_KINDS)}")
    if not find_spec("matplotlib"):
        raise UsageError("a plot needs matplotlib: install servecheck with its plot extra")


def plot(report: TraceReport, path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    summary = report.summary
    figure = Figure(figsize=(10, 6.5), layout="constrained")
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
    with atomic_path(path) as staged:
        figure.savefig(staged, format=path.suffix[1:].lower(), dpi=90)
