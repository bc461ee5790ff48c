"""`servecheck cache sweep`."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from servecheck.commands.cache import replay
from servecheck.commands.cache.replay import NO_KEEP_MAP, open_keep_map, open_trace
from servecheck.commands.common import file_option
from servecheck.commands.list_options import Scheduler, each_of, list_option
from servecheck.reference.cache import Options, Policy, Trace
from servecheck.reference.cache.options import parse_decimal, parse_policy
from servecheck.reference.cache.result import RESULT_FORMAT
from servecheck.reference.errors import UsageError
from servecheck.reference.files import write_text
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import printable
from servecheck.reports.plots import check_plottable
from servecheck.reports.tables import print_table, write_csv
from servecheck.spec.cache.constants import DEFAULT_DECAY, DEFAULT_WARMUP, DEFAULT_WINDOW
from servecheck.terminal import progress, warn

if TYPE_CHECKING:
    from servecheck.reference.cache.sweep import Point

DEFAULT_STEPS = 16
MAX_POINTS = 1_000_000


def sweep(
    path: replay.TracePath,
    policies: Annotated[
        list[str] | None, list_option("--policies", about="Default: all that the trace supports.")
    ] = None,
    capacities: Annotated[
        list[str] | None,
        list_option(
            "--capacities", about=f"Such as 16,32,64-256:32, or all. Default: about {DEFAULT_STEPS} even steps."
        ),
    ] = None,
    lambdas: Annotated[list[str] | None, list_option("--lambdas", about="Such as 0,0.25,0.5. Default: 0.")] = None,
    keep: Annotated[list[str] | None, file_option("--keep", f"A keep map or {NO_KEEP_MAP}; repeat to compare.")] = None,
    top_j: Annotated[int, typer.Option(metavar="N", help=replay.TOP_J_HELP)] = 0,
    top_k: replay.TopK = None,
    warmup: replay.Warmup = DEFAULT_WARMUP,
    decay: replay.Decay = DEFAULT_DECAY,
    window: replay.Window = DEFAULT_WINDOW,
    threads: replay.Threads = None,
    scheduler: Scheduler = None,
    csv_path: Annotated[Path | None, file_option("--csv", "Write a row for each combination.")] = None,
    json_path: Annotated[Path | None, file_option("--json", "Write the same as JSON.")] = None,
    plot: Annotated[Path | None, file_option("--plot", "Draw the miss curves, as PNG, SVG or PDF.")] = None,
) -> None:
    """Replay every combination of policy, capacity, lambda and keep map.

    Prints a table of misses per token, unless --csv or --json is given. A LIST is separated by commas.
    """
    from servecheck.reference.cache import sweep as sweeping
    from servecheck.reports.sections import cache_sweep

    trace = open_trace(path)
    top_k = trace.known_top_k(top_k)
    common = Options(top_k, top_j=top_j, top_k=top_k, warmup=warmup, decay=decay, window=window)
    common.for_trace(trace)
    keeps = {name: open_keep_map(name, trace) for name in keep or [NO_KEEP_MAP]}
    chosen = each_of(policies or ["all"], lambda word: _policies(word, trace, common))
    sizes = sorted(each_of(capacities, lambda word: _capacities(word, trace, top_k))) if capacities else None
    sizes = sizes or _even_steps(top_k, trace.experts)
    bonuses = each_of(lambdas or ["0"], lambda word: [parse_decimal(word, "lambda")])
    if len(chosen) * len(sizes) * len(bonuses) * len(keeps) > MAX_POINTS:
        raise UsageError(f"a sweep has at most {MAX_POINTS} combinations")
    jobs = sweeping.plan(common, chosen, sizes, bonuses, keeps)
    asked = sum(len(job.capacities) for job in jobs)
    if plot:
        check_plottable(plot)
        if not any(job.options.policy is Policy.BELADY and not job.options.reroutes for job in jobs):
            jobs += sweeping.plan(common, [Policy.BELADY], sizes, [0.0], keeps)
    outputs = {Format.CSV: csv_path, Format.JSON: json_path, Format.PLOT: plot}
    check_outputs(outputs, [path, *(name for name, kept in keeps.items() if kept)])

    with progress("replaying", len(jobs)) as advance:
        with_bound = sweeping.sweep(trace, jobs, threads=threads, scheduler=scheduler, advance=advance)
    points = with_bound[:asked]
    warnings = list(dict.fromkeys(warning for point in points for warning in point.result.warnings))
    if csv_path:
        write_csv(csv_path, [{"keep": _spreadsheet_name(each.keep), **each.result.summary()} for each in points])
    if json_path:
        rows = [{"keep": point.keep, **point.result.summary()} for point in points]
        document = {"format": RESULT_FORMAT, "results": rows, "warnings": [*trace.warnings, *warnings]}
        write_text(json_path, json.dumps(document, indent=1) + "\n")
    if plot:
        cache_sweep.plot(with_bound, Path(path).name, plot)
    if not (csv_path or json_path):
        _print_table(points, chosen)
    for warning in warnings:
        warn(warning)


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


def _even_steps(top_k: int, experts: int) -> list[int]:
    step = max(1, experts // DEFAULT_STEPS)
    return sorted({top_k, *range(experts, top_k, -step)})


def _spreadsheet_name(keep: str) -> str:
    """`./` names the same file, and stops a spreadsheet from taking the name for a formula."""
    return "./" * keep.lstrip().startswith(tuple("=+-@")) + printable(keep)


def _print_table(points: Sequence["Point"], policies: Sequence[Policy]) -> None:
    rows: dict[tuple[str, float, int], list[str]] = defaultdict(list)
    for point in points:
        options = point.result.options
        rows[point.keep, options.bonus, options.capacity].append(f"{point.result.misses_per_token:.3f}")
    table = [["keep", "lambda", "capacity", *(policy.label for policy in policies)]]
    table += [[printable(keep), f"{bonus:g}", str(size), *cells] for (keep, bonus, size), cells in rows.items()]
    print("Misses per token, over all layers")
    print_table(table)
