"""What a bundle's requests ask of a server."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.percentiles import percentiles
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.analysis.capacity import Curve, EvictionOrder
from servecheck.reference.trace.analysis.timeline import full_blocks, timeline
from servecheck.reference.trace.store.bundle import Bundle

REPORT_FORMAT = 1


class Arrival(NamedTuple):
    seconds: float
    input_length: int
    output_length: int
    session_id: int
    hit_tokens: int


@dataclass(frozen=True)
class TraceReport:
    summary: dict[str, Any]
    """What `servecheck trace report --json` prints."""
    arrivals: list[Arrival]
    """Every request, in order of time."""
    curve: Curve | None = None
    """The hits of an LRU cache of any size, if capacities were asked for."""


def report(
    folder: str | Path,
    *,
    sampling_u_max: float | None = None,
    capacities: Sequence[int] | None = None,
    progress: Progress = no_progress,
) -> TraceReport:
    """Describe one threshold (the largest by default). Only the public half is read.

    `capacities`, in tokens, adds the curve of a finite cache and a row for each. An empty list stands for round sizes.
    """
    if (smallest := min(capacities or [0])) < 0:
        raise UsageError(f"a capacity must be 0 or more, not {smallest}")
    bundle = Bundle(folder)
    bundle.require_pass()
    entry, source = bundle.threshold(sampling_u_max), bundle.manifest["source"]
    order = None if capacities is None else EvictionOrder(entry["selected_requests"])
    arrivals = _replay(bundle, entry, order, progress)
    span = arrivals[-1].seconds - arrivals[0].seconds if arrivals else 0.0
    turns = Counter(each.session_id for each in arrivals)
    prompt_tokens, hit_tokens = sum(each.input_length for each in arrivals), sum(each.hit_tokens for each in arrivals)
    ineligible = source["requests"] - source["eligible_requests"]
    summary = {
        "format": REPORT_FORMAT,
        "sampling_u_max": entry["sampling_u_max"],
        "source_requests": source["requests"],
        "requests": len(arrivals),
        "dropped_requests": {
            **source.get("dropped_requests", {"too_long_or_no_output": ineligible}),
            "not_sampled": source["eligible_requests"] - len(arrivals),
        },
        "arrival_span_seconds": span,
        "request_rate": len(arrivals) / span if span else None,
        "manifest_request_rate": entry["request_rate"],
        "input_length": _spread([each.input_length for each in arrivals]),
        "output_length": _spread([each.output_length for each in arrivals]),
        "sessions": len(turns),
        "requests_per_session": _spread(list(turns.values())),
        "block_size": bundle.block_size,
        "prompt_tokens": prompt_tokens,
        "hit_tokens": hit_tokens,
        "prefix_hit_rate": hit_tokens / prompt_tokens if prompt_tokens else None,
    }
    if curve := order.curve(bundle.block_size) if order else None:
        summary["finite_cache"] = curve.summary(capacities or (), prompt_tokens)
    return TraceReport(summary, arrivals, curve)


def _replay(bundle: Bundle, entry: dict[str, Any], order: EvictionOrder | None, progress: Progress) -> list[Arrival]:
    """As vLLM with a cache that never evicts: only full blocks are kept, and the last token is always computed."""
    size, arrivals = bundle.block_size, []
    for row, taken in timeline(bundle, entry, lambda row: full_blocks(row, size), progress):
        most_hits = max(row.input_length - 1, 0) // size
        hit_tokens = size * min(sum([count for _, count in taken]), most_hits)
        arrivals.append(Arrival(row.arrival, row.input_length, row.output_length, row.session_id, hit_tokens))
        if order:
            order.use(row.blocks, taken, most_hits)
    return arrivals


def _spread(values: list[int]) -> dict[str, float | None] | None:
    if not values:
        return None
    return {"min": min(values), "mean": sum(values) / len(values), **percentiles(values), "max": max(values)}
