"""Reads a bundle from any preparer. Files are found by their names, not by the manifest's paths, so it can be moved."""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import MAX_LINE_BYTES, parse_json, read_text
from servecheck.reference.findings import Finding
from servecheck.reference.lines import MAX_VALUES
from servecheck.reference.schemas import schema_fault
from servecheck.reference.trace.store import records
from servecheck.reference.trace.store.checks import CHECK_DESCRIPTIONS
from servecheck.reference.trace.store.records import DELAYS, MANIFEST, PRIVATE, PUBLIC, data_file
from servecheck.spec.trace.layouts import IDENTITY_BYTES, MAX_PUBLIC_ID_BITS

# Longer ids are reduced modulo this prime, so that every reader can keep an id in IDENTITY_BYTES.
_LARGEST_128_BIT_PRIME = 2**128 - 159
_QUICKLY_HASHED_BYTES = 32 << 20
_CSV_ROW = re.compile(rb"(-?\d{1,309}\.\d{12}),(\d{1,18}),(\d{1,18}),(-?\d{1,99}),([\d|]*)\n")
_DELAY_ROW = re.compile(rb"(\d{1,18}),(\d{1,18}),(\d{1,300}\.\d{12})\n")
# The parts of a schema error that do not quote the offending value, which could be a prompt.
_SCHEMA_CAUSE = re.compile(r"^at /[\w/]*|'\w+' is a required property$|is not of type [\w', ]+$|is \w+ than \D+\d+$")


class BrokenRule(InputError):
    """A bundle breaks a rule. The message may quote numbers but never text, since any text could be a prompt."""

    def __init__(self, rule: str, where: object, expected: str, actual: object) -> None:
        super().__init__(f"{where}: expected {expected}, got {actual}")
        self.finding = Finding(f"trace.{rule}", expected, str(actual), str(where))


class PublicRow(NamedTuple):
    """One request, as a line of frontier.csv describes it."""

    line: int
    arrival: float
    input_length: int
    output_length: int
    session_id: int
    identities: list[int]
    text: bytes
    """The line as it stands in the file."""
    after: int | None = None
    """The line of the earlier turn whose response must end before this request is sent, if there is one."""
    delay: float = 0.0
    """The seconds to wait after the end of that response."""
    private: tuple[int, int] | None = None
    """The offset and length of the request's line in the private file. Only `Bundle.in_time_order` sets it."""


class _Place(NamedTuple):
    """Where a row is in a threshold's files. The order of the fields makes rows sort by time, then by line."""

    arrival: float
    line: int
    offset: int
    private: tuple[int, int] | None


class Bundle:
    def __init__(self, folder: str | Path) -> None:
        """`folder` is the bundle's root, or its public half under any name."""
        folder = Path(folder)
        if not folder.is_dir():
            raise UsageError(f"{folder}: not a folder" if folder.exists() else f"{folder}: no such folder")
        only_public = (folder / MANIFEST.name).is_file() and not (folder / MANIFEST).exists()
        self.public = folder if only_public else folder / PUBLIC
        self.manifest_path = self.public / MANIFEST.name
        if not self.manifest_path.is_file():
            raise BrokenRule("manifest.keys", folder, f"a bundle, with {MANIFEST}", "no such file")
        self.manifest = read_manifest(self.manifest_path)
        self.block_size = int(self.manifest["block_contract"]["runtime_block_size"])
        entries = sorted(self.manifest["thresholds"], key=lambda entry: entry["sampling_u_max"])
        self.thresholds: list[dict[str, Any]] = [dict.fromkeys(records.PRIVATE_DIGESTS) | entry for entry in entries]
        """The manifest's entries, with the digests of the private files where either manifest gives them."""
        has_prompts = (
            self.manifest["schema"] == records.PREPARED_SCHEMA and not only_public and (folder / PRIVATE).is_dir()
        )
        self.private = folder / PRIVATE if has_prompts else None
        if has_prompts and (folder / records.PRIVATE_MANIFEST).is_file():
            with contextlib.suppress(InputError):  # another preparer may keep something else under that name
                self._add_private_digests(read_manifest(folder / records.PRIVATE_MANIFEST))

    def _add_private_digests(self, private_manifest: dict[str, Any]) -> None:
        private_entries = {entry["sampling_u_max"]: entry for entry in private_manifest["thresholds"]}
        for entry in self.thresholds:
            for key in records.PRIVATE_DIGESTS:
                entry[key] = entry[key] or private_entries.get(entry["sampling_u_max"], {}).get(key)

    def public_file(self, entry: dict[str, Any]) -> Path:
        """The frontier.csv of one of `thresholds`."""
        return self.public / data_file(PUBLIC, entry["sampling_u_max"]).relative_to(PUBLIC)

    def private_file(self, entry: dict[str, Any]) -> Path | None:
        """The real_requests.jsonl of one of `thresholds`, or None if the bundle has no private half."""
        return self.private and self.private / data_file(PRIVATE, entry["sampling_u_max"]).relative_to(PRIVATE)

    def path(self, half: Path, entry: dict[str, Any]) -> Path:
        return half.joinpath(*data_file(PUBLIC if half == self.public else PRIVATE, entry["sampling_u_max"]).parts[1:])

    def files(self) -> Iterator[Path]:
        """Every file that belongs to the bundle."""
        yield self.manifest_path
        if self.private:
            yield self.private / records.PRIVATE_MANIFEST.name
        for entry in self.thresholds:
            yield from filter(None, (self.public_file(entry), self.private_file(entry)))
            if entry.get("delays_csv_sha256"):
                yield self.public_file(entry).with_name(DELAYS)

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
        """Raise BrokenRule if the trace failed its contract checks when the bundle was made."""
        failures = self.manifest["block_contract"]["failures"]
        counts = [
            f"{name if name in CHECK_DESCRIPTIONS else 'a count'} is {count}"
            for name, count in failures.items()
            if count
        ]
        if counts or self.manifest["status"] != "pass":
            actual = f"one that failed its contract checks: {', '.join(counts) or 'its status is fail'}"
            raise BrokenRule("checks.verdict", self.manifest_path, "a trace that passed", actual)

    def rows(self, entry: dict[str, Any]) -> Iterator[PublicRow]:
        """A threshold's rows in the order of the file. Raises BrokenRule if the file does not match the manifest."""
        path = self.public_file(entry)
        require_digest(path, entry["frontier_csv_sha256"])
        delays = self.delays(entry)
        with path.open("rb") as stream:
            for line, text in self._lines(entry, stream):
                yield self._parse(path, line, text, *delays.get(line, ()))

    def in_time_order(self, entry: dict[str, Any], limit: int | None = None) -> Iterator[PublicRow]:
        """The first `limit` rows of a threshold by arrival. Rows with the same time keep the order of the file.

        With a limit, a long bundle opens at once: the digest of a large file is not checked, only the chosen rows are
        parsed, and if the manifest says that the rows are sorted, the others are not read at all.
        """
        path, private_path = self.public_file(entry), self.private_file(entry)
        for file, digest in ((path, entry["frontier_csv_sha256"]), (private_path, entry[records.PRIVATE_DIGESTS[0]])):
            if file and not (limit and file.is_file() and file.stat().st_size > _QUICKLY_HASHED_BYTES):
                require_digest(file, digest)
        delays = self.delays(entry)
        with (
            path.open("rb") as stream,
            private_path.open("rb") if private_path else contextlib.nullcontext() as private,
        ):
            places = islice(self._places(entry, stream, private), limit if entry.get("in_time_order") else None)
            yielded: set[int | None] = {None}
            for place in sorted(places)[:limit]:
                stream.seek(place.offset)
                row = self._parse(path, place.line, stream.readline(MAX_LINE_BYTES), *delays.get(place.line, ()))
                if row.after not in yielded:
                    where = f"{path}, line {row.line}"
                    raise BrokenRule("files.frontier", where, "a time after that of the turn it waits for", row.arrival)
                yielded.add(row.line)
                yield row._replace(private=place.private)

    def _places(self, entry: dict[str, Any], stream: IO[bytes], private: IO[bytes] | None) -> Iterator[_Place]:
        for line, text in self._lines(entry, stream):
            try:
                arrival = float(text[: text.index(b",")])
            except ValueError:
                arrival = -math.inf  # the row then comes first, and parsing it reports the error
            extent = (private.tell(), len(private.readline(MAX_LINE_BYTES))) if private else None
            yield _Place(arrival, line, stream.tell() - len(text), extent)

    def _lines(self, entry: dict[str, Any], stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
        path, line = self.public_file(entry), 1
        if stream.readline(len(records.CSV_HEADER)) != records.CSV_HEADER:
            raise BrokenRule(
                "files.frontier", f"{path}, line 1", f"the header {records.CSV_HEADER.decode()!r}", "another"
            )
        for line, text in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 2):
            yield line, text
        if line - 1 != (stated := entry["selected_requests"]):
            raise BrokenRule("manifest.facts", path, f"the {stated} rows of selected_requests", line - 1)

    def delays(self, entry: dict[str, Any]) -> dict[int, tuple[int, float]]:
        """For each line of frontier.csv that waits for an earlier turn: that turn's line, and the delay."""
        if not (digest := entry.get("delays_csv_sha256")):
            return {}
        require_digest(path := self.public_file(entry).with_name(DELAYS), digest)
        delays = {}
        with path.open("rb") as stream:
            if stream.readline(len(records.DELAYS_HEADER)) != records.DELAYS_HEADER:
                raise BrokenRule(
                    "files.layout", f"{path}, line 1", f"the header {records.DELAYS_HEADER.decode()!r}", "another"
                )
            for line, text in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 2):
                cells = _DELAY_ROW.fullmatch(text)
                if not (cells and 1 < int(cells[2]) < int(cells[1]) <= entry["selected_requests"] + 1):
                    form = "a line of frontier.csv, an earlier line of it and a delay with 12 decimals"
                    raise BrokenRule("files.layout", f"{path}, line {line}", form, "something else")
                delays[int(cells[1])] = int(cells[2]), float(cells[3])
        return delays

    def _parse(self, path: Path, line: int, text: bytes, after: int | None = None, delay: float = 0.0) -> PublicRow:
        place = f"{path}, line {line}"
        if not (cells := _CSV_ROW.fullmatch(text)) or not math.isfinite(float(cells[1])):
            form = "a time with 12 decimals, three whole numbers and ids joined by |"
            raise BrokenRule("files.frontier", place, form, "a line of another form")
        if len(text) > MAX_VALUES and (count := text.count(b"|") + 1) > MAX_VALUES:
            raise BrokenRule("files.frontier", place, f"at most the {MAX_VALUES} ids that can be read", count)
        try:
            ids = list(map(int, cells[5].split(b"|"))) if cells[5] else []
        except ValueError:
            raise BrokenRule("files.frontier", place, "decimal ids", "an id that is empty or far too long") from None
        if (bits := max(ids, default=0).bit_length()) > MAX_PUBLIC_ID_BITS:
            raise BrokenRule("identity.hash", place, f"ids of at most {MAX_PUBLIC_ID_BITS} bits", f"one of {bits}")
        if bits > 8 * IDENTITY_BYTES:
            ids = [each % _LARGEST_128_BIT_PRIME for each in ids]
        row = PublicRow(line, float(cells[1]), int(cells[2]), int(cells[3]), int(cells[4]), ids, text, after, delay)
        if len(ids) != (blocks := records.block_count(row.input_length, self.block_size)):
            need = f"{blocks} ids for {row.input_length} tokens in blocks of {self.block_size}"
            raise BrokenRule("identity.blocks", place, need, len(ids))
        return row


def packed_ids(ids: list[int]) -> bytes:
    """The ids one after another, in IDENTITY_BYTES each."""
    return b"".join(map(int.to_bytes, ids, repeat(IDENTITY_BYTES)))


def read_manifest(path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = parse_json(read_text(path, records.MAX_MANIFEST_BYTES), str(path))
    if fault := schema_fault("trace", "manifest", manifest):
        actual = "a fault " + ": ".join(_SCHEMA_CAUSE.findall(fault))
        raise BrokenRule("manifest.keys", path, "JSON that follows the schema", actual)
    return manifest


def require_digest(path: Path, expected: str | None) -> None:
    """Raise BrokenRule unless the file exists and has the SHA-256 that a manifest gives for it, if any."""
    if not path.is_file():
        raise BrokenRule("files.layout", path, "the file that the manifest describes", "no such file")
    with path.open("rb") as stream:
        if expected and (actual := hashlib.file_digest(stream, "sha256").hexdigest()) != expected:
            raise BrokenRule("manifest.digests", path, f"the manifest's SHA-256 {expected}", actual)
