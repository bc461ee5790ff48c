"""Reads JSON Lines with limits on each line's size and on its number of values.

A 264 KB gzip file can hold a line that takes gigabytes to parse, so the limits are checked while the line is read.
"""

from collections.abc import Iterator
from typing import IO, Any, cast

from servecheck.reference.errors import InputError
from servecheck.reference.files import MAX_LINE_BYTES, json_lines

MAX_CONTAINERS = 1 << 18
MAX_VALUES = 1 << 22
MAX_BLANK_LINES = 1 << 16
_PIECE_BYTES = 1 << 16


def bounded_json_lines(
    stream: IO[bytes], name: str, containers: int = MAX_CONTAINERS, values: int = MAX_VALUES
) -> Iterator[tuple[int, dict[str, Any]]]:
    return json_lines(cast(IO[bytes], _BoundedLines(stream, name, containers, values)), name)


class _BoundedLines:
    def __init__(self, stream: IO[bytes], name: str, containers: int, values: int) -> None:
        self._stream, self._name, self._containers, self._values = stream, name, containers, values
        self._line = self._blank_lines = 0

    def readline(self, _limit: int) -> bytes:
        self._line += 1
        line = self._stream.readline(_PIECE_BYTES)
        if len(line) == _PIECE_BYTES and not line.endswith(b"\n"):
            line = b"".join(self._pieces(line))
        self._blank_lines = 0 if b"{" in line else self._blank_lines + 1
        self._require(self._blank_lines, MAX_BLANK_LINES, "blank lines in a row")
        return line

    def _pieces(self, piece: bytes) -> Iterator[bytes]:
        length = containers = commas = in_string = 0
        escape = b""
        while piece:
            yield piece
            unescaped = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
            escape, parts = b"\\" * unescaped.endswith(b"\\"), unescaped.split(b'"')
            structure = b"".join(parts[in_string::2])
            in_string ^= len(parts) % 2 == 0
            containers += structure.count(b"[") + structure.count(b"{")
            commas += structure.count(b",")
            length += len(piece)
            self._require(containers, self._containers, "lists and objects in a line")
            self._require(commas, self._values, "values in a line")
            self._require(length, MAX_LINE_BYTES, "bytes in a line")
            piece = b"" if piece.endswith(b"\n") else self._stream.readline(_PIECE_BYTES)

    def _require(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise InputError(f"{self._name}, line {self._line}: more than the limit of {limit} {what}")
