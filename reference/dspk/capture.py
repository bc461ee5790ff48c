"""Captures of DSPK traffic: JSON Lines, one exchange on each line, in the order of the requests."""

import contextlib
import errno
import fcntl
import json
import os
import re
import stat
from binascii import hexlify
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path
from typing import IO, Any

from servecheck.reference.dspk.messages import Missing
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import MAX_LINE_BYTES, decode_text, json_lines, parse_json
from servecheck.reference.findings import Finding
from servecheck.reference.text import printable
from servecheck.reference.wire import Buffer
from servecheck.spec.rules import rules_of

FORMAT = 1
"""The version of the capture format. It is also assumed for a line that has no `format` key."""
_PART_BYTES = 1 << 20
_FAULT_KEYS = "rule", "expected", "actual"
_TIME_KEYS = "sent_at", "round_trip_ms"
_LARGEST_TIME = 1e12
_PRIVATE = 0o600
"""A capture holds hidden states and token ids, from which prompts can be recovered."""
_LINE_START = b'{"connection": '
_CONNECTION = re.compile(rb'"connection"\s*:\s*(-?\d{1,18})')


@dataclass(frozen=True)
class Exchange:
    """A request and its reply, as whole frames without the transport's framing, and what else a tap saw."""

    connection: int
    request: Buffer | None
    """None if the line only records a switch to RDMA, or transport faults that belong to no frame."""
    reply: Buffer | None = None
    pipelined: bool = False
    """The request started before the one before it was answered."""
    missing: Missing = Missing.LOST
    faults: tuple[Finding, ...] = ()
    """Rules that were broken in the transport."""
    rdma: bool = False
    """At this point the connection switched to RDMA, so its frames bypass the tap."""
    sent_at: float | None = field(default=None, compare=False)
    """When the request began, in seconds since 1970."""
    round_trip_ms: float | None = field(default=None, compare=False)
    """The time from the first byte of the request to the last byte of the reply."""
    abandoned: bool = field(default=False, compare=False)
    """The client closed the connection before the reply arrived."""
    restart: bool = False
    """The recorder was restarted just before this exchange, so any amount of traffic may be missing there."""

    def to_json(self) -> dict[str, Any]:
        row: dict[str, Any] = {"connection": self.connection}
        if self.request is not None:
            row |= {"request": self.request.hex(), "reply": None if self.reply is None else self.reply.hex()}
        row |= {key: getattr(self, key) for key in _TIME_KEYS if getattr(self, key) is not None}
        row |= {flag: True for flag in ("pipelined", "abandoned", "rdma", "restart") if getattr(self, flag)}
        if self.missing is not Missing.LOST:
            row["missing"] = self.missing.value
        if self.faults:
            row["faults"] = [{key: getattr(fault, key) for key in _FAULT_KEYS} for fault in self.faults]
        return row

    @classmethod
    def from_json(cls, row: dict[str, Any], place: str = "capture") -> "Exchange":
        """Raises InputError for a row that is not an exchange. Unknown keys are ignored."""
        if row.get("format", FORMAT) != FORMAT:
            raise _bad_value(place, "format", f"{FORMAT}, the only format that this servecheck reads", row)
        if type(row.get("connection")) not in (int, float) or row["connection"] % 1:
            raise _bad_value(place, "connection", "a whole number", row)
        for flag in ("pipelined", "rdma"):
            if not isinstance(row.get(flag, False), bool):
                raise _bad_value(place, flag, "true or false", row)
        if row.get("missing", Missing.LOST) not in list(Missing):
            raise _bad_value(place, "missing", " or ".join(Missing), row)
        faults, missing = _faults(row, place), Missing(row.get("missing", Missing.LOST))
        exchange = cls(int(row["connection"]), None, missing=missing, faults=faults, restart=row.get("restart") is True)
        if (faults or row.get("rdma")) and "request" not in row:
            return replace(exchange, rdma=row.get("rdma", False))
        request = _frame(row, "request", place)
        reply = None if row.get("reply", "") is None else _frame(row, "reply", place)
        # Another recorder may use these optional keys for something else, so a value that is not a time is ignored.
        times = {
            key: row[key] for key in _TIME_KEYS if type(row.get(key)) in (int, float) and 0 <= row[key] < _LARGEST_TIME
        }
        pipelined, abandoned = row.get("pipelined", False), row.get("abandoned") is True
        return replace(exchange, request=request, reply=reply, pipelined=pipelined, abandoned=abandoned, **times)


def read_capture(stream: IO[bytes], name: str) -> Iterator[tuple[int, Exchange]]:
    """Yields each exchange with its line number. Raises InputError at a line that is not an exchange."""
    for number, row in json_lines(stream, name):
        yield number, Exchange.from_json(row, f"{name}, line {number}")


class CaptureWriter:
    """Appends to a capture, or creates one. The file becomes private to its owner, and is locked until `close`.

    Raises UsageError if another process is recording to the file, or if it holds anything other than a capture.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = self.last_connection = 0
        """How many lines the file already had, and the highest connection number in them."""
        self.dropped_bytes = 0
        """The length of the cut-off last line that was removed, if there was one."""
        self._file: FileIO | None = None
        self._has_appended = False
        try:
            self._open(os.O_NONBLOCK)
        except OSError as error:
            # A named pipe that has no reader yet is opened by the first `append`, which may wait for one.
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise

    def append(self, exchange: Exchange) -> None:
        """Blocks for as long as the disk or the pipe's reader does."""
        is_restart = self.lines > 0 and not self._has_appended
        append_exchange(self._file or self._open(), replace(exchange, restart=is_restart))
        self._has_appended = True

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self, extra_flags: int = 0) -> FileIO:
        with contextlib.ExitStack() as on_failure:
            file = FileIO(str(self.path), "a", opener=lambda name, flags: os.open(name, flags | extra_flags, _PRIVATE))
            on_failure.enter_context(file)
            os.set_blocking(file.fileno(), True)
            mode = os.fstat(file.fileno()).st_mode
            try:
                if not stat.S_ISCHR(mode):  # any number of writers may share a device such as /dev/null
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if stat.S_ISREG(mode):
                    self._resume(file)
                    os.fchmod(file.fileno(), mode & _PRIVATE)
            except BlockingIOError:
                raise UsageError(f"{self.path}: another process is recording to it; name another file") from None
            except InputError as error:
                raise UsageError(f"cannot append to a file that is not a capture ({error})") from None
            on_failure.pop_all()
        self._file = file
        return file

    def _resume(self, file: FileIO) -> None:
        """Check the lines that the file already has, and make sure that it ends with a whole one."""
        line = b"\n"
        with self.path.open("rb", buffering=_PART_BYTES) as earlier:
            for line in iter(lambda: earlier.readline(MAX_LINE_BYTES), b""):
                if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES and self._is_cut_off(line):
                    self.dropped_bytes = len(line)
                    file.seek(file.truncate(earlier.tell() - len(line)))
                    return
                self.lines += 1
                if not line.isspace():
                    self.last_connection = max(self.last_connection, self._connection_in(line))
        if not line.endswith(b"\n"):
            file.write(b"\n")

    def _is_cut_off(self, last_line: bytes) -> bool:
        """Whether a recorder was killed while it wrote this line, which has no line ending."""
        starts_right = _LINE_START.startswith(last_line[: len(_LINE_START)])
        is_open = last_line.count(b"{") > last_line.count(b"}")
        return is_open and (starts_right or self.last_connection > 0)

    def _connection_in(self, line: bytes) -> int:
        """Parsing all of a large capture would take minutes, so whole lines after the first are only searched."""
        if self.last_connection and line.endswith((b"}\n", b"}\r\n")) and (found := _CONNECTION.search(line)):
            return int(found[1])
        place = f"{self.path}, line {self.lines}"
        row = parse_json(decode_text(line, place), place)
        return Exchange.from_json(row if isinstance(row, dict) else {}, place).connection


def append_exchange(file: FileIO, exchange: Exchange) -> None:
    """Add a line to an unbuffered file. If the disk fills up, no part of the line stays."""
    written = 0
    try:
        for part in _line_parts(exchange):
            while part:
                count = file.write(part)
                part, written = part[count:], written + count
    except BaseException:
        with contextlib.suppress(OSError):
            file.truncate(file.tell() - written)
        raise


def _line_parts(exchange: Exchange) -> Iterator[bytes]:
    """The bytes of an exchange's line. A large request comes in several parts, so its hex is never all in memory."""
    request = memoryview(exchange.request or b"")
    rest = exchange if exchange.request is None else replace(exchange, request=b"")
    head, opening, tail = json.dumps(rest.to_json()).encode().partition(b'"request": "')
    part = head + opening
    while len(request) > _PART_BYTES:
        yield part + hexlify(request[:_PART_BYTES])
        part, request = b"", request[_PART_BYTES:]
    yield b"".join((part, hexlify(request), tail, b"\n"))


def _frame(row: dict[str, Any], key: str, place: str) -> bytes:
    if not isinstance(row.get(key), str):
        raise _bad_value(
            place, key, "a frame in hex, or null if none came" if key == "reply" else "a frame in hex", row
        )
    try:
        return bytes.fromhex(row[key])
    except ValueError as error:
        raise InputError(f'{place}: "{key}" is not pairs of hex digits ({error})') from None


def _faults(row: dict[str, Any], place: str) -> tuple[Finding, ...]:
    faults = row.get("faults", [])
    if not isinstance(faults, list) or not all(
        isinstance(fault, dict)
        and all(isinstance(fault.get(key), str) for key in _FAULT_KEYS)
        and fault["rule"] in rules_of("dspk")
        for fault in faults
    ):
        raise _bad_value(place, "faults", "a list of objects with a DSPK rule, expected and actual", row)
    return tuple(Finding(fault["rule"], fault["expected"], fault["actual"]) for fault in faults)


def _bad_value(place: str, key: str, expected: str, row: dict[str, Any]) -> InputError:
    actual = printable(json.dumps(row[key]), 60) if key in row else "missing"
    return InputError(f'{place}: "{key}" must be {expected}, but is {actual}')
