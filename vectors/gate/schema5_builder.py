"""Builds a minimal valid bundle of gate schema 5, without the optional server logs and engine configuration."""

from dataclasses import dataclass
from typing import Any

from servecheck.reference.gate.bundle import PROFILE, SCHEMA_5
from servecheck.vectors.gate.builder import PROMPT, BundleBuilder, number_or


@dataclass
class Schema5Builder(BundleBuilder):
    schema: int = SCHEMA_5
    cold_start: str = "restart"

    def __post_init__(self) -> None:
        super().__post_init__()
        files, gate = self.files, self.files["gate-config.json"]
        for name in [name for name in files if name.startswith(("print-config", "server-", "host-"))]:
            del files[name]
        del gate["kv_type"], gate["host_policy"], files["summary.json"]["kv_type"]
        gate |= {"cold_start": self.cold_start, "prompt_file": "prompt.txt"}
        files["prompt.txt"] = PROMPT
        files[PROFILE] = {key: self._engine[key] for key in ("format", "engine", "served_model", "repetitions")}
        for number in range(1, gate["repetitions"] + 1):
            turns = files[f"prefix-request-{number}.json"]["messages"]
            turns[0]["content"] = f"{number}\n{PROMPT}" if self.cold_start == "new-prompt" else PROMPT
            files[f"request-{number}.json"] = {**files[f"prefix-request-{number}.json"], "messages": turns[:1]}
            files[f"host-preflight-{number}.json"] = {"load_per_logical_cpu": 0.125, "short_window_busy_cpu_percent": 5}
            for kind in ("", "prefix-"):
                self._add_evidence(files[f"{kind}measurement-{number}.json"], files[f"{kind}stream-{number}.sse"])

    def _add_evidence(self, measurement: dict[str, Any], events: list[Any]) -> None:
        details = {"cached_tokens": lambda: measurement.get("reused_prompt_tokens", 0)}
        measurement["usage"]["prompt_tokens_details"] = details
        measurement["response"] = {key: lambda key=key: events[0].get(key) for key in ("id", "created")}

        def event_seconds() -> list[float]:
            keys = "header_ttfb_seconds", "first_visible_event_seconds", "completion_seconds"
            headers, first, last = (number_or(measurement.get(key), 0) for key in keys)
            tokens = [first + (last - first) * step / self.max_tokens for step in range(self.max_tokens)]
            return [headers, *tokens, last, last, last]

        measurement["event_seconds"] = event_seconds


def new_builder(**shape: Any) -> BundleBuilder:
    return Schema5Builder(**shape) if shape.get("schema") == SCHEMA_5 else BundleBuilder(**shape)
