"""Builds the JSON files of a recorded bundle, in gate schema 5."""

import json
from collections.abc import Sequence
from typing import Any

from servecheck.reference.gate.bundle import PROFILE, SCHEMA_5
from servecheck.reference.gate.figures import LATENCIES, mean
from servecheck.reference.gate.record.sampling import Exchange, RecordedSample
from servecheck.reference.openai.client import Model

GATE = "gate-config.json"
REUSED, APPENDED = "reused_prompt_tokens", "appended_prompt_tokens"


def encoded(document: Any) -> bytes:
    return f"{json.dumps(document, indent=1)}\n".encode()


def documents(samples: Sequence[RecordedSample], settings: dict[str, Any]) -> dict[str, Any]:
    """The JSON files by name. `settings` are the fields of gate-config.json that do not come from the samples."""
    model, first = samples[0].model, samples[0].cold
    engine = owner if isinstance(owner := model.listed.get("owned_by"), str) and owner else "unknown"
    common = {"engine": engine, "repetitions": len(samples)}
    profile = {"format": 1, **common, "served_model": model.name}
    if first.reply.model not in ("", model.name):
        profile["streamed_model"] = first.reply.model
    sizes = {"prompt_tokens": first.usage.prompt_tokens, **_context(model)}
    files: dict[str, Any] = {PROFILE: profile, GATE: {"schema_version": SCHEMA_5, **common, **sizes, **settings}}

    cold, prefix = [_measurement(s.cold, engine) for s in samples], [_measurement(s.prefix, engine) for s in samples]
    for number, (sample, before, after) in enumerate(zip(samples, cold, prefix, strict=True), 1):
        after[REUSED] = sample.prefix.cached_tokens
        after[APPENDED] = sample.prefix.usage.prompt_tokens - after[REUSED]
        files |= {f"request-{number}.json": sample.cold.request, f"prefix-request-{number}.json": sample.prefix.request}
        files |= {f"measurement-{number}.json": before, f"prefix-measurement-{number}.json": after}
    extension = {key: sorted({each[key] for each in prefix}) for key in (REUSED, APPENDED)} | _summary(prefix)
    summary = {**sizes, **_summary(cold), "prefix_extension": extension}
    return files | {"summary.json": summary, "prefix-summary.json": extension}


def _context(model: Model) -> dict[str, int]:
    """The context size from the model list: `max_model_len` for vLLM and SGLang, `meta.n_ctx` for llama.cpp."""
    meta = model.listed.get("meta")
    size = model.listed.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return {"context": size} if type(size) is int and size > 0 else {}


def _measurement(exchange: Exchange, engine: str) -> dict[str, Any]:
    request, reply, _, counter = exchange
    readings = counter and {"name": counter[0].name, "before": counter[0].tokens, "after": counter[1].tokens}
    return {
        "schema_version": 1,
        "engine": engine,
        "model": request["model"],
        "requested_max_tokens": request.get("max_tokens") or request["max_completion_tokens"],
        "http_code": reply.status,
        "header_ttfb_seconds": reply.headers_at - reply.sent,
        "first_visible_event_seconds": exchange.first_token_seconds,
        "completion_seconds": reply.ended - reply.sent,
        "visible_event_count": reply.visible_events,
        "finish_reason": reply.finish_reason,
        "usage": reply.raw_usage,
        "response": {"id": reply.id, "created": reply.created},
        "event_seconds": [moment - reply.sent for moment in reply.event_times],
        **({"hit_counter": readings} if readings else {}),
    }


def _summary(samples: list[dict[str, Any]]) -> dict[str, Any]:
    means = {f"mean_{key}": mean([each[key] for each in samples]) for key in LATENCIES}
    return {"repetitions": len(samples), **means, "samples": samples}
