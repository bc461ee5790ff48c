"""The figures, tables and plots of a parity report."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from servecheck.commands.figures import GREY, RED, legend_above, table_of
from servecheck.conformance.dspk.deployment.parity import Parity
from servecheck.conformance.dspk.deployment.regions import Region
from servecheck.conformance.dspk.deployment.rounding import SCORES, Differences, Floats, first_mismatch, widest
from servecheck.conformance.dspk.deployment.trials import SHORT
from servecheck.conformance.dspk.drafts.distance import Value, mask_of
from servecheck.conformance.results import Plot, Report
from servecheck.reference.text import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED_MISMATCHES = 100
_PLOTTED_DRAFTS = 700
Row = dict[str, Any]


def add_agreement(report: Report, parity: Parity, skipped: int) -> None:
    differences = parity.differences
    mismatches = list(_mismatches(differences))
    positions = [_position(differences, at, mismatches) for at in range(differences.depth)]
    drafts, near_ties = len(differences.trials), sum(row["near_tie"] == "yes" for row in mismatches)
    summary = f"{drafts - len(mismatches)} of {counted(drafts, 'draft')} have the same tokens."
    if mismatches:
        summary += f" Of the other {len(mismatches)}, {near_ties} part at a near-tie"
        summary += " or by a draw from q that agree" * any(row["drawn"] == "yes" for row in mismatches)
        unknown = sum(row["near_tie"] is None for row in mismatches)
        summary += f", and {unknown} have no margins to tell by." if unknown else "."
    summary += f" {skipped} more could not be compared." * bool(skipped)
    report.figures["agreement"] = {
        "summary": summary,
        "drafts": drafts,
        "skipped": skipped,
        "mismatches": len(mismatches),
        "near_ties": near_ties,
        "log10_odds": round(parity.log10_odds, 1),
        "differing": parity.values,
        "where": parity.where,
    }
    report.figures["positions"] = positions
    measured = [value for value in SCORES if differences.ratio(value) is not None]
    report.figures |= {value: _sizes(differences, value) for value in measured}
    report.tables += [table_of("draft_positions", positions), table_of("parts_of_the_traffic", _parts(differences))]
    if mismatches:
        clear_first = sorted(mismatches, key=lambda row: row["near_tie"] == "yes")
        report.tables.append(table_of("first_mismatches", clear_first[:_LISTED_MISMATCHES]))
    report.plots.append(Plot("Where the first mismatch falls", partial(_draw_mismatches, positions)))
    if measured:
        clearest = max(measured, key=lambda value: differences.ratio(value) or 0)
        for title, by_rows in ("position", False), ("window size", True):
            report.plots.append(
                Plot(f"Differences in {clearest} by {title}", partial(_draw_drafts, differences, clearest, by_rows))
            )
    for value in measured:
        report.plots.append(Plot(f"Differences in {value}, beside rounding", partial(_draw_sizes, differences, value)))


def _known(values: Floats) -> Floats:
    known: Floats = values[~np.isnan(values)]
    return known


def _mean(values: Floats) -> float | None:
    return float(known.mean()) if (known := _known(values)).size else None


def _noise(differences: Differences, value: Value) -> float:
    return float(np.median(differences.noise[value][~np.isnan(widest(differences.gaps[value].between))]))


def _mismatches(differences: Differences) -> Iterator[Row]:
    for number, (place, trusted, draft, *_) in enumerate(differences.trials):
        if (at := first_mismatch(draft, trusted)) is not None:
            yield {
                "where": place.where,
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
    """Of the drafts that agree up to this position."""
    reached = sum(
        len(trial.draft.tokens) > at and trial.draft.tokens[:at] == trial.trusted.tokens[:at]
        for trial in differences.trials
    )
    here = [row["near_tie"] for row in mismatches if row["draft_position"] == at]
    return {
        "position": at,
        "compared": reached,
        "agreement": 1 - len(here) / reached if reached else None,
        "first_mismatches": len(here),
        "near_ties": here.count("yes") if not here or any(here) else None,
        **{f"mean_{value}_gap": _mean(differences.gaps[value].between[:, at]) for value in (Value.CONFIDENCE, Value.Q)},
    }


def _sizes(differences: Differences, value: Value) -> Row:
    between, ratio = _known(differences.gaps[value].between), differences.ratio(value)
    mean, p99, worst = float(between.mean()), float(np.quantile(between, 0.99)), float(between.max())
    sizes = f"by {mean:.2g} in the mean, {p99:.2g} at p99 and {worst:.2g} at worst: {ratio:.1f} times the noise"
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
    agree = np.array([trial.draft.tokens == trial.trusted.tokens for trial in differences.trials])
    window, last = differences.window, int(position.max())
    parts: list[tuple[str, Region]] = []
    for name, values, edges in (
        ("window rows", rows, {0, 2, SHORT + 1, window // 2 + 1, window, window + 1}),
        ("positions", position, {0, last + 1, *(1 << power for power in range(8, last.bit_length(), 3))}),
    ):
        for low, high in pairwise(sorted(edges)):
            parts.append((f"{name} {low}" + f" to {high - 1}" * (high > low + 1), (low <= values) & (values < high)))
    return [
        {
            "part": name,
            "drafts": int(region.sum()),
            "same_tokens": float(agree[region].mean()),
            **{f"{value}_times_noise": differences.ratio(value, region) for value in SCORES},
        }
        for name, region in parts
        if region.any()
    ]


def _rows_and_positions(differences: Differences) -> Floats:
    return np.array([(len(trial.draft.window), trial.draft.entry.anchor_pos) for trial in differences.trials]).T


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


def _size_axis(differences: Differences, value: Value, axes: "Axes") -> None:
    """Logarithmic, with room for 0."""
    axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(_noise(differences, value) / 2)), linscale=0.4)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)
    axes.set_ylabel("largest difference in a draft")
    legend_above(axes)


def _draw_drafts(differences: Differences, value: Value, by_rows: bool, axes: "Axes") -> None:
    some = slice(None, None, len(differences.trials) // _PLOTTED_DRAFTS + 1)
    along = np.maximum(_rows_and_positions(differences)[0 if by_rows else 1], 1)[some]
    between, own, _ = (widest(each)[some] for each in differences.gaps[value])
    axes.plot(along, own, ".", color=GREY, alpha=0.5, markersize=3, label="the worker's own rounding")
    axes.plot(along, between, ".", alpha=0.7, markersize=3, label="between the two")
    axes.set(xscale="log", xlabel="rows in the window" if by_rows else "anchor position")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    _size_axis(differences, value, axes)


def _draw_sizes(differences: Differences, value: Value, axes: "Axes") -> None:
    percents = np.arange(101)
    labels = "between the two", "the worker's rounding", "the trusted one's"
    for label, gaps in zip(
        labels[: 2 + bool(differences.trials[0].trusted_twin)], differences.gaps[value], strict=False
    ):
        if (known := _known(widest(gaps))).size:
            axes.plot(percents, np.percentile(known, percents), label=label)
    axes.set_xlabel("percentile")
    _size_axis(differences, value, axes)
