"""Drives an adapter: a line in and a line out, in bounded time and memory, with a restart after a breakdown."""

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
from servecheck.vectors.dspk.forms import MESSAGES, Form

FORMAT = 1
OPERATIONS = {
    "decode": MESSAGES,
    "encode": MESSAGES,
    "validate_reply": ("step_reply", "sampled_step_reply"),
    "validate_q": ("sampled_step_reply",),
}
OUTCOMES = "ok", "refused", "crashed"

# Each restart costs points, and a hang more: one job may cost two hangs, and the whole run five.
HANG_COST, JOB_BUDGET, RUN_BUDGET = 20, 40, 100
MIN_START_SECONDS = 5.0
_EXIT_SECONDS = 1.0
_ANSWER_BYTES, _ANSWER_GROWTH = 1 << 20, 16
_CHUNK = 1 << 20
_STDERR_KEPT = 2000
_POLL_SECONDS = 0.1


class Breakdown(Exception):
    """The adapter gave no proper answer, and its process cannot be asked again."""


class Hang(Breakdown):
    pass


class Chore(Protocol):
    """Work that goes on while an answer is awaited."""

    def fileno(self) -> int:
        """Readable when there is some."""

    def pump(self) -> float:
        """Do it, and return the seconds until more is due."""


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
        self._chore: Chore | None = None

    @property
    def log(self) -> str:
        """The end of what it wrote to stderr during the last exchange."""
        return self._log.decode(errors="replace").strip()

    def exchange(self, line: bytes, timeout: float, limit: int, chore: Chore | None = None) -> bytes:
        """Everything that it prints up to the end of a line that is not blank."""
        if chore is not self._chore:
            if self._chore:
                self._selector.unregister(self._chore)
            if chore:
                self._selector.register(chore, selectors.EVENT_READ)
            self._chore = chore
        deadline, unsent, output = time.monotonic() + timeout, memoryview(line), bytearray()
        self._log = b""
        if unsent := self._write(unsent):
            self._selector.register(self._stdin, selectors.EVENT_WRITE)
        while time.monotonic() < deadline:
            exited = self._process.poll() is not None  # a child of its own may still hold the pipes open
            patience = chore.pump() if chore else _POLL_SECONDS
            ready = [key.fd for key, _ in self._selector.select(0 if exited else patience)]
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


@dataclass(frozen=True)
class Answer:
    outcome: str
    """One of OUTCOMES, or `broke` if there was no proper answer."""
    value: Any
    log: str = ""


class Adapter:
    """An adapter command, started again whenever it breaks down.

    `read_jobs` reads its answer to `describe`. A codec's job is `operation:message`.
    """

    def __init__(self, command: Command, read_jobs: Callable[[object], frozenset[str]] | None = None) -> None:
        self._command, self._last_id = command, 0
        self._process: AdapterProcess | None = None
        self._costs: Counter[str] = Counter()
        try:
            self.jobs = (read_jobs or _declared_jobs)(self._start())
        except CannotRun:
            self.close()
            raise

    def has_exhausted(self, job: str) -> bool:
        return self._costs[job] >= JOB_BUDGET

    def ask(self, request: Form, chore: Chore | None = None) -> Answer:
        if self._costs.total() >= RUN_BUDGET:
            raise CannotRun(
                "gave up on the adapter, which keeps hanging or dying, so the run ends here; is --timeout too short?"
            )
        if self._process is None:
            self._start()
        return self._exchange(request, self._command.timeout, chore)

    def close(self, grace: float = _EXIT_SECONDS) -> None:
        if self._process:
            self._process.close(grace)
            self._process = None

    def _start(self) -> object:
        self._process = AdapterProcess(self._command)
        answer = self._exchange({"op": "describe", "format": FORMAT}, max(self._command.timeout, MIN_START_SECONDS))
        if answer.outcome != "ok":
            self.close()
            said = f"; its last words were: {answer.log.splitlines()[-1]}" if answer.log else ""
            cause = printable(f"{answer.value}{said}", 600)
            raise CannotRun(f"the adapter {shlex.join(self._command.argv)} did not answer `describe`: {cause}")
        return answer.value

    def _exchange(self, request: Form, timeout: float, chore: Chore | None = None) -> Answer:
        process, self._last_id = self._process, self._last_id + 1
        assert process
        line = json.dumps({"id": self._last_id, **request}, allow_nan=False).encode() + b"\n"
        try:
            output = process.exchange(line, timeout, _ANSWER_BYTES + _ANSWER_GROWTH * len(line), chore)
            return Answer(*_read_answer(output, self._last_id), process.log)
        except Breakdown as breakdown:
            self._costs[f"{request['op']}:{request.get('message')}"] += HANG_COST if isinstance(breakdown, Hang) else 1
            self.close(grace=0)
            return Answer("broke", str(breakdown), process.log)
        except KeyboardInterrupt:
            self.close(grace=0)
            raise


def _read_answer(output: bytes, request_id: int) -> tuple[str, Any]:
    def improper(fault: str) -> Breakdown:
        return Breakdown(f"{fault}: {printable(output[:1000].decode(errors='replace').strip(), 200)}")

    if b"\n" in output.strip():
        raise improper("more than one line")
    try:
        answer = parse_json(decode_text(output, "answer"), "answer")
    except InputError:
        raise improper("a line that is not JSON in UTF-8") from None
    if not isinstance(answer, dict) or answer.get("id") != request_id:
        raise improper(f'a line that is not an object with "id": {request_id}')
    outcomes = [outcome for outcome in OUTCOMES if answer.get(outcome) is not None]
    if len(outcomes) != 1:
        raise improper(f"an answer without exactly one of {', '.join(OUTCOMES)}")
    return outcomes[0], answer[outcomes[0]]


def _declared_jobs(declared: object) -> frozenset[str]:
    by_name = {operation: [f"{operation}:{each}" for each in messages] for operation, messages in OPERATIONS.items()}
    by_name |= {job: [job] for jobs in by_name.values() for job in jobs}
    advice = f"list some of {', '.join(OPERATIONS)}, each alone or with a message as in decode:step"
    if not isinstance(declared, list) or not declared:
        raise CannotRun(f"the adapter declares no operation, so there is nothing to test: {advice}")
    for name in declared:
        if not isinstance(name, str) or name not in by_name:
            raise CannotRun(f"the adapter declares {printable(json.dumps(name), 100)}, which is unknown: {advice}")
    return frozenset(job for name in declared for job in by_name[name])
