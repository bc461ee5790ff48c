"""The options of `servecheck cache plan`."""

import math
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.cache import replay, traces
from servecheck.commands.common import file_option, option
from servecheck.commands.list_options import Scheduler, each_of, list_option
from servecheck.reference.cache.options import parse_policy
from servecheck.reference.cache.units import parse_budgets, parse_bytes
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reports.plots import check_plottable
from servecheck.terminal import progress, warn

Words = list[str] | None


def plan(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="A Q4RT file, or any capture that import reads.")],
    budgets: Annotated[
        Words,
        list_option("--budgets", about="Cache sizes: 750MiB,3GiB or 1GiB-8GiB:512MiB. Default: up to all experts."),
    ] = None,
    expert_bytes: Annotated[
        Words,
        list_option("--expert-bytes", about="The size of one expert, or one size per layer. Default: the file's."),
    ] = None,
    policies: Annotated[Words, list_option("--policies", about="Any of lru, lfu and belady. Default: all.")] = None,
    prefill: Annotated[
        int | None, typer.Option(min=0, metavar="TOKENS", help="The prompt's length. Default: the file's, or 0.")
    ] = None,
    bandwidth: Annotated[str | None, option("RATE", "How fast experts are read, such as 1.4GiB/s.")] = None,
    compute_ms: Annotated[float | None, option("MS", "The time to compute one token, apart from reading.")] = None,
    top_k: replay.TopK = None,
    layers: traces.Layers = None,
    field: traces.Field = "layers",
    threads: replay.Threads = None,
    scheduler: Scheduler = None,
    json_path: Annotated[Path | None, file_option("--json", "Write the results and the trace's shape.")] = None,
    csv_path: Annotated[Path | None, file_option("--csv", "Write a row for each budget, pool and policy.")] = None,
    plot: Annotated[Path | None, file_option("--plot", "Draw the curves, as PNG, SVG or PDF.")] = None,
) -> None:
    """Find out how much cache you need. Simulates each budget as one shared pool, and as one cache per layer.

    The values of a LIST are separated by commas.
    """
    from servecheck.reference.cache import planner, pools  # These import numpy, which `cache replay` does not need.
    from servecheck.reference.cache.importing import Source
    from servecheck.reports.sections import cache_plan

    chosen = each_of(policies or ["all"], lambda w: pools.POOL_POLICIES if w.lower() == "all" else [parse_policy(w)])
    asked = parse_budgets(_split_sizes(budgets)) if budgets else None
    if compute_ms is not None and bandwidth is None:
        raise UsageError("--compute-ms needs --bandwidth")
    if compute_ms and not 1e-6 <= compute_ms < math.inf:
        raise UsageError(f"--compute-ms must be 0 or a time of at least a nanosecond, not {compute_ms}")
    device = None if bandwidth is None else pools.Device(_bytes_per_second(bandwidth), compute_ms or 0.0)
    if plot:
        check_plottable(plot)
    check_outputs({Format.JSON: json_path, Format.CSV: csv_path, Format.PLOT: plot}, [path])

    source = Source(path, top_k, layers, field=field)
    picks = source.read()
    for note in picks.notes:
        warn(note)
    if prefill is not None:
        picks = picks.with_prompt(prefill)
    if expert_bytes:
        picks = picks.with_sizes([parse_bytes(word, "--expert-bytes") for word in _split_sizes(expert_bytes)])
    settings = [pools.Setting(*each) for each in product(asked or planner.default_budgets(picks), pools.Pool, chosen)]
    with progress("planning", len(settings)) as advance:
        if scheduler is None:
            results = planner.plan(picks, settings, threads=threads, advance=advance)
        else:
            results = planner.plan_on_cluster(source, picks, settings, scheduler, advance)
    cache_plan.show(picks, results, device, json_path, csv_path, plot)


def _split_sizes(lists: Iterable[str]) -> list[str]:
    """Split at commas and at spaces before a digit, so that `1 GiB 2 GiB` gives two sizes."""
    return re.split(r"\s*,\s*|(?<![-:\s])\s+(?=[0-9.])", ",".join(lists).strip(", "))


def _bytes_per_second(bandwidth: str) -> int:
    if not (rate := parse_bytes(re.sub(r"(?i)\s*/\s*s\s*$", "", bandwidth), "--bandwidth")):
        raise UsageError("--bandwidth must be at least one byte per second")
    return rate
