"""Reads the files of a bundle. They may be hostile, so their kind, size and nesting are all checked."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from servecheck.reference.files import MAX_TEXT_BYTES
from servecheck.reference.gate import values
from servecheck.reference.gate.findings import Field, FindingList
from servecheck.reference.gate.schema_errors import mismatches

MAX_JSON_BYTES = 32 << 20
MAX_LOG_BYTES = 256 << 20
MAX_LINES = 1_000_000
MAX_FULLY_CHECKED_VALUES = 10_000
"""In a JSON document with more values, only the first schema error is reported, as listing all could take minutes."""
SCHEMA_5 = 5
"""The bundle format that `gate record` writes. Unlike formats 1 to 4, any OpenAI-style server can supply it."""
PROFILE = "profile.json"
_KINDS = {stat.S_IFDIR: "a directory", stat.S_IFIFO: "a named pipe", stat.S_IFSOCK: "a socket"}


class NotRegular(Exception):
    """A path is not a regular file. The message says what it is, such as "a directory"."""


@contextlib.contextmanager
def open_regular(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    """Yield the open file and its size. A pipe or a device is never opened, as that can block or have side effects."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise NotRegular(_KINDS.get(stat.S_IFMT(status.st_mode), "a device"))
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as stream:
        yield stream, status.st_size


class Bundle:
    """A bundle's folder. A method that cannot read a file adds a finding, and returns None or a falsy Field."""

    def __init__(self, directory: Path, findings: FindingList) -> None:
        self.findings = findings
        self.names = frozenset(entry.name for entry in directory.iterdir())
        self.outside_links: list[str] = []
        """The files that were read through a link that leaves the bundle."""
        self.files: list[Path] = []
        """The files that the checks have tried to read so far."""
        self.directory = directory

    def data(self, name: str, limit: int) -> bytes | None:
        path, at = self.directory / name, Field(name)
        self.files.append(path)
        try:
            with open_regular(path) as (stream, size):
                if size > limit:
                    self.findings.add("gate.files.limits", at, f"at most {limit} bytes", f"{size} bytes")
                    return None
                data = stream.read(size)
        except NotRegular as kind:
            self.findings.add("gate.files.regular", at, "a regular file", str(kind))
            return None
        except OSError as error:
            self.findings.add("gate.files.present", at, "a file", str(error.strerror).lower())
            return None
        if not data:
            self.findings.add("gate.files.present", at, "a file with content", "an empty one")
            return None
        if path.is_symlink() and not path.resolve().is_relative_to(self.directory.resolve()):
            self.outside_links.append(name)
        return data

    def lines(self, name: str) -> list[bytes] | None:
        """The file's lines, each with its line ending: CR, LF or CRLF."""
        if (data := self.data(name, MAX_TEXT_BYTES)) is None:
            return None
        count = data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
        if count > MAX_LINES:
            self.findings.add("gate.files.limits", Field(name), f"at most {MAX_LINES} lines", f"{count} lines")
            return None
        return data.splitlines(keepends=True)

    def document(self, name: str, schema_name: str) -> Field:
        data = self.data(name, MAX_JSON_BYTES)
        text = None if data is None else self._decoded(data, name)
        return Field.unreadable(name) if text is None else self.parsed(text, name, schema_name)

    def rows(self, name: str, lines: list[bytes], schema_name: str) -> Iterator[Field]:
        """Parse and check each line of an NDJSON file that is not blank."""
        for number, line in enumerate(lines, 1):
            if self.findings.full(name):
                return
            if (text := self._decoded(line, name, number)) is None:
                yield Field.unreadable(name)
            elif text.strip(" \t\r\n"):
                yield self.parsed(text, name, schema_name, number)

    def parsed(
        self, text: str, name: str, schema_name: str, line: int | None = None, rule: str = "gate.files.one-json-value"
    ) -> Field:
        """Parse one JSON value and check it against a schema. A syntax error is reported under `rule`."""
        try:
            value = values.parse(text)
        except values.NotOneValue as error:
            self.findings.add(rule, Field(name, line=line or error.line), "one JSON value", str(error))
            return Field.unreadable(name)
        except values.TooDeep:
            expected = f"at most {values.MAX_DEPTH} levels of nesting"
            self.findings.add("gate.files.limits", Field(name, line=line), expected, "more")
            return Field.unreadable(name)
        rejected, is_large = set(), text.count(",") > MAX_FULLY_CHECKED_VALUES
        for schema_rule, at, expected in mismatches(schema_name, Field(name, value, line), first_only=is_large):
            if at.pointer not in rejected:
                rejected.add(at.pointer)
                self.findings.add(schema_rule, at, expected)
            if is_large or self.findings.full(name):  # the rest is unchecked, so later checks must not use it
                return Field.unreadable(name)
        return Field(name, value, line, rejected)

    def _decoded(self, data: bytes, name: str, line: int | None = None) -> str | None:
        try:
            return data.decode("utf-8").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            actual = f"another encoding (byte {error.start})"
            self.findings.add("gate.files.one-json-value", Field(name, line=line), "UTF-8 text", actual)
            return None


class BenchmarkRun(NamedTuple):
    """One benchmark run: its files, the findings so far, its engine's profile, and its gate-config.json."""

    bundle: Bundle
    findings: FindingList
    profile: Field
    config: Field

    @property
    def is_schema_5(self) -> bool:
        return is_schema_5(self.bundle, self.config)

    @property
    def uses_new_prompts(self) -> bool:
        """Whether one running server took all samples, and a random first line kept each prompt uncached."""
        return self.is_schema_5 and self.config["cold_start"].value == "new-prompt"


def is_schema_5(bundle: Bundle, config: Field) -> bool:
    version = config["schema_version"]
    return bool(version.value == SCHEMA_5) if version else PROFILE in bundle.names
