"""Builds a valid bundle as Python values, which can be edited before they are written as files.

A value that appears in several files is one shared object, or a function that is called when the file is written.
Editing a measurement therefore also updates the summaries, the stream and the log, and adds no second fault.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from servecheck.reference.gate.figures import LATENCIES, mean
from servecheck.reference.gate.profile import DEFAULT_PROFILE, kv_bytes, load_profile, sample_numbers
from servecheck.vectors.gate.unpack import BINARY, ROOT_MARK

MODEL = "GGUF, and then no weights at all\n"
PROMPT = "Here is the harbour master's log for the whole of March."
PROGRAM = "#!/bin/sh\necho serving\n"
ANSWER = ("Nine", " ships", " came", " in")
RECEIPT = "live-binary-sha256.txt"
DONE = "data: [DONE]"
# The positions of the events in a default stream: the role, four tokens, the finish reason, the usage and [DONE].
ROLE, FINISH, USAGE, END = 0, 5, 6, 7
# These are uneven and unsorted, to catch a checker that reports a median or a single sample as the mean.
COLD_SECONDS = (21.5, 20.25, 24.125, 22.75, 20.875)
PREFIX_SECONDS = (0.4375, 0.625, 0.390625, 0.5, 0.46875)
DECODE_SECONDS = (0.3125, 0.28125, 0.40625, 0.375, 0.25)


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=lambda derived: derived())


def number_or(value: Any, otherwise: Any) -> Any:
    return value if type(value) in (int, float) else otherwise


@dataclass
class BundleBuilder:
    schema: int = 4
    prompt_tokens: int = 6000
    appended: int = 19
    context: int = 12288
    max_tokens: int = len(ANSWER)
    threshold: int = 2048
    extension: str = "And how many left?"
    model_file: str = "inputs/model.gguf"
    prompt_file: str = "inputs/prompt.txt"
    bundle: str = "bundle"
    profile: str = DEFAULT_PROFILE
    cold_seconds: tuple[float, ...] = COLD_SECONDS
    prefix_seconds: tuple[float, ...] = PREFIX_SECONDS
    files: dict[str, Any] = field(default_factory=dict, init=False)
    """The contents by file name. A name that starts with `../` is outside the bundle's folder, as the model is."""
    special: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)
    """The files that are not plain text, such as links and pipes, in the format of a vector's `edits`."""

    def __post_init__(self) -> None:
        profile = load_profile(self.profile)
        self._engine: dict[str, Any] = profile.value
        self.files |= {f"../{self.model_file}": MODEL, f"../{self.prompt_file}": PROMPT, f"../{BINARY}": PROGRAM}
        self.files[RECEIPT] = f"{sha256(PROGRAM)}  server\n"
        self._add_configs(kv_bytes(profile, self.context))
        cold = [self._add_response("", number) for number in sample_numbers(profile)]
        prefix = [self._add_response("prefix-", number) for number in sample_numbers(profile)]
        for number, measurement in enumerate(prefix, 1):
            self.files[f"prefix-request-{number}.json"] = self._request()
            self.files[f"server-{number}.log"] = self._log(measurement)
            if self.schema >= 2 and self.prompt_tokens >= self.threshold:
                self._add_host_receipts(number)
        self.files["prefix-summary.json"] = {
            "reused_prompt_tokens": [self.prompt_tokens],
            "appended_prompt_tokens": [self.appended],
            **self._summary(prefix),
        }
        self.files["summary.json"] = {
            **{key: self.files["gate-config.json"][key] for key in ("prompt_tokens", "context", "kv_type")},
            **self._summary(cold),
            "prefix_extension": self.files["prefix-summary.json"],
        }

    def text(self, name: str) -> str:
        content = self.files[name]
        if isinstance(content, str):
            return content
        if name.endswith(".json"):
            return compact(content) + "\n"
        if name.endswith(".sse"):
            return "".join(f"{event if isinstance(event, str) else 'data: ' + compact(event)}\n\n" for event in content)
        if name.endswith(".log"):
            return "".join(f"{line() if callable(line) else line}\n" for line in content)
        return "".join(f"{row if isinstance(row, str) else compact(row)}\n" for row in content)

    def path(self, name: str) -> str:
        return name.removeprefix("../") if name.startswith("../") else f"{self.bundle}/{name}"

    def texts(self) -> dict[str, str]:
        """Each file's text, by its path relative to the folder that holds both the bundle and its inputs."""
        return {self.path(name): self.text(name) for name in self.files}

    def _add_configs(self, kv_size: float) -> None:
        engine = self._engine
        shared = {
            "engine": engine["engine"],
            "model": f"{ROOT_MARK}/{self.model_file}",
            "context": self.context,
            "kv_type": engine["print_config"]["kv_type"],
        }
        kernels = {name: f"v2/{part}/fast" for name, part in engine["kernels"].items()}
        self.files["print-config.json"] = {**shared, **engine["print_config"], "kv_bytes": kv_size, **kernels}
        self.files["gate-config.json"] = {
            "schema_version": self.schema,
            **shared,
            "model_sha256": sha256(MODEL),
            "prompt_file": f"{ROOT_MARK}/{self.prompt_file}",
            "prompt_sha256": sha256(PROMPT),
            "prompt_tokens": self.prompt_tokens,
            "requested_max_tokens": self.max_tokens,
            "prefix_extension_text": self.extension,
            "repetitions": engine["repetitions"],
            **({"host_policy": self._host_policy()} if self.schema >= 2 else {}),
        }

    def _host_policy(self) -> dict[str, Any]:
        requirements = ("requires_ac_power", "requires_no_thermal_warning", "monitor_power_and_thermal")
        return {
            "preflight_min_tokens": self.threshold,
            "max_load_per_logical_cpu": 0.4,
            "monitor_interval_seconds": 10,
            "consecutive_failures_before_abort": 2,
            "sleep_assertion": self._engine["sleep_assertion"],
            **({"max_short_window_busy_cpu_percent": 20} if self.schema >= 3 else {}),
            **(dict.fromkeys(requirements, True) if self.schema >= 4 else {}),
        }

    def _add_response(self, kind: str, number: int) -> dict[str, Any]:
        visible = (self.prefix_seconds if kind else self.cold_seconds)[number - 1]
        prompt = self.prompt_tokens + (self.appended if kind else 0)
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": self.max_tokens}
        usage["total_tokens"] = lambda: (
            number_or(usage.get("prompt_tokens"), prompt) + number_or(usage.get("completion_tokens"), self.max_tokens)
        )
        pieces = self._pieces()
        measurement = self.files[f"{kind}measurement-{number}.json"] = {
            "schema_version": 1,
            "engine": self._engine["engine"],
            "model": self._engine["served_model"],
            "requested_max_tokens": self.max_tokens,
            "http_code": 200,
            "header_ttfb_seconds": 0.015625 * number,
            "first_visible_event_seconds": visible,
            "completion_seconds": visible + DECODE_SECONDS[number - 1],
            "visible_event_count": len(pieces),
            "finish_reason": "length",
            "usage": usage,
            **({"reused_prompt_tokens": self.prompt_tokens, "appended_prompt_tokens": self.appended} if kind else {}),
        }
        head = {"id": f"cmpl-{kind}{number}", "object": "chat.completion.chunk", "model": measurement["model"]}

        def chunk(delta: dict[str, str], reason: Any = None) -> dict[str, Any]:
            return {**head, "created": 1790000000, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        self.files[f"{kind}stream-{number}.sse"] = [
            chunk({"role": "assistant", "content": ""}),
            *(chunk({"content": piece}) for piece in pieces),
            chunk({}, lambda: measurement.get("finish_reason")),
            {**head, "created": 1790000000, "choices": [], "usage": usage},
            DONE,
        ]
        return measurement

    def _pieces(self) -> list[str]:
        return [ANSWER[index % len(ANSWER)] for index in range(self.max_tokens)]

    def _request(self) -> dict[str, Any]:
        turns = ("user", PROMPT), ("assistant", "".join(self._pieces())), ("user", self.extension)
        return {
            "model": self._engine["served_model"],
            "messages": [{"role": role, "content": content} for role, content in turns],
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _log(self, measurement: dict[str, Any]) -> list[Any]:
        lines, cold = self._engine["log"], self.prompt_tokens

        def appended() -> Any:
            return number_or(measurement.get("appended_prompt_tokens"), self.appended)

        def reused() -> Any:
            return number_or(measurement.get("reused_prompt_tokens"), cold)

        return [
            "listening",
            lines["prefill_done"].format(tokens=cold),
            lambda: lines["cache_hit"].format(reused=reused(), appended=appended()),
            lambda: lines["prefill_done"].format(tokens=reused() + appended()),
        ]

    def _add_host_receipts(self, number: int) -> None:
        power = {"ac_power": True, "no_thermal_warning": True, "power_state": "Now drawing from 'AC Power'"}
        busy = {"short_window_busy_cpu_percent": 2.5 * number, "max_short_window_busy_cpu_percent": 20}

        def load(step: int) -> dict[str, float]:
            return {"load_per_logical_cpu": (2 + (number + step) % 5) / 32, "max_load_per_logical_cpu": 0.4}

        self.files[f"host-preflight-{number}.json"] = {
            "schema_version": 2 if self.schema >= 4 else 1,
            "status": "pass",
            **load(0),
            **(busy if self.schema >= 3 else {}),
            **(power if self.schema >= 4 else {}),
        }
        if self.schema >= 4:
            seconds = self.cold_seconds[number - 1] + self.prefix_seconds[number - 1] + 1
            self.files[f"host-monitor-{number}.ndjson"] = [
                {"schema_version": 2, "overloaded": False, **load(step), **power}
                for step in range(int(seconds // 10) + 1)
            ]

    @staticmethod
    def _summary(samples: list[dict[str, Any]]) -> dict[str, Any]:
        def mean_of(key: str) -> Any:
            original = [sample[key] for sample in samples]
            return lambda: mean([number_or(s.get(key), was) for s, was in zip(samples, original, strict=True)])

        means = {f"mean_{key}": mean_of(key) for key in LATENCIES}
        return {"repetitions": len(samples), **means, "samples": list(samples)}
