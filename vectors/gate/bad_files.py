"""Bundles with a file that is missing, is not exactly one JSON value, is too large or is not a regular file."""

import dataclasses
from collections.abc import Iterator

from servecheck.vectors.gate.builder import RECEIPT, sha256
from servecheck.vectors.gate.edits import put, remove, replace, rewrite, special, write
from servecheck.vectors.gate.packing import invalid
from servecheck.vectors.gate.unpack import BINARY
from servecheck.vectors.store import Vector

SECRET = "kept-outside-7f3a"
MODEL_FILE, PROMPT_FILE = "../inputs/model.gguf", "../inputs/prompt.txt"
_NEEDED = (
    *("gate-config.json", "print-config.json", "summary.json", "prefix-summary.json", "measurement-3.json"),
    *("prefix-measurement-1.json", "prefix-request-2.json", "server-3.log", "stream-1.sse", "prefix-stream-3.sse"),
    *("host-preflight-2.json", "host-monitor-3.ndjson"),
)


def _stem(file: str) -> str:
    return file.partition(".")[0].rstrip("-123")


def vectors() -> Iterator[Vector]:
    for file in _NEEDED:
        yield invalid(f"no-{_stem(file)}", "files.present", f"skipping an absent {file}", remove(file))
    yield invalid("no-receipt", "files.present", "skipping an absent receipt", remove(RECEIPT), binary=True)
    gone = remove("host-preflight-1.json")
    yield invalid("schema-2-no-preflight", "files.present", "not requiring this file in gate schema 2", gone, schema=2)
    yield invalid("empty-monitor", "files.present", "passing zero rows", write("host-monitor-1.ndjson", ""))
    whole = invalid("no-bundle", "files.present", "passing a folder that does not exist")
    yield dataclasses.replace(whole, input={**whole.input, "arguments": ["elsewhere"]})
    yield from _not_one_value()
    yield from _secrets()
    yield from _hostile()


def _not_one_value() -> Iterator[Vector]:
    rule = "files.one-json-value"
    for file in ("prefix-request-1.json", "host-preflight-3.json"):
        yield invalid(f"blank-{_stem(file)}", rule, "passing a JSON file of white space", write(file, " \n"))
    for file in ("print-config.json", "summary.json", "prefix-request-3.json", "host-preflight-1.json"):
        yield invalid(f"two-documents-{_stem(file)}", rule, "reading only one", rewrite(file, lambda text: text * 2))
    for file, key, first in (
        ("gate-config.json", '"context":', "1"),
        ("measurement-2.json", '"completion_tokens":', "400"),
        ("host-monitor-2.ndjson", '"overloaded":', "true"),
        ("summary.json", '"repetitions":', "3"),
    ):
        repeated = replace(file, key, f"{key}{first},{key}", 1)
        yield invalid(f"repeated-key-{_stem(file)}", rule, "using the last of two equal keys", repeated)
    nan, infinity = float("nan"), float("inf")
    for name, catches, edit in (
        ("nan-mean", "comparing a mean that is NaN", put("summary.json/mean_completion_seconds", nan)),
        ("nan-load", "comparing a load that is NaN", put("host-monitor-1.ndjson/2/load_per_logical_cpu", nan)),
        ("nan-unknown-field", "accepting NaN in JSON", put("print-config.json/rope_scale", nan)),
        (
            "infinite-limit",
            "accepting Infinity",
            put("gate-config.json/host_policy/max_load_per_logical_cpu", infinity),
        ),
        ("cut-json", "crashing on bad JSON", rewrite("prefix-measurement-2.json", lambda text: text[:-20])),
        ("cut-monitor-row", "skipping a row that does not parse", rewrite("host-monitor-3.ndjson", lambda t: t[:-20])),
        ("not-text", "crashing on bytes that are not UTF-8", special("prefix-summary.json", hex="fffe7b00ff")),
    ):
        yield invalid(name, rule, catches, edit)
    yield invalid("gate-config-list", "config.fields", "crashing on a list", write("gate-config.json", "[]\n"))
    yield invalid(
        "measurement-null", "measurement.fields", "skipping a file of null", write("measurement-1.json", "null")
    )


def _secrets() -> Iterator[Vector]:
    def guarded(vector: Vector, rule: str) -> Vector:
        return dataclasses.replace(vector, rules=(*vector.rules, rule), expect={**vector.expect, "secret": SECRET})

    secrets = write(MODEL_FILE, SECRET), write(PROMPT_FILE, SECRET)
    yield guarded(invalid("secret-as-inputs", "digest.prompt", "quoting the prompt", *secrets), "gate.checker.no-leak")
    outside = write("../private.json", f'{{"engine":"{SECRET}"}}\n')
    link = special("print-config.json", link="../private.json")
    linked = invalid("secret-behind-link", "config.fields", "quoting a file outside the bundle", outside, link)
    yield guarded(linked, "gate.checker.no-leak-by-link")


def _hostile() -> Iterator[Vector]:
    for name, file in (
        ("model", MODEL_FILE),
        ("prompt", PROMPT_FILE),
        ("binary", f"../{BINARY}"),
        ("log", "server-2.log"),
    ):
        folder = special(file, becomes="directory")
        yield invalid(f"{name}-is-directory", "files.regular", "accepting a directory", folder, binary=name == "binary")
    unhashed = special(PROMPT_FILE, becomes="directory"), put("gate-config.json/prompt_sha256", "")
    yield invalid("directory-with-no-digest", "config.fields", "matching an empty digest with a failed hash", *unhashed)
    as_empty = special(MODEL_FILE, becomes="directory"), put("gate-config.json/model_sha256", sha256(""))
    yield invalid("directory-as-empty-file", "files.regular", "hashing a directory as no bytes", *as_empty)
    null = special(MODEL_FILE, link="/dev/null"), put("gate-config.json/model_sha256", sha256(""))
    yield invalid("model-is-device", "files.regular", "hashing a device", *null)
    deep = special("prefix-request-2.json", repeat=["[", 200_000])
    yield invalid("deep-nesting", "files.limits", "overflowing the stack", deep)
    blank = special("prefix-stream-2.sse", repeat=["\n", 1_000_001])
    yield invalid("endless-lines", "files.limits", "reading any number of lines", blank)
    yield invalid("huge-file", "files.limits", "reading a file of any size", special("summary.json", zeros=300 << 20))
    for name, file in (("stream", "stream-2.sse"), ("model", MODEL_FILE)):
        yield invalid(f"{name}-is-pipe", "files.regular", "blocking on a named pipe", special(file, becomes="pipe"))
