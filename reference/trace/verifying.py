"""Checks a bundle against its manifest and against itself."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError
from servecheck.reference.files import json_lines
from servecheck.reference.progress import Advance, Progress, no_progress
from servecheck.reference.trace.bundle import Bundle, PublicRow, require_digest
from servecheck.reference.trace.leaks import LeakSearch
from servecheck.reference.trace.ledger import Ledger
from servecheck.reference.trace.records import Request, threshold_name
from servecheck.reference.trace.source import Row
from servecheck.reference.trace.staging import STAGE
from servecheck.spec.trace.layouts import IDENTITY_BYTES


@dataclass
class Verification:
    problems: list[str] = field(default_factory=list)
    """Each names a file, a place and a cause. The bundle is sound if there are none."""
    warnings: list[str] = field(default_factory=list)
    requests: dict[float, int] = field(default_factory=dict)
    """The number of requests of each threshold that is sound."""
    private_checked: bool = False


def verify(folder: str | Path, *, progress: Progress = no_progress) -> Verification:
    """Check a whole bundle, or its public half alone, wherever it lies now."""
    result = Verification()
    with _noting(result):
        _Verifier(Bundle(folder), result).run(progress)
    return result


@contextlib.contextmanager
def _noting(result: Verification) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        result.problems.append(str(error))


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
        for step in (bundle.require_pass, self._check_manifest, self._gather_public_text):
            with _noting(result):
                step()
        with progress("Verifying", sum(entry["selected_requests"] for entry in bundle.thresholds)) as advance:
            for entry in reversed(bundle.thresholds):
                with _noting(result):
                    self._check_threshold(entry, advance)
                    result.requests[entry["sampling_u_max"]] = entry["selected_requests"]
        result.problems += [f"{path}: public, but {cause}" for path, cause in self._leaks.found.items()]

    def _require(self, holds: object, cause: str) -> None:
        if not holds:
            raise InputError(f"{self._bundle.manifest_path}: {cause}")

    def _check_manifest(self) -> None:
        entries, source = self._bundle.thresholds, self._bundle.manifest["source"]
        eligible, dropped = source["eligible_requests"], source.get("dropped_requests")
        source_block_size = self._bundle.manifest["block_contract"]["source_block_size"]
        self._require(
            source_block_size % self._bundle.block_size == 0, "the runtime block size must divide the source's"
        )
        self._require(eligible <= source["requests"], "eligible_requests is above requests")
        if dropped is not None:
            self._require(eligible + sum(dropped.values()) == source["requests"], "dropped_requests does not add up")
        names = {threshold_name(entry["sampling_u_max"]) for entry in entries}
        self._require(len(names) == len(entries), "two thresholds share a folder")
        # Another producer need not state its window, but all its rates must have the same one.
        widest = entries[-1]
        window = source.get("window_seconds") or widest["selected_requests"] / (widest["request_rate"] or math.inf)
        for entry in entries:
            threshold, selected, rate = entry["sampling_u_max"], entry["selected_requests"], entry["request_rate"]
            fits = selected == eligible if threshold == 1 else 0 <= threshold < 1 and selected <= eligible
            self._require(fits, f"threshold {threshold} cannot select {selected} of {eligible} eligible requests")
            self._require(
                math.isclose(rate * window, selected), f"request_rate {rate} does not fit {selected} requests"
            )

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
            if row.output_length == 0 or (limit is not None and row.input_length + row.output_length > limit):
                raise InputError(f"{place}: the request has no output, or is longer than max_model_len")
            hashes.append(hash((row.text, request)))
            if wider is None:
                self._enter_blocks(ledger, row)
            elif hashes[-1] not in wider:
                raise InputError(f"{place}: the next larger threshold lacks this request, or has it elsewhere")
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
            raise InputError(f"{path}, line {clash_lines[0]}: an id had another parent or another length before")
        stated = self._bundle.manifest["block_contract"]["unique_runtime_identities"]
        has_all = entry["selected_requests"] == self._bundle.manifest["source"]["eligible_requests"]
        if unique > stated or (has_all and unique != stated):
            raise InputError(f"{path}: {unique} different ids, but unique_runtime_identities is {stated}")

    def _beside_private(self, entry: dict[str, Any], half: Path) -> Iterator[tuple[PublicRow, object]]:
        """Each public row, with what its private request adds, once the two are seen to agree."""
        path, vector, indexes = self._bundle.path(half, entry), hashlib.sha256(), []
        require_digest(path, entry["real_requests_private_sha256"])
        if all(each.stat().st_mode & 0o077 for each in (path, path.parent, half)):
            self._result.warnings.append(f"{path}: other users can reach the prompts; run chmod -R go= {half}")
        with path.open("rb") as stream:
            private_rows = (Row(str(path), *each) for each in json_lines(stream, str(path)))
            for public in self._bundle.rows(entry):
                if (private := next(private_rows, None)) is None:
                    raise InputError(f"{path}: ends before the request in line {public.line} of the public CSV")
                request, prompt = _agreed_request(public, private)
                vector.update(request.vector_line())
                indexes.append(request.source_index)
                if self._wider_rows is None:
                    self._leaks.search(prompt, f"{path}, line {private.line}")
                yield public, (request.source_index, prompt)
            if extra := next(private_rows, None):
                raise InputError(f"{path}, line {extra.line}: the public CSV lacks this request")
        if any(a >= b for a, b in pairwise([*indexes, self._bundle.manifest["source"]["requests"]])):
            raise InputError(f"{path}: source_index must rise from row to row, and stay below the number of requests")
        if vector.hexdigest() != entry["row_vector_sha256"]:
            raise InputError(f"{path}: the rows give row_vector_sha256 {vector.hexdigest()}, not the manifest's")


def _agreed_request(public: PublicRow, private: Row) -> tuple[Request, str]:
    arrival = private.number("arrived_at")
    agreements = {
        "arrived_at": float(f"{arrival:.12f}") == public.arrival,
        "input_length": private.integer("input_length") == public.input_length,
        "output_length": private.integer("output_length") == public.output_length,
        "session_id": private.integer("session_id") == public.session_id,
        "runtime_block_ids": private.integers("runtime_block_ids") == public.identities,
    }
    for name, agrees in agreements.items():
        if not agrees:
            private.refuse(name, f"differs from line {public.line} of the public CSV")
    if not isinstance(fields := private.fields.get("body"), dict):
        private.refuse("body", "must be an object")
    body = Row(private.file, private.line, fields)
    body.text("model")
    for name in ("min_tokens", "max_tokens"):
        if body.integer(name) != public.output_length:
            body.refuse(name, "must equal output_length")
    for name in ("ignore_eos", "stream"):
        if fields.get(name) is not True:
            body.refuse(name, "must be true")
    identities = public.text.rpartition(b",")[2].decode().rstrip()
    lengths = public.input_length, public.output_length
    return Request(private.length("source_index"), arrival, *lengths, public.session_id, identities), body.text(
        "prompt"
    )
