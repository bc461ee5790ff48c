"""Replay through per-layer caches, on the C core."""

from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

from servecheck.native import cache as core
from servecheck.reference.cache.keep import KeepMap, kept_experts
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.records import Trace
from servecheck.reference.cache.result import LayerCounts, Result
from servecheck.reference.cores import cores
from servecheck.reference.errors import InputError, UsageError
from servecheck.spec.cache.layouts import MIN_SPREAD, NEAR_CREDIT, RESCALE_ABOVE

MAX_TABLE_EXPERTS = 1 << 27
_EVERY_CAPACITY = 0
"""The capacity that asks the C core for the counts of every capacity at once."""


def replay(
    trace: Trace, options: Options, keep: KeepMap | None = None, *, threads: int | None = None, simd: bool = True
) -> Result:
    """Replay `trace` through one cache per layer, using only the experts in `keep` if that is given.

    `threads` (by default one per core) and `simd` change only the speed. The result has `misses`, `misses_per_token`,
    `hit_rate`, `warnings`, and each layer's counts in `layers`. Raises InputError if a record is invalid or the trace
    does not suit the options, and UsageError if the capacity is below the picks per token.
    """
    warning, options = options.top_k_warning(trace), options.for_trace(trace, keep)
    rows = _run(trace, options, keep, min(options.capacity, trace.experts), threads, simd)
    layers = []
    for layer, (loads, unfilled, rerouted) in enumerate(rows):
        resident = options.capacity >= len(kept_experts(keep, trace, layer))
        layers.append(LayerCounts(0 if resident else loads + unfilled, unfilled, rerouted, resident))
    return Result(options, options.counted_tokens(trace), tuple(layers), warning)


def miss_curve(
    trace: Trace,
    options: Options,
    keep: KeepMap | None = None,
    *,
    capacities: Iterable[int] | None = None,
    threads: int | None = None,
    simd: bool = True,
) -> list[Result]:
    """The result that `replay` gives for each of `capacities`, computed in one pass over the trace.

    By default the capacities run from `options.capacity` up to the number of experts. The other arguments and the
    errors are those of `replay`. It also raises UsageError if `options.bonus` is above 0.
    """
    if options.reroutes:
        raise UsageError("one pass gives every capacity only at lambda 0; replay each capacity instead")
    warning, options = options.top_k_warning(trace), options.for_trace(trace, keep)
    if capacities is None:
        capacities = range(options.capacity, max(options.capacity, trace.experts) + 1)
    points = [replace(options, capacity=capacity) for capacity in capacities]
    rows, columns = _run(trace, options, keep, _EVERY_CAPACITY, threads, simd), []
    for layer, (first_loads, unfilled, _, *hits) in enumerate(rows):
        # hits[d] counts the picks that a cache must hold more than d experts to hit, so capacity c misses hits[c:].
        misses = list(accumulate(reversed(hits), initial=first_loads + unfilled))[::-1]
        kept, resident = len(kept_experts(keep, trace, layer)), LayerCounts(0, unfilled, 0, True)
        columns.append(
            [LayerCounts(misses[at.capacity], unfilled, 0, False) if at.capacity < kept else resident for at in points]
        )
    tokens = options.counted_tokens(trace)
    return [Result(point, tokens, tuple(layers), warning) for point, *layers in zip(points, *columns, strict=True)]


def _run(
    trace: Trace, options: Options, keep: KeepMap | None, capacity: int, threads: int | None, simd: bool
) -> "list[array[int]]":
    """Run the C core, with the layers divided among threads. Returns one row of counts per layer (see cache.h)."""
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be at least 1, not {threads}")
    if (keep is not None or capacity == _EVERY_CAPACITY) and trace.layers * trace.experts > MAX_TABLE_EXPERTS:
        raise InputError(
            f"{trace.name}: {trace.layers} layers of {trace.experts} experts; with a keep map or a curve over all "
            f"capacities, the limit is {MAX_TABLE_EXPERTS} experts in total"
        )
    shares = min(threads or cores(), trace.layers)
    width = core.COUNT_FIELDS + (trace.experts if capacity == _EVERY_CAPACITY else 0)
    counts, table, stop = array("Q", [0]) * (trace.layers * width), _keep_table(keep, trace), bytearray(1)

    def run_share(share: int) -> tuple[int, int] | None:
        return core.run(
            records=trace.records,
            keep=table,
            counts=counts,
            stop=stop,
            tokens=trace.tokens,
            layers=trace.layers,
            experts=trace.experts,
            top_m=trace.top_m,
            first_layer=trace.layers * share // shares,
            end_layer=trace.layers * (share + 1) // shares,
            policy=options.policy,
            capacity=capacity,
            top_k=options.k,
            top_j=max(0, min(options.top_j, trace.top_m)),
            warmup=min(options.warmup, trace.tokens),
            window=min(options.window, trace.top_m),
            bonus=options.bonus,
            min_spread=MIN_SPREAD,
            decay=options.decay,
            near_credit=NEAR_CREDIT,
            rescale_above=RESCALE_ABOVE,
            uses_logits=options.uses_logits,
            simd_bits=core.SIMD_BITS if simd else 0,
        )

    with ThreadPoolExecutor(shares) as pool:  # The main thread only waits, so that it can react to Ctrl-C.
        try:
            bad_records = [place for place in pool.map(run_share, range(shares)) if place]
        finally:
            stop[0] = 1  # Tells threads that are still running after Ctrl-C to return.
    if bad_records:
        token, layer = min(bad_records)
        raise trace.error_at(token, layer, trace.record(token, layer).fault(trace.experts, options.uses_logits))
    return [counts[layer * width : (layer + 1) * width] for layer in range(trace.layers)]


def _keep_table(keep: KeepMap | None, trace: Trace) -> "array[int]":
    """For each layer and expert id, the expert's position in the keep map, or ABSENT. Empty without a keep map."""
    if keep is None:
        return array("H")
    table = array("H", [core.ABSENT]) * (trace.layers * trace.experts)
    for layer in range(trace.layers):
        for place, expert in enumerate(kept_experts(keep, trace, layer)):
            table[layer * trace.experts + int(expert)] = place
    return table
