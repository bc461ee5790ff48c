"""Reads any producer's bundle. Files are found by the layout, never by the manifest's paths, so it can be moved."""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import MAX_LINE_BYTES, read_json
from servecheck.reference.schemas import schema_fault
from servecheck.reference.text import printable
from servecheck.reference.trace.records import (
    CSV_HEADER,
    MANIFEST,
    PRIVATE,
    PUBLIC,
    block_count,
    data_file,
    threshold_name,
)
from servecheck.spec.trace.layouts import IDENTITY_BYTES

_CSV_ROW = re.compile(rb"(-?\d{1,309}\.\d{12}),(\d{1,18}),(\d{1,18}),(-?\d{1,99}),([\d|]*)\n")


class PublicRow(NamedTuple):
    line: int
    arrival: float
    input_length: int
    output_length: int
    session_id: int
    identities: list[int]
    text: bytes


class Bundle:
    def __init__(self, folder: str | Path) -> None:
        """`folder` is the bundle's root, or its public half under any name."""
        folder = Path(folder)
        if not folder.is_dir():
            raise UsageError(f"{folder}: not a folder" if folder.exists() else f"{folder}: no such folder")
        only_public = (folder / MANIFEST.name).is_file() and not (folder / MANIFEST).exists()
        self.public = folder if only_public else folder / PUBLIC
        self.private = None if only_public or not (folder / PRIVATE).is_dir() else folder / PRIVATE
        self.manifest_path = self.public / MANIFEST.name
        if not self.manifest_path.is_file():
            raise InputError(f"{folder}: no bundle here, for {MANIFEST} is missing")
        self.manifest = read_json(self.manifest_path)
        if fault := schema_fault("trace", "manifest", self.manifest):
            raise InputError(f"{self.manifest_path}, {fault}")
        self.block_size = int(self.manifest["block_contract"]["runtime_block_size"])
        self.thresholds: list[dict[str, Any]] = sorted(self.manifest["thresholds"], key=lambda t: t["sampling_u_max"])

    def path(self, half: Path, threshold: dict[str, Any]) -> Path:
        name = data_file(PUBLIC if half == self.public else PRIVATE, threshold["sampling_u_max"])
        return half.joinpath(*name.parts[1:])

    def threshold(self, sampling_u_max: float | None) -> dict[str, Any]:
        """The manifest's entry for a threshold; for None, that of the largest."""
        if sampling_u_max is None:
            return self.thresholds[-1]
        for entry in self.thresholds:
            if threshold_name(entry["sampling_u_max"]) == threshold_name(sampling_u_max):
                return entry
        offered = ", ".join(str(entry["sampling_u_max"]) for entry in self.thresholds)
        raise UsageError(f"{self.manifest_path}: no threshold {sampling_u_max}; the bundle has {offered}")

    def require_pass(self) -> None:
        failures = self.manifest["block_contract"]["failures"]
        counts = [f"{printable(name, 80)} is {count}" for name, count in failures.items() if count]
        if counts or self.manifest["status"] != "pass":
            cause = ", ".join(counts) or "its status is fail"
            raise InputError(f"{self.manifest_path}: the trace failed its contract checks: {cause}")

    def rows(self, threshold: dict[str, Any]) -> Iterator[PublicRow]:
        """The rows of a threshold's CSV. Raises InputError unless the file is the one that the manifest describes."""
        path = self.path(self.public, threshold)
        require_digest(path, threshold["frontier_csv_sha256"])
        line = 1
        with path.open("rb") as stream:
            if stream.readline(len(CSV_HEADER)) != CSV_HEADER:
                raise InputError(f"{path}, line 1: the header must be {CSV_HEADER.decode().strip()}, ended by LF")
            for line, text in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 2):
                yield self._parse(f"{path}, line {line}", line, text)
        if line - 1 != threshold["selected_requests"]:
            raise InputError(f"{path}: {line - 1} rows, but selected_requests is {threshold['selected_requests']}")

    def _parse(self, place: str, line: int, text: bytes) -> PublicRow:
        if not (cells := _CSV_ROW.fullmatch(text)) or not math.isfinite(float(cells[1])):
            raise InputError(f"{place}: expected a time with 12 decimals, three whole numbers and ids joined by |")
        try:
            identities = list(map(int, cells[5].split(b"|"))) if cells[5] else []
        except ValueError:
            raise InputError(f"{place}: block_hash_ids has an id that is empty or far too long") from None
        if max(identities, default=0) >> 8 * IDENTITY_BYTES:
            raise InputError(f"{place}: block_hash_ids has an id of more than {8 * IDENTITY_BYTES} bits")
        row = PublicRow(line, float(cells[1]), int(cells[2]), int(cells[3]), int(cells[4]), identities, text)
        if len(identities) != (blocks := block_count(row.input_length, self.block_size)):
            need = f"{row.input_length} tokens in blocks of {self.block_size} need {blocks}"
            raise InputError(f"{place}: block_hash_ids has {len(identities)} ids, but {need}")
        return row


def require_digest(path: Path, expected: str | None) -> None:
    if not path.is_file():
        raise InputError(f"{path}: missing, though the manifest describes it")
    with path.open("rb") as stream:
        actual = hashlib.file_digest(stream, "sha256").hexdigest()
    if actual != expected:
        raise InputError(f"{path}: changed since the manifest was written: its SHA-256 is {actual}, not {expected}")


class DenseIds(dict[int, int]):
    """Numbers its keys 0, 1, 2 and so on as they are first looked up."""

    def __missing__(self, identity: int) -> int:
        number = self[identity] = len(self)
        return number
