"""Runs a long-lived command, such as a worker or a server: reads its log, waits for it to start, and stops it."""

import codecs
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import pytest

from servecheck.conformance.process.command import Command, stop
from servecheck.reference.text import printable

STOP_SECONDS = 10.0
"""The time between SIGTERM and SIGKILL. It is long because `docker run` and `srun` must end a container or a job."""
LINES_KEPT, LONGEST_LINE = 20, 1 << 16
MAX_COPY_BYTES = 128 << 20
QUIET_SECONDS = 0.5
"""A line without a final newline counts as complete once the stream has been silent for this long."""
FIRST_PROGRESS_SECONDS, PROGRESS_SECONDS = 5.0, 10.0
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\(B")


class Line(NamedTuple):
    stream: str
    number: int
    text: str
    """The line without ANSI colour codes and other terminal escapes."""


class _Log:
    """Reads one stream to its end, since a full pipe would block the service."""

    def __init__(self, name: str, pipe: IO[bytes] | None, wanted: re.Pattern[str], copy: bytearray | None) -> None:
        self._name, self._wanted, self._copy = name, wanted, copy
        self._last: deque[str] = deque(maxlen=LINES_KEPT)
        self._matches: list[Line] = []
        self._count, self._unfinished, self._last_output_at = 0, "", 0.0
        self.reader = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self.reader.start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for text in itertools.chain(codecs.iterdecode(self._chunks(pipe), "utf-8-sig", "replace"), "\n"):
                self._last_output_at = time.monotonic()
                *lines, rest = (self._unfinished + text).split("\n")
                for line in lines:
                    self._add(line)
                # A progress bar redraws its line for minutes, and only its last state is worth keeping.
                *redrawn, rest = re.split(r"\r(?=[^\r])", rest)
                self._match(redrawn)
                self._unfinished = rest[-LONGEST_LINE:]

    def _chunks(self, pipe: IO[bytes]) -> Iterator[bytes]:
        while chunk := os.read(pipe.fileno(), LONGEST_LINE):
            if self._copy is not None and len(self._copy) < MAX_COPY_BYTES:
                self._copy += chunk
            yield chunk

    def _add(self, line: str) -> None:
        states = line.rstrip("\r").split("\r")
        self._match(states)
        if text := _plain(states[-1]):
            self._last.append(text)

    def _match(self, lines: list[str]) -> None:
        for text in map(_plain, lines):
            if self._wanted.search(text) and len(self._matches) < LONGEST_LINE:
                self._matches.append(Line(self._name, self._count, text))
            self._count += 1

    def matches(self) -> list[Line]:
        unfinished = Line(self._name, self._count, _plain(self._unfinished))
        quiet = time.monotonic() - self._last_output_at > QUIET_SECONDS
        # While output is still arriving, the last word may be incomplete, so it is left out.
        whole = unfinished if quiet else unfinished._replace(text=unfinished.text.rpartition(" ")[0], number=-1)
        return [*self._matches, whole] if self._wanted.search(whole.text) else self._matches[:]

    def tail(self) -> list[str]:
        lines = filter(None, [*self._last, _plain(self._unfinished)])
        return [f"{self._name}| {printable(line.expandtabs(), 300)}" for line in lines]

    @property
    def age(self) -> float:
        return time.monotonic() - self._last_output_at


def _plain(line: str) -> str:
    return _ESCAPES.sub("", line).rstrip()


class Service:
    """A running command. It keeps the last lines of stdout and stderr, and every line that matches `wanted`."""

    def __init__(self, command: Command, wanted: re.Pattern[str], copy: bytearray | None = None) -> None:
        """If `copy` is given, all output of both streams is appended to it."""
        pipe = subprocess.PIPE
        self._process = process = command.start(grace=STOP_SECONDS, stdin=pipe, stdout=pipe, stderr=pipe)
        pipes = {"stdout": process.stdout, "stderr": process.stderr}
        process.stdout = process.stderr = None  # The reader threads close the pipes; `stop` could block on it.
        self._logs = [_Log(name, pipe, wanted, copy) for name, pipe in pipes.items()]

    def matches(self) -> list[Line]:
        return [line for log in self._logs for line in log.matches()]

    def last_line(self) -> str:
        return "".join(min(self._logs, key=lambda log: log.age).tail()[-1:])

    def tail(self) -> list[str]:
        """The last lines of both streams, safe to show."""
        return [line for log in self._logs for line in log.tail()]

    def ending(self, patience: float = 0) -> str:
        """The exit code or signal with which the command ended, in words, or "" if it still runs.

        It waits up to `patience` seconds. A launcher script that exits with 0 counts as running while a child of it
        keeps its output open.
        """
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        if (code := self._process.returncode) is None:
            return ""
        for log in self._logs:
            log.reader.join(QUIET_SECONDS if code else patience)
        if code == 0 and any(log.reader.is_alive() for log in self._logs):
            return ""
        return signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"

    def close(self) -> None:
        stop(self._process)
        for log in self._logs:
            log.reader.join(QUIET_SECONDS)


def progress_on_stderr(config: pytest.Config) -> Callable[[str], None]:
    """A function that prints a line on the real stderr, bypassing pytest's capture and overwriting a progress bar."""
    capture = config.pluginmanager.getplugin("capturemanager")

    def say(line: str) -> None:
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            if stream := sys.__stderr__:
                clear_line = "\r\x1b[K" if stream.isatty() else ""
                print(f"{clear_line}servecheck: {line}", file=stream, flush=True)

    return say


@dataclass(frozen=True)
class Startup:
    """How long a service may take to start, and the function that prints progress while we wait."""

    seconds: float
    say: Callable[[str], None]

    def turns(self, state: Callable[[], str]) -> Iterator[float]:
        """A polling loop that yields the seconds left. `state` names what we are waiting for, in progress lines."""
        started, due = time.monotonic(), FIRST_PROGRESS_SECONDS
        while (waited := time.monotonic() - started) < self.seconds:
            if waited >= due:
                self.say(f"waited {waited:.0f} s of {self.seconds:g} (--startup-timeout) for {state()}")
                due = waited + PROGRESS_SECONDS
            yield self.seconds - waited
            time.sleep(min(0.01 + waited / 50, 0.25))
