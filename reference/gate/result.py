"""Builds the result of a bundle that passed: its figures, and the checks that it had no evidence for."""

from collections.abc import Sequence
from typing import Any

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.checks.host import BUSY, LOAD
from servecheck.reference.gate.checks.samples import CheckedSample
from servecheck.reference.gate.figures import SPEEDUP, int_if_whole, latency_figures
from servecheck.reference.gate.findings import Field

WORKLOAD = (
    "model_sha256",
    "prompt_sha256",
    "prompt_tokens",
    "requested_max_tokens",
    "prefix_extension_text",
    "context",
)


def result_of(
    run: BenchmarkRun, printed: Field, digests: dict[str, object], samples: Sequence[CheckedSample]
) -> dict[str, Any]:
    config, first = run.config.value, samples[0].prefix.value
    cold, prefix = latency_figures([s.cold.value for s in samples]), latency_figures([s.prefix.value for s in samples])
    visible = "mean_first_visible_event_seconds"
    result = {
        "schema_version": 2 if run.is_schema_5 else 1,
        "result": "pass",
        "engine": config["engine"],
        "context": int(config["context"]) if "context" in config else None,
        "kv_type": config.get("kv_type"),
        "prompt_tokens": int(config["prompt_tokens"]),
        "repetitions": len(samples),
        "attention_kernel": printed.value.get("attention_kernel"),
        **digests,
        "cold": cold,
        "prefix_extension": {
            **prefix,
            "reused_prompt_tokens": int(first["reused_prompt_tokens"]),
            "appended_prompt_tokens": int(first["appended_prompt_tokens"]),
            SPEEDUP: int_if_whole(cold[visible] / prefix[visible]),
        },
    }
    made = _checks_from_profile(run.profile.value)
    if run.is_schema_5:
        result["cold_start"] = config["cold_start"]
        made |= {f"{name}-digest": digests[f"{name}_digest_verified"] for name in ("model", "prompt", "binary")}
        made |= _checks_from_evidence(run, samples)
    elif run.profile.value.keys() >= {"print_config", "kernels", "kv_terms", "log"}:
        return result  # every check was made, and the result of gate schemas 1 to 4 then has no such list
    return result | {"checks_not_made": [name for name, was_made in made.items() if not was_made]}


def _checks_from_profile(profile: dict[str, Any]) -> dict[str, object]:
    parts = {"engine-config": "print_config", "kernels": "kernels", "kv-size": "kv_terms", "server-log": "log"}
    return {name: profile.get(part) for name, part in parts.items()}


def _checks_from_evidence(run: BenchmarkRun, samples: Sequence[CheckedSample]) -> dict[str, object]:
    return {
        "context": run.config["context"].optional,
        "fresh-server": not run.uses_new_prompts,
        "server-timings": all(each.has_server_timings for each in samples),
        "host-limits": any(run.config["host_policy"][f"max_{reading}"].optional for reading in (LOAD, BUSY)),
        "host-sensors": all(each.has_sensors for each in samples),
    }


def workload_of(run: BenchmarkRun, samples: Sequence[CheckedSample]) -> dict[str, Any]:
    workload = {key: run.config.value.get(key) for key in WORKLOAD}
    if run.uses_new_prompts:  # the count varies with each prompt's random first line
        workload["prompt_tokens"] = None
    for phase, responses in ("cold", [s.cold for s in samples]), ("prefix_extension", [s.prefix for s in samples]):
        workload[f"{phase}.completion_tokens"] = sum(
            each.value["usage"]["completion_tokens"] for each in responses
        ) / len(samples)
    workload["cold_start"] = "new-prompt" if run.uses_new_prompts else "restart"
    # If the bundle has no digest of the model, the served name is the only way to tell two models apart.
    return workload | {"served_model": None if workload["model_sha256"] else run.profile.value["served_model"]}
