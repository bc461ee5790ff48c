"""Bundles whose summaries disagree with their measurements."""

from collections.abc import Iterator
from typing import Any

from servecheck.reference.gate.figures import LATENCIES, mean
from servecheck.vectors.gate.builder import BundleBuilder
from servecheck.vectors.gate.edits import Edit, change, copy, detach, drop, move, put
from servecheck.vectors.gate.packing import invalid
from servecheck.vectors.store import Vector

COLD, PREFIX = "summary.json", "prefix-summary.json"
VISIBLE, COMPLETE = (f"mean_{key}" for key in LATENCIES)


def _means_of_listed_samples(file: str) -> Edit:
    def edit(builder: BundleBuilder) -> None:
        summary = builder.files[file]
        summary.update({f"mean_{key}": mean([sample[key] for sample in summary["samples"]]) for key in LATENCIES})

    return edit


def _either_summary(file: str) -> Iterator[tuple[Any, ...]]:
    samples, recomputed = f"{file}/samples", _means_of_listed_samples(file)
    fast = put(f"{samples}/3/first_visible_event_seconds", 0.125)
    faster = detach(f"{samples}/1"), put(f"{samples}/1/first_visible_event_seconds", 0.125)
    yield "extra-sample", "samples", "averaging the summary's samples", copy(f"{samples}/0", 3), fast, recomputed
    yield "extra-sample-unused", "samples", "not counting the samples", copy(f"{samples}/0", 3)
    yield "sample-left-out", "samples", "not noticing that a sample is missing", drop(f"{samples}/2")
    yield "samples-reordered", "samples", "comparing samples as a set", move(f"{samples}/0", 1)
    yield "sample-faster", "samples", "trusting the summary's samples", *faster, recomputed
    yield (
        "sample-differs",
        "samples",
        "comparing times only",
        detach(f"{samples}/2"),
        put(f"{samples}/2/http_code", 500),
    )
    yield ("visible-mean-low", "means", "allowing a low mean", change(f"{file}/{VISIBLE}", lambda s: s - 2e-6))
    yield "complete-mean-high", "means", "allowing a high mean", change(f"{file}/{COMPLETE}", lambda s: s + 2e-6)
    yield "other-repetitions", "same-run", "not comparing the count", put(f"{file}/repetitions", 4)


def vectors() -> Iterator[Vector]:
    for file in (COLD, PREFIX):
        for name, rule, catches, *edits in _either_summary(file):
            yield invalid(f"{file.removesuffix('.json')}-{name}", f"summary.{rule}", catches, *edits)
    embedded, appended = f"{COLD}/prefix_extension", f"{PREFIX}/appended_prompt_tokens"
    second = "prefix-measurement-2.json"
    uneven = put(f"{second}/appended_prompt_tokens", 20), put(f"{second}/usage/prompt_tokens", 6020)
    for name, rule, catches, *edits in (
        ("mean-missing", "fields", "skipping a missing value", drop(f"{COLD}/{COMPLETE}")),
        ("mean-string", "fields", "reading a string as a number", change(f"{PREFIX}/{VISIBLE}", str)),
        ("no-prefix", "fields", "skipping a missing value", drop(embedded)),
        ("other-prompt-tokens", "same-run", "not comparing the count", put(f"{COLD}/prompt_tokens", 6001)),
        ("other-context", "same-run", "not comparing the value", put(f"{COLD}/context", 8192)),
        ("other-kv-type", "same-run", "not comparing the value", put(f"{COLD}/kv_type", "f16")),
        ("other-reused", "token-lists", "not checking the list", put(f"{PREFIX}/reused_prompt_tokens", [5999])),
        ("other-appended", "token-lists", "trusting the list", put(appended, [900])),
        ("appended-string", "token-lists", "accepting a string as a count", put(appended, ["19"])),
        ("two-appended", "token-lists", "reading the first entry only", put(appended, [19, 20])),
        ("uneven-appended", "token-lists", "comparing the list with one sample", *uneven),
        ("embedded-differs", "embedded", "reading the file only", detach(embedded), put(f"{embedded}/{VISIBLE}", 0.1)),
        ("prefix-file-differs", "embedded", "reading the copy only", detach(embedded), put(f"{PREFIX}/note", "new")),
    ):
        yield invalid(f"summary-{name}", f"summary.{rule}", catches, *edits)
