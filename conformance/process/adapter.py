"""Drives a JSON Lines adapter, for the codec and client suites.

An adapter is a user's program that reads one JSON request a line and prints one JSON answer a line. Each answer has a
time limit and a size limit. An adapter that hangs, dies or prints something else is restarted for the next request.
"""

import contextlib
import json
import os
import selectors
import shlex
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, Protocol, cast

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.process.command import Command, stop
from servecheck.reference.errors import InputError
from servecheck.reference.files import decode_text, parse_json
from servecheck.reference.text import printable

FORMAT = 1
OUTCOMES = "ok", "refused", "crashed"

# Restarts are limited, so that a broken adapter cannot make a run endless. A hang costs 20 points and any other restart
# costs 1. One job (an operation on one kind of message) may use up 40 points, and the whole run 100.
HANG_COST, JOB_BUDGET, RUN_BUDGET = 20, 40, 100
MIN_START_SECONDS = 5.0
_EXIT_SECONDS = 1.0
_ANSWER_BYTES, _ANSWER_GROWTH = 1 << 20, 16
"""An answer may be 1 MiB long, plus 16 times the length of its request."""
_CHUNK = 1 << 20
_STDERR_KEPT = 2000
_POLL_SECONDS = 0.1


class AdapterFailure(Exception):
    """The adapter gave no valid answer, so its process has to be replaced."""


class AdapterHang(AdapterFailure):
    """The adapter did not answer within the timeout."""


class BackgroundTask(Protocol):
    """Work to do while waiting for an answer, such as serving the connections of the client under test."""

    def fileno(self) -> int:
        """A file descriptor that becomes readable when there is work to do."""

    def pump(self) -> float:
        """Do the pending work, and return the seconds until the next work is due."""


class AdapterProcess:
    def __init__(self, command: Command) -> None:
        self._process = command.start(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        pipes = self._process.stdin, self._process.stdout, self._process.stderr
        self._stdin, self._stdout, self._stderr = (cast(IO[bytes], pipe).fileno() for pipe in pipes)
        os.set_blocking(self._stdin, False)
        self._selector = selectors.DefaultSelector()
        for descriptor in self._stdout, self._stderr:
            self._selector.register(descriptor, selectors.EVENT_READ)
        self._log = b""
        self._task: BackgroundTask | None = None

    @property
    def log(self) -> str:
        """The end of what the adapter wrote to stderr during the last exchange."""
        return self._log.decode(errors="replace").strip()

    def exchange(self, line: bytes, timeout: float, limit: int, task: BackgroundTask | None = None) -> bytes:
        """Send one request line. Return the output so far as soon as it holds a complete line that is not blank."""
        if task is not self._task:
            if self._task:
                self._selector.unregister(self._task)
            if task:
                self._selector.register(task, selectors.EVENT_READ)
            self._task = task
        deadline, unsent, output = time.monotonic() + timeout, memoryview(line), bytearray()
        self._log = b""
        if unsent := self._write(unsent):
            self._selector.register(self._stdin, selectors.EVENT_WRITE)
        while time.monotonic() < deadline:
            exited = (
                self._process.poll() is not None
            )  # checked as well as EOF, since its children can keep the pipes open
            wait = task.pump() if task else _POLL_SECONDS
            ready = [key.fd for key, _ in self._selector.select(0 if exited else wait)]
            if self._stderr in ready:
                self._read_log()
            if self._stdin in ready and not (unsent := self._write(unsent)):
                self._selector.unregister(self._stdin)
            if self._stdout in ready:
                if not (chunk := os.read(self._stdout, _CHUNK)):
                    raise AdapterFailure(self._describe_exit())
                output += chunk
                if b"\n" in chunk and output[: output.rindex(b"\n")].strip():
                    if unsent:
                        raise AdapterFailure(f"output before the request was read: {bytes(output[:200])!r}")
                    return bytes(output)
                if len(output) > limit:
                    raise AdapterFailure(f"more than {limit} bytes without an answer")
            elif exited:
                raise AdapterFailure(self._describe_exit())
        hint = "no end of line" if output.strip() else "no answer"
        raise AdapterHang(f"a hang ({hint} within {timeout:g} s; --timeout allows more)")

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._stdin, unsent[:_CHUNK]) :]
        except BlockingIOError:
            return unsent
        except BrokenPipeError:  # the adapter has exited, which `exchange` reports when its stdout ends
            return unsent[:0]

    def _read_log(self) -> None:
        if chunk := os.read(self._stderr, _CHUNK):
            self._log = (self._log + chunk)[-_STDERR_KEPT:]
        else:
            self._selector.unregister(self._stderr)

    def _describe_exit(self) -> str:
        try:
            code = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "a crash (it closed its stdout)"
        if any(key.fd == self._stderr for key, _ in self._selector.select(0)):
            self._read_log()
        how = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"
        return f"a crash ({how})"

    def close(self, grace: float = 0) -> None:
        """Close the adapter's stdin, give it `grace` seconds to exit, and then stop it."""
        self._selector.close()
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                cast(IO[bytes], self._process.stdin).close()
                self._process.wait(grace)
        finally:
            stop(self._process)


@dataclass(frozen=True)
class Answer:
    outcome: str
    """One of OUTCOMES, or `broke` if there was no valid answer. In that case `value` says what happened."""
    value: Any
    log: str = ""
    hung: bool = False


class Adapter:
    """An adapter command, restarted after each failure.

    `read_declared` checks its answer to `describe`, and returns the names of what it supports.
    """

    def __init__(self, command: Command, read_declared: Callable[[object], frozenset[str]]) -> None:
        self._command, self._last_id = command, 0
        self._process: AdapterProcess | None = None
        self._costs: Counter[str] = Counter()
        try:
            self.declared = read_declared(self._start())
        except CannotRun:
            self.close()
            raise

    def has_exhausted(self, job: str) -> bool:
        """Whether requests for this `operation:message` have caused too many restarts."""
        return self._costs[job] >= JOB_BUDGET

    def ask(self, request: dict[str, Any], task: BackgroundTask | None = None) -> Answer:
        if self._costs.total() >= RUN_BUDGET:
            raise CannotRun("the adapter keeps hanging or dying, so the run ends here; is --timeout too short?")
        if self._process is None:
            self._start()
        return self._exchange(request, self._command.timeout, task)

    def close(self, grace: float = _EXIT_SECONDS) -> None:
        if self._process:
            self._process.close(grace)
            self._process = None

    def _start(self) -> object:
        self._process = AdapterProcess(self._command)
        answer = self._exchange({"op": "describe", "format": FORMAT}, max(self._command.timeout, MIN_START_SECONDS))
        if answer.outcome != "ok":
            self.close()
            said = f"; its last line on stderr was: {answer.log.splitlines()[-1]}" if answer.log else ""
            cause = printable(f"{answer.value}{said}", 600)
            raise CannotRun(f"the adapter {shlex.join(self._command.argv)} did not answer `describe`: {cause}")
        return answer.value

    def _exchange(self, request: dict[str, Any], timeout: float, task: BackgroundTask | None = None) -> Answer:
        process, self._last_id = self._process, self._last_id + 1
        assert process
        line = json.dumps({"id": self._last_id, **request}, allow_nan=False).encode() + b"\n"
        try:
            output = process.exchange(line, timeout, _ANSWER_BYTES + _ANSWER_GROWTH * len(line), task)
            return Answer(*_read_answer(output, self._last_id), process.log)
        except AdapterFailure as failure:
            hung = isinstance(failure, AdapterHang)
            self._costs[f"{request['op']}:{request.get('message')}"] += HANG_COST if hung else 1
            self.close(grace=0)
            return Answer("broke", str(failure), process.log, hung)
        except KeyboardInterrupt:
            self.close(grace=0)
            raise


def _read_answer(output: bytes, request_id: int) -> tuple[str, Any]:
    def invalid(fault: str) -> AdapterFailure:
        return AdapterFailure(f"{fault}: {printable(output[:1000].decode(errors='replace').strip(), 200)}")

    if b"\n" in output.strip():
        raise invalid("more than one line")
    try:
        answer = parse_json(decode_text(output, "answer"), "answer")
    except InputError:
        raise invalid("a line that is not JSON in UTF-8") from None
    if not isinstance(answer, dict) or answer.get("id") != request_id:
        raise invalid(f'a line that is not an object with "id": {request_id}')
    outcomes = [outcome for outcome in OUTCOMES if answer.get(outcome) is not None]
    if len(outcomes) != 1:
        raise invalid(f"an answer without exactly one of {', '.join(OUTCOMES)}")
    return outcomes[0], answer[outcomes[0]]


def shown(value: object) -> str:
    """Any part of an answer as a short text that is safe to print."""
    if isinstance(value, str):
        return printable(value, 200) or '""'
    try:
        return "nothing" if value is None else printable(json.dumps(value), 200)
    except RecursionError:
        return "deeply nested JSON"
