"""What a bundle that passed shows, and what it leaves open."""

from collections.abc import Sequence
from typing import Any

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.checks.host import BUSY, LOAD
from servecheck.reference.gate.checks.samples import Sample
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.figures import latency_figures, plain

WORKLOAD = (
    "model_sha256",
    "prompt_sha256",
    "prompt_tokens",
    "requested_max_tokens",
    "prefix_extension_text",
    "context",
)


def result_of(run: Run, printed: Field, digests: dict[str, object], samples: Sequence[Sample]) -> dict[str, Any]:
    gate, first = run.gate.value, samples[0].prefix.value
    cold, prefix = latency_figures([s.cold.value for s in samples]), latency_figures([s.prefix.value for s in samples])
    visible = "mean_first_visible_event_seconds"
    result = {
        "schema_version": 2 if run.is_open else 1,
        "result": "pass",
        "engine": gate["engine"],
        "context": int(gate["context"]) if "context" in gate else None,
        "kv_type": gate.get("kv_type"),
        "prompt_tokens": int(gate["prompt_tokens"]),
        "repetitions": len(samples),
        "attention_kernel": printed.value.get("attention_kernel"),
        **digests,
        "cold": cold,
        "prefix_extension": {
            **prefix,
            "reused_prompt_tokens": int(first["reused_prompt_tokens"]),
            "appended_prompt_tokens": int(first["appended_prompt_tokens"]),
            "cold_to_prefix_visible_speedup": plain(cold[visible] / prefix[visible]),
        },
    }
    made = _made_by_profile(run.profile.value)
    if run.is_open:
        result["cold_start"] = gate["cold_start"]
        made |= {f"{name}-digest": digests[f"{name}_digest_verified"] for name in ("model", "prompt", "binary")}
        made |= _made_by_evidence(run, samples)
    elif run.profile.value.keys() >= {"print_config", "kernels", "kv_terms", "log"}:
        return result  # as the checkers of version 1 print it
    return result | {"checks_not_made": [name for name, was_made in made.items() if not was_made]}


def _made_by_profile(profile: dict[str, Any]) -> dict[str, object]:
    parts = {"engine-config": "print_config", "kernels": "kernels", "kv-size": "kv_terms", "server-log": "log"}
    return {name: profile.get(part) for name, part in parts.items()}


def _made_by_evidence(run: Run, samples: Sequence[Sample]) -> dict[str, object]:
    return {
        "context": run.gate["context"].optional,
        "fresh-server": not run.renews_prompt,
        "server-timings": all(each.has_server_timings for each in samples),
        "host-limits": any(run.gate["host_policy"][f"max_{reading}"].optional for reading in (LOAD, BUSY)),
        "host-sensors": all(each.has_sensors for each in samples),
    }


def workload_of(run: Run, samples: Sequence[Sample]) -> dict[str, Any]:
    workload = {key: run.gate.value.get(key) for key in WORKLOAD}
    if run.renews_prompt:  # it varies with the mark
        workload["prompt_tokens"] = None
    for phase, responses in ("cold", [s.cold for s in samples]), ("prefix_extension", [s.prefix for s in samples]):
        workload[f"{phase}.completion_tokens"] = sum(
            each.value["usage"]["completion_tokens"] for each in responses
        ) / len(samples)
    workload["cold_start"] = "new-prompt" if run.renews_prompt else "restart"
    # Without a digest, only its name says which model it was.
    return workload | {"served_model": None if workload["model_sha256"] else run.profile.value["served_model"]}
