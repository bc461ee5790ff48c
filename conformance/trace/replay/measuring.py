"""Computes the figures of a replay: a row for each request, the hit rates, and the percentiles of the times."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.conformance.trace.replay.cache_state import CacheState
from servecheck.reference.findings import Finding
from servecheck.reference.percentiles import percentile, percentiles
from servecheck.reference.trace.replay.sending import Replay
from servecheck.spec.rules import Level, find_rule

TIMES = {"ttft_seconds": "time to the first token", "latency_seconds": "latency", "send_lag_seconds": "send lag"}
MAX_LAG_SECONDS = 0.1
"""If the 99th percentile of the send lag is above this, the server did not get the load that the trace describes."""
_HIT_RATE_RULES = {"prompt-tokens", "cached-tokens"}
"""A request that breaks one of these has a false count in the numerator or the denominator of the hit rate."""


class RequestRow(NamedTuple):
    request: int
    csv_line: int
    sent_seconds: float
    send_lag_seconds: float
    http_status: int | None
    prompt_tokens: int
    output_tokens: int
    predicted_hit: int
    cached_tokens: int | None
    ttft_seconds: float | None
    """Like the latency, this is None if the response did not arrive whole, or if the replay's times are void."""
    latency_seconds: float | None
    broken_rules: str

    @property
    def has_true_counts(self) -> bool:
        return _HIT_RATE_RULES.isdisjoint(self.broken_rules.split())


def void_reasons(replay: Replay, cache: CacheState) -> dict[str, str]:
    """Why the replay's figures do not show how the server handles the trace: `warm`, `behind`, or neither."""
    reasons, lag = {}, percentile((each.lag for each in replay.outcomes.values()), 99) or 0
    if cache.warm_evidence:
        cure = "Restart the server or empty its cache"
        if not replay.workload.has_text and replay.options.seed is not None:
            cure = "Leave out --seed to get new prompts"
        reasons["warm"] = f"the figures are void, as the server's cache was already warm: {cache.warm_evidence}. {cure}"
    if not replay.options.concurrency and lag > MAX_LAG_SECONDS:
        cause = f"this client sent requests up to {lag:.3g} s late (p99), which is no fault of the server"
        reasons["behind"] = f"the times are void: {cause}. Lower --speed, or give the client a CPU core of its own"
    return reasons


def rows_of(replay: Replay, cache: CacheState, findings: dict[int, list[Finding]], is_void: bool) -> list[RequestRow]:
    rows, workload = [], replay.workload
    for index, found in findings.items():
        request, outcome = workload.requests[index], replay.outcomes[index]
        first, last = (
            round(moment - outcome.sent, 6) if outcome.arrived_whole and moment is not None and not is_void else None
            for moment in (outcome.first_token, outcome.ended)
        )
        rows.append(
            RequestRow(
                request=index + 1,
                csv_line=request.line,
                sent_seconds=round(outcome.sent, 6),
                send_lag_seconds=round(outcome.lag, 6),
                http_status=outcome.status or None,
                prompt_tokens=request.input_length,
                output_tokens=request.output_length,
                predicted_hit=workload.predicted_hit(index, cache.block_size or workload.block_size),
                cached_tokens=outcome.usage.cached_tokens if outcome.usage and not cache.warm_evidence else None,
                ttft_seconds=first,
                latency_seconds=last,
                broken_rules=" ".join(each.rule.rpartition(".")[2] for each in found),
            )
        )
    return rows


def figures_of(
    replay: Replay, cache: CacheState, findings: dict[int, list[Finding]], rows: Sequence[RequestRow]
) -> dict[str, Any]:
    failed = {i + 1 for i, found in findings.items() if any(find_rule(each.rule).level is Level.MUST for each in found)}
    timed = {row.request for row in rows if row.latency_seconds is not None}
    return {
        "requests": len(rows),
        "failed": len(failed),
        "timed": len(timed),
        "timed_and_failed": len(timed & failed),
        "too_long": replay.too_long,
        "empty_prompts": replay.empty_prompts,
        **_hit_rates(replay, cache, rows),
        "block_size": cache.block_size,
        "block_size_source": cache.block_size_source or None,
        "repeated_prompt": cache.repeat_times._asdict() if cache.repeat_times else None,
        **{name: percentiles(column(rows, name)) for name in TIMES},
        "request_form": replay.server.form._asdict(),
    }


def _hit_rates(replay: Replay, cache: CacheState, rows: Sequence[RequestRow]) -> dict[str, Any]:
    """Both rates are over the same requests, so that they can be compared."""
    observed, source = None, None
    # Some servers leave the count out when it is 0, so a response without one counts as a miss.
    with_counts = [row for row in rows if replay.outcomes[row.request - 1].usage and row.has_true_counts]
    if column(with_counts, "cached_tokens"):
        rows, observed, source = with_counts, sum(column(with_counts, "cached_tokens")), "usage"
    elif replay.counted_hits and len(with_counts) == len(rows) > 0 and not cache.warm_evidence:
        source, observed = replay.counted_hits
    prompt_tokens = sum(column(rows, "prompt_tokens"))
    added_tokens = sum(replay.added_tokens(row.request - 1) for row in rows)
    return {
        "predicted_hit_rate": sum(column(rows, "predicted_hit")) / prompt_tokens if rows else None,
        "observed_hit_rate": None if observed is None else observed / (prompt_tokens + added_tokens),
        "observed_hit_rate_source": source,
    }


def column(rows: Sequence[RequestRow], name: str) -> list[float]:
    """One column's values, without those that are None."""
    return [value for row in rows if (value := getattr(row, name)) is not None]
