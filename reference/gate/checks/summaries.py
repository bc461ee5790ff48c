"""The two summaries, against the raw measurements."""

from collections.abc import Sequence

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.figures import LATENCIES, mean

MEAN_TOLERANCE_SECONDS = 1e-6


def check_summaries(run: Run, cold: Sequence[Field], prefix: Sequence[Field]) -> None:
    bundle, faults, _, gate = run
    summary = bundle.document("summary.json", "summary")
    prefix_summary = bundle.document("prefix-summary.json", "prefix-summary")
    for key in ("prompt_tokens", "context", "kv_type"):
        faults.equal("gate.summary.same-run", summary[key], gate[key])
    _check_samples(run, summary, cold)
    _check_samples(run, prefix_summary, prefix)
    faults.equal("gate.summary.embedded", summary["prefix_extension"], prefix_summary)

    for key in ("reused_prompt_tokens", "appended_prompt_tokens"):
        if all(counts := [measurement[key] for measurement in prefix]):
            distinct = Field("the raw measurements", sorted({each.value for each in counts}))
            faults.equal("gate.summary.token-lists", prefix_summary[key], distinct)


def _check_samples(run: Run, summary: Field, measurements: Sequence[Field]) -> None:
    faults = run.faults
    faults.equal("gate.summary.same-run", summary["repetitions"], run.profile["repetitions"])
    if samples := summary["samples"]:
        if len(samples.value) != len(measurements):
            faults.add("gate.summary.samples", samples, f"{len(measurements)} samples", str(len(samples.value)))
        for index, measurement in enumerate(measurements[: len(samples.value)]):
            faults.equal("gate.summary.samples", samples[index], measurement)
    for key in LATENCIES:
        claimed, times = summary[f"mean_{key}"], [measurement[key] for measurement in measurements]
        if claimed and all(times):
            actual = mean([each.value for each in times])
            if abs(claimed.value - actual) > MEAN_TOLERANCE_SECONDS:
                faults.add("gate.summary.means", claimed, f"{actual} (the mean of the raw measurements)")
