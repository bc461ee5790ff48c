"""The options of `servecheck cache replay`, some of which the other cache commands share."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from servecheck.reference.cache import KeepMap, Options, Trace, read_keep_map, read_trace, replay
from servecheck.reference.cache.options import parse_decimal, parse_policy
from servecheck.spec.cache.layouts import DEFAULT_DECAY, DEFAULT_WARMUP, DEFAULT_WINDOW, Policy
from servecheck.terminal import warn

NO_KEEP_MAP = "NONE"
TOP_J_HELP = "How many of the best candidates get the bonus even when they are not cached."
POLICIES = ", ".join(f"{each.label} or {each.value}" for each in Policy)

TracePath = Annotated[str, typer.Argument(metavar="TRACE", help="A Q4RT file.")]
TopK = Annotated[int | None, typer.Option(metavar="N", help="The model's picks per token, if the trace does not say.")]
Warmup = Annotated[int, typer.Option(metavar="N", help="How many tokens at the start are replayed but not counted.")]
Decay = Annotated[float, typer.Option(metavar="X", help="The share of an expert's score left after each token.")]
Window = Annotated[int, typer.Option(metavar="N", help="How many of the best candidates near-pick gives a score.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: one thread per core.")]


class CommandWithNegativeNumbers(TyperCommand):
    """The spec allows a negative LAMBDA or TOP_J. This puts a space before it, so typer does not see an option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [re.sub(r"^-\.?[0-9]", r" \g<0>", word) for word in args])


def open_trace(path: str) -> Trace:
    trace = read_trace(path)
    for warning in trace.warnings:
        warn(warning)
    return trace


def open_keep_map(path: str, trace: Trace) -> KeepMap | None:
    if path == NO_KEEP_MAP or (path.upper() == NO_KEEP_MAP and not Path(path).exists()):
        return None
    return read_keep_map(path, trace)


def replay_(
    path: TracePath,
    keep: Annotated[str, typer.Argument(metavar="KEEP", help=f"A file of the experts to keep, or {NO_KEEP_MAP}.")],
    capacity: Annotated[int, typer.Argument(metavar="CAPACITY", help="Experts in each layer's cache.")],
    policy: Annotated[str, typer.Argument(metavar="POLICY", help=f"{POLICIES}.")],
    bonus: Annotated[str, typer.Argument(metavar="LAMBDA", help="A bonus for cached experts; 0 leaves routing alone.")],
    top_j: Annotated[int, typer.Argument(metavar="TOP_J", help=TOP_J_HELP)],
    top_k: TopK = None,
    warmup: Warmup = DEFAULT_WARMUP,
    decay: Decay = DEFAULT_DECAY,
    window: Window = DEFAULT_WINDOW,
    threads: Threads = None,
    no_simd: Annotated[bool, typer.Option("--no-simd", help="Use no vector instructions (same result).")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print integer counts for each layer instead.")] = False,
) -> None:
    """Replay a trace through one cache per layer. Prints misses per token and the hit rate."""
    chosen = capacity, parse_policy(policy), parse_decimal(bonus, "lambda"), top_j
    trace = open_trace(path)
    options = Options(*chosen, top_k=top_k, warmup=warmup, decay=decay, window=window)
    result = replay(trace, options, open_keep_map(keep, trace), threads=threads, simd=not no_simd)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print(json.dumps(result.to_json() | {"warnings": [*trace.warnings, *result.warnings]}))
    else:
        print(result.line())
