"""Compares the output of a run with what its vector expects. Nothing that a preparer wrote is assumed to be valid."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product, repeat, zip_longest
from pathlib import Path
from typing import Any

from servecheck.conformance.cases import Violation, fail, not_applicable, require
from servecheck.conformance.trace.expected import PATHS, contents, data_files, facts, selected_rows
from servecheck.conformance.trace.target import Run
from servecheck.reference.errors import InputError
from servecheck.reference.files import parse_json
from servecheck.reference.schemas import schema_fault
from servecheck.reference.text import printable
from servecheck.reference.trace.store.checks import LENGTHS
from servecheck.reference.trace.store.records import MANIFEST, PRIVATE, PRIVATE_DIGESTS, PRIVATE_MANIFEST, PUBLIC
from servecheck.spec.trace.layouts import DEFAULT_WINDOW_SECONDS
from servecheck.vectors.trace.invalid import CHECK_RULES

NO_CRASH = "trace.command.no-crash"
_MAX_FILE_BYTES = 256 << 20
_PROMPT_WORDS = re.compile(r"[a-z](?: [a-z]){4}")


def quoted(value: object) -> str:
    return printable(json.dumps(value), 120)


def place(run: Run, path: Path) -> str:
    return str(path.relative_to(run.root))


def read(run: Run, path: Path, rule: str = "trace.files.layout") -> bytes:
    require(path.is_file() and os.access(path, os.R_OK), "a file", "none", rule=rule, where=place(run, path))
    with path.open("rb") as stream:
        return stream.read(min(path.stat().st_size, _MAX_FILE_BYTES))


def json_or_none(data: bytes | str) -> Any:
    with contextlib.suppress(InputError, UnicodeDecodeError):
        return parse_json(data if isinstance(data, str) else data.decode(), "")
    return None


def value_at(document: Any, *keys: str | int) -> Any:
    """The value that these keys and indexes lead to in a JSON document, or None if there is none."""
    try:
        for key in keys:
            document = document[key]
    except (LookupError, TypeError):
        return None
    return document


def unchecked_manifest(run: Run) -> Any:
    """The manifest, unchecked, or None if there is none that is JSON."""
    return json_or_none(read(run, run.root / MANIFEST)) if (run.root / MANIFEST).is_file() else None


def manifest_of(run: Run) -> Any:
    rule = "trace.manifest.keys"
    manifest = json_or_none(read(run, run.root / MANIFEST, rule))
    require(isinstance(manifest, dict), "a JSON object", "something else", rule=rule, where=str(MANIFEST))
    return manifest


@contextlib.contextmanager
def attributed_to(rule: str) -> Iterator[None]:
    """Report any failure in the block under `rule`. For a trial that changes one thing, that change is the cause."""
    try:
        yield
    except Violation as violation:
        raise Violation(replace(violation.finding, rule=rule)) from None


def require_exit(run: Run) -> None:
    """The preparer was not killed and did not hang. A traceback is allowed here, since another case checks for it."""
    require(not replace(run.done, stderr="").crash, "an exit", run.done.crash, rule=NO_CRASH)


def require_no_crash(run: Run) -> None:
    require(not run.done.crash, "an orderly exit", run.done.crash, rule=NO_CRASH)


def require_success(run: Run) -> None:
    require_no_crash(run)
    if run.done.exit_code and not run.expect["eligible"]:
        not_applicable("the preparer refuses a trace that has no eligible row, as it should")
    if run.done.exit_code:
        manifest = unchecked_manifest(run)
        # The dropped rows are faulty on purpose. If the preparer kept them, its failed checks do not show wrong tokens.
        same_rows = value_at(manifest, "source", "eligible_requests") == len(run.expect["eligible"])
        for check, rule in CHECK_RULES.items() if same_rows else ():
            count = value_at(manifest, "block_contract", "failures", check)
            broken = "trace.identity.tokens" if check == LENGTHS else rule
            require(not count, f"no {check} in a valid trace", quoted(count), rule=broken)
        fail("exit status 0", run.done.exit_code, rule="trace.command.succeeds")


def require_refusal(run: Run) -> None:
    require_exit(run)
    require(run.done.exit_code, "a refusal", "exit status 0")
    require(value_at(unchecked_manifest(run), "status") != "pass", "a refusal", "a manifest with status pass")


def requests_of(run: Run, threshold: dict[str, Any]) -> tuple[str, list[Any]]:
    """The name and the lines of a threshold's private file."""
    path = data_files(run, threshold)[1]
    requests = [json_or_none(line) for line in read(run, path).split(b"\n") if line]
    for line, request in enumerate(requests, 1):
        holds, where = type(value_at(request, "source_index")) is int, f"{place(run, path)}, line {line}"
        require(holds, "an object with a source_index", quoted(request), rule="trace.files.requests", where=where)
    return place(run, path), requests


def paired_requests(run: Run) -> Iterator[tuple[str, Any, Any]]:
    """The place, the expected value and the value of each private request that stands for an eligible row."""
    eligible = {row["source_index"]: json.loads(row["request"]) for row in run.expect["eligible"]}
    for threshold in run.expect["thresholds"]:
        name, requests = requests_of(run, threshold)
        for line, request in enumerate(requests, 1):
            if expected := eligible.get(request["source_index"]):
                yield f"{name}, line {line}", expected, request


def require_bytes(run: Run, half: str) -> None:
    """The data files of the public or the private half have exactly the bytes of a bundle that is not redacted."""
    index = [PUBLIC, PRIVATE].index(half)
    for threshold in run.expect["thresholds"]:
        path = data_files(run, threshold)[index]
        lines = (data.splitlines(keepends=True) for data in (contents(run.expect, threshold)[index], read(run, path)))
        for line, (expected, actual) in enumerate(zip_longest(*lines, fillvalue=b""), 1):
            if expected != actual:
                column = next(at for at, (a, b) in enumerate(zip_longest(expected, actual)) if a != b)
                start = max(column - 30, 0)
                excerpts = (repr(text[start : column + 40])[1:] if text else "no line" for text in (expected, actual))
                fail(*excerpts, where=f"{place(run, path)}, line {line}, column {column + 1}")


def require_values(expected: Any, actual: Any, pointer: str = "") -> None:
    """The manifest has the expected values. It may have further keys."""
    where = f"the manifest's {pointer}"
    if isinstance(expected, dict):
        for key, value in expected.items():
            require_values(value, value_at(actual, key), f"{pointer}/{key}")
    elif isinstance(expected, list):
        count = len(actual) if isinstance(actual, list) else quoted(actual)
        require(count == len(expected), f"{len(expected)} entries", count, where=where)
        for index, value in enumerate(expected):
            require_values(value, actual[index], f"{pointer}/{index}")
    else:
        require(expected == actual and not isinstance(actual, bool), quoted(expected), quoted(actual), where=where)


def require_schema(run: Run) -> None:
    fault = schema_fault("trace", "manifest", manifest_of(run))
    require(not fault, "a manifest that follows the schema", f"a fault {fault}", rule="trace.manifest.keys")


def require_facts(run: Run, window: float | None = None) -> None:
    """The manifest's counts and rates are right. Without `window`, the rates may be per any window that is allowed."""
    manifest, widest = manifest_of(run), run.expect["thresholds"][-1]
    require_values(facts(run.expect), manifest)
    spans = [_arrival_span(rows) for rows in (run.expect["eligible"], selected_rows(run.expect, widest))]
    windows = [window] if window else [*spans, DEFAULT_WINDOW_SECONDS]
    counts = [len(threshold["selected"]) for threshold in run.expect["thresholds"]]
    stated = [value_at(entry, "request_rate") for entry in manifest["thresholds"]]

    def is_rate(rate: Any, count: int, seconds: float) -> bool:
        if not seconds:
            return not rate
        return type(rate) in (int, float) and rate < 1e300 and math.isclose(rate, count / seconds, rel_tol=1e-6)

    fits = any(all(map(is_rate, stated, counts, repeat(seconds))) for seconds in windows)
    expected = [count / windows[0] if windows[0] else None for count in counts]
    require(fits, quoted(expected), quoted(stated), where="the manifest's values of request_rate")


def _arrival_span(rows: list[dict[str, Any]]) -> float:
    times: list[float] = [json.loads(row["request"])["arrived_at"] for row in rows]
    return max(times, default=0) - min(times, default=0)


def trace_digests(run: Run) -> list[str]:
    """The SHA-256 of the trace file and, if it is gzipped or has a byte order mark, of the text within it."""
    stored = run.trace.read_bytes()
    forms = [stored, stored if stored.startswith((b"{", b"\n")) else run.vector.input["trace"].encode()]
    return [hashlib.sha256(form).hexdigest() for form in forms]


def require_digests(run: Run) -> None:
    """The public manifest has the digest of each CSV. Any other digest that either manifest gives is right too."""
    manifests = {MANIFEST: manifest_of(run)}
    if (run.root / PRIVATE_MANIFEST).is_file():
        manifests[PRIVATE_MANIFEST] = json_or_none(read(run, run.root / PRIVATE_MANIFEST))
    csv_files = [read(run, data_files(run, threshold)[0]) for threshold in run.expect["thresholds"]]
    entries = [{"frontier_csv_sha256": hashlib.sha256(data).hexdigest()} for data in csv_files]
    require_values({"thresholds": entries}, manifests[MANIFEST])
    for name, manifest in manifests.items():
        stated, digests = value_at(manifest, "source", "trace_sha256"), trace_digests(run)
        require(stated in [None, *digests], digests[0], quoted(stated), where=f"{name}, /source/trace_sha256")
        for (index, threshold), key in product(enumerate(run.expect["thresholds"]), PRIVATE_DIGESTS):
            stated, where = value_at(manifest, "thresholds", index, key), f"{name}, /thresholds/{index}/{key}"
            require(stated in (None, threshold[key]), threshold[key], quoted(stated), where=where)


def public_files(run: Run) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file in the bundle's folder that is outside private/."""
    for path in sorted(run.root.rglob("*")):
        if path.is_file() and not path.is_relative_to(run.root / PRIVATE):
            yield place(run, path), read(run, path)


def stated_paths(run: Run) -> Iterator[tuple[str, Path, Any]]:
    """The key, the true path and the stated value of each path in the manifest."""
    manifest = manifest_of(run)
    for key, path in (("trace", run.trace), ("model", run.model)):
        yield f"/source/{key}", path, value_at(manifest, "source", key)
    for index, threshold in enumerate(run.expect["thresholds"]):
        for key, path in zip(PATHS, data_files(run, threshold), strict=True):
            yield f"/thresholds/{index}/{key}", path, value_at(manifest, "thresholds", index, key)


def prompt_text_in(run: Run, text: str) -> str | None:
    """An excerpt of a prompt in `text`, if any. Test prompts have runs of single letters, which survive escaping."""
    return next((found for found in _PROMPT_WORDS.findall(text) if found in run.vector.input["trace"]), None)


def names_line(text: str, line: int) -> bool:
    return bool(re.search(rf"(?<![\w./-]){line}(?![\w/]|\.\d)", text))


def require_option(run: Run) -> None:
    """End the case as not applicable if the preparer rejected the trial's optional flag."""
    require_no_crash(run)
    if run.done.exit_code and not (run.root / MANIFEST).exists():
        not_applicable("the preparer does not accept this option")
