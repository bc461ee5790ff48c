"""Reads the files of a bundle, which is untrusted."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from servecheck.reference.files import MAX_TEXT_BYTES
from servecheck.reference.gate import values
from servecheck.reference.gate.faults import Faults, Field
from servecheck.reference.gate.schema import mismatches
from servecheck.reference.schemas import load_schema

MAX_JSON_BYTES = 32 << 20
MAX_LOG_BYTES = 256 << 20
MAX_LINES = 1_000_000
OPEN_SCHEMA = 5
"""The gate schema that any OpenAI-style server can meet."""
PROFILE = "profile.json"
_KINDS = {stat.S_IFDIR: "a directory", stat.S_IFIFO: "a named pipe", stat.S_IFSOCK: "a socket"}


class NotRegular(Exception):
    """Its text says what the file is instead."""


@contextlib.contextmanager
def open_regular(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    """A regular file and its size. Anything else is not even opened, as that can block or act on a device."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise NotRegular(_KINDS.get(stat.S_IFMT(status.st_mode), "a device"))
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as stream:
        yield stream, status.st_size


class Bundle:
    """Each reader reports what keeps it from reading a file, and then gives nothing."""

    def __init__(self, directory: Path, faults: Faults) -> None:
        self.faults = faults
        self.names = frozenset(entry.name for entry in directory.iterdir())
        self.outside_links: list[str] = []
        """The files that were read through a link that leaves the bundle."""
        self.files: list[Path] = []
        """The evidence that was asked for so far."""
        self.directory = directory

    def data(self, name: str, limit: int) -> bytes | None:
        path, at = self.directory / name, Field(name)
        self.files.append(path)
        try:
            with open_regular(path) as (stream, size):
                if size > limit:
                    self.faults.add("gate.files.limits", at, f"at most {limit} bytes", f"{size} bytes")
                    return None
                data = stream.read(size)
        except NotRegular as kind:
            self.faults.add("gate.files.regular", at, "a regular file", str(kind))
            return None
        except OSError as error:
            self.faults.add("gate.files.present", at, "a file", str(error.strerror).lower())
            return None
        if not data:
            self.faults.add("gate.files.present", at, "a file with content", "an empty one")
            return None
        if path.is_symlink() and not path.resolve().is_relative_to(self.directory.resolve()):
            self.outside_links.append(name)
        return data

    def lines(self, name: str) -> list[bytes] | None:
        """The lines with their ends, which are CR, LF or CRLF."""
        if (data := self.data(name, MAX_TEXT_BYTES)) is None:
            return None
        count = data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
        if count > MAX_LINES:
            self.faults.add("gate.files.limits", Field(name), f"at most {MAX_LINES} lines", f"{count} lines")
            return None
        return data.splitlines(keepends=True)

    def document(self, name: str, schema_name: str) -> Field:
        data = self.data(name, MAX_JSON_BYTES)
        text = None if data is None else self._decoded(data, name)
        return Field.unreadable(name) if text is None else self.parsed(text, name, schema_name)

    def rows(self, name: str, lines: list[bytes], schema_name: str) -> Iterator[Field]:
        """The values of an NDJSON file."""
        for number, line in enumerate(lines, 1):
            if self.faults.full(name):
                return
            if (text := self._decoded(line, name, number)) is None:
                yield Field.unreadable(name)
            elif text.strip(" \t\r\n"):
                yield self.parsed(text, name, schema_name, number)

    def parsed(
        self, text: str, name: str, schema_name: str, line: int | None = None, rule: str = "gate.files.one-json-value"
    ) -> Field:
        """One JSON value, checked against a schema."""
        try:
            value = values.parse(text)
        except values.NotOneValue as error:
            self.faults.add(rule, Field(name, line=line or error.line), "one JSON value", str(error))
            return Field.unreadable(name)
        except values.TooDeep:
            expected = f"at most {values.MAX_DEPTH} levels of nesting"
            self.faults.add("gate.files.limits", Field(name, line=line), expected, "more")
            return Field.unreadable(name)
        schema, rejected = load_schema("gate", schema_name), set()
        for broken in schema.errors(value):
            for schema_rule, at, expected in mismatches(schema.contents, broken, name, line):
                if at.pointer not in rejected:
                    rejected.add(at.pointer)
                    self.faults.add(schema_rule, at, expected)
            if self.faults.full(name):  # the rest of the value is unchecked, so no other check may lean on it
                return Field.unreadable(name)
        return Field(name, value, line, rejected)

    def _decoded(self, data: bytes, name: str, line: int | None = None) -> str | None:
        try:
            return data.decode("utf-8").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            actual = f"another encoding (byte {error.start})"
            self.faults.add("gate.files.one-json-value", Field(name, line=line), "UTF-8 text", actual)
            return None


class Run(NamedTuple):
    """One benchmark run: its files, the engine that it claims to be, and its gate-config.json."""

    bundle: Bundle
    faults: Faults
    profile: Field
    gate: Field

    @property
    def is_open(self) -> bool:
        return is_open(self.bundle, self.gate)

    @property
    def renews_prompt(self) -> bool:
        """Whether one server took all samples, so that only a new start made each prompt cold."""
        return self.is_open and self.gate["cold_start"].value == "new-prompt"


def is_open(bundle: Bundle, gate: Field) -> bool:
    version = gate["schema_version"]
    return bool(version.value == OPEN_SCHEMA) if version else PROFILE in bundle.names
