"""One run of an adapter: a line in, a line out, in bounded time and memory."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from typing import IO, cast

from servecheck.conformance.command import Command, stop

_CHUNK = 1 << 20
_STDERR_KEPT = 2000
_POLL_SECONDS = 0.1


class Breakdown(Exception):
    """The adapter gave no proper answer, and its process cannot be asked again."""


class Hang(Breakdown):
    pass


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

    @property
    def log(self) -> str:
        """The end of what it wrote to stderr during the last exchange."""
        return self._log.decode(errors="replace").strip()

    def exchange(self, line: bytes, timeout: float, limit: int) -> bytes:
        """Everything that it prints up to the end of a line that is not blank."""
        deadline, unsent, output = time.monotonic() + timeout, memoryview(line), bytearray()
        self._log = b""
        self._selector.register(self._stdin, selectors.EVENT_WRITE)
        while time.monotonic() < deadline:
            exited = self._process.poll() is not None  # a child of its own may still hold the pipes open
            ready = [key.fd for key, _ in self._selector.select(0 if exited else _POLL_SECONDS)]
            if self._stderr in ready:
                self._read_log()
            if self._stdin in ready and not (unsent := self._write(unsent)):
                self._selector.unregister(self._stdin)
            if self._stdout in ready:
                if not (chunk := os.read(self._stdout, _CHUNK)):
                    raise Breakdown(self._ending())
                output += chunk
                if b"\n" in chunk and output[: output.rindex(b"\n")].strip():
                    if unsent:
                        raise Breakdown(f"output before the request was read: {bytes(output[:200])!r}")
                    return bytes(output)
                if len(output) > limit:
                    raise Breakdown(f"more than {limit} bytes without an answer")
            elif exited:
                raise Breakdown(self._ending())
        hint = "no end of line" if output.strip() else "no answer"
        raise Hang(f"a hang ({hint} within {timeout:g} s; --timeout allows more)")

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._stdin, unsent[:_CHUNK]) :]
        except BlockingIOError:
            return unsent
        except BrokenPipeError:  # how it ended shows on its other pipes
            return unsent[:0]

    def _read_log(self) -> None:
        if chunk := os.read(self._stderr, _CHUNK):
            self._log = (self._log + chunk)[-_STDERR_KEPT:]
        else:
            self._selector.unregister(self._stderr)

    def _ending(self) -> str:
        try:
            code = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "a crash (it closed its stdout)"
        if any(key.fd == self._stderr for key, _ in self._selector.select(0)):
            self._read_log()
        how = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"
        return f"a crash ({how})"

    def close(self, grace: float = 0) -> None:
        """End its input, give it `grace` seconds to exit, and stop it."""
        self._selector.close()
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                cast(IO[bytes], self._process.stdin).close()
                self._process.wait(grace)
        finally:
            stop(self._process)
