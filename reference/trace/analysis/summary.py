"""Summarises a bundle: its request rate, lengths, sessions and prefix hit rate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.files import scratch_file
from servecheck.reference.percentiles import percentiles
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.analysis.capacity import Curve, StackDistances
from servecheck.reference.trace.store.bundle import Bundle, packed_ids
from servecheck.reference.trace.store.numbering import BlockNumbers

REPORT_FORMAT = 1


class Arrival(NamedTuple):
    seconds: float
    input_length: int
    output_length: int
    session_id: int
    hit_tokens: int


@dataclass(frozen=True)
class TraceReport:
    """The result of `report`."""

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
    """Summarise the bundle in `folder`. Only its public half is read.

    `sampling_u_max` chooses the threshold, by default the largest. `capacities` are cache sizes in tokens: they add the
    hit rate of an LRU cache of each size, and an empty list picks round sizes. Raises InputError if the bundle is
    damaged or failed its contract checks, and UsageError for a wrong argument.
    """
    if (smallest := min(capacities or [0])) < 0:
        raise UsageError(f"a capacity must be 0 or more, not {smallest}")
    bundle = Bundle(folder)
    bundle.require_pass()
    entry, source = bundle.threshold(sampling_u_max), bundle.manifest["source"]
    lru = None if capacities is None else StackDistances(entry["selected_requests"])
    arrivals = _arrivals(bundle, entry, lru, progress)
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
    if waiting := len(bundle.delays(entry)):
        summary["waiting_requests"] = waiting
    if curve := lru.curve(bundle.block_size) if lru else None:
        summary["finite_cache"] = curve.summary(capacities or (), prompt_tokens)
    return TraceReport(summary, arrivals, curve)


def _arrivals(bundle: Bundle, entry: dict[str, Any], lru: StackDistances | None, progress: Progress) -> list[Arrival]:
    """Count hits as vLLM does with an unlimited cache: it keeps only full blocks and always computes the last token."""
    size, arrivals = bundle.block_size, []
    with scratch_file() as file, progress("Reading", entry["selected_requests"]) as advance:
        numbers = BlockNumbers(file)
        for row in Bundle(bundle.public).in_time_order(entry):
            full_blocks, known = row.identities[: row.input_length // size], numbers.count
            runs, most_hits = numbers.number(packed_ids(full_blocks)), max(row.input_length - 1, 0) // size
            hit_tokens = size * min(len(full_blocks) - (numbers.count - known), most_hits)
            arrivals.append(Arrival(row.arrival, row.input_length, row.output_length, row.session_id, hit_tokens))
            if lru:
                lru.use(runs, most_hits)
            advance(1)
    return arrivals


def _spread(values: list[int]) -> dict[str, float | None] | None:
    if not values:
        return None
    return {"min": min(values), "mean": sum(values) / len(values), **percentiles(values), "max": max(values)}
