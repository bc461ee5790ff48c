"""Checks that a threshold's private requests describe the same traffic as its public rows."""

import hashlib
import math
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.files import scratch_file
from servecheck.reference.lines import bounded_json_lines
from servecheck.reference.trace.ingest.source import Row
from servecheck.reference.trace.store.bundle import BrokenRule, Bundle, PublicRow, packed_ids, require_digest
from servecheck.reference.trace.store.numbering import BlockNumbers, SerialNumbers
from servecheck.reference.trace.store.records import PRIVATE_DIGESTS, PRIVATE_MANIFEST, Request
from servecheck.spec.trace.layouts import IDENTITY_BYTES, TIME_TOLERANCE


class PrivateRow(NamedTuple):
    line: int
    source_index: int
    arrival: float
    session_id: int
    identities: list[int]
    prompt: str


def paired_rows(bundle: Bundle, entry: dict[str, Any], path: Path) -> Iterator[tuple[PublicRow, PrivateRow]]:
    """Yield each public row with its request in the private file `path`. Raises BrokenRule where they disagree."""
    file_digest, vector_digest = (entry[key] for key in PRIVATE_DIGESTS)
    require_digest(path, file_digest)
    if not file_digest and "servecheck" in bundle.manifest["execution"]:
        where = path.parents[2] / PRIVATE_MANIFEST
        raise BrokenRule("files.layout", where, "a manifest with the digests of the private files", "none")
    vector, previous, total = hashlib.sha256(), -1, bundle.manifest["source"]["requests"]
    with path.open("rb") as stream, scratch_file() as one, scratch_file() as other:
        renaming = _Renaming(BlockNumbers(one), BlockNumbers(other))
        lines = (Row(str(path), *each) for each in bounded_json_lines(stream, str(path)))
        for public, line in zip_longest(bundle.rows(entry), lines):
            if line is None:
                raise BrokenRule("files.requests", path, f"the request in line {public.line} of the CSV", "its end")
            if public is None:
                raise BrokenRule(
                    "files.requests", f"{path}, line {line.line}", "its end", "a request that the CSV lacks"
                )
            place = f"{path}, line {line.line}, against line {public.line} of the CSV"
            private = _read_request(public, line, place)
            renaming.check(public, private, place)
            if not previous < private.source_index < total:
                actual = f"{previous}, then {private.source_index}"
                raise BrokenRule("selection.order", path, f"source_index to rise, below {total}", actual)
            previous, lengths = private.source_index, (public.input_length, public.output_length)
            ids = "|".join(map(str, private.identities))
            vector.update(Request(previous, private.arrival, *lengths, private.session_id, ids).vector_line())
            yield public, private
    if vector_digest and vector.hexdigest() != vector_digest:
        raise BrokenRule("manifest.digests", path, f"rows with row_vector_sha256 {vector_digest}", vector.hexdigest())


def _require_equal(place: str, name: str, expected: object, actual: object) -> None:
    if actual != expected:
        raise BrokenRule("files.requests", place, f"{name} {expected}", actual)


def _read_request(public: PublicRow, line: Row, place: str) -> PrivateRow:
    """Check the fields that redaction does not change, and return the others."""
    if not isinstance(fields := line.fields.get("body"), dict):
        line.refuse("body", "must be an object")
    body, ids = Row(line.file, line.line, fields), line.integers("runtime_block_ids")
    for key in ("input_length", "output_length"):
        _require_equal(place, key, getattr(public, key), line.integer(key))
    for key in ("min_tokens", "max_tokens"):
        _require_equal(place, key, public.output_length, body.integer(key))
    for key in ("ignore_eos", "stream"):
        _require_equal(place, key, "true", "true" if fields.get(key) is True else "another value")
    _require_equal(place, "runtime_block_ids of length", len(public.identities), len(ids))
    if ids and not 0 <= min(ids) <= max(ids) < 1 << 8 * IDENTITY_BYTES:
        line.refuse("runtime_block_ids", f"must be unsigned numbers of {8 * IDENTITY_BYTES} bits")
    body.text("model")
    index, arrival, session = line.length("source_index"), line.number("arrived_at"), line.integer("session_id")
    return PrivateRow(line.line, index, arrival, session, ids, body.text("prompt"))


class _Renaming:
    """Checks that the public rows differ from the private ones only by new ids and by one shift of all times."""

    def __init__(self, public_blocks: BlockNumbers, private_blocks: BlockNumbers) -> None:
        self._public_blocks, self._private_blocks = public_blocks, private_blocks
        self._public_sessions, self._private_sessions = SerialNumbers(), SerialNumbers()
        self._shift: float | None = None

    def check(self, public: PublicRow, private: PrivateRow, place: str) -> None:
        if public.identities and public.identities == private.identities:  # the bundle is not redacted
            _require_equal(place, "arrived_at", public.arrival, float(f"{private.arrival:.12f}"))
            _require_equal(place, "session_id", public.session_id, private.session_id)
        if self._shift is None:
            self._shift = private.arrival - public.arrival
        time, tolerance = public.arrival + self._shift, TIME_TOLERANCE + 2 * math.ulp(self._shift)
        if not math.isclose(time, private.arrival, rel_tol=1e-15, abs_tol=tolerance):
            raise BrokenRule("files.requests", place, "the same time since the first row", "another arrived_at")
        if self._public_sessions[public.session_id] != self._private_sessions[private.session_id]:
            raise BrokenRule("files.requests", place, "a session with the same rows", "another session_id")
        numbers = self._public_blocks.number(packed_ids(public.identities))
        # A bundle that is not redacted has the same ids in both halves.
        partly_equal = public.identities != private.identities and not set(public.identities).isdisjoint(
            private.identities
        )
        if partly_equal or numbers != self._private_blocks.number(packed_ids(private.identities)):
            raise BrokenRule(
                "files.requests", place, "blocks that are shared in the same way", "other runtime_block_ids"
            )
