"""The raw measurements."""

import math
import re
from collections.abc import Sequence

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.profile import sample_numbers

TIMES = ("header_ttfb_seconds", "first_visible_event_seconds", "completion_seconds")
DETAILS = "prompt_tokens_details"
MARK_TOKENS = 32
"""By how much the marks that make prompts new may differ in length."""
TEMPLATE_TOKENS = 32
"""How much of a prompt's end a chat template may rewrite in the next turn."""
WARM_UP_TOKENS, PREAMBLE_TOKENS = 8, 64
"""What a cold prompt may share with a server's own warm-up, and with other prompts in the same template."""


def cold_tokens(run: Run, cold: Field) -> Field:
    return cold["usage"]["prompt_tokens"] if run.renews_prompt else run.gate["prompt_tokens"]


def check_cold(run: Run, measurement: Field) -> None:
    _check_response(run, measurement)
    tokens, wanted = measurement["usage"]["prompt_tokens"], run.gate["prompt_tokens"]
    if not (tokens and wanted):
        return
    slack, shared = 0, WARM_UP_TOKENS if run.is_open else 0
    if run.renews_prompt:
        slack, shared = MARK_TOKENS, max(PREAMBLE_TOKENS, int(tokens.value) // 2)
    if abs(tokens.value - wanted.value) > slack:
        run.faults.add("gate.measurement.prompt-tokens", tokens, f"{wanted}{f' or within {slack}' * bool(slack)}")
    for cached in _cached(measurement):
        if not (type(cached.value) in (int, float) and 0 <= cached.value <= shared):
            run.faults.add("gate.measurement.cached-tokens", cached, f"{'at most ' * bool(shared)}{shared} when cold")


def check_prefix(run: Run, measurement: Field, cold: Field) -> None:
    faults, reused, appended = run.faults, measurement["reused_prompt_tokens"], measurement["appended_prompt_tokens"]
    _check_response(run, measurement)
    faults.equal("gate.measurement.prompt-tokens", measurement["usage"]["prompt_tokens"], _sum(reused, appended))
    for cached in (counts := _cached(measurement)):
        faults.equal("gate.measurement.cached-tokens", cached, reused)
    if not counts and "log" not in run.profile.value and (at := measurement["usage"][DETAILS]["cached_tokens"]):
        faults.add("gate.measurement.hit-evidence", at, "cached tokens, as the profile has no log texts")
    prompt, reply = cold_tokens(run, cold), cold["usage"]["completion_tokens"]
    if prompt and reply and reused and appended:
        # Rounding down to a block of any size keeps more than half, or nothing.
        least, most = math.ceil((prompt.value - TEMPLATE_TOKENS) / 2), int(prompt.value + reply.value)
        if not least <= reused.value <= most:
            expected = f"{max(least, 1)} to {most}, after a cold prompt of {prompt} and its reply"
            faults.add("gate.measurement.prompt-tokens", reused, expected)
        elif (extended := _sum(reused, appended)).value <= prompt.value:
            faults.add("gate.measurement.prompt-tokens", appended, f"more than {prompt} in all", str(extended))


def _cached(measurement: Field) -> list[Field]:
    usage = measurement["usage"]
    return [each for each in (usage[DETAILS]["cached_tokens"], usage["cached_tokens"]) if each.optional]


def _sum(one: Field, other: Field) -> Field:
    place = f"{one.pointer} + {other.pointer}"
    return Field(place, one.value + other.value) if one and other else Field.unreadable(place)


def _check_response(run: Run, measurement: Field) -> None:
    _, faults, profile, gate = run
    limit = gate["requested_max_tokens"]
    faults.equal("gate.measurement.same-run", measurement["engine"], profile["engine"])
    faults.equal("gate.measurement.same-run", measurement["model"], profile["served_model"])
    faults.equal("gate.measurement.same-run", measurement["requested_max_tokens"], limit)

    headers, visible, complete = (measurement[key] for key in TIMES)
    if headers and visible and visible.value <= headers.value:
        faults.add("gate.measurement.time-order", visible, f"more than {headers}")
    faults.at_most("gate.measurement.time-order", visible, complete)

    usage = measurement["usage"]
    prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
    faults.equal("gate.measurement.total-tokens", usage["total_tokens"], _sum(prompt, completion))
    faults.at_most("gate.measurement.token-limit", completion, limit)
    faults.at_most("gate.measurement.fits-context", prompt, gate["context"].optional)
    if measurement["finish_reason"].value == "length" and completion and limit and completion.value < limit.value:
        faults.add("gate.doubt.short-length", completion, f'{limit}, as the finish reason is "length"')


def check_distinct(run: Run, measurements: Sequence[Field]) -> None:
    first_with: dict[tuple[float, ...], str] = {}
    for measurement in measurements:
        if all(times := [measurement[key] for key in TIMES]):
            first = first_with.setdefault(tuple(each.value for each in times), measurement.file)
            if first != measurement.file:
                rule = "gate.measurement.own-times" if run.is_open else "gate.doubt.identical-samples"
                run.faults.add(rule, measurement, "times of its own", f"those of {first}")


def check_no_extra_samples(run: Run) -> None:
    numbers = sample_numbers(run.profile)
    for name in sorted(run.bundle.names):
        found = re.fullmatch(r"(?:prefix-)?measurement-([0-9]+)\.json", name)
        if found and int(found[1]) not in numbers:
            expected = f"measurements 1 to {numbers[-1]} only"
            run.faults.add("gate.doubt.extra-sample", Field(name), expected, "one more, which no figure includes")
