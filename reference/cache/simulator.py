"""Replay on the native core."""

from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

from servecheck.native import cache as core
from servecheck.reference.cache.keep import KeepMap, kept_experts
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.trace import Trace
from servecheck.reference.cache.result import LayerCounts, Result
from servecheck.reference.cores import cores
from servecheck.reference.errors import InputError, UsageError
from servecheck.spec.cache.constants import MIN_SPREAD, NEAR_CREDIT, RESCALE_ABOVE

MAX_TABLE_EXPERTS = 1 << 27
_EVERY_CAPACITY = 0


def replay(
    trace: Trace, options: Options, keep: KeepMap | None = None, *, threads: int | None = None, simd: bool = True
) -> Result:
    """Replay a trace through one cache a layer. Neither `threads` (one a core) nor `simd` changes the result."""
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
    """What `replay` gives at each capacity, from one pass. λ must be 0.

    By default the capacities run from `options.capacity` up to the trace's experts.
    """
    if options.reroutes:
        raise UsageError("one pass gives every capacity only at lambda 0; replay each capacity instead")
    warning, options = options.top_k_warning(trace), options.for_trace(trace, keep)
    if capacities is None:
        capacities = range(options.capacity, max(options.capacity, trace.experts) + 1)
    points = [replace(options, capacity=capacity) for capacity in capacities]
    columns = []
    for layer, (first_loads, unfilled, _, *hits) in enumerate(
        _run(trace, options, keep, _EVERY_CAPACITY, threads, simd)
    ):
        # A cache misses the picks that lay at its capacity or deeper in the stack.
        misses = list(accumulate(reversed(hits), initial=first_loads + unfilled))[::-1]
        kept, resident = len(kept_experts(keep, trace, layer)), LayerCounts(0, unfilled, 0, True)
        columns.append(
            [LayerCounts(misses[at.capacity], unfilled, 0, False) if at.capacity < kept else resident for at in points]
        )
    return [
        Result(point, options.counted_tokens(trace), tuple(rest), warning)
        for point, *rest in zip(points, *columns, strict=True)
    ]


def _run(
    trace: Trace, options: Options, keep: KeepMap | None, capacity: int, threads: int | None, simd: bool
) -> "list[array[int]]":
    """Each layer's row of counts."""
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be at least 1, not {threads}")
    if (keep is not None or capacity == _EVERY_CAPACITY) and trace.layers * trace.experts > MAX_TABLE_EXPERTS:
        raise InputError(
            f"{trace.name}: {trace.layers} layers of {trace.experts} experts; a keep map or a whole curve takes "
            f"{MAX_TABLE_EXPERTS} in all"
        )
    shares = min(threads or cores(), trace.layers)
    width = core.COUNT_FIELDS + trace.experts * (capacity == _EVERY_CAPACITY)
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

    with ThreadPoolExecutor(shares) as pool:  # this thread only waits, so it hears Ctrl-C
        try:
            bad_records = [place for place in pool.map(run_share, range(shares)) if place]
        finally:
            stop[0] = 1  # after Ctrl-C the threads are still at work
    if bad_records:
        token, layer = min(bad_records)
        raise trace.error_at(token, layer, trace.record(token, layer).fault(trace.experts, options.uses_logits))
    return [counts[layer * width : (layer + 1) * width] for layer in range(trace.layers)]


def _keep_table(keep: KeepMap | None, trace: Trace) -> "array[int]":
    if keep is None:
        return array("H")
    table = array("H", [core.ABSENT]) * (trace.layers * trace.experts)
    for layer in range(trace.layers):
        for place, expert in enumerate(kept_experts(keep, trace, layer)):
            table[layer * trace.experts + int(expert)] = place
    return table
