"""The figures, tables and plots of a parity report."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from servecheck.conformance.dspk.deployment.compared_drafts import SHORT_WINDOW
from servecheck.conformance.dspk.deployment.differences import (
    SCORES,
    Differences,
    Floats,
    first_mismatch,
    largest_per_draft,
)
from servecheck.conformance.dspk.deployment.evidence import Evidence
from servecheck.conformance.dspk.drafts.distance import DraftField, mask_of
from servecheck.conformance.results import Plot, Report
from servecheck.reference.percentiles import percentile
from servecheck.reference.text import counted
from servecheck.reports.sections.round_trips import GREY, RED, legend_above, table_of
from servecheck.reports.tables import print_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED_MISMATCHES = 100
_PLOTTED_DRAFTS = 700
Row = dict[str, Any]


def add_agreement(report: Report, evidence: Evidence, skipped: int) -> None:
    """Add the section to the report, and print its two summary tables."""
    differences = evidence.differences
    mismatches = list(_mismatches(differences))
    positions = [_position(differences, at, mismatches) for at in range(differences.depth)]
    drafts, near_ties = len(differences.compared), sum(row["near_tie"] == "yes" for row in mismatches)
    summary = f"{drafts - len(mismatches)} of {counted(drafts, 'draft')} have the same tokens."
    if mismatches:
        sampled = " or at a token sampled from matching q" if any(row["drawn"] == "yes" for row in mismatches) else ""
        summary += f" Of the other {len(mismatches)}, {near_ties} first differ at a near-tie{sampled}"
        unknown = sum(row["near_tie"] is None for row in mismatches)
        summary += f", and {unknown} have no margins to tell by." if unknown else "."
    if skipped:
        summary += f" {skipped} more could not be compared."
    report.figures["agreement"] = {
        "summary": summary,
        "drafts": drafts,
        "skipped": skipped,
        "mismatches": len(mismatches),
        "near_ties": near_ties,
        "log10_odds": round(evidence.log10_odds, 1),
        "differing": evidence.values,
        "where": evidence.where,
    }
    report.figures["positions"] = positions
    measured = [value for value in SCORES if differences.times_noise(value) is not None]
    report.figures |= {value: _sizes(differences, value) for value in measured}
    report.tables += [table_of("draft_positions", positions), table_of("parts_of_the_traffic", _parts(differences))]
    for table in report.tables:
        print_columns(table)
    if mismatches:
        clear_first = sorted(mismatches, key=lambda row: row["near_tie"] == "yes")
        report.tables.append(table_of("first_mismatches", clear_first[:_LISTED_MISMATCHES]))
    report.plots.append(Plot("Where the first mismatch falls", partial(_draw_mismatches, positions)))
    if measured:
        clearest = max(measured, key=lambda value: differences.times_noise(value) or 0)
        for title, by_rows in ("position", False), ("window size", True):
            report.plots.append(
                Plot(f"Differences in {clearest} by {title}", partial(_draw_drafts, differences, clearest, by_rows))
            )
    for value in measured:
        report.plots.append(
            Plot(f"Differences in {value}, next to the noise", partial(_draw_sizes, differences, value))
        )


def _known(values: Floats) -> Floats:
    known: Floats = values[~np.isnan(values)]
    return known


def _mean(values: Floats) -> float | None:
    return float(known.mean()) if (known := _known(values)).size else None


def _noise(differences: Differences, value: DraftField) -> float:
    return float(np.median(differences.noise[value][~np.isnan(largest_per_draft(differences.gaps[value].between))]))


def _mismatches(differences: Differences) -> Iterator[Row]:
    for number, (origin, trusted, draft, *_) in enumerate(differences.compared):
        if (at := first_mismatch(draft, trusted)) is not None:
            yield {
                "where": origin.where,
                "anchor_pos": draft.entry.anchor_pos,
                "window_rows": len(draft.window),
                "draft_position": at,
                "trusted_token": trusted.tokens[at],
                "worker_token": draft.tokens[at],
                "trusted_margin": trusted.margin[at] if trusted.margin else None,
                "worker_margin": draft.margin[at] if draft.margin else None,
                "drawn": "yes" if mask_of(draft) else "no",
                "near_tie": {True: "yes", False: "no", None: None}[differences.is_near_tie(number, at)],
            }


def _position(differences: Differences, at: int, mismatches: list[Row]) -> Row:
    """The row for one position in the draft. It counts only the drafts whose earlier tokens all agree."""
    reached = sum(
        len(each.draft.tokens) > at and each.draft.tokens[:at] == each.trusted.tokens[:at]
        for each in differences.compared
    )
    here = [row["near_tie"] for row in mismatches if row["draft_position"] == at]
    return {
        "position": at,
        "compared": reached,
        "agreement": 1 - len(here) / reached if reached else None,
        "first_mismatches": len(here),
        "near_ties": here.count("yes") if not here or any(here) else None,
        **{
            f"mean_{value}_gap": _mean(differences.gaps[value].between[:, at])
            for value in (DraftField.CONFIDENCE, DraftField.Q)
        },
    }


def _sizes(differences: Differences, value: DraftField) -> Row:
    between, ratio = _known(differences.gaps[value].between), differences.times_noise(value)
    mean, p99, worst = float(between.mean()), percentile(between.tolist(), 99), float(between.max())
    sizes = f"by {mean:.2g} on average, {p99:.2g} at p99 and {worst:.2g} at worst, or {ratio:.1f} times the noise"
    return {
        "summary": f"In {value} they differ {sizes if worst else 'not at all'}.",
        "mean": mean,
        "p99": p99,
        "worst": worst,
        "noise": _noise(differences, value),
        "times_noise": ratio,
    }


def _parts(differences: Differences) -> list[Row]:
    rows, position = _rows_and_positions(differences)
    agree = np.array([each.draft.tokens == each.trusted.tokens for each in differences.compared])
    window, last = differences.window, int(position.max())
    parts = {
        f"{name} {low} to {high - 1}" if high > low + 1 else f"{name} {low}": (low <= values) & (values < high)
        for name, values, edges in (
            ("window rows", rows, {0, 2, SHORT_WINDOW + 1, window // 2 + 1, window, window + 1}),
            ("positions", position, {0, last + 1, *(1 << power for power in range(8, last.bit_length(), 3))}),
        )
        for low, high in pairwise(sorted(edges))
    }
    return [
        {
            "part": name,
            "drafts": int(region.sum()),
            "same_tokens": float(agree[region].mean()),
            **{f"{value}_times_noise": differences.times_noise(value, region) for value in SCORES},
        }
        for name, region in parts.items()
        if region.any()
    ]


def _rows_and_positions(differences: Differences) -> Floats:
    return np.array([(len(each.draft.window), each.draft.entry.anchor_pos) for each in differences.compared]).T


def _draw_mismatches(positions: list[Row], axes: "Axes") -> None:
    places = [row["position"] for row in positions]
    near_ties, mismatches = (
        np.array([row[key] or 0 for row in positions]) for key in ("near_ties", "first_mismatches")
    )
    axes.bar(places, near_ties, label="near-tie")
    bars = axes.bar(places, mismatches - near_ties, bottom=near_ties, color=RED, label="other")
    labels = ["" if row["agreement"] is None else f"{row['agreement']:.1%} agree" for row in positions]
    axes.bar_label(bars, labels if len(labels) <= 6 else [""] * len(labels), fontsize="x-small", padding=2)
    axes.set(xlabel="draft position", ylabel="drafts", xticks=places, ylim=(0, 1.15 * max(mismatches.max(), 4)))
    legend_above(axes)


def _size_axis(differences: Differences, value: DraftField, axes: "Axes") -> None:
    """Make the y axis logarithmic, with a linear part at the bottom so that it can show 0."""
    axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(_noise(differences, value) / 2)), linscale=0.4)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)
    axes.set_ylabel("largest difference in a draft")
    legend_above(axes)


def _draw_drafts(differences: Differences, value: DraftField, by_rows: bool, axes: "Axes") -> None:
    some = slice(None, None, len(differences.compared) // _PLOTTED_DRAFTS + 1)
    along = np.maximum(_rows_and_positions(differences)[0 if by_rows else 1], 1)[some]
    between, own, _ = (largest_per_draft(each)[some] for each in differences.gaps[value])
    axes.plot(along, own, ".", color=GREY, alpha=0.5, markersize=3, label="the worker's noise")
    axes.plot(along, between, ".", alpha=0.7, markersize=3, label="between the two")
    axes.set(xscale="log", xlabel="rows in the window" if by_rows else "anchor position")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    _size_axis(differences, value, axes)


def _draw_sizes(differences: Differences, value: DraftField, axes: "Axes") -> None:
    percents = range(101)
    labels = "between the two", "the worker's noise", "trusted noise"
    curves = 3 if differences.compared[0].trusted_perturbed else 2
    for label, gaps in zip(labels[:curves], differences.gaps[value], strict=False):
        if known := _known(largest_per_draft(gaps)).tolist():
            axes.plot(percents, np.array([percentile(known, each) for each in percents]), label=label)
    axes.set_xlabel("percentile")
    _size_axis(differences, value, axes)
