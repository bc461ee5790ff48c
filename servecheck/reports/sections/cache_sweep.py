"""A sweep's miss curves: a panel for each keep map and λ."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from servecheck.reference.cache.sweep import Point
from servecheck.reference.text import printable
from servecheck.reports.plots import plot_file
from servecheck.spec.cache.constants import Policy

COLUMNS = 3
# Okabe and Ito's palette, which colour-blind readers can tell apart. Dashes show curves that coincide.
STYLES = {
    Policy.LRU: ("#0072B2", "-"),
    Policy.LFU: ("#E69F00", "-"),
    Policy.EMA: ("#009E73", "-"),
    Policy.NEAR_PICK: ("#D55E00", "-."),
    Policy.INV_ROUTER: ("#CC79A7", ":"),
    Policy.BELADY: ("#777777", "-"),
}


def plot(points: Sequence[Point], title: str, path: Path) -> None:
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
                label = "belady (no bound)" if policy is Policy.BELADY else policy.label
                axes.plot(list(curve), list(curve.values()), color=colour, linestyle=dashes, marker=marker, label=label)
            label = "belady: per-layer bound at λ = 0"
            axes.plot(list(bound), list(bound.values()), color="black", linestyle="--", marker=marker, label=label)
            heading = f"λ = {bonus:g}" + " (open-loop)" * (bonus > 0) + f", keep map {printable(keep, 40)}"
            axes.set_title(heading, fontsize="medium")
            axes.set_xlabel("cached experts a layer")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        for axes in grid[:, 0]:
            axes.set_ylabel("misses per token, over all layers")
            axes.set_ylim(bottom=0)
        figure.suptitle(printable(title, 80))
