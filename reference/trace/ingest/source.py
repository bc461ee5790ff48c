"""Reading a source trace: its bytes, its fields and its sessions."""

import gzip
import hashlib
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn, cast

from servecheck.reference.errors import InputError
from servecheck.reference.lines import bounded_json_lines
from servecheck.reference.progress import Progress
from servecheck.reference.text import printable
from servecheck.spec.trace.layouts import NO_PARENT

MAX_PROMPT_CHARACTERS = 1 << 24
SESSION_FIELDS = "session_id", "conversation_id"
_GZIP_MAGIC = b"\x1f"
_LARGEST_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Row:
    """One line of JSON. Each getter refuses a wrong value, naming the line and the field."""

    file: str
    line: int
    fields: dict[str, Any]

    def refuse(self, name: str, cause: str) -> NoReturn:
        raise InputError(f"{self.file}, line {self.line}: {name} {cause}")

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
    """A JSON Lines file, gzipped or not. It is read once, so it can be a pipe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._digest = hashlib.sha256()

    @property
    def sha256(self) -> str:
        """The digest of the file as it is stored. It is complete once all rows have been read."""
        return self._digest.hexdigest()

    def rows(self, progress: Progress) -> Iterator[Row]:
        name = str(self.path)
        with self.path.open("rb") as file, progress("Reading", self.path.stat().st_size or None) as advance:

            def listen(chunk: bytes) -> None:
                self._digest.update(chunk)
                advance(len(chunk))

            stored = io.BufferedReader(_ObservedStream(file, listen), 1 << 20)
            stream = gzip.GzipFile(fileobj=stored) if stored.peek(1).startswith(_GZIP_MAGIC) else stored
            try:
                for line, fields in bounded_json_lines(cast(IO[bytes], stream), name):
                    self.count += 1
                    yield Row(name, line, fields)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(f"{name}: the gzip data is cut or damaged after row {self.count}: {error}") from None
        if not self.count:
            raise InputError(f"{name}: the trace has no rows")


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


class Sessions:
    """Finds each chat's session, which is its furthest ancestor. A row may come before its parent in the file."""

    def __init__(self) -> None:
        self._file = ""
        self._parents: dict[int, int] = {}
        self._lines: dict[int, int] = {}

    def add(self, row: Row) -> int:
        """Record the row's parent, and return its chat id."""
        chat_id = row.integer("chat_id")
        if (first := self._lines.setdefault(chat_id, row.line)) != row.line:
            row.refuse("chat_id", f"{chat_id} is repeated; line {first} has it too")
        self._file, self._parents[chat_id] = row.file, row.integer("parent_chat_id")
        return chat_id

    def roots(self) -> dict[int, int]:
        """The session of each chat id, once all rows are added. Raises InputError if the parents form a cycle."""
        roots: dict[int, int] = {}
        for chat_id in self._parents:
            path: set[int] = set()
            while chat_id not in roots and chat_id in self._parents:
                if chat_id in path:
                    place = f"{self._file}, line {self._lines[chat_id]}"
                    raise InputError(f"{place}: parent_chat_id makes a cycle: chat {chat_id} is its own ancestor")
                path.add(chat_id)
                if self._parents[chat_id] == NO_PARENT:
                    break
                chat_id = self._parents[chat_id]
            roots.update(dict.fromkeys(path, roots.get(chat_id, chat_id)))
        return roots


class NamedSessions:
    """Finds the sessions of an imported trace, from `parent_chat_id` or else from a field that names the session."""

    def __init__(self, by_parents: bool) -> None:
        self._by_parents, self._chats = by_parents, Sessions()
        self._first_rows: dict[str, int] = {}

    def add(self, row: Row, index: int) -> int:
        """Return the row's chat id if the trace has parents, and otherwise the index of its session's first row."""
        if index == 0 and {"chat_id", "parent_chat_id"} <= row.fields.keys():
            self._by_parents |= row.fields.keys().isdisjoint(SESSION_FIELDS)
        if self._by_parents:
            return self._chats.add(row)
        name = next(filter(None, map(row.label, SESSION_FIELDS)), None)
        return index if name is None else self._first_rows.setdefault(name, index)

    def roots(self) -> dict[int, int]:
        return self._chats.roots()
