"""The raw measurements, and the requests that extend a prefix."""

import re
from collections.abc import Sequence

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.profile import sample_numbers
from servecheck.reference.gate.values import MISSING
from servecheck.reference.text import counted

TIMES = ("header_ttfb_seconds", "first_visible_event_seconds", "completion_seconds")


def check_cold(run: Run, measurement: Field) -> None:
    _check_response(run, measurement, Field("a cold prompt", 0))
    run.faults.equal("gate.measurement.prompt-tokens", measurement["usage"]["prompt_tokens"], run.gate["prompt_tokens"])


def check_prefix(run: Run, measurement: Field) -> None:
    reused, appended = measurement["reused_prompt_tokens"], measurement["appended_prompt_tokens"]
    _check_response(run, measurement, reused)
    run.faults.equal("gate.measurement.prompt-tokens", reused, run.gate["prompt_tokens"])
    run.faults.equal("gate.measurement.prompt-tokens", measurement["usage"]["prompt_tokens"], _sum(reused, appended))


def _sum(one: Field, other: Field) -> Field:
    place = f"{one.pointer} + {other.pointer}"
    return Field(place, one.value + other.value) if one and other else Field.unreadable(place)


def _check_response(run: Run, measurement: Field, cacheable: Field) -> None:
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
    faults.at_most("gate.measurement.fits-context", prompt, gate["context"])
    for cached in (usage["prompt_tokens_details"]["cached_tokens"], usage["cached_tokens"]):
        if cached.value not in (None, MISSING):
            faults.equal("gate.measurement.cached-tokens", cached, cacheable)
    if measurement["finish_reason"].value == "length" and completion and limit and completion.value < limit.value:
        faults.add("gate.doubt.short-length", completion, f'{limit}, as the finish reason is "length"')


def check_request(run: Run, request: Field) -> None:
    _, faults, profile, gate = run
    faults.equal("gate.request.fields", request["model"], profile["served_model"])
    messages = request["messages"]
    if messages and not any(map(_can_hold_prompt, messages.value[:-1])):
        actual = f"none among {counted(len(messages.value), 'message')}"
        faults.add("gate.request.history", messages, "an earlier message that can hold the prompt", actual)
    if messages and messages.value:
        last = messages[len(messages.value) - 1]
        faults.equal("gate.request.extension", last["role"], Field("the role that extends a prefix", "user"))
        faults.equal("gate.request.extension", last["content"], gate["prefix_extension_text"])
    limits = [request[key] for key in ("max_tokens", "max_completion_tokens") if request[key].value is not MISSING]
    # A null beside a number is a field left unset; alone, it lifts the limit.
    for limit in [each for each in limits if each.value is not None] or limits:
        faults.equal("gate.request.token-limit", limit, gate["requested_max_tokens"])


def _can_hold_prompt(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") != "assistant" and bool(message.get("content"))


def check_distinct(run: Run, measurements: Sequence[Field]) -> None:
    first_with: dict[tuple[float, ...], str] = {}
    for measurement in measurements:
        if all(times := [measurement[key] for key in TIMES]):
            first = first_with.setdefault(tuple(each.value for each in times), measurement.file)
            if first != measurement.file:
                run.faults.add("gate.doubt.identical-samples", measurement, "times of its own", f"those of {first}")


def check_no_extra_samples(run: Run) -> None:
    numbers = sample_numbers(run.profile)
    for name in sorted(run.bundle.names):
        found = re.fullmatch(r"(?:prefix-)?measurement-([0-9]+)\.json", name)
        if found and int(found[1]) not in numbers:
            expected = f"measurements 1 to {numbers[-1]} only"
            run.faults.add("gate.doubt.extra-sample", Field(name), expected, "one more, which no figure includes")
