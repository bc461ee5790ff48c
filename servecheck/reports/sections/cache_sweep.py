"""The outputs of `cache sweep`: the table, the JSON and CSV files, and the plot."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from servecheck.reference.cache.result import RESULT_FORMAT
from servecheck.reference.cache.sweep import SweepPoint
from servecheck.reference.files import write_text
from servecheck.reference.text import printable
from servecheck.reports.plots import plot_file
from servecheck.reports.tables import print_table, write_csv
from servecheck.spec.cache.layouts import Policy
from servecheck.terminal import warn

COLUMNS = 3
# Okabe and Ito's palette, which colour-blind readers can tell apart. Dashes keep curves visible where they overlap.
STYLES = {
    Policy.LRU: ("#0072B2", "-"),
    Policy.LFU: ("#E69F00", "-"),
    Policy.EMA: ("#009E73", "-"),
    Policy.NEAR_PICK: ("#D55E00", "-."),
    Policy.INV_ROUTER: ("#CC79A7", ":"),
    Policy.BELADY: ("#777777", "-"),
}


def show(points: Sequence[SweepPoint], notes: Sequence[str], json_path: Path | None, csv_path: Path | None) -> None:
    """Write the files, or print a table if there are none. `notes` are earlier warnings, which the JSON repeats."""
    warnings = list(dict.fromkeys(warning for point in points for warning in point.result.warnings))
    rows = [{"keep": point.keep, **point.result.summary()} for point in points]
    if csv_path:
        write_csv(csv_path, [row | {"keep": _spreadsheet_name(row["keep"])} for row in rows])
    if json_path:
        document = {"format": RESULT_FORMAT, "results": rows, "warnings": [*notes, *warnings]}
        write_text(json_path, json.dumps(document, indent=1) + "\n")
    if not (csv_path or json_path):
        misses: dict[tuple[str, float, int], list[str]] = defaultdict(list)
        for row in rows:
            misses[row["keep"], row["lambda"], row["capacity"]].append(f"{row['misses_per_token']:.3f}")
        headings = ["keep", "lambda", "capacity", *dict.fromkeys(row["policy"] for row in rows)]
        print("Misses per token, over all layers")
        print_table([headings, *([keep, f"{bonus:g}", size, *cells] for (keep, bonus, size), cells in misses.items())])
    for warning in warnings:
        warn(warning)


def _spreadsheet_name(path: str) -> str:
    """Put `./` before a file name that a spreadsheet would run as a formula. It still names the same file."""
    return printable(f"./{path}" if path.lstrip().startswith(tuple("=+-@")) else path)


def plot(points: Sequence[SweepPoint], title: str, path: Path) -> None:
    """Draw misses against capacity, with one panel for each keep map and λ, and Belady's lower bound in each."""
    from matplotlib.ticker import MaxNLocator

    bounds: dict[str, dict[int, float]] = defaultdict(dict)
    panels: dict[tuple[str, float], dict[Policy, dict[int, float]]] = {}
    for point in points:
        result, options = point.result, point.result.options
        if result.is_bound:
            curve = bounds[point.keep]
        else:
            curve = panels.setdefault((point.keep, options.bonus), {}).setdefault(options.policy, {})
        curve[options.capacity] = result.misses_per_token
    panels = panels or {(keep, 0.0): {} for keep in bounds}

    columns, rows = min(COLUMNS, len(panels)), -(-len(panels) // COLUMNS)
    with plot_file(path, 1.5 + 4.5 * columns, 1 + 3.6 * rows) as figure:
        grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for unused in grid.flat[len(panels) :]:
            unused.remove()
        for axes, ((keep, bonus), curves) in zip(grid.flat, panels.items(), strict=False):
            bound = bounds[keep]
            marker = "o" if len(bound) < 10 else ""
            for policy, curve in curves.items():
                colour, dashes = STYLES[policy]
                label = "belady (not optimal here)" if policy is Policy.BELADY else policy.label
                axes.plot(list(curve), list(curve.values()), color=colour, linestyle=dashes, marker=marker, label=label)
            label = "belady: per-layer bound at λ = 0"
            axes.plot(list(bound), list(bound.values()), color="black", linestyle="--", marker=marker, label=label)
            estimate = " (an estimate)" if bonus > 0 else ""
            axes.set_title(f"λ = {bonus:g}{estimate}, keep map {printable(keep, 40)}", fontsize="medium")
            axes.set_xlabel("cached experts per layer")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        for axes in grid[:, 0]:
            axes.set_ylabel("misses per token, over all layers")
            axes.set_ylim(bottom=0)
        figure.suptitle(printable(title, 80))
