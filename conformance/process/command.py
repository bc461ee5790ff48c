"""Runs the command under test with a timeout, recognises crashes, and ends its whole process group."""

import atexit
import contextlib
import os
import re
import selectors
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil
import pytest

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.recorder import CASE
from servecheck.conformance.settings import Settings
from servecheck.conformance.suites import BY_NAME
from servecheck.reference.cores import cores
from servecheck.reference.findings import Message
from servecheck.reference.import_path import split_python_path

MAX_OUTPUT = 16 << 20
MAX_HANGS = 5
STOP_SECONDS = 2.0
# These runtimes end with an ordinary exit code after an unhandled error, so a crash shows only in their stderr.
_CRASH_PATTERNS = {
    "a panic": r" panicked at |^goroutine \d+ .*\[running\]:",  # Rust, Go
    "an uncaught exception": r'^Exception in thread "main"|^Unhandled exception\. |^Node\.js v\d',  # JVM, .NET, Node
    "a sanitizer's report": r"^SUMMARY: \w+Sanitizer: ",
}
T = TypeVar("T")
_unstopped: dict[subprocess.Popen[bytes], float] = {}
"""The processes that we started and have not stopped, each with the seconds it gets between SIGTERM and SIGKILL."""


@dataclass(frozen=True)
class Completed:
    argv: tuple[str, ...]
    exit_code: int
    stdout: str
    stderr: str
    stopped: str = ""
    """Why we killed the command, if we did: it timed out or printed too much."""

    @property
    def crash(self) -> str:
        """A description of the crash or hang, or "" if the command exited by itself, with any exit code."""
        if self.stopped:
            return self.stopped
        # A shell wrapper reports its child's signal as 128 + the number.
        number = -self.exit_code if self.exit_code < 0 else self.exit_code - 128
        if number in set(signal.Signals):
            return f"a crash ({signal.Signals(number).name})"
        if self.exit_code and "Traceback (most recent call last):" in self.stderr:
            return f"a crash ({self.stderr.strip().splitlines()[-1]})"
        for cause, pattern in _CRASH_PATTERNS.items():
            if self.exit_code and re.search(pattern, self.stderr, re.MULTILINE):
                return f"a crash ({cause})"
        return ""

    def messages(self) -> tuple[Message, ...]:
        """The run, as evidence for a finding."""
        output = (("exit", str(self.exit_code)), ("stdout", self.stdout.strip()), ("stderr", self.stderr.strip()))
        return (Message(f"$ {shlex.join(self.argv)}", output),)


@dataclass(frozen=True)
class Command:
    """A command line. It is split as a shell would split it, and runs without a shell in the working folder."""

    argv: tuple[str, ...]
    timeout: float
    environment: dict[str, str] = field(default_factory=os.environ.copy, compare=False, repr=False)
    """A copy, because pytest changes `os.environ` while other threads start runs."""
    _running: set[subprocess.Popen[bytes]] = field(default_factory=set, compare=False, repr=False)
    _hangs: list[str] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def for_suite(cls, settings: Settings, suite: str, reference: Sequence[str] = ()) -> "Command":
        """The command that the user gave for a suite, or else `python -m` with `reference` or the suite's default."""
        text = settings.target(suite)
        if text is None:
            argv = sys.executable, "-P", "-m", *(reference or BY_NAME[suite].reference)
            installed_folders, _ = split_python_path()
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(installed_folders)}
            return cls(argv, settings.timeout, environment)
        try:
            return cls(tuple(shlex.split(text)), settings.timeout)
        except ValueError as error:
            raise CannotRun(f"cannot split the command {text!r}: {error}") from None

    def start(self, *arguments: str | Path, grace: float = STOP_SECONDS, **streams: Any) -> subprocess.Popen[bytes]:
        """Start the command in a new process group, so that `stop` can end its children too."""
        streams.setdefault("env", self.environment)
        try:
            with _interrupts_held():
                process = subprocess.Popen([*self.argv, *arguments], start_new_session=True, **streams)
                _unstopped[process] = grace
        except OSError as error:
            cause = error.strerror
            if isinstance(error, FileNotFoundError) and shutil.which(self.argv[0]):
                cause = "the interpreter in its #! line is missing, or that line ends in CRLF"
            raise CannotRun(f"cannot start {self.argv[0]}: {cause}") from None
        return process

    def run(
        self, *arguments: str | Path, timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Completed:
        """Run the command and wait for it to exit. `env` is added to the user's environment."""
        if len(self._hangs) >= MAX_HANGS:
            raise CannotRun(f"the command has hung {MAX_HANGS} times, so the run ends here; is --timeout too short?")
        process = self.start(
            *arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**self.environment, **(env or {})},
        )
        self._running.add(process)
        try:
            stdout, stderr, stopped = _collect(process, timeout or self.timeout)
        finally:
            self._running.discard(process)
            stop(process)
        if stopped:
            self._hangs.append(stopped)
        argv = (*self.argv, *map(str, arguments))
        texts = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return Completed(argv, process.returncode, *texts, stopped)

    def kill_all(self) -> None:
        """End the runs that other threads are waiting for."""
        for process in list(self._running):
            _signal_group(process, signal.SIGKILL)


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Delay Ctrl-C, SIGTERM and SIGHUP. One that interrupted `Popen` would leave a child that we cannot stop."""
    held: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda caught, _: held.append(caught))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


@atexit.register
def _end_unstopped() -> None:
    for process in list(_unstopped):
        _end_group(process)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> bool:
    """Send a signal to the process's group, and return whether the group still had a member."""
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _group_lives(process: subprocess.Popen[bytes]) -> bool:
    if process.poll() is None:
        return True
    if not _signal_group(process, 0):
        return False
    # A container without an init process never reaps orphans, so the group may hold nothing but zombies.
    for other in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Send the group SIGTERM, and then SIGKILL once the grace period is over or the user presses Ctrl-C."""
    if process not in _unstopped:
        return
    try:
        deadline = time.monotonic() + _unstopped[process]
        _signal_group(process, signal.SIGTERM)
        while _group_lives(process) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        _signal_group(process, signal.SIGKILL)
        _unstopped.pop(process, None)


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a process that `Command.start` made, with all its children."""
    _end_group(process)
    process.wait()
    for stream in (process.stdin, process.stdout, process.stderr):
        if stream:
            with contextlib.suppress(OSError):
                stream.close()


def _collect(process: subprocess.Popen[bytes], timeout: float) -> tuple[bytearray, bytearray, str]:
    """Like `communicate`, but with a cap on the output, and no wait for a daemon that inherited the pipes."""
    deadline, hang = time.monotonic() + timeout, f"a hang (no exit within {timeout:g} s; --timeout allows more)"
    stdout, stderr = bytearray(), bytearray()
    with selectors.DefaultSelector() as selector:
        pipes: tuple[tuple[IO[bytes] | None, bytearray], ...] = (process.stdout, stdout), (process.stderr, stderr)
        for pipe, kept in pipes:
            if pipe:
                selector.register(pipe, selectors.EVENT_READ, kept)
        while selector.get_map():
            exited = process.poll() is not None
            ready = selector.select(0 if exited else 0.1)
            if exited and not ready:
                break
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
            if len(stdout) + len(stderr) > MAX_OUTPUT:
                return stdout, stderr, f"more than {MAX_OUTPUT >> 20} MiB of output"
            if time.monotonic() > deadline:
                return stdout, stderr, hang
    try:
        process.wait(max(deadline - time.monotonic(), 0.01))
    except subprocess.TimeoutExpired:
        return stdout, stderr, hang
    return stdout, stderr, ""


@contextlib.contextmanager
def side_by_side(
    session: pytest.Session, suite: str, parameter: str, command: Command, job: Callable[[Any], T]
) -> Iterator[Callable[[Any], T]]:
    """Speed a suite up by running its commands in background threads, one for each core, while the tests check them.

    `job` is called once for each value that the pytest parameter `parameter` has among the selected cases. The block
    gets a function that waits for the result of one value.
    """
    pool = ThreadPoolExecutor(min(cores(), 8))
    futures: dict[int, Future[T]] = {}

    def submit(value: Any) -> Future[T]:
        if id(value) not in futures:
            futures[id(value)] = pool.submit(job, value)
        return futures[id(value)]

    try:
        for item in session.items:
            values = getattr(getattr(item, "callspec", None), "params", {})
            if parameter in values and CASE in item.stash and item.stash[CASE].suite == suite:
                submit(values[parameter])
        yield lambda value: submit(value).result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        # Kill repeatedly, because a job may start another command when its first one is killed.
        while running := [future for future in futures.values() if not future.done()]:
            command.kill_all()
            wait(running, timeout=0.05)
