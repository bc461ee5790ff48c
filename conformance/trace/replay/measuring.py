"""The figures of a replay, and a row for each request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.reference.findings import Finding
from servecheck.reference.percentiles import percentiles
from servecheck.reference.trace.replay.sending import Replay
from servecheck.reference.trace.replay.workload import Workload
from servecheck.spec.rules import Level, find_rule

TIMES = {"ttft_seconds": "time to the first token", "latency_seconds": "latency", "send_lag_seconds": "send lag"}


class Row(NamedTuple):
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
    """Like the latency, None for a request that failed."""
    latency_seconds: float | None
    broken_rules: str


def rows_of(workload: Workload, replay: Replay, findings: dict[int, list[Finding]]) -> list[Row]:
    rows = []
    for index, found in findings.items():
        request, outcome = workload.requests[index], replay.outcomes[index]
        failed = any(find_rule(each.rule).level is Level.MUST for each in found)
        first, last = (
            None if failed or moment is None else round(moment - outcome.sent, 6)
            for moment in (outcome.first_token, outcome.ended)
        )
        rows.append(
            Row(
                request=index + 1,
                csv_line=request.line,
                sent_seconds=round(outcome.sent, 6),
                send_lag_seconds=round(outcome.lag, 6),
                http_status=outcome.status or None,
                prompt_tokens=request.input_length,
                output_tokens=request.output_length,
                predicted_hit=workload.predicted_hit(index),
                cached_tokens=outcome.usage.cached_tokens if outcome.usage else None,
                ttft_seconds=first,
                latency_seconds=last,
                broken_rules=" ".join(each.rule.rpartition(".")[2] for each in found),
            )
        )
    return rows


def figures_of(rows: Sequence[Row], replay: Replay) -> dict[str, Any]:
    usages = [each.usage for each in replay.outcomes.values() if each.usage]
    cached = [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]
    predicted, prompt_tokens = sum(row.predicted_hit for row in rows), sum(row.prompt_tokens for row in rows)
    # Some servers leave the count out when it is 0, so every whole response weighs in.
    counted_tokens = sum(usage.prompt_tokens for usage in usages)
    return {
        "requests": len(rows),
        "failed": sum(row.latency_seconds is None for row in rows),
        "predicted_hit_rate": predicted / prompt_tokens if rows else None,
        "observed_hit_rate": sum(cached) / counted_tokens if cached and counted_tokens else None,
        **{name: percentiles(column(rows, name)) for name in TIMES},
    }


def column(rows: Sequence[Row], name: str) -> list[float]:
    return [value for row in rows if (value := getattr(row, name)) is not None]
