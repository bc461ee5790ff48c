"""Bundles with a fault in the measurements, the streams, the requests and the logs."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

from servecheck.vectors.gate.builder import DONE, END, FINISH, USAGE
from servecheck.vectors.gate.edits import change, copy, detach, drop, insert, move, put, replace, rewrite
from servecheck.vectors.gate.packing import invalid
from servecheck.vectors.store import Vector


def vectors() -> Iterator[Vector]:
    # Put each fault into a cold response and an extension, across samples, to catch a checker that skips some.
    for label, kind, numbers in (("cold", "", (1, 2, 3)), ("prefix", "prefix-", (3, 1, 2))):
        for section, faults in (("", _measurement_faults), ("stream-", _stream_faults)):
            by_sample = [faults(f"{kind}measurement-{n}.json", f"{kind}stream-{n}.sse") for n in numbers]
            for index, variants in enumerate(zip(*by_sample, strict=True)):
                name, rule, catches, *edits = variants[index % len(variants)]
                yield invalid(f"{label}-{section}{name}", rule, catches, *edits)
    yield from _odd_values()
    yield from _prompts()
    yield from _requests()
    yield from _logs()


def _measurement_faults(file: str, _stream: str) -> Iterator[tuple[Any, ...]]:
    for name, rule, key, value in (
        ("schema-2", "fields", "schema_version", 2),
        ("other-engine", "same-run", "engine", "gem-native-c-cuda"),
        ("other-model", "same-run", "model", "gemma3"),
        ("other-limit", "same-run", "requested_max_tokens", 8),
        ("http-500", "http-ok", "http_code", 500),
        ("header-time-negative", "fields", "header_ttfb_seconds", -0.01),
        ("complete-too-early", "time-order", "completion_seconds", 0.25),
        ("no-visible-events", "fields", "visible_event_count", 0),
        ("visible-events-fraction", "fields", "visible_event_count", 2.5),
        ("finish-unknown", "fields", "finish_reason", "abort"),
        ("no-completion", "fields", "usage/completion_tokens", 0),
        ("completion-above-limit", "token-limit", "usage/completion_tokens", 5),
        ("total-wrong", "total-tokens", "usage/total_tokens", 6010),
        ("prompt-wrong", "prompt-tokens", "usage/prompt_tokens", 6001),
    ):
        yield name, f"measurement.{rule}", f"not checking {file}/{key}", put(f"{file}/{key}", value)
    yield ("header-time-missing", "measurement.fields", "reading it as 0 seconds", drop(f"{file}/header_ttfb_seconds"))
    same_moment = (put(f"{file}/{key}", 0.25) for key in ("header_ttfb_seconds", "first_visible_event_seconds"))
    yield "visible-with-headers", "measurement.time-order", "allowing equal times", *same_moment
    cached = put(f"{file}/usage/prompt_tokens_details", {"cached_tokens": 0 if "prefix" in file else 6000})
    yield "cached-tokens-wrong", "measurement.cached-tokens", "ignoring cached_tokens in the usage", cached


def _stream_faults(measurement: str, file: str) -> Iterator[tuple[Any, ...]]:
    error = {"error": {"message": "out of memory", "type": "server_error"}}
    silent = (put(f"{file}/{n}/choices/0/delta/content", "") for n in range(1, FINISH))
    other_usage = change(f"{file}/{USAGE}/usage", lambda usage: {**usage, "completion_tokens": 3})
    stop = put(f"{file}/{FINISH - 1}/choices/0/finish_reason", "stop")
    for name, rule, catches, *edits in (
        ("error-chunk", "no-error", "ignoring an error", insert(f"{file}/3", error)),
        ("not-json", "chunks", "reading only data that starts with a brace", insert(f"{file}/2", "data: oops")),
        ("no-done", "done", "accepting a stream without [DONE]", drop(f"{file}/{END}")),
        ("early-done", "done", "looking at the last event only", insert(f"{file}/3", DONE)),
        ("mixed-ids", "one-response", "accepting two ids in one stream", put(f"{file}/3/id", "cmpl-other")),
        ("other-model", "one-response", "checking the first chunk only", put(f"{file}/2/model", "gemma3")),
        ("no-content", "content", "counting empty deltas as content", *silent),
        ("content-after-finish", "content", "ignoring the order of chunks", move(f"{file}/{FINISH}", FINISH - 1)),
        ("fewer-events", "visible-count", "counting the role chunk, or not counting", drop(f"{file}/2")),
        ("two-finishes", "finish", "taking the last finish reason", stop),
        ("other-finish", "finish", "not comparing it", detach(file), put(f"{measurement}/finish_reason", "stop")),
        ("other-usage", "usage", "comparing only part of the usage", other_usage),
    ):
        yield name, f"stream.{rule}", catches, *edits


def _odd_values() -> Iterator[Vector]:
    files = cycle(
        ("measurement-2.json", "prefix-measurement-3.json", "measurement-3.json", "prefix-measurement-1.json")
    )
    for name, key, value in (
        ("measurement-schema-true", "schema_version", True),
        ("header-time-null", "header_ttfb_seconds", None),
        ("header-time-false", "header_ttfb_seconds", False),
        ("visible-time-string", "first_visible_event_seconds", "0.39"),
        ("completion-time-string", "completion_seconds", "30"),
        ("visible-events-string", "visible_event_count", "4"),
        ("visible-events-true", "visible_event_count", True),
        ("completion-fraction", "usage/completion_tokens", 3.5),
        ("finish-null", "finish_reason", None),
    ):
        place = f"{next(files)}/{key}"
        yield invalid(name, "measurement.fields", f"not checking the type of {place}", put(place, value))
    yield invalid("http-201", "measurement.http-ok", "taking any 2xx", put("measurement-1.json/http_code", 201))

    cold, prefix = "stream-2.sse", "prefix-stream-1.sse"
    late_usage = copy(f"{cold}/{USAGE}", END), put(f"{cold}/{END}/usage/total_tokens", 1)
    flat_error = 'data: {"object":"error","message":"out of memory","code":500}'
    all_other = replace(prefix, '"gemma4"', '"gemma3"')
    for name, rule, catches, *edits in (
        ("error-event", "no-error", "ignoring event types", insert(f"{prefix}/2", 'event: error\ndata: {"code":503}')),
        ("error-no-space", "no-error", "skipping data with no space", insert(f"{cold}/2", 'data:{"error":{"code":1}}')),
        (
            "error-object",
            "no-error",
            "recognising an error event only by its `error` key",
            insert(f"{cold}/2", flat_error),
        ),
        ("cut-chunk", "chunks", "skipping what does not parse", insert(f"{cold}/2", 'data: {"choices":[')),
        ("not-an-object", "chunks", "taking any JSON for a chunk", insert(f"{prefix}/2", "data: 42")),
        ("repeated-key", "chunks", "parsing chunks leniently", replace(cold, '"model"', '"model":"x","model"', 1)),
        ("nan", "chunks", "parsing chunks leniently", replace(prefix, '"index"', '"logprob":NaN,"index"', 1)),
        ("event-after-done", "done", "stopping at [DONE]", move(f"{prefix}/{USAGE}", END)),
        (
            "two-dones",
            "done",
            "ignoring what follows the first [DONE]",
            rewrite(cold, lambda text: f"{text}{DONE}\n\n"),
        ),
        ("done-in-comment", "done", "searching the raw text", put(f"{cold}/{END}", f": {DONE}")),
        ("all-other-model", "one-response", "comparing chunks with each other only", all_other),
        ("usage-chunk-id", "one-response", "skipping chunks with no choice", put(f"{cold}/{USAGE}/id", "cmpl-other")),
        ("no-finish", "finish", "skipping a missing value", drop(f"{prefix}/{FINISH}")),
        ("no-usage", "usage", "skipping a missing value", drop(f"{cold}/{USAGE}")),
        ("last-usage-wrong", "usage", "taking any usage that matches", *late_usage),
    ):
        yield invalid(f"stream-{name}", f"stream.{rule}", catches, *edits)


def _prompts() -> Iterator[Vector]:
    fits = "measurement.fits-context"
    yield invalid("prompt-beyond-context", fits, "accepting a prompt longer than the context", context=4096)
    yield invalid("extended-beyond-context", fits, "checking the cold prompt only", context=6018)
    more = (
        put("prefix-measurement-2.json/reused_prompt_tokens", 6005),
        put("prefix-measurement-2.json/usage/prompt_tokens", 6024),
        put("prefix-summary.json/reused_prompt_tokens", [6000, 6005]),
    )
    yield invalid("reused-wrong", "measurement.prompt-tokens", "checking the sum only", *more)
    yield invalid("appended-zero", "measurement.fields", "accepting an empty extension", appended=0)
    yield invalid("appended-fraction", "measurement.fields", "accepting a fractional count", appended=19.5)


def _requests() -> Iterator[Vector]:
    files = cycle(f"prefix-request-{number}.json" for number in (1, 2, 3))
    for name, rule, key, value in (
        ("other-model", "fields", "model", "gemma3"),
        ("no-history", "history", "messages", [{"role": "user", "content": "And how many left?"}]),
        ("no-messages", "history", "messages", []),
        ("last-not-user", "extension", "messages/2/role", "assistant"),
        ("other-extension", "extension", "messages/2/content", "And how many sank?"),
        ("longer-extension", "extension", "messages/2/content", "And how many left?\n"),
        ("not-streaming", "streaming", "stream", False),
        ("stream-string", "streaming", "stream", "false"),
        ("lower-limit", "token-limit", "max_tokens", 1),
        ("higher-limit", "token-limit", "max_tokens", 5),
    ):
        place = f"{next(files)}/{key}"
        yield invalid(f"request-{name}", f"request.{rule}", f"not checking {place}", put(place, value))
    newline = put("gate-config.json/prefix_extension_text", "And how many left?\n")
    yield invalid("request-trimmed-extension", "request.extension", "trimming the gate's text", newline)


def _logs() -> Iterator[Vector]:
    for name, rule, catches, edit in (
        ("no-cold-prefill", "lines", "not requiring the cold prefill", drop("server-1.log/1")),
        ("no-cache-hit", "lines", "not requiring the cache hit", drop("server-2.log/2")),
        ("no-extended-prefill", "lines", "not requiring the last prefill", drop("server-3.log/3")),
        ("other-reused", "lines", "ignoring the numbers", replace("server-3.log", "(6000 reused", "(5000 reused")),
        ("other-appended", "lines", "ignoring the numbers", replace("server-1.log", " 19 appended", " 18 appended")),
        (
            "unfinished",
            "lines",
            "accepting an unfinished prefill",
            replace("server-2.log", "6000/6000 tokens (100.", "3000/6000 tokens (50."),
        ),
        ("hit-before-cold", "order", "ignoring the order", move("server-2.log/2", 1)),
        ("extended-before-hit", "order", "ordering two lines only", move("server-3.log/3", 2)),
        ("extended-first", "order", "ignoring the order", move("server-1.log/3", 0)),
    ):
        yield invalid(f"log-{name}", f"log.{rule}", catches, edit)
