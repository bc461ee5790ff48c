"""Checks a bundle against its manifest and against itself."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, repeat, zip_longest
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError
from servecheck.reference.findings import Finding
from servecheck.reference.lines import bounded_json_lines
from servecheck.reference.progress import Advance, Progress, no_progress
from servecheck.reference.trace.ingest.source import Row
from servecheck.reference.trace.store.bundle import Bundle, Fault, PublicRow, require_digest
from servecheck.reference.trace.store.ledger import Ledger
from servecheck.reference.trace.store.records import Request, threshold_name
from servecheck.reference.trace.store.staging import STAGE
from servecheck.reference.trace.verification.leaks import LeakSearch
from servecheck.spec.trace.layouts import IDENTITY_BYTES

_NEED_SOURCE = "trace.identity.hash", "trace.selection.threshold"
_NEED_PRIVATE = "trace.files.requests", "trace.selection.order", "trace.privacy.no-public-text"
_OF_FILES = "trace.files.layout", "trace.files.frontier", "trace.manifest.facts", "trace.manifest.digests"
_OF_ROWS = "trace.selection.output", "trace.selection.length-limit", "trace.identity.blocks", *_NEED_PRIVATE
RULES = "trace.manifest.keys", "trace.checks.verdict", *_OF_FILES, *_OF_ROWS, *_NEED_SOURCE


@dataclass
class Verification:
    problems: list[str] = field(default_factory=list)
    """Each names a file, a place and a cause. The bundle is sound if there are none."""
    warnings: list[str] = field(default_factory=list)
    requests: dict[float, int] = field(default_factory=dict)
    """The number of requests of each threshold that is sound."""
    private_checked: bool = False
    findings: list[Finding] = field(default_factory=list)
    """The same problems, each with the one of RULES that it breaks."""
    undecided: dict[str, str] = field(default_factory=dict)
    """Why a rule is not shown to be kept, even if it has no finding."""


def verify(folder: str | Path, *, progress: Progress = no_progress) -> Verification:
    """Check a whole bundle, or its public half alone, wherever it lies now."""
    result = Verification(undecided=dict.fromkeys(_NEED_SOURCE, "only the source trace could show it kept"))
    with _noting(result, *RULES, form="manifest.keys"):
        _Verifier(Bundle(folder), result).run(progress)
    result.problems = [f"{each.where}: expected {each.expected}, got {each.actual}" for each in result.findings]
    return result


@contextlib.contextmanager
def _noting(result: Verification, *rules: str, form: str = "files.requests") -> Iterator[None]:
    """A step ends at its first fault, which leaves `rules` open. What a reader of JSON refuses breaks `form`."""
    try:
        yield
    except InputError as error:
        place, _, cause = str(error).partition(": ")
        fault = error if isinstance(error, Fault) else Fault(form, place, "the given form", f"another: {cause}")
        result.findings.append(fault.finding)
        result.undecided = dict.fromkeys(rules, f"its check ended early, at {fault.finding.rule}") | result.undecided


class _Verifier:
    def __init__(self, bundle: Bundle, result: Verification) -> None:
        self._bundle, self._result, self._leaks = bundle, result, LeakSearch()
        described = any(entry["real_requests_private_sha256"] for entry in bundle.thresholds)
        self._private = bundle.private if described else None
        self._wider_rows: list[int] | None = None
        """A hash of each row of the last threshold that was checked."""

    def run(self, progress: Progress) -> None:
        bundle, result = self._bundle, self._result
        result.private_checked = self._private is not None
        result.undecided |= dict.fromkeys(() if self._private else _NEED_PRIVATE, "it needs the private half")
        for step in (bundle.require_pass, self._check_manifest, self._gather_public_text):
            with _noting(result):
                step()
        with progress("Verifying", sum(entry["selected_requests"] for entry in bundle.thresholds)) as advance:
            for entry in reversed(bundle.thresholds):
                with _noting(result, *_OF_FILES, *_OF_ROWS):
                    self._check_threshold(entry, advance)
                    result.requests[entry["sampling_u_max"]] = entry["selected_requests"]
        result.findings += [fault.finding for fault in self._leaks.found.values()]

    def _require(self, holds: object, key: str, expected: str, actual: object) -> None:
        if not holds:
            raise Fault("manifest.facts", f"{self._bundle.manifest_path}, {key}", expected, actual)

    def _check_manifest(self) -> None:
        entries, source, size = self._bundle.thresholds, self._bundle.manifest["source"], self._bundle.block_size
        total, eligible, dropped = source["requests"], source["eligible_requests"], source.get("dropped_requests")
        source_size = self._bundle.manifest["block_contract"]["source_block_size"]
        self._require(source_size % size == 0, "source_block_size", f"a multiple of {size}", source_size)
        self._require(eligible <= total, "eligible_requests", f"at most {total}", eligible)
        lost = total - eligible if dropped is None else sum(dropped.values())
        self._require(lost == total - eligible, "dropped_requests", f"{total - eligible} in all", lost)
        names = {threshold_name(entry["sampling_u_max"]) for entry in entries}
        self._require(len(names) == len(entries), "thresholds", "a folder for each", "two that share a folder")
        # Another producer need not state its window, but all its rates must have the same one.
        widest = entries[-1]
        window = source.get("window_seconds") or widest["selected_requests"] / (widest["request_rate"] or math.inf)
        for entry in entries:
            threshold, selected, rate = entry["sampling_u_max"], entry["selected_requests"], entry["request_rate"]
            key, share = f"threshold {threshold}", "all" if threshold == 1 else "a share from 0 to 1"
            fits = selected == eligible if threshold == 1 else 0 <= threshold < 1 and selected <= eligible
            self._require(fits, key, f"{share} of the {eligible} eligible requests", selected)
            self._require(math.isclose(rate * window, selected), key, f"request_rate {selected} / {window}", rate)

    def _gather_public_text(self) -> None:
        bundle = self._bundle
        self._leaks.add_manifest(bundle.manifest_path, bundle.manifest)
        described = {bundle.manifest_path, *(bundle.path(bundle.public, entry) for entry in bundle.thresholds)}
        for parent, folders, files in os.walk(bundle.public):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for path in sorted({Path(parent, name) for name in files + links} - described):
                self._leaks.add_file(path)
                if path.parent.name != STAGE:
                    unknown = "" if self._private else "; without private/, prompts in it cannot be ruled out"
                    self._result.warnings.append(f"{path}: the manifest does not describe this file{unknown}")

    def _check_threshold(self, entry: dict[str, Any], advance: Advance) -> None:
        bundle, ledger, hashes = self._bundle, Ledger(), []
        path, limit = bundle.path(bundle.public, entry), bundle.manifest["source"]["max_model_len"]
        wider = None if self._wider_rows is None else iter(self._wider_rows)
        pairs = self._beside_private(entry, self._private) if self._private else zip(bundle.rows(entry), repeat(None))
        for row, request in pairs:
            place = f"{path}, line {row.line}"
            if row.output_length == 0:
                raise Fault("selection.output", place, "an output of 1 token or more", 0)
            if limit is not None and (total := row.input_length + row.output_length) > limit:
                raise Fault("selection.length-limit", place, f"at most the {limit} tokens of max_model_len", total)
            hashes.append(hash((row.text, request)))
            if wider is None:
                self._enter_blocks(ledger, row)
            elif hashes[-1] not in wider:
                raise Fault("selection.threshold", place, "rows of the next larger threshold, in order", "another")
            advance(1)
        if wider is None:
            self._check_identities(path, ledger, entry)
        self._wider_rows = hashes

    def _enter_blocks(self, ledger: Ledger, row: PublicRow) -> None:
        size = self._bundle.block_size
        sizes = [size] * (row.input_length // size) + [row.input_length % size]
        ledger.identities += b"".join(map(int.to_bytes, row.identities, repeat(IDENTITY_BYTES)))
        ledger.witnesses.extend(map(hash, zip([None, *row.identities][:-1], sizes, strict=False)))
        ledger.close_line(row.line)

    def _check_identities(self, path: Path, ledger: Ledger, entry: dict[str, Any]) -> None:
        unique, clash_lines = ledger.audit()
        if clash_lines:
            actual = "an id that had another parent or another length before"
            raise Fault("identity.hash", f"{path}, line {clash_lines[0]}", "one id for one prefix", actual)
        stated = self._bundle.manifest["block_contract"]["unique_runtime_identities"]
        has_all = entry["selected_requests"] == self._bundle.manifest["source"]["eligible_requests"]
        if unique > stated or (has_all and unique != stated):
            raise Fault("manifest.facts", path, f"the {stated} different ids of unique_runtime_identities", unique)

    def _beside_private(self, entry: dict[str, Any], half: Path) -> Iterator[tuple[PublicRow, object]]:
        """Each public row, with what its private request adds, once the two are seen to agree."""
        path, vector, indexes = self._bundle.path(half, entry), hashlib.sha256(), []
        require_digest(path, entry["real_requests_private_sha256"])
        if all(each.stat().st_mode & 0o077 for each in (path, path.parent, half)):
            self._result.warnings.append(f"{path}: other users can reach the prompts; run chmod -R go= {half}")
        with path.open("rb") as stream:
            private_rows = (Row(str(path), *each) for each in bounded_json_lines(stream, str(path)))
            for public in self._bundle.rows(entry):
                if (private := next(private_rows, None)) is None:
                    raise Fault("files.requests", path, f"the request in line {public.line} of the CSV", "its end")
                request, prompt = _agreed_request(public, private)
                vector.update(request.vector_line())
                indexes.append(request.source_index)
                if self._wider_rows is None:
                    self._leaks.search(prompt, f"{path}, line {private.line}")
                yield public, (request.source_index, prompt)
            if extra := next(private_rows, None):
                raise Fault("files.requests", f"{path}, line {extra.line}", "its end", "a request that the CSV lacks")
        for before, index in pairwise([*indexes, total := self._bundle.manifest["source"]["requests"]]):
            if before >= index:
                raise Fault("selection.order", path, f"source_index to rise, below {total}", f"{before}, then {index}")
        if (digest := vector.hexdigest()) != entry["row_vector_sha256"]:
            raise Fault("manifest.digests", path, f"rows with row_vector_sha256 {entry['row_vector_sha256']}", digest)


def _agreed_request(public: PublicRow, private: Row) -> tuple[Request, str]:
    if not isinstance(fields := private.fields.get("body"), dict):
        private.refuse("body", "must be an object")
    arrival, body = private.number("arrived_at"), Row(private.file, private.line, fields)
    ids = zip_longest(public.identities, private.integers("runtime_block_ids"), fillvalue="no id")
    for name, expected, actual in (
        ("arrived_at", public.arrival, float(f"{arrival:.12f}")),
        *((key, getattr(public, key), private.integer(key)) for key in ("input_length", "output_length", "session_id")),
        ("runtime_block_ids with", *next((pair for pair in ids if pair[0] != pair[1]), (0, 0))),
        *((key, public.output_length, body.integer(key)) for key in ("min_tokens", "max_tokens")),
        *((key, "true", "true" if fields.get(key) is True else "another value") for key in ("ignore_eos", "stream")),
    ):
        if actual != expected:
            place = f"{private.file}, line {private.line}, against line {public.line} of the CSV"
            raise Fault("files.requests", place, f"{name} {expected}", actual)
    body.text("model")
    identities = public.text.rpartition(b",")[2].decode().rstrip()
    known = public.input_length, public.output_length, public.session_id, identities
    return Request(private.length("source_index"), arrival, *known), body.text("prompt")
