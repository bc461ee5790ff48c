"""Checks that summary.json and prefix-summary.json agree with the measurement files, and judges the speed-up."""

from collections.abc import Sequence

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.figures import LATENCIES, mean
from servecheck.reference.gate.findings import Field

MEAN_TOLERANCE_SECONDS = 1e-6


def check_summaries(run: BenchmarkRun, cold: Sequence[Field], prefix: Sequence[Field]) -> None:
    bundle, findings, _, config = run
    summary = bundle.document("summary.json", "summary")
    prefix_summary = bundle.document("prefix-summary.json", "prefix-summary")
    for key in ("prompt_tokens", "context", "kv_type"):
        findings.equal("gate.summary.same-run", summary[key], config[key])
    _check_samples(run, summary, cold)
    _check_samples(run, prefix_summary, prefix)
    findings.equal("gate.summary.embedded", summary["prefix_extension"], prefix_summary)

    for key in ("reused_prompt_tokens", "appended_prompt_tokens"):
        if all(counts := [measurement[key] for measurement in prefix]):
            distinct = Field("the raw measurements", sorted({each.value for each in counts}))
            findings.equal("gate.summary.token-lists", prefix_summary[key], distinct)


def check_speedup(run: BenchmarkRun, cold: Sequence[Field], prefix: Sequence[Field], least: float | None) -> None:
    times = [[measurement["first_visible_event_seconds"] for measurement in phase] for phase in (cold, prefix)]
    if not all(times[0] + times[1]):
        return
    uncached, cached = (mean([each.value for each in phase]) for phase in times)
    at, speedup = Field("prefix-summary.json"), uncached / cached
    actual = f"{speedup:.4g}: the first token came after {uncached:.4g} s cold, and {cached:.4g} s with the prefix"
    rule, expected = "gate.doubt.no-speedup", "a speed-up above 1"
    if is_too_low := least is not None and speedup < least:
        rule, expected = "gate.summary.min-speedup", f"a speed-up of at least {least:g}"
    if is_too_low or speedup <= 1:
        run.findings.add(rule, at, expected, actual)


def _check_samples(run: BenchmarkRun, summary: Field, measurements: Sequence[Field]) -> None:
    findings = run.findings
    findings.equal("gate.summary.same-run", summary["repetitions"], run.profile["repetitions"])
    if samples := summary["samples"]:
        if len(samples.value) != len(measurements):
            findings.add("gate.summary.samples", samples, f"{len(measurements)} samples", str(len(samples.value)))
        for index, measurement in enumerate(measurements[: len(samples.value)]):
            findings.equal("gate.summary.samples", samples[index], measurement)
    for key in LATENCIES:
        claimed, times = summary[f"mean_{key}"], [measurement[key] for measurement in measurements]
        if claimed and all(times):
            actual = mean([each.value for each in times])
            if abs(claimed.value - actual) > MEAN_TOLERANCE_SECONDS:
                findings.add("gate.summary.means", claimed, f"{actual} (the mean of the raw measurements)")
