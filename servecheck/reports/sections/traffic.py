"""The figures, tables and plots that `tap` and `audit` add to their report."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from servecheck.conformance.dspk.live.statistics import TrafficStatistics
from servecheck.conformance.results import Plot, Report
from servecheck.reference.text import counted
from servecheck.reports.sections.round_trips import table_of, time_plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def add_statistics(report: Report, traffic: TrafficStatistics) -> None:
    if not traffic.rounds:
        return
    if timed := traffic.round_trips.rounds:
        own = f" The worker itself reported {traffic.worker_times}." if traffic.worker_times.counts else ""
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
            "summary": f"The engine accepted {tokens / checked:.2f} tokens per draft in {counted(checked, 'draft')}, "
            f"which is {tokens / traffic.offered:.1%} of the draft tokens that it checked.",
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
    untimed = " The capture has no times." if not timed and traffic.failed_rounds < traffic.rounds else ""
    report.figures["traffic"] = {
        "summary": f"{', '.join(said)}.{untimed}",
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
