"""Runs every check on a bundle, and builds the result of one that passes."""

from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.gate import measurements
from servecheck.reference.gate.bundle import Bundle, Run
from servecheck.reference.gate.config import check_configs
from servecheck.reference.gate.digests import verify_binary, verify_input
from servecheck.reference.gate.faults import Fault, Faults, Field
from servecheck.reference.gate.figures import latency_figures, plain
from servecheck.reference.gate.host import check_host
from servecheck.reference.gate.logs import check_log
from servecheck.reference.gate.profile import DEFAULT_PROFILE, load_profile, sample_numbers
from servecheck.reference.gate.streams import check_stream
from servecheck.reference.gate.summaries import check_summaries
from servecheck.reference.progress import Progress, no_progress

RESULT_SCHEMA = 1
WORKLOAD = (
    "model_sha256",
    "prompt_sha256",
    "prompt_tokens",
    "requested_max_tokens",
    "prefix_extension_text",
    "context",
)


class Audit(NamedTuple):
    faults: tuple[Fault, ...]
    """Every finding, warnings too."""
    result: dict[str, Any] | None = None
    """The result JSON, if the bundle passed."""
    workload: dict[str, Any] | None = None
    """If it passed, the gate's fields that say what was measured."""
    files: tuple[Path, ...] = ()
    """The evidence that was read."""

    @property
    def passed(self) -> bool:
        return self.result is not None


def check_bundle(
    directory: str | Path,
    binary: str | Path | None = None,
    *,
    profile: str | Path = DEFAULT_PROFILE,
    strict: bool = False,
    model: str | Path | None = None,
    prompt: str | Path | None = None,
    progress: Progress = no_progress,
) -> Audit:
    """Audit a bundle. `model` and `prompt` say where those files lie now; `strict` makes a warning fail it.

    Nothing in a bundle raises. A bad profile raises UsageError, and a `model` or `prompt` that is not there OSError.
    """
    if directory == "":  # an unset variable in a script must not end up checking the current directory
        raise UsageError("the name of the bundle's directory is empty")
    engine, faults = load_profile(profile), Faults()
    try:
        bundle = Bundle(Path(directory), faults)
    except OSError as error:
        faults.add("gate.files.present", Field(str(directory)), "a bundle's directory", str(error.strerror).lower())
        return Audit(tuple(faults.found))
    run = Run(bundle, faults, engine, bundle.document("gate-config.json", "gate-config"))
    printed = bundle.document("print-config.json", "print-config")
    check_configs(run, printed)
    cold, prefix = zip(*(_check_sample(run, number) for number in sample_numbers(engine)), strict=True)
    check_summaries(run, cold, prefix)
    measurements.check_distinct(run, cold)
    measurements.check_distinct(run, prefix)
    measurements.check_no_extra_samples(run)
    digests: dict[str, object] = {
        "model_digest_verified": verify_input(run, "model", Path(model) if model else None, progress),
        "prompt_digest_verified": verify_input(run, "prompt", Path(prompt) if prompt else None, progress),
        "binary_digest_verified": bool(binary),
        "frozen_binary_sha256": verify_binary(run, Path(binary), progress) if binary else None,
    }

    found = _safe_to_show(faults.found, bundle.outside_links)
    if any(strict or not fault.is_warning for fault in found):
        return Audit(found, files=tuple(bundle.files))
    gate = run.gate.value
    result = _result(gate, printed.value, digests, [each.value for each in cold], [each.value for each in prefix])
    return Audit(found, result, {key: gate[key] for key in WORKLOAD}, tuple(bundle.files))


def _check_sample(run: Run, number: int) -> tuple[Field, Field]:
    cold = run.bundle.document(f"measurement-{number}.json", "measurement")
    measurements.check_cold(run, cold)
    check_stream(run, f"stream-{number}.sse", cold)
    measurements.check_request(run, run.bundle.document(f"prefix-request-{number}.json", "prefix-request"))
    prefix = run.bundle.document(f"prefix-measurement-{number}.json", "prefix-measurement")
    measurements.check_prefix(run, prefix)
    check_stream(run, f"prefix-stream-{number}.sse", prefix)
    check_log(run, f"server-{number}.log", prefix)
    check_host(run, number, (cold, prefix))
    return cold, prefix


def _safe_to_show(faults: list[Fault], outside_links: list[str]) -> tuple[Fault, ...]:
    """One file's values and keys turn up in the findings of others, so a link to the outside silences them all."""
    if not outside_links:
        return tuple(faults)
    withheld = f"values that are withheld, as {outside_links[0]} links outside the bundle (check a `cp -RL` copy)"
    return tuple(fault._replace(pointer="", expected="the rule to hold", actual=withheld) for fault in faults)


def _result(
    gate: dict[str, Any], printed: dict[str, Any], digests: dict[str, object], cold: list[Any], prefix: list[Any]
) -> dict[str, Any]:
    cold_figures, prefix_figures = latency_figures(cold), latency_figures(prefix)
    visible = "mean_first_visible_event_seconds"
    return {
        "schema_version": RESULT_SCHEMA,
        "result": "pass",
        "engine": gate["engine"],
        "context": int(gate["context"]),
        "kv_type": gate["kv_type"],
        "prompt_tokens": int(gate["prompt_tokens"]),
        "repetitions": len(cold),
        "attention_kernel": printed["attention_kernel"],
        **digests,
        "cold": cold_figures,
        "prefix_extension": {
            **prefix_figures,
            "reused_prompt_tokens": int(gate["prompt_tokens"]),
            "appended_prompt_tokens": int(prefix[0]["appended_prompt_tokens"]),
            "cold_to_prefix_visible_speedup": plain(cold_figures[visible] / prefix_figures[visible]),
        },
    }
