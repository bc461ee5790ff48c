"""Reading a source trace: its files, its rows and their fields."""

import codecs
import contextlib
import gzip
import hashlib
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

from servecheck.reference.errors import InputError
from servecheck.reference.files import MAX_LINE_BYTES, decode_text, parse_json
from servecheck.reference.lines import MAX_CONTAINERS, MAX_VALUES, bounded_json_lines
from servecheck.reference.progress import Advance, Progress
from servecheck.reference.text import printable

MAX_PROMPT_CHARACTERS = 1 << 24
_MAX_RECORD_VALUES = 1 << 24  # a whole conversation repeats its block ids in every request
_TRACE_FILE_NAME = re.compile(r"(?is)[^.].*\.jsonl?(\.gz)?")
_BUFFER_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f"
_LARGEST_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Row:
    """One line of JSON. Each getter refuses a wrong value, naming the line and the field."""

    file: str
    line: int
    fields: dict[str, Any]
    path: str = ""
    """For an object that is nested in the line, the way to it, such as `requests[2].`."""

    def has(self, name: str) -> bool:
        """Whether the field is present and not null."""
        return self.fields.get(name) is not None

    def refuse(self, name: str, cause: str) -> NoReturn:
        raise InputError(f"{self.file}, line {self.line}: {self.path}{name} {cause}")

    def _get(self, name: str) -> Any:
        if name not in self.fields:
            self.refuse(name, "is missing")
        return self.fields[name]

    def _refuse_value(self, name: str, value: object, wanted: str) -> NoReturn:
        # Strings and containers may hold prompt text, which must stay out of logs.
        kinds: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
        self.refuse(name, f"must be {wanted}, not {kinds.get(type(value)) or printable(json.dumps(value), 40)}")

    def _whole(self, name: str, value: object) -> int:
        if type(value) is float and value.is_integer() and abs(value) < _LARGEST_EXACT_FLOAT:
            return int(value)
        if type(value) is not int:
            self._refuse_value(name, value, "a whole number")
        return value

    def integer(self, name: str) -> int:
        return self._whole(name, self._get(name))

    def length(self, name: str) -> int:
        if (value := self.integer(name)) < 0:
            self._refuse_value(name, value, "0 or more")
        return value

    def integers(self, name: str) -> list[int]:
        values = self._get(name)
        if type(values) is not list:
            self._refuse_value(name, values, "a list of whole numbers")
        if set(map(type, values)) <= {int}:
            return values
        return [self._whole(f"{name}[{index}]", value) for index, value in enumerate(values)]

    def objects(self, name: str) -> Iterator["Row"]:
        if type(values := self._get(name)) is not list:
            self._refuse_value(name, values, "a list of objects")
        for index, value in enumerate(values):
            if type(value) is not dict:
                self._refuse_value(f"{name}[{index}]", value, "an object")
            yield Row(self.file, self.line, value, f"{self.path}{name}[{index}].")

    def number(self, name: str) -> float:
        value = self._get(name)
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            self._refuse_value(name, value, "a finite number")
        return float(value)

    def fraction(self, name: str) -> float:
        if not 0 <= (value := self.number(name)) <= 1:
            self._refuse_value(name, self.fields[name], "between 0 and 1")
        return value

    def text(self, name: str) -> str:
        value = self._get(name)
        if type(value) is not str:
            self._refuse_value(name, value, "a string")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            self.refuse(name, f"holds a lone surrogate at character {error.start + 1}, which is not text")
        return value

    def prompt(self) -> str:
        """The row's prompt. Its length is limited because tokenising takes about 100 bytes of memory a character."""
        if len(prompt := self.text("prompt")) > MAX_PROMPT_CHARACTERS:
            self.refuse("prompt", f"is longer than the limit of {MAX_PROMPT_CHARACTERS} characters")
        return prompt

    def label(self, name: str) -> str:
        """A field that holds a name, as a string or a whole number. Returns an empty string if it is null or absent."""
        if (value := self.fields.get(name)) is None or type(value) is str:
            return value or ""
        if type(value) not in (int, float):
            self._refuse_value(name, value, "a string or a whole number")
        return str(self._whole(name, value))


class _ObservedStream(io.RawIOBase):
    """A stream that passes each chunk it reads to a listener."""

    def __init__(self, stream: IO[bytes], listener: Callable[[bytes], None]) -> None:
        self._stream, self._listener = stream, listener

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        buffer[: len(chunk)] = chunk
        self._listener(chunk)
        return len(chunk)


class SourceFile:
    """A trace in JSON Lines, gzipped or not. It is read once, so it can be a pipe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._digest = hashlib.sha256()

    @property
    def sha256(self) -> str:
        """The digest of the file as it is stored. It is complete once all rows have been read."""
        return self._digest.hexdigest()

    def rows(self, progress: Progress, whole_files: bool = False) -> Iterator[Row]:
        """Yield each record. With `whole_files`, a file may be one JSON document, and the trace a folder of files."""
        paths = [self.path]
        if whole_files and self.path.is_dir():
            paths = sorted(path for path in self.path.iterdir() if _TRACE_FILE_NAME.fullmatch(path.name))
        with progress("Reading", sum(path.stat().st_size for path in paths) or None) as advance:
            for path in paths:
                with self._opened(path, advance) as stream:
                    for row in (_records if whole_files else _json_lines)(stream, str(path)):
                        self.count += 1
                        yield row
        if not self.count:
            raise InputError(f"{self.path}: the trace has no rows")

    @contextlib.contextmanager
    def _opened(self, path: Path, advance: Advance) -> Iterator[io.BufferedReader]:
        def listen(chunk: bytes) -> None:
            self._digest.update(chunk)
            advance(len(chunk))

        with path.open("rb") as file:
            stream: io.BufferedReader[Any] = io.BufferedReader(_ObservedStream(file, listen), _BUFFER_BYTES)
            if stream.peek(1).startswith(_GZIP_MAGIC):
                stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), _BUFFER_BYTES)
            try:
                yield stream
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(f"{path}: the gzip data is cut or damaged after row {self.count}: {error}") from None


def _json_lines(stream: IO[bytes], name: str, values: int = MAX_VALUES) -> Iterator[Row]:
    return (Row(name, line, fields) for line, fields in bounded_json_lines(stream, name, values=values))


def _records(stream: io.BufferedReader, name: str) -> Iterator[Row]:
    """The objects in JSON Lines, or in a document that is one object over many lines or a list of objects."""
    start = stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip()
    first_line, line_end, _ = start.partition(b"\n")
    if not start.startswith(b"[") and (not line_end or first_line.rstrip().endswith(b"}")):
        return _json_lines(stream, name, _MAX_RECORD_VALUES)
    data = stream.read(MAX_LINE_BYTES + 1)
    containers = data.count(b"[") + data.count(b"{")
    if len(data) > MAX_LINE_BYTES or containers > MAX_CONTAINERS or data.count(b",") > _MAX_RECORD_VALUES:
        limits = f"{MAX_LINE_BYTES} bytes, {MAX_CONTAINERS} lists and objects, or {_MAX_RECORD_VALUES} values"
        raise InputError(f"{name}: more than the limit of {limits} in one JSON document; put each record on a line")
    document = parse_json(decode_text(data, name), name)
    return iter([Row(name, 1, document)]) if isinstance(document, dict) else Row(name, 1, {"": document}).objects("")


@dataclass
class Eligibility:
    """Decides which rows can be replayed, and counts the others by reason."""

    max_model_len: int | None
    dropped: dict[str, int] = field(default_factory=lambda: {"too_long": 0, "no_output": 0})

    def admits(self, input_length: int, output_length: int) -> bool:
        if output_length <= 0:
            self.dropped["no_output"] += 1
        elif self.max_model_len is not None and input_length + output_length > self.max_model_len:
            self.dropped["too_long"] += 1
        else:
            return True
        return False
