"""Reads any producer's bundle. Files are found by the layout, never by the manifest's paths, so it can be moved."""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import MAX_LINE_BYTES, parse_json, read_text
from servecheck.reference.findings import Finding
from servecheck.reference.lines import MAX_VALUES
from servecheck.reference.schemas import schema_fault
from servecheck.reference.trace.store.checks import MEANINGS
from servecheck.reference.trace.store.records import CSV_HEADER, MANIFEST, PRIVATE, PUBLIC, block_count, data_file
from servecheck.spec.trace.layouts import IDENTITY_BYTES

MAX_MANIFEST_BYTES = 2 << 20
_CSV_ROW = re.compile(rb"(-?\d{1,309}\.\d{12}),(\d{1,18}),(\d{1,18}),(-?\d{1,99}),([\d|]*)\n")
# The parts of a schema's complaint that do not quote the value.
_SCHEMA_CAUSE = re.compile(r"^at /[\w/]*|'\w+' is a required property$|is not of type [\w', ]+$|is \w+ than \D+\d+$")


class Fault(InputError):
    """A rule that a bundle breaks. It quotes numbers but no text, since any text could be a prompt's."""

    def __init__(self, rule: str, where: object, expected: str, actual: object) -> None:
        super().__init__(f"{where}: expected {expected}, got {actual}")
        self.finding = Finding(f"trace.{rule}", expected, str(actual), str(where))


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
            raise Fault("manifest.keys", folder, f"a bundle, with {MANIFEST}", "no such file")
        self.manifest = parse_json(read_text(self.manifest_path, MAX_MANIFEST_BYTES), str(self.manifest_path))
        if fault := schema_fault("trace", "manifest", self.manifest):
            actual = "a fault " + ": ".join(_SCHEMA_CAUSE.findall(fault))
            raise Fault("manifest.keys", self.manifest_path, "JSON that follows the schema", actual)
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
            if data_file(PUBLIC, entry["sampling_u_max"]) == data_file(PUBLIC, sampling_u_max):
                return entry
        offered = ", ".join(str(entry["sampling_u_max"]) for entry in self.thresholds)
        raise UsageError(f"{self.manifest_path}: no threshold {sampling_u_max}; the bundle has {offered}")

    def require_pass(self) -> None:
        failures = self.manifest["block_contract"]["failures"]
        counts = [f"{name if name in MEANINGS else 'a count'} is {count}" for name, count in failures.items() if count]
        if counts or self.manifest["status"] != "pass":
            actual = f"one that failed its contract checks: {', '.join(counts) or 'its status is fail'}"
            raise Fault("checks.verdict", self.manifest_path, "a trace that passed", actual)

    def rows(self, threshold: dict[str, Any]) -> Iterator[PublicRow]:
        """The rows of a threshold's CSV. Raises InputError unless the file is the one that the manifest describes."""
        path = self.path(self.public, threshold)
        require_digest(path, threshold["frontier_csv_sha256"])
        line = 1
        with path.open("rb") as stream:
            if stream.readline(len(CSV_HEADER)) != CSV_HEADER:
                raise Fault("files.frontier", f"{path}, line 1", f"the header {CSV_HEADER.decode()!r}", "another")
            for line, text in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 2):
                yield self._parse(f"{path}, line {line}", line, text)
        if line - 1 != (stated := threshold["selected_requests"]):
            raise Fault("manifest.facts", path, f"the {stated} rows of selected_requests", line - 1)

    def _parse(self, place: str, line: int, text: bytes) -> PublicRow:
        if not (cells := _CSV_ROW.fullmatch(text)) or not math.isfinite(float(cells[1])):
            form = "a time with 12 decimals, three whole numbers and ids joined by |"
            raise Fault("files.frontier", place, form, "a line of another form")
        if len(text) > MAX_VALUES and (count := text.count(b"|") + 1) > MAX_VALUES:
            raise Fault("files.frontier", place, f"at most the {MAX_VALUES} ids that can be read", count)
        try:
            identities = list(map(int, cells[5].split(b"|"))) if cells[5] else []
        except ValueError:
            raise Fault("files.frontier", place, "decimal ids", "an id that is empty or far too long") from None
        if (bits := max(identities, default=0).bit_length()) > 8 * IDENTITY_BYTES:
            raise Fault("identity.hash", place, f"ids of {8 * IDENTITY_BYTES} bits", f"one of {bits}")
        row = PublicRow(line, float(cells[1]), int(cells[2]), int(cells[3]), int(cells[4]), identities, text)
        if len(identities) != (blocks := block_count(row.input_length, self.block_size)):
            need = f"{blocks} ids for {row.input_length} tokens in blocks of {self.block_size}"
            raise Fault("identity.blocks", place, need, len(identities))
        return row


def require_digest(path: Path, expected: str | None) -> None:
    if not path.is_file():
        raise Fault("files.layout", path, "the file that the manifest describes", "no such file")
    with path.open("rb") as stream:
        if (actual := hashlib.file_digest(stream, "sha256").hexdigest()) != expected:
            raise Fault("manifest.digests", path, f"the manifest's SHA-256 {expected}", actual)


class DenseIds(dict[int, int]):
    """Numbers its keys 0, 1, 2 and so on as they are first looked up."""

    def __missing__(self, identity: int) -> int:
        number = self[identity] = len(self)
        return number
