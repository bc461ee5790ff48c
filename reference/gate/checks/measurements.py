"""Checks the measurement files, which hold the times and token counts of each response."""

import math
import re
from collections.abc import Sequence

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.profile import sample_numbers

TIMES = ("header_ttfb_seconds", "first_visible_event_seconds", "completion_seconds")
DETAILS = "prompt_tokens_details"
RANDOM_LINE_TOKENS = 32
"""How many tokens the cold prompts may differ by, when each starts with its own random line."""
TEMPLATE_TOKENS = 32
"""How many tokens at a prompt's end a chat template may rewrite when the next turn is added."""
WARM_UP_TOKENS = 8
"""How many tokens a freshly started server may find cached, left there by the warm-up request that it sends itself."""
PREAMBLE_TOKENS = 64
"""How many tokens a running server may find cached in a new prompt, since all prompts start with its chat template."""


def cold_tokens(run: BenchmarkRun, cold: Field) -> Field:
    return cold["usage"]["prompt_tokens"] if run.uses_new_prompts else run.config["prompt_tokens"]


def check_cold(run: BenchmarkRun, measurement: Field) -> None:
    _check_response(run, measurement)
    tokens, wanted = measurement["usage"]["prompt_tokens"], run.config["prompt_tokens"]
    if not (tokens and wanted):
        return
    slack, shared = 0, WARM_UP_TOKENS if run.is_schema_5 else 0
    if run.uses_new_prompts:
        slack, shared = RANDOM_LINE_TOKENS, max(PREAMBLE_TOKENS, int(tokens.value) // 2)
    if abs(tokens.value - wanted.value) > slack:
        run.findings.add("gate.measurement.prompt-tokens", tokens, f"{wanted} +/- {slack}" if slack else str(wanted))
    for cached in filter(None, _cached(run, measurement)):
        if not (type(cached.value) in (int, float) and 0 <= cached.value <= shared):
            run.findings.add("gate.measurement.cached-tokens", cached, f"at most {shared} for a cold prompt")


def check_prefix(run: BenchmarkRun, measurement: Field, cold: Field) -> None:
    findings, reused, appended = (
        run.findings,
        measurement["reused_prompt_tokens"],
        measurement["appended_prompt_tokens"],
    )
    _check_response(run, measurement)
    findings.equal("gate.measurement.prompt-tokens", measurement["usage"]["prompt_tokens"], _sum(reused, appended))
    for cached in (counts := _cached(run, measurement)):
        findings.equal("gate.measurement.cached-tokens", cached, reused)
    if not counts and "log" not in run.profile.value and (at := measurement["usage"][DETAILS]["cached_tokens"]):
        findings.add("gate.measurement.hit-evidence", at, "a count of cached tokens, as no log shows the cache hit")
    prompt, reply = cold_tokens(run, cold), cold["usage"]["completion_tokens"]
    if prompt and reply and reused and appended:
        # A cache of whole blocks rounds a hit down. Whatever the block size, a hit that remains is more than half.
        least, most = math.ceil((prompt.value - TEMPLATE_TOKENS) / 2), int(prompt.value + reply.value)
        if not least <= reused.value <= most:
            expected = f"{max(least, 1)} to {most}, after a cold prompt of {prompt} and its reply"
            findings.add("gate.measurement.prompt-tokens", reused, expected)
        elif (extended := _sum(reused, appended)).value <= prompt.value:
            findings.add("gate.measurement.prompt-tokens", appended, f"more than {prompt} in all", str(extended))


def _cached(run: BenchmarkRun, measurement: Field) -> list[Field]:
    """The counts of cached tokens in the usage or, if it has none, the rise of the server's counter."""
    usage, counter = measurement["usage"], measurement["hit_counter"]
    counts = [each for each in (usage[DETAILS]["cached_tokens"], usage["cached_tokens"]) if each.optional]
    if counts or not (run.is_schema_5 and counter.optional):
        return counts
    if not (counter["before"] and counter["after"]):
        return [Field.unreadable(measurement.file)]
    rise = Field(measurement.file, counter["after"].value - counter["before"].value)
    rise.pointer = counter.pointer
    return [rise]


def _sum(one: Field, other: Field) -> Field:
    place = f"{one.pointer} + {other.pointer}"
    return Field(place, one.value + other.value) if one and other else Field.unreadable(place)


def _check_response(run: BenchmarkRun, measurement: Field) -> None:
    _, findings, profile, config = run
    limit = config["requested_max_tokens"]
    findings.equal("gate.measurement.same-run", measurement["engine"], profile["engine"])
    findings.equal("gate.measurement.same-run", measurement["model"], profile["served_model"])
    findings.equal("gate.measurement.same-run", measurement["requested_max_tokens"], limit)

    headers, visible, complete = (measurement[key] for key in TIMES)
    if headers and visible and visible.value <= headers.value:
        findings.add("gate.measurement.time-order", visible, f"more than {headers}")
    findings.at_most("gate.measurement.time-order", visible, complete)

    usage = measurement["usage"]
    prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
    findings.equal("gate.measurement.total-tokens", usage["total_tokens"], _sum(prompt, completion))
    findings.at_most("gate.measurement.token-limit", completion, limit)
    findings.at_most("gate.measurement.fits-context", prompt, config["context"].optional)
    if measurement["finish_reason"].value == "length" and completion and limit and completion.value < limit.value:
        findings.add("gate.doubt.short-length", completion, f'{limit}, as the finish reason is "length"')


def check_distinct(run: BenchmarkRun, measurements: Sequence[Field]) -> None:
    first_with: dict[tuple[float, ...], str] = {}
    for measurement in measurements:
        if all(times := [measurement[key] for key in TIMES]):
            first = first_with.setdefault(tuple(each.value for each in times), measurement.file)
            if first != measurement.file:
                rule = "gate.measurement.own-times" if run.is_schema_5 else "gate.doubt.identical-samples"
                run.findings.add(rule, measurement, "times that differ from other samples", f"the same as {first}")


def check_no_extra_samples(run: BenchmarkRun) -> None:
    numbers = sample_numbers(run.profile)
    for name in sorted(run.bundle.names):
        found = re.fullmatch(r"(?:prefix-)?measurement-([0-9]+)\.json", name)
        if found and int(found[1]) not in numbers:
            expected = f"measurements 1 to {numbers[-1]} only"
            run.findings.add("gate.doubt.extra-sample", Field(name), expected, "one more, which no figure includes")
