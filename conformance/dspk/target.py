"""The worker under test: where it is, whether it is still alive, and how to bring it back."""

import contextlib
import queue
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import IO

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.command import Command, stop
from servecheck.reference.dspk.codec import encode_frame, encode_hello
from servecheck.reference.dspk.messages import Hello
from servecheck.reference.dspk.transport import Address, Connection, OflHello, connect
from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import Op

MAX_HANGS = 20
STARTUP_TIMEOUTS = 3
GRACE_SECONDS = 2.0
"""How long a worker may take to notice that a connection has closed, or to close one."""


class WorkerProcess:
    """A worker that `--worker-cmd` has started."""

    def __init__(self, command: Command) -> None:
        self._process = command.start(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._stderr: deque[bytes] = deque(maxlen=3)
        first_line: queue.Queue[bytes] = queue.Queue()
        self._readers = [
            threading.Thread(target=self._read_stdout, args=(self._process.stdout, first_line), daemon=True),
            threading.Thread(target=self._stderr.extend, args=(_lines(self._process.stderr),), daemon=True),
        ]
        for reader in self._readers:
            reader.start()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.address = self._await_address(first_line, STARTUP_TIMEOUTS * command.timeout)
            on_failure.pop_all()

    @staticmethod
    def _read_stdout(stream: IO[bytes], first_line: queue.Queue[bytes]) -> None:
        lines = _lines(stream)
        first_line.put(next(lines, b""))
        deque(lines, maxlen=0)  # a full pipe would block the worker

    def _await_address(self, first_line: queue.Queue[bytes], seconds: float) -> Address:
        try:
            line = first_line.get(timeout=seconds)
        except queue.Empty:
            raise CannotRun(f"the worker command printed no URL within {seconds:g} s; does it flush?") from None
        if not line:
            raise CannotRun(f"the worker command ended before it printed its URL{self.last_words()}")
        try:
            return Address.parse(line.decode("utf-8-sig", "replace"))
        except UsageError as error:
            raise CannotRun(f"the worker command's first line must be its URL, but {error}") from None

    def last_words(self) -> str:
        """Its exit code and the end of its stderr, if it has ended."""
        try:
            code = self._process.wait(0.3)
        except subprocess.TimeoutExpired:
            return ""
        self._readers[1].join(0.3)
        said = b" ".join(line.strip() for line in list(self._stderr)[-1:]).decode(errors="replace")
        return f" (exit code {code}{': ' + printable(said, 300) if said else ''})"

    def close(self) -> None:
        self._process.stdout = self._process.stderr = None  # the readers close them; doing it here could block
        stop(self._process)


def _lines(stream: IO[bytes] | None) -> Iterator[bytes]:
    if stream:
        with stream:
            yield from iter(lambda: stream.readline(4096), b"")


class WorkerTarget:
    def __init__(self, source: Address | Command, timeout: float) -> None:
        self._command: Command | None = None
        self._process: WorkerProcess | None = None
        if isinstance(source, Command):
            self._command, self._process = source, WorkerProcess(source)
            source = self._process.address
        self.address = source
        self._timeout, self._hangs, self._slowest = timeout, 0, 0.0
        self.has_answered = self.has_applied = False
        self.gone = ""
        """Why no further case can run."""

    @property
    def timeout(self) -> float:
        """The first hang gets the full time. The verdict is then known, and later ones only must not be mistaken."""
        return min(self._timeout, max(1.0, 20 * self._slowest)) if self._hangs else self._timeout

    def answered(self, seconds: float) -> None:
        self.has_answered, self._slowest = True, max(self._slowest, seconds)

    def hung(self) -> None:
        self._hangs += 1

    def connect(self, ofl_hello: OflHello | None = None) -> Connection:
        """An ofl worker may be at its limit of connections until it notices that our last one has closed."""
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            try:
                connection = connect(self.address, self.timeout, ofl_hello)
                self.has_answered |= self.address.scheme == "ofl"  # its handshake is an answer
                return connection
            except (ConnectionResetError, BrokenPipeError):
                if not self.has_answered or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def recover(self) -> str:
        """After a lost reply: how the worker has died, or nothing if it lives. Restarts it if we can."""
        death = self._death()
        if death and self._process:
            death += self._process.last_words()
        if self._hangs >= MAX_HANGS:
            self.gone = f"the worker has hung {MAX_HANGS} times, so the run ends here"
        elif death and self._command and self._process:
            self._process.close()
            try:
                self._process = WorkerProcess(self._command)
                self.address = self._process.address
            except CannotRun as error:
                self.gone = f"the worker did not start again: {error}"
        elif death:
            self.gone = f"the worker at {self.address} is gone, so the run ends here; --worker-cmd would restart it"
        return death

    def _death(self) -> str:
        try:
            with contextlib.closing(self.connect()) as connection:
                connection.send(encode_frame(Op.HELLO, 1, 1, encode_hello(Hello())))
                connection.receive()
        except CodecError:
            return ""
        except TimeoutError:
            return "a worker that answers no more"
        except OSError:
            return "a dead worker"
        return ""

    def close(self) -> None:
        if self._process:
            self._process.close()
