"""Bundles that pass: valid ones, and doubtful ones, for which a checker should print a warning."""

import json
import re
from collections.abc import Iterator
from typing import Any

from servecheck.reference.gate.bundle import SCHEMA_5
from servecheck.vectors.gate.builder import END, FINISH, MODEL, PROGRAM, RECEIPT, ROLE, USAGE, BundleBuilder, sha256
from servecheck.vectors.gate.edits import change, copy_file, drop, insert, put, remove, replace, rewrite, special, write
from servecheck.vectors.gate.packing import SCHEMAS, doubtful, passing, valid
from servecheck.vectors.store import Vector

BOM = "\ufeff"
STREAMS = "*stream-2.sse"
LOG = "server-2.log"
ONE_TOKEN_SHORT = (
    put("prefix-measurement-2.json/usage/completion_tokens", 3),
    put("prefix-measurement-2.json/visible_event_count", 3),
    drop("prefix-stream-2.sse/4"),
)
_TIMES = {"header_ttfb_seconds": 0.125, "first_visible_event_seconds": 16, "completion_seconds": 16.5}
IDENTICAL_TIMES = [put(f"measurement-?.json/{key}", seconds) for key, seconds in _TIMES.items()]


def valid_vectors() -> Iterator[Vector]:
    for schema in SCHEMAS:
        name = "open-plain" if schema == SCHEMA_5 else f"schema-{schema}"
        yield valid(name, "valid", f"refusing gate schema {schema}", schema=schema)
    for section in (_edges, _json_forms, _unknown, _event_streams, _chunk_forms, _logs, _paths_and_text):
        yield from section()
    yield valid("below-threshold", "excused", "requiring receipts for a short prompt", threshold=6001)
    yield valid(
        "schema-2-below-threshold", "excused", "requiring a preflight for a short prompt", schema=2, threshold=9000
    )


def _edges() -> Iterator[Vector]:
    def edge(name: str, catches: str, *edits: Any, **shape: Any) -> Vector:
        """A bundle with a value at the very limit of what the rules allow."""
        return valid(name, "valid", catches, *edits, **shape)

    yield edge("with-binary", "leaving the binary's digest out of the result", binary=True)
    yield edge("small-context", "not capping the sliding window at the context", context=512, prompt_tokens=300)
    yield edge("full-context", "requiring room to spare in the context", context=6023)
    yield edge("one-token", "requiring more than one token", max_tokens=1, appended=1)
    yield edge("zero-threshold", "treating a threshold of 0 as missing", threshold=0)
    slower = "gate.accept.valid", "gate.checker.result", "gate.doubt.no-speedup"
    yield passing("prefix-slower", slower, "requiring a speed-up above 1", prefix_seconds=(25.5, 27.25, 25.125))
    yield edge("zero-header-time", "taking 0 s for negative", put("*measurement-1.json/header_ttfb_seconds", 0))
    yield edge(
        "complete-at-first-event",
        "requiring the completion strictly after the first event",
        put("measurement-1.json/completion_seconds", 21.5),
        put("prefix-measurement-1.json/completion_seconds", 0.4375),
    )
    for name, load, busy in (("at-limit", 0.4, 20), ("zero", 0, 0)):
        yield edge(
            f"loads-{name}",
            "refusing a load that equals a limit",
            put("host-preflight-1.json/load_per_logical_cpu", load),
            put("host-preflight-1.json/short_window_busy_cpu_percent", busy),
            put("host-monitor-1.ndjson/1/load_per_logical_cpu", load),
        )
    yield edge(
        "stricter-receipts",
        "requiring a receipt's limit to equal the policy's",
        put("host-preflight-2.json/max_load_per_logical_cpu", 0.3),
        put("host-preflight-2.json/max_short_window_busy_cpu_percent", 10),
        put("host-monitor-2.ndjson/0/max_load_per_logical_cpu", 0.3),
    )
    yield edge(
        "rounded-means",
        "comparing means exactly",
        change("summary.json/mean_first_visible_event_seconds", lambda seconds: seconds + 8e-7),
        change("prefix-summary.json/mean_completion_seconds", lambda seconds: seconds - 8e-7),
    )
    stopped = put("prefix-measurement-2.json/finish_reason", "stop")
    yield edge("early-stop", "requiring every response to reach the limit", stopped, *ONE_TOKEN_SHORT)
    yield edge(
        "other-finish-reasons",
        "knowing only stop and length",
        put("prefix-measurement-1.json/finish_reason", "content_filter"),
        put("prefix-measurement-3.json/finish_reason", "tool_calls"),
    )
    yield edge("fewer-visible-events", "requiring an exact count", put("*measurement-3.json/visible_event_count", 3))
    yield edge(
        "cached-tokens",
        "refusing cached tokens that agree",
        put("measurement-1.json/usage/prompt_tokens_details", {"cached_tokens": 0}),
        put("prefix-measurement-1.json/usage/prompt_tokens_details", {"cached_tokens": 6000}),
    )
    system = {"role": "system", "content": "Be brief."}
    yield edge("system-message", "requiring exactly three messages", insert("prefix-request-*/messages/0", system))


def _json_forms() -> Iterator[Vector]:
    def respelled(**style: Any) -> Any:
        return lambda text: json.dumps(json.loads(text), **style)

    def as_floats(text: str) -> str:
        return re.sub(r"(?<=[:\[])(\d+)(?=[,}\]])", r"\1.0", text)

    for name, catches, edit in (
        ("json-bom", "refusing a BOM", rewrite("*[g2].json", lambda text: BOM + text)),
        ("summary-bom", "refusing a BOM", rewrite("*summary.json", lambda text: BOM + text)),
        ("json-indented", "reading JSON by lines", rewrite("*[g2].json", respelled(indent=1))),
        ("json-crlf", "refusing CRLF", replace("*json", "\n", "\r\n")),
        ("json-sorted-keys", "comparing objects as text", rewrite("*measurement-2.json", respelled(sort_keys=True))),
        ("json-escapes", "comparing strings as text", replace("*-2.json", "gemma4", r"gemm\u00614")),
        ("float-http-code", "refusing 200.0", replace("*measurement-1.json", ":200,", ":200.0,")),
        ("float-counts", "refusing whole counts with a point", rewrite("*-3.json", as_floats)),
        ("float-config", "putting 6000.0 into a log line", rewrite("*-config.json", as_floats)),
        ("exponent", "refusing 6e3", replace("*measurement-2.json", ":6000,", ":6e3,")),
        ("monitor-blank-lines", "refusing blank lines", replace("host-monitor-2.ndjson", "\n", "\n\n  \n")),
        ("monitor-no-last-newline", "requiring a last newline", rewrite("host-monitor-2.ndjson", str.rstrip)),
        ("monitor-bom", "refusing a BOM", rewrite("host-monitor-2.ndjson", lambda text: BOM + text)),
    ):
        yield valid(name, "json-forms", catches, edit)


def _unknown() -> Iterator[Vector]:
    note = {"by": "a later version", "nan": "NaN", "list": [1, {"by": None}]}
    places = ("*-config.json", "gate-config.json/host_policy", "*summary.json", "*-1.json", "*measurement-1.json/usage")
    lines = ("host-monitor-1.ndjson/0", "*stream-1.sse/1")
    yield valid(
        "unknown-fields", "unknown", "refusing unknown fields", *(put(f"{at}/note", note) for at in places + lines)
    )
    files = write("notes.txt", "cool room\n"), write("scratch.json", "{"), special("plots", becomes="directory")
    yield valid("unknown-files", "unknown", "reading every file", *files)
    yield valid("no-receipt-no-binary", "unknown", "requiring a receipt with no binary given", remove(RECEIPT))
    bare_request = (drop(f"prefix-request-2.json/{key}") for key in ("stream", "stream_options", "max_tokens"))
    yield valid("bare-request", "unknown", "requiring a request's optional fields", *bare_request)
    bare_chunks = (drop(f"{STREAMS}/{n}/{key}") for n in range(END) for key in ("id", "object", "model", "created"))
    yield valid("bare-chunks", "unknown", "requiring a chunk's optional fields", *bare_chunks)


def _event_streams() -> Iterator[Vector]:
    for name, catches, edit in (
        ("crlf", "splitting at LF alone", replace(STREAMS, "\n", "\r\n")),
        ("cr", "not splitting at a lone CR", replace(STREAMS, "\n", "\r")),
        ("mixed-line-ends", "requiring one kind of line end", replace(STREAMS, "\n\n", "\r\n\n", 3)),
        ("bom", "refusing a BOM", rewrite(STREAMS, lambda text: BOM + text)),
        ("no-space", "requiring a space after the colon", replace(STREAMS, "data: ", "data:")),
        ("comments", "reading comments", replace(STREAMS, "data: {", ': data: {"error":1}\n\n:\ndata: {')),
        ("comment-after-done", "requiring [DONE] on the last line", rewrite(STREAMS, lambda text: text + ": bye\n\n")),
        ("id-field", "refusing the id field", replace(STREAMS, "}\n\n", "}\nid: 7\n\n")),
        ("event-field", "refusing the event field", replace(STREAMS, "data: ", "event: message\ndata: ")),
        ("retry-field", "counting a stream block without data as an event", insert(f"{STREAMS}/0", "retry: 3000")),
        ("data-over-lines", "reading each data line alone", replace(STREAMS, ',"choices"', ',\ndata: "choices"')),
        ("no-blank-line-after-done", "dropping an unclosed [DONE]", replace(STREAMS, "[DONE]\n\n", "[DONE]\n")),
        ("no-newline-after-done", "dropping an unfinished line", replace(STREAMS, "[DONE]\n\n", "[DONE]")),
        ("more-blank-lines", "taking blank lines for events", replace(STREAMS, "\n\n", "\n\n\n\n\n")),
    ):
        yield valid(f"sse-{name}", "event-streams", catches, edit)
    for name, catches, content in (
        ("unicode-line-ends", "splitting at U+2028 or U+0085", " a\u2028b\u0085c"),
        ("markers-in-content", "searching the raw text", ' data: [DONE] event: error {"error":1}'),
    ):
        edit = put("prefix-stream-2.sse/2/choices/0/delta/content", content)
        yield valid(f"sse-{name}", "event-streams", catches, edit)


def _chunk_forms() -> Iterator[Vector]:
    def running(events: list[Any]) -> list[Any]:
        prompt = events[USAGE]["usage"]["prompt_tokens"]
        for count in range(1, FINISH):
            usage = {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}
            events[count]["usage"] = usage
        return events

    def usage_on_finish(events: list[Any]) -> list[Any]:
        events[FINISH]["usage"] = events.pop(USAGE)["usage"]
        return events

    def content_on_finish(events: list[Any]) -> list[Any]:
        events[FINISH]["choices"][0]["delta"] = events[FINISH - 1]["choices"][0]["delta"]
        return events[: FINISH - 1] + events[FINISH:]

    null_usage = (put(f"{STREAMS}/{n}/usage", None) for n in range(USAGE))
    yield valid("usage-null", "chunk-forms", "refusing usage: null", *null_usage)
    for name, catches, edit in (
        ("running-usage", "taking the first usage", change(STREAMS, running)),
        ("usage-on-finish", "requiring a usage chunk of its own", change(STREAMS, usage_on_finish)),
        ("content-on-finish", "refusing content on the last chunk", change(STREAMS, content_on_finish)),
        ("no-role-chunk", "skipping the first chunk", drop(f"{STREAMS}/{ROLE}")),
        ("null-content", "refusing content: null", put(f"{STREAMS}/{ROLE}/choices/0/delta/content", None)),
    ):
        yield valid(name, "chunk-forms", catches, edit)


def _logs() -> Iterator[Vector]:
    def stamped(text: str) -> str:
        return "".join(f"2026-03-01T09:00:0{n}Z {line}\n" for n, line in enumerate(text.splitlines()))

    progress = insert(f"{LOG}/1", "gem: prompt prefill 1500/6000 tokens (25.00%)")
    yield valid("log-timestamps", "logs", "matching from a line's start", rewrite(LOG, stamped))
    yield valid("log-crlf", "logs", "matching to a line's end", replace(LOG, "\n", "\r\n"))
    yield valid("log-other-lines", "logs", "requiring adjacent lines", insert(f"{LOG}/2", "gem: slot 0 idle"), progress)
    not_utf8 = special(LOG, hex=(b"token \xe2\x82\n" + BundleBuilder().text(LOG).encode()).hex())
    yield valid("log-not-utf8", "logs", "decoding a log strictly", not_utf8)


def _paths_and_text() -> Iterator[Vector]:
    def case(name: str, catches: str, *edits: Any, **shape: Any) -> Vector:
        return valid(name, "paths-and-text", catches, *edits, **shape)

    yield case(
        "path-with-equals",
        "parsing a path that has = as an assignment",
        bundle="ctx=12288",
        model_file="inputs/q=4.gguf",
        binary=True,
    )
    yield case("model-path-with-backslash", "misreading sha256sum's escapes", model_file="inputs/a\\b.gguf")
    yield case("prompt-path-with-spaces", "not quoting a path in a shell", prompt_file="inputs/t=0 é 'long' prompt.txt")
    yield case("extension-ends-in-newline", "trimming the extension text", extension="And how many left?\n")
    yield case("extension-with-symbols", "not quoting it in a shell", extension=' "Wie viele?" \\n $HOME 船 🚢\n\t2.')
    yield case("upper-case-receipt", "comparing digests as text", rewrite(RECEIPT, str.upper), binary=True)
    yield case("bare-receipt", "requiring a name after the digest", write(RECEIPT, sha256(PROGRAM)), binary=True)
    link = special("../inputs/model.gguf", link="blob")
    yield case("linked-model", "refusing a link to the model", write("../inputs/blob", MODEL), link)


def doubtful_vectors() -> Iterator[Vector]:
    marker = write("host-monitor-2.failure.txt", "load 0.9 twice\n")
    for kind, name in (("", "cold"), ("prefix-", "prefix")):
        fourth = copy_file(f"{kind}measurement-1.json", f"{kind}measurement-4.json")
        yield doubtful(f"fourth-{name}-measurement", "extra-sample", "ignoring a sample beyond the last", fourth)
    yield doubtful("identical-samples", "identical-samples", "not noticing identical samples", *IDENTICAL_TIMES)
    one_row = change("host-monitor-3.ndjson", lambda rows: rows[:1])
    yield doubtful("one-monitor-row", "few-monitor-rows", "not counting the monitor's rows", one_row)
    yield doubtful("marker-in-schema-1", "excused-failure", "ignoring the marker silently", marker, schema=1)
    yield doubtful("marker-below-threshold", "excused-failure", "ignoring the marker silently", marker, threshold=6001)
    yield doubtful("length-below-limit", "short-length", "not noticing a response that is cut short", *ONE_TOKEN_SHORT)
    yield doubtful("no-speedup", "no-speedup", "passing a dead cache silently", prefix_seconds=(30.5, 32.25, 31.125))
    yield doubtful("model-absent", "unverified-input", "calling it verified", remove("../inputs/model.gguf"))
    yield doubtful("prompt-absent", "unverified-input", "calling it verified", remove("../inputs/prompt.txt"))
