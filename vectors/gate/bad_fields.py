"""Bundles with a missing or wrongly typed field. They catch a checker that skips the values it cannot read."""

from collections.abc import Iterator

from servecheck.vectors.gate.edits import change, drop, put
from servecheck.vectors.gate.packing import invalid
from servecheck.vectors.store import Vector

POLICY, USAGE = "gate-config.json/host_policy", "measurement-1.json/usage"
# Each row has a prefix for the vector's id, the rule, a JSON object, and the fields to remove from it, one per vector.
_REQUIRED = (
    ("gate", "config.fields", "gate-config.json", "schema_version engine model model_sha256 prompt_tokens"),
    ("policy", "config.host-policy", POLICY, "max_load_per_logical_cpu monitor_interval_seconds sleep_assertion"),
    ("policy", "config.host-policy", POLICY, "consecutive_failures_before_abort requires_no_thermal_warning"),
    ("policy", "config.host-policy", POLICY, "monitor_power_and_thermal"),
    ("printed", "config.fields", "print-config.json", "context kv_bytes attention_kernel"),
    ("printed", "config.profile", "print-config.json", "layers prefill_kernel"),
    ("preflight", "host.fields", "host-preflight-1.json", "schema_version status no_thermal_warning power_state"),
    ("preflight", "host.fields", "host-preflight-1.json", "max_short_window_busy_cpu_percent"),
    ("monitor", "host.fields", "host-monitor-1.ndjson/1", "schema_version"),
    ("cold", "measurement.fields", "measurement-1.json", "schema_version http_code first_visible_event_seconds"),
    ("cold", "measurement.fields", "measurement-1.json", "completion_seconds visible_event_count usage"),
    ("usage", "measurement.fields", USAGE, "prompt_tokens completion_tokens total_tokens"),
    ("prefix", "measurement.fields", "prefix-measurement-1.json", "reused_prompt_tokens appended_prompt_tokens"),
    ("request", "request.fields", "prefix-request-1.json", "model messages"),
    ("summary", "summary.fields", "summary.json", "samples mean_first_visible_event_seconds"),
    ("prefix-summary", "summary.fields", "prefix-summary.json", "samples appended_prompt_tokens"),
    ("prefix-summary", "summary.fields", "prefix-summary.json", "mean_first_visible_event_seconds"),
    ("prefix-summary", "summary.fields", "prefix-summary.json", "mean_completion_seconds reused_prompt_tokens"),
)


def vectors() -> Iterator[Vector]:
    for label, rule, place, keys in _REQUIRED:
        for key in keys.split():
            name = f"{label}-lacks-{key.replace('_', '-')}"
            yield invalid(name, rule, f"checking {key} only if it is there", drop(f"{place}/{key}"))
    unversioned = drop("host-preflight-1.json/schema_version")
    yield invalid("schema-2-preflight-lacks-schema-version", "host.fields", "assuming a default", unversioned, schema=2)
    for name, rule, edit in (
        ("model-path-number", "config.fields", put("*-config.json/model", 7)),
        ("prompt-path-number", "config.fields", put("gate-config.json/prompt_file", 7)),
        ("token-limit-string", "config.fields", put("gate-config.json/requested_max_tokens", "4")),
        ("printed-context-string", "config.fields", put("print-config.json/context", "all")),
        ("usage-prompt-string", "measurement.fields", put(f"{USAGE}/prompt_tokens", "6000")),
        ("reused-string", "measurement.fields", put("prefix-measurement-1.json/reused_prompt_tokens", "6000")),
        ("appended-string", "measurement.fields", put("prefix-measurement-1.json/appended_prompt_tokens", "19")),
        ("messages-number", "request.fields", put("prefix-request-1.json/messages", 3)),
        ("samples-number", "summary.fields", put("summary.json/samples", 3)),
        ("prefix-samples-number", "summary.fields", put("prefix-summary.json/samples", 3)),
        ("reused-no-list", "summary.fields", put("prefix-summary.json/reused_prompt_tokens", 6000)),
        ("appended-no-list", "summary.fields", put("prefix-summary.json/appended_prompt_tokens", 19)),
        ("visible-mean-string", "summary.fields", change("summary.json/mean_first_visible_event_seconds", str)),
        ("complete-mean-null", "summary.fields", put("summary.json/mean_completion_seconds", None)),
        ("prefix-complete-mean-null", "summary.fields", put("prefix-summary.json/mean_completion_seconds", None)),
    ):
        yield invalid(name, rule, "not checking a value's type", edit)
