"""The figures, tables and plots that `tap` and `audit` give of the traffic."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from servecheck.commands.figures import table_of, time_plots
from servecheck.conformance.dspk.live.statistics import Statistics
from servecheck.conformance.results import Plot, Report
from servecheck.reference.text import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def add_statistics(report: Report, traffic: Statistics) -> None:
    if not traffic.rounds:
        return
    if timed := traffic.round_trips.rounds:
        own = f" By its own account the worker took {traffic.worker_times}." * bool(traffic.worker_times.counts)
        summary = f"{counted(timed, 'round trip')} took {traffic.round_trips}.{own}"
        worker = {f"worker_{name}": ms for name, ms in traffic.worker_times.figures().items()}
        report.figures["round_trips"] = {"summary": summary, "rounds": timed, **traffic.round_trips.figures(), **worker}
        shapes = [
            {"kind": kind, "requests": requests, "rounds": timings.rounds, **timings.figures()}
            for (requests, kind), timings in sorted(traffic.by_shape.items())
        ]
        report.tables.append(table_of("round_trips", shapes))
        report.plots += time_plots(traffic.round_trips, traffic.timeline)
    if checked := traffic.accepted.total():
        tokens = sum(accepted * count for accepted, count in traffic.accepted.items())
        report.figures["accepted"] = {
            "summary": f"The engine accepted {tokens / checked:.2f} draft tokens a round for each request, "
            f"{tokens / traffic.offered:.1%} of those that it checked, in {counted(checked, 'draft')}.",
            "drafts": checked,
            "per_round": tokens / checked,
            "share": tokens / traffic.offered,
        }
        report.plots.append(Plot("Accepted tokens of a draft", partial(_draw_accepted, traffic.accepted)))
    shares = {
        "failed_rounds": (traffic.failed_rounds, traffic.rounds, "rounds failed"),
        "resyncs": (traffic.resyncs, traffic.entries, "entries were resyncs"),
        "partial_windows": (traffic.partial_windows, traffic.drafts, "drafts had a partial window"),
    }
    said = [f"{part} of {whole} {what} ({part / whole:.1%})" for part, whole, what in shares.values() if whole]
    report.figures["traffic"] = {
        "summary": f"{', '.join(said)}."
        + " The capture has no times." * (not timed and traffic.failed_rounds < traffic.rounds),
        "rounds": traffic.rounds,
        "entries": traffic.entries,
        "drafts": traffic.drafts,
        **{name: part for name, (part, _, _) in shares.items()},
        **{f"{name}_share": part / whole if whole else None for name, (part, whole, _) in shares.items()},
    }


def _draw_accepted(accepted: Counter[int], axes: "Axes") -> None:
    tokens = range(max(accepted) + 1)
    axes.bar(tokens, [100 * accepted[each] / accepted.total() for each in tokens])
    axes.set(xlabel="tokens accepted", ylabel="% of drafts", xticks=tokens[:: len(tokens) // 12 + 1])
