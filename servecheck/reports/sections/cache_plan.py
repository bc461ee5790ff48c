"""A plan's curves against the budget: hits, bytes read, bytes held and, with a device, speed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import nan
from pathlib import Path

from servecheck.reference.cache.pools import Device, Outcome, Pool
from servecheck.reference.text import printable
from servecheck.reports.plots import plot_file
from servecheck.reports.sections.cache_sweep import STYLES
from servecheck.spec.cache.constants import Policy

MIB = 1 << 20


def plot(outcomes: Sequence[Outcome], token_bytes: int, device: Device | None, title: str, path: Path) -> None:
    curves: dict[tuple[Pool, Policy], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        curves[outcome.setting.pool, outcome.setting.policy].append(outcome)
    panels: list[tuple[str, float, Callable[[Outcome], float | None]]] = [
        ("hits, % of all lookups", 100, lambda each: each.hit_rate),
        ("MiB read for a decoded token", 1 / MIB, lambda each: each.read_bytes_per_token),
        ("MiB that the cache really takes at its peak", 1 / MIB, lambda each: each.peak_bytes),
    ]
    if device:
        panels.append(("tokens a second (an estimate)", 1, lambda each: each.tokens_per_second(device)))

    with plot_file(path, 1 + 4.2 * len(panels), 4.6) as figure:
        for axes, (label, scale, measure) in zip(figure.subplots(1, len(panels)), panels, strict=True):
            for (pool, policy), curve in curves.items():
                axes.plot(
                    [each.setting.budget / MIB for each in curve],
                    [nan if value is None else value * scale for value in map(measure, curve)],
                    color=STYLES[policy][0],
                    linestyle="-" if pool is Pool.SHARED else "--",
                    marker="." if len(curve) < 20 else "",
                    label=f"{pool} {policy.label}",
                )
            axes.axvline(token_bytes / MIB, color="#D55E00", linestyle=":", label="one token's experts (the LRU cliff)")
            axes.set(xlabel="budget, MiB", ylabel=label)
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize="small")
        figure.suptitle(printable(title, 80))
