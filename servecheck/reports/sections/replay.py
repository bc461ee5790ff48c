"""Adds what people read to the report of `trace replay`: the `Measured` lines, the plots and the table of requests."""

from functools import partial
from typing import Any

from servecheck.conformance.results import Plot, Report, Table
from servecheck.conformance.trace.replay.measuring import TIMES, RequestRow
from servecheck.reference.text import counted
from servecheck.reference.trace.replay.sending import Replay
from servecheck.reports.sections import replay_plots

PLOTS = {
    "Hit rate": replay_plots.hit_rates,
    "Response times": replay_plots.distributions,
    "Time to the first token": replay_plots.first_tokens,
    "Send lag of this client": replay_plots.send_lags,
}


def describe_replay(report: Report, rows: list[RequestRow], replay: Replay, bundle: str) -> None:
    options, server, figures = replay.options, replay.server, report.figures
    pace = f"{options.concurrency} at a time" if options.concurrency else f"at {options.speed or 1:g} times its speed"
    synthetic = "token ids" if server.form.takes_ids else "made-up text"
    sent_as = "text" if replay.workload.has_text else synthetic
    report.targets["trace"] = f"{server.url}, model {server.model.name or 'unnamed'}; {bundle} as {sent_as}, {pace}"
    report.tables.append(Table("requests", RequestRow._fields, rows))
    report.plots += (Plot(title, partial(draw, rows)) for title, draw in PLOTS.items() if rows)
    lines = {"load": _load(replay, figures), "server": _support(replay), "cache": _cache(replay, figures)}
    figures |= {name: {"summary": line} for name, line in (lines | {"times": _times(figures)}).items()}


def _load(replay: Replay, figures: dict[str, Any]) -> str:
    parts = [f"{counted(figures['requests'], 'request')}, {figures['failed']} failed"]
    if replay.too_long:
        parts.append(
            f"{replay.too_long} left out as longer than the server's context of {replay.server.context} tokens"
        )
    if replay.empty_prompts:
        parts.append(f"{replay.empty_prompts} left out for an empty prompt")
    if unfinished := replay.workload.size - figures["requests"] - replay.too_long - replay.empty_prompts:
        parts.append(f"{unfinished} more not sent or not finished")
    return "; ".join(parts)


def _support(replay: Replay) -> str:
    """What the server turned out not to support, and what was sent instead."""
    form, requests, parts = replay.server.form, replay.workload.requests, []
    if form.chat:
        parts.append("has no completions endpoint, so each prompt was sent as a chat message")
    if not form.takes_ids:
        parts.append("takes no token ids, so one common word stood for each token")
    if form.refused_fields:
        parts.append(f"refuses {', '.join(form.refused_fields)}")
    if form.limit_field != "max_tokens":
        parts.append(f"needs {form.limit_field}")
    usages = {index: each.usage for index, each in replay.outcomes.items() if each.usage}
    if short := sum(usage.completion_tokens < requests[index].output_length for index, usage in usages.items()):
        parts.append(f"ended {short} of its replies early, which ignore_eos or min_tokens should prevent")
    return f"{replay.server.engine or 'the server'} {'; it '.join(parts)}" if parts else ""


def _cache(replay: Replay, figures: dict[str, Any]) -> str:
    if (predicted := figures["predicted_hit_rate"]) is None:
        return ""
    blocks = f"the bundle's blocks of {replay.workload.block_size} tokens (the server's size is unknown)"
    if figures["block_size"]:
        blocks = f"the server's block size of {figures['block_size']} (from {figures['block_size_source']})"
    line = f"hit rate {predicted:.2%} predicted for {blocks}"
    if source := figures["observed_hit_rate_source"]:
        origin = "the responses' usage" if source == "usage" else f"the counter {source}"
        return f"{line}, {figures['observed_hit_rate']:.2%} observed (from {origin})"
    if not (repeat := figures["repeated_prompt"]):
        return f"{line}, none observed"
    advice = f" (to get them, {replay.server.cache.advice})" if replay.server.cache.advice else ""
    cold, repeated = (f"{1000 * repeat[name]:.1f} ms" for name in ("cold_seconds", "repeated_seconds"))
    timing = (
        f"a new prompt of {repeat['prompt_tokens']} tokens took {cold} to its first token, and {repeated} when repeated"
    )
    return f"{line}; the server reports no cached tokens{advice}; {timing}"


def _times(figures: dict[str, Any]) -> str:
    known = {label: figures[name].values() for name, label in TIMES.items() if figures[name]["p50"] is not None}
    parts = [f"{label} {' / '.join(f'{1000 * each:.1f}' for each in values)}" for label, values in known.items()]
    if figures["timed_and_failed"]:
        parts.append(f"{figures['timed_and_failed']} of the {figures['timed']} timed responses broke a rule")
    return f"p50 / p90 / p99 in ms: {'; '.join(parts)}" if parts else ""
