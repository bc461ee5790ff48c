"""What a bundle's requests ask of a server."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.bundle import Bundle, DenseIds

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


def report(folder: str | Path, *, sampling_u_max: float | None = None, progress: Progress = no_progress) -> TraceReport:
    """Describe one threshold (the largest by default). Only the public half is read."""
    bundle = Bundle(folder)
    bundle.require_pass()
    entry, source = bundle.threshold(sampling_u_max), bundle.manifest["source"]
    arrivals = _replay(bundle, entry, progress)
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
    return TraceReport(summary, arrivals)


def _replay(bundle: Bundle, entry: dict[str, Any], progress: Progress) -> list[Arrival]:
    """As vLLM with a cache that never evicts: only full blocks are kept, and the last token is always computed."""
    size, dense, requests = bundle.block_size, DenseIds(), []
    with progress("Reading", entry["selected_requests"]) as advance:
        for row in bundle.rows(entry):
            full_blocks = array("I", map(dense.__getitem__, row.identities[: row.input_length // size]))
            requests.append((Arrival(row.arrival, row.input_length, row.output_length, row.session_id, 0), full_blocks))
            advance(1)
    cached, arrivals = bytearray(len(dense)), []
    for arrival, blocks in sorted(requests, key=lambda request: request[0].seconds):
        matched = next((index for index, block in enumerate(blocks) if not cached[block]), len(blocks))
        for block in blocks[matched:]:
            cached[block] = True
        arrivals.append(arrival._replace(hit_tokens=size * min(matched, max(arrival.input_length - 1, 0) // size)))
    return arrivals


def _spread(values: list[int]) -> dict[str, float | None] | None:
    if not values:
        return None
    return {"min": min(values), "mean": sum(values) / len(values), **percentiles(values), "max": max(values)}


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank."""
    ordered = sorted(values)
    return {f"p{share}": ordered[(len(ordered) * share - 1) // 100] if ordered else None for share in (50, 90, 99)}
