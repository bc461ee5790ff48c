"""The outputs of `cache plan`: the table, the JSON and CSV files, and the plot."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import nan
from pathlib import Path
from typing import Any

from servecheck.reference.cache.picks import Picks
from servecheck.reference.cache.pools import PLAN_FORMAT, Device, PlanResult, Pool, plan_warnings
from servecheck.reference.cache.units import format_bytes
from servecheck.reference.files import write_text
from servecheck.reference.text import counted, printable
from servecheck.reports.plots import plot_file
from servecheck.reports.sections.cache_sweep import STYLES
from servecheck.reports.sections.cache_trace import may_be_stdout
from servecheck.reports.tables import print_table, write_csv
from servecheck.spec.cache.layouts import Policy
from servecheck.terminal import warn

MIB = 1 << 20
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "budget": ("budget_bytes", format_bytes),
    "peak": ("peak_bytes", format_bytes),
    "decode peak": ("decode_peak_bytes", format_bytes),
    "pool": ("pool", str),
    "policy": ("policy", str),
    "hits": ("hit_rate", "{:.1%}".format),
    "decode hits": ("decode_hit_rate", "{:.1%}".format),
    "read per token": ("read_bytes_per_token", format_bytes),
    "est. tokens/s": ("tokens_per_second", "{:.2f}".format),
}
"""The table's headings, each with the row's key and the function that formats its value."""


def show(picks: Picks, results: Sequence[PlanResult], device: Device | None, *outputs: Path | None) -> None:
    """Write the `outputs` (JSON, CSV and plot, in that order) that are not None, and print the table and warnings."""
    json_path, csv_path, plot_path = outputs
    rows, warnings = [each.row(device) for each in results], plan_warnings(picks, results)
    if json_path:
        shape = {"tokens": picks.tokens, "prompt_tokens": picks.prompt_tokens, "top_k": picks.top_k}
        sizes = {"layers": list(picks.layers), "expert_bytes": picks.expert_bytes(), "token_bytes": picks.token_bytes()}
        document = {"format": PLAN_FORMAT, **shape, **sizes, "rows": rows, "warnings": [*picks.notes, *warnings]}
        write_text(json_path, json.dumps(document, indent=1) + "\n")
    if csv_path:
        write_csv(csv_path, rows)
    if plot_path:
        _plot(results, picks.token_bytes(), device, Path(picks.name).name, plot_path)
    if not any(may_be_stdout(path) for path in outputs if path):
        print(
            f"{printable(picks.name)}: {counted(picks.tokens, 'token')} ({picks.prompt_tokens} in prompts), "
            f"{counted(len(picks.layers), 'layer')}, {counted(picks.top_k, 'pick')} per token and layer, "
            f"{format_bytes(picks.token_bytes())} of experts per token"
        )
        columns = {name: column for name, column in _COLUMNS.items() if device or column[0] != "tokens_per_second"}
        cells = [[None if row[key] is None else text(row[key]) for key, text in columns.values()] for row in rows]
        print_table([list(columns), *cells])
    for warning in warnings:
        warn(warning)


def _plot(outcomes: Sequence[PlanResult], token_bytes: int, device: Device | None, title: str, path: Path) -> None:
    """Draw hits, bytes read, peak size and (with a device) speed against the budget, one curve per pool and policy."""
    curves: dict[tuple[Pool, Policy], list[PlanResult]] = defaultdict(list)
    for outcome in outcomes:
        curves[outcome.setting.pool, outcome.setting.policy].append(outcome)
    panels: list[tuple[str, float, Callable[[PlanResult], float | None]]] = [
        ("hits, % of all lookups", 100, lambda each: each.hit_rate),
        ("MiB read per decoded token", 1 / MIB, lambda each: each.read_bytes_per_token),
        ("MiB that the cache really takes at its peak", 1 / MIB, lambda each: each.peak_bytes),
    ]
    if device:
        panels.append(("tokens per second (estimated)", 1, lambda each: each.tokens_per_second(device)))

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
