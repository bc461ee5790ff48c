"""The options of `servecheck cache sweep`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from servecheck.commands.cache import replay
from servecheck.commands.cache.replay import NO_KEEP_MAP, open_keep_map, open_trace
from servecheck.commands.common import file_option, option
from servecheck.commands.list_options import Scheduler, each_of, list_option
from servecheck.reference.cache import Options, Policy, Trace
from servecheck.reference.cache import sweep as sweeping
from servecheck.reference.cache.options import parse_decimal, parse_policy
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import printable
from servecheck.reports.plots import check_plottable
from servecheck.reports.sections import cache_sweep
from servecheck.spec.cache.layouts import DEFAULT_DECAY, DEFAULT_WARMUP, DEFAULT_WINDOW
from servecheck.terminal import progress, warn

MAX_POINTS = 1_000_000
Words = list[str] | None


def sweep(
    path: replay.TracePath,
    policies: Annotated[Words, list_option("--policies", about="Default: all that the trace supports.")] = None,
    capacities: Annotated[
        Words, list_option("--capacities", about="Experts per layer: 16,32,64-256:32, or all. Default: even steps.")
    ] = None,
    lambdas: Annotated[Words, list_option("--lambdas", about="Bonuses for cached experts. Default: 0.")] = None,
    keep: Annotated[Words, file_option("--keep", f"A keep map or {NO_KEEP_MAP}; repeat it to compare several.")] = None,
    top_j: Annotated[int, option("N", replay.TOP_J_HELP)] = 0,
    top_k: replay.TopK = None,
    warmup: replay.Warmup = DEFAULT_WARMUP,
    decay: replay.Decay = DEFAULT_DECAY,
    window: replay.Window = DEFAULT_WINDOW,
    threads: replay.Threads = None,
    scheduler: Scheduler = None,
    csv_path: Annotated[Path | None, file_option("--csv", "Write a row for each combination.")] = None,
    json_path: Annotated[Path | None, file_option("--json", "Write a JSON object for each combination.")] = None,
    plot: Annotated[Path | None, file_option("--plot", "Draw the miss curves, as PNG, SVG or PDF.")] = None,
) -> None:
    """Replay every combination of policy, capacity, lambda and keep map.

    Prints a table of misses per token, unless --csv or --json is given. The values of a LIST are separated by commas.
    """
    trace = open_trace(path)
    top_k = trace.known_top_k(top_k)
    common = Options(top_k, top_j=top_j, top_k=top_k, warmup=warmup, decay=decay, window=window).for_trace(trace)
    keeps = {name: open_keep_map(name, trace) for name in keep or [NO_KEEP_MAP]}
    chosen = each_of(policies or ["all"], lambda word: _policies(word, trace, common))
    sizes = sorted(each_of(capacities, lambda word: _capacities(word, trace, top_k))) if capacities else None
    sizes = sizes or sweeping.default_capacities(top_k, trace.experts)
    bonuses = each_of(lambdas or ["0"], lambda word: [parse_decimal(word, "lambda")])
    if (requested := len(chosen) * len(sizes) * len(bonuses) * len(keeps)) > MAX_POINTS:
        raise UsageError(f"a sweep can have at most {MAX_POINTS} combinations")
    jobs = sweeping.jobs_for(common, chosen, sizes, bonuses, keeps)
    if plot:
        check_plottable(plot)
        # The plot always shows Belady's lower bound, so compute it even if the user did not ask for that policy.
        if not any(job.options.policy is Policy.BELADY and not job.options.reroutes for job in jobs):
            jobs += sweeping.jobs_for(common, [Policy.BELADY], sizes, [0.0], keeps)
    outputs = {Format.CSV: csv_path, Format.JSON: json_path, Format.PLOT: plot}
    check_outputs(outputs, [path, *(name for name, kept in keeps.items() if kept)])

    with progress("replaying", len(jobs)) as advance:
        points = sweeping.sweep(trace, jobs, threads=threads, scheduler=scheduler, advance=advance)
    if plot:
        cache_sweep.plot(points, Path(path).name, plot)
    cache_sweep.show(points[:requested], trace.warnings, json_path, csv_path)


def _policies(word: str, trace: Trace, common: Options) -> list[Policy]:
    if word.lower() != "all":
        return [parse_policy(word)]
    reasons = {policy: trace.ids_only and replace(common, policy=policy).needs_more_than_ids for policy in Policy}
    for reason in filter(None, reasons.values()):
        warn(f"{trace.name} holds ids only, so a policy is left out: {reason}")
    return [policy for policy in Policy if not reasons[policy]]


def _capacities(word: str, trace: Trace, top_k: int) -> range:
    if word.lower() == "all":
        return range(top_k, trace.experts + 1)
    if match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", word):
        steps = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if 0 < len(steps) <= MAX_POINTS:
            return steps
    raise UsageError(f"'{printable(word, 40)}' is not a capacity, a range such as 32-64 or 32-256:16, or all")
