"""Compares what a run left with what its vector expects. Anything that a preparer wrote may be garbage."""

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
from servecheck.reference.trace.store.records import MANIFEST, PRIVATE, PRIVATE_DIGESTS, PRIVATE_MANIFEST
from servecheck.spec.trace.layouts import DEFAULT_WINDOW_SECONDS
from servecheck.vectors.trace.invalid import CHECK_RULES

NO_CRASH = "trace.command.no-crash"
_MAX_FILE_BYTES = 256 << 20
_PROMPT_WORDS = re.compile(r"[a-z](?: [a-z]){4}")


def shown(value: object) -> str:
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


def dig(document: Any, *keys: str | int) -> Any:
    """The value at a path, or None."""
    try:
        for key in keys:
            document = document[key]
    except (LookupError, TypeError):
        return None
    return document


def loose_manifest(run: Run) -> Any:
    """The manifest, unchecked, or None if there is none that is JSON."""
    return json_or_none(read(run, run.root / MANIFEST)) if (run.root / MANIFEST).is_file() else None


def manifest_of(run: Run) -> Any:
    rule = "trace.manifest.keys"
    manifest = json_or_none(read(run, run.root / MANIFEST, rule))
    require(isinstance(manifest, dict), "a JSON object", "something else", rule=rule, where=str(MANIFEST))
    return manifest


@contextlib.contextmanager
def blaming(rule: str) -> Iterator[None]:
    """For a trial that differs from a plain one in one way: whatever goes wrong breaks that way's rule."""
    try:
        yield
    except Violation as violation:
        raise Violation(replace(violation.finding, rule=rule)) from None


def require_end(run: Run) -> None:
    """No signal and no hang. An uncaught exception is left to a case of its own."""
    require(not replace(run.done, stderr="").crash, "an exit", run.done.crash, rule=NO_CRASH)


def require_no_crash(run: Run) -> None:
    require(not run.done.crash, "an orderly exit", run.done.crash, rule=NO_CRASH)


def require_success(run: Run) -> None:
    require_no_crash(run)
    if run.done.exit_code and not run.expect["eligible"]:
        not_applicable("the preparer refuses a trace that has no eligible row, as it should")
    if run.done.exit_code:
        manifest = loose_manifest(run)
        # Dropped rows may be wrong, so a preparer that checks them has not got the tokens wrong.
        same_rows = dig(manifest, "source", "eligible_requests") == len(run.expect["eligible"])
        for check, rule in CHECK_RULES.items() if same_rows else ():
            count = dig(manifest, "block_contract", "failures", check)
            blamed = "trace.identity.tokens" if check == LENGTHS else rule
            require(not count, f"no {check} in a valid trace", shown(count), rule=blamed)
        fail("exit status 0", run.done.exit_code, rule="trace.command.succeeds")


def require_refusal(run: Run) -> None:
    require_end(run)
    require(run.done.exit_code, "a refusal", "exit status 0")
    require(dig(loose_manifest(run), "status") != "pass", "a refusal", "a manifest with status pass")


def requests_of(run: Run, threshold: dict[str, Any]) -> tuple[str, list[Any]]:
    """The name and the lines of a threshold's private file."""
    path = data_files(run, threshold)[1]
    requests = [json_or_none(line) for line in read(run, path).split(b"\n") if line]
    for line, request in enumerate(requests, 1):
        holds, where = type(dig(request, "source_index")) is int, f"{place(run, path)}, line {line}"
        require(holds, "an object with a source_index", shown(request), rule="trace.files.requests", where=where)
    return place(run, path), requests


def paired_requests(run: Run) -> Iterator[tuple[str, Any, Any]]:
    """The place, the expected value and the value of each private request that stands for an eligible row."""
    eligible = {row["source_index"]: json.loads(row["request"]) for row in run.expect["eligible"]}
    for threshold in run.expect["thresholds"]:
        name, requests = requests_of(run, threshold)
        for line, request in enumerate(requests, 1):
            if expected := eligible.get(request["source_index"]):
                yield f"{name}, line {line}", expected, request


def require_bytes(run: Run, half: int) -> None:
    """`half` is 0 for the public files and 1 for the private ones."""
    for threshold in run.expect["thresholds"]:
        path = data_files(run, threshold)[half]
        lines = (data.splitlines(keepends=True) for data in (contents(run.expect, threshold)[half], read(run, path)))
        for line, (expected, actual) in enumerate(zip_longest(*lines, fillvalue=b""), 1):
            if expected != actual:
                column = next(at for at, (a, b) in enumerate(zip_longest(expected, actual)) if a != b)
                start = max(column - 30, 0)
                excerpts = (repr(text[start : column + 40])[1:] if text else "no line" for text in (expected, actual))
                fail(*excerpts, where=f"{place(run, path)}, line {line}, column {column + 1}")


def require_within(expected: Any, actual: Any, pointer: str = "") -> None:
    """The manifest has these values, and may have more keys."""
    where = f"the manifest's {pointer}"
    if isinstance(expected, dict):
        for key, value in expected.items():
            require_within(value, dig(actual, key), f"{pointer}/{key}")
    elif isinstance(expected, list):
        count = len(actual) if isinstance(actual, list) else shown(actual)
        require(count == len(expected), f"{len(expected)} entries", count, where=where)
        for index, value in enumerate(expected):
            require_within(value, actual[index], f"{pointer}/{index}")
    else:
        require(expected == actual and not isinstance(actual, bool), shown(expected), shown(actual), where=where)


def require_schema(run: Run) -> None:
    fault = schema_fault("trace", "manifest", manifest_of(run))
    require(not fault, "a manifest that follows the schema", f"a fault {fault}", rule="trace.manifest.keys")


def require_facts(run: Run, window: float | None = None) -> None:
    """The manifest's counts and rates are right. Without `window`, the rates may be per any window that is allowed."""
    manifest, widest = manifest_of(run), run.expect["thresholds"][-1]
    require_within(facts(run.expect), manifest)
    spans = [_arrival_span(rows) for rows in (run.expect["eligible"], selected_rows(run.expect, widest))]
    windows = [window] if window else [*spans, DEFAULT_WINDOW_SECONDS]
    counts = [len(threshold["selected"]) for threshold in run.expect["thresholds"]]
    stated = [dig(entry, "request_rate") for entry in manifest["thresholds"]]

    def is_rate(rate: Any, count: int, seconds: float) -> bool:
        if not seconds:
            return not rate
        return type(rate) in (int, float) and rate < 1e300 and math.isclose(rate, count / seconds, rel_tol=1e-6)

    fits = any(all(map(is_rate, stated, counts, repeat(seconds))) for seconds in windows)
    expected = [count / windows[0] if windows[0] else None for count in counts]
    require(fits, shown(expected), shown(stated), where="the manifest's values of request_rate")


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
    require_within({"thresholds": entries}, manifests[MANIFEST])
    for name, manifest in manifests.items():
        stated, digests = dig(manifest, "source", "trace_sha256"), trace_digests(run)
        require(stated in [None, *digests], digests[0], shown(stated), where=f"{name}, /source/trace_sha256")
        for (index, threshold), key in product(enumerate(run.expect["thresholds"]), PRIVATE_DIGESTS):
            stated, where = dig(manifest, "thresholds", index, key), f"{name}, /thresholds/{index}/{key}"
            require(stated in (None, threshold[key]), threshold[key], shown(stated), where=where)


def public_files(run: Run) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file in the bundle's folder that is outside private/."""
    for path in sorted(run.root.rglob("*")):
        if path.is_file() and not path.is_relative_to(run.root / PRIVATE):
            yield place(run, path), read(run, path)


def stated_paths(run: Run) -> Iterator[tuple[str, Path, Any]]:
    """The key, the true path and the stated value of each path in the manifest."""
    manifest = manifest_of(run)
    for key, path in (("trace", run.trace), ("model", run.model)):
        yield f"/source/{key}", path, dig(manifest, "source", key)
    for index, threshold in enumerate(run.expect["thresholds"]):
        for key, path in zip(PATHS, data_files(run, threshold), strict=True):
            yield f"/thresholds/{index}/{key}", path, dig(manifest, "thresholds", index, key)


def prompt_text_in(run: Run, text: str) -> str | None:
    """Nearly every prompt has a run of single letters, which no escaping changes and no other text has."""
    return next((found for found in _PROMPT_WORDS.findall(text) if found in run.vector.input["trace"]), None)


def names_line(text: str, line: int) -> bool:
    return bool(re.search(rf"(?<![\w./-]){line}(?![\w/]|\.\d)", text))


def require_option(run: Run) -> None:
    """For a rule that binds only a preparer that accepts the trial's extra option."""
    require_no_crash(run)
    if run.done.exit_code and not (run.root / MANIFEST).exists():
        not_applicable("the preparer does not accept this option")
