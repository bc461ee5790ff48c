"""`servecheck cache plan`."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from servecheck.commands.cache import replay, traces
from servecheck.commands.common import file_option
from servecheck.commands.list_options import Scheduler, each_of, list_option
from servecheck.reference.cache.options import parse_policy
from servecheck.reference.errors import UsageError
from servecheck.reference.files import inherited_descriptor, write_text
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted, printable
from servecheck.reports.plots import check_plottable
from servecheck.reports.tables import print_table, write_csv
from servecheck.terminal import progress, warn

if TYPE_CHECKING:
    from servecheck.reference.cache.picks import Picks
    from servecheck.reference.cache.pools import Device

Words = list[str] | None


def plan(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="A Q4RT file, or a capture that import reads.")],
    budgets: Annotated[
        Words, list_option("--budgets", about="Such as 750MiB,3GiB or 1GiB-8GiB:512MiB. Default: up to all experts.")
    ] = None,
    expert_bytes: Annotated[
        Words, list_option("--expert-bytes", about="An expert's size, or one for each layer. Default: the file's.")
    ] = None,
    policies: Annotated[Words, list_option("--policies", about="Of lru, lfu and belady. Default: all.")] = None,
    prefill: Annotated[
        int | None, typer.Option(min=0, metavar="TOKENS", help="The prompt's length. Default: the file's, or 0.")
    ] = None,
    bandwidth: Annotated[str | None, typer.Option(metavar="RATE", help="Of reading, such as 1.4GiB/s.")] = None,
    compute_ms: Annotated[float | None, typer.Option(metavar="MS", help="A token's time without reading.")] = None,
    top_k: replay.TopK = None,
    layers: traces.Layers = None,
    field: traces.Field = "layers",
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default one a core.")] = None,
    scheduler: Scheduler = None,
    json_path: Annotated[Path | None, file_option("--json", "Write the rows, and what they rest on.")] = None,
    csv_path: Annotated[Path | None, file_option("--csv", "Write a row for each budget, pool and policy.")] = None,
    plot: Annotated[Path | None, file_option("--plot", "Draw the curves, as PNG, SVG or PDF.")] = None,
) -> None:
    """How much cache do I need? Replay budgets in bytes, as one shared pool and as a cache for each layer.

    A LIST is separated by commas.
    """
    from servecheck.reference.cache import planner, pools, units
    from servecheck.reference.cache.importing import Source
    from servecheck.reports.sections import cache_plan

    chosen = each_of(policies or ["all"], lambda w: pools.POOL_POLICIES if w.lower() == "all" else [parse_policy(w)])
    asked = units.parse_budgets(_words(budgets)) if budgets else None
    device = _device(bandwidth, compute_ms)
    outputs = {Format.JSON: json_path, Format.CSV: csv_path, Format.PLOT: plot}
    if plot:
        check_plottable(plot)
    check_outputs(outputs, [path])

    source = Source(path, top_k, layers, field=field)
    picks = source.read()
    for note in picks.notes:
        warn(note)
    if prefill is not None:
        picks = picks.with_prompt(prefill)
    if expert_bytes:
        picks = picks.with_sizes([units.parse_bytes(word, "--expert-bytes") for word in _words(expert_bytes)])
    sizes = asked or _default_budgets(picks)
    settings = [pools.Setting(*each) for each in product(sizes, pools.Pool, chosen)]
    with progress("planning", len(settings)) as advance:
        if scheduler is None:
            outcomes = planner.plan(picks, settings, threads=threads, advance=advance)
        else:
            outcomes = planner.plan_on_cluster(source, picks, settings, scheduler, advance)

    rows, cautions = [each.row(device) for each in outcomes], pools.cautions(picks, outcomes)
    if json_path:
        document = {"format": pools.PLAN_FORMAT, **_facts(picks), "rows": rows, "warnings": [*picks.notes, *cautions]}
        write_text(json_path, json.dumps(document, indent=1) + "\n")
    if csv_path:
        write_csv(csv_path, rows)
    if plot:
        cache_plan.plot(outcomes, picks.token_bytes(), device, path.name, plot)
    # An output that is no file of its own may be going to stdout.
    if all(each.is_file() and inherited_descriptor(each) is None for each in outputs.values() if each):
        _print_plan(picks, rows, device is not None)
    for caution in cautions:
        warn(caution)


def _words(lists: Iterable[str]) -> list[str]:
    """A space parts two sizes, but not a number and its unit."""
    return re.split(r"\s*,\s*|(?<![-:\s])\s+(?=[0-9.])", ",".join(lists).strip(", "))


def _device(bandwidth: str | None, compute_ms: float | None) -> "Device | None":
    from servecheck.reference.cache.pools import Device
    from servecheck.reference.cache.units import parse_bytes

    if bandwidth is None:
        if compute_ms is not None:
            raise UsageError("--compute-ms needs --bandwidth")
        return None
    if not (rate := parse_bytes(re.sub(r"(?i)\s*/\s*s\s*$", "", bandwidth), "--bandwidth")):
        raise UsageError("--bandwidth must be at least one byte a second")
    if compute_ms and not 1e-6 <= compute_ms < math.inf:
        raise UsageError(f"--compute-ms must be 0 or a time of at least a nanosecond, not {compute_ms}")
    return Device(rate, compute_ms or 0.0)


def _default_budgets(picks: "Picks") -> list[int]:
    """One token's experts, doubled until all fit."""
    token, whole = picks.token_bytes(), picks.experts * sum(picks.expert_bytes())
    return sorted({min(token << doublings, whole) for doublings in range(picks.experts.bit_length() + 1)})


def _facts(picks: "Picks") -> dict[str, Any]:
    return {
        "tokens": picks.tokens,
        "prompt_tokens": picks.prompt_tokens,
        "top_k": picks.top_k,
        "layers": list(picks.layers),
        "expert_bytes": picks.expert_bytes(),
        "token_bytes": picks.token_bytes(),
    }


def _print_plan(picks: "Picks", rows: Sequence[dict[str, Any]], with_speed: bool) -> None:
    from servecheck.reference.cache.units import shown_bytes

    columns: list[tuple[str, str, Any]] = [
        ("budget", "budget_bytes", shown_bytes),
        ("peak", "peak_bytes", shown_bytes),
        ("decode peak", "decode_peak_bytes", shown_bytes),
        ("pool", "pool", str),
        ("policy", "policy", str),
        ("hits", "hit_rate", "{:.1%}".format),
        ("decode hits", "decode_hit_rate", "{:.1%}".format),
        ("read a token", "read_bytes_per_token", shown_bytes),
        *[("est. tokens/s", "tokens_per_second", "{:.2f}".format)] * with_speed,
    ]
    print(
        f"{printable(picks.name)}: {counted(picks.tokens, 'token')} ({picks.prompt_tokens} in prompts), "
        f"{counted(len(picks.layers), 'layer')}, {counted(picks.top_k, 'pick')} a token, "
        f"which take {shown_bytes(picks.token_bytes())}"
    )
    cells = [["-" if row[key] is None else show(row[key]) for _, key, show in columns] for row in rows]
    print_table([[heading for heading, _, _ in columns], *cells])
