"""Splits a `text/event-stream` into events by the WHATWG rules, however its bytes are cut."""

from collections.abc import Iterator
from typing import NamedTuple

DONE = "[DONE]"
ERROR, PING = "error", "ping"


class Event(NamedTuple):
    line: int
    """The number of the line on which its data starts."""
    kind: str
    data: str


class EventReader:
    """Some servers write an error as a line `error: ...` or as bare JSON. The standard ignores such lines; this reader
    gives them as events of the kind `error`.
    """

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._lines = self._first_line = 0
        self._kind = ""
        self._data: list[str] = []

    def feed(self, data: bytes) -> Iterator[Event]:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        rest = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        for line in lines:
            self._lines += 1
            if line:
                if event := self._take_field(line.decode("utf-8-sig" if self._lines == 1 else "utf-8", "replace")):
                    yield event
            else:
                if (self._data and self._kind != PING) or self._kind == ERROR:
                    yield Event(self._first_line or self._lines - 1, self._kind or "message", "\n".join(self._data))
                self._first_line, self._kind, self._data = 0, "", []

    def close(self) -> Iterator[Event]:
        """Gives the last event, if the stream ended without the blank line after it."""
        return self.feed(b"\n\n")

    def _take_field(self, line: str) -> Event | None:
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if name == "data":
            self._data.append(value)
            self._first_line = self._first_line or self._lines
        elif name == "event":
            self._kind = value
        elif name in (ERROR, '{"error"'):
            return Event(self._lines, ERROR, value if name == ERROR else line)
        return None
