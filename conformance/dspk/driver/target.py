"""The worker under test: where it is, whether it is still alive, and how to bring it back."""

import contextlib
import time
from typing import NamedTuple

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.driver.other_clients import OtherClients
from servecheck.conformance.dspk.driver.startup import URL, HelloProbe, UrlCandidates, listeners
from servecheck.conformance.process.command import Command
from servecheck.conformance.process.service import QUIET_SECONDS, Service, Startup
from servecheck.reference.dspk.codec import encode_frame, encode_hello
from servecheck.reference.dspk.messages import Hello
from servecheck.reference.dspk.transport import Address, Connection, OflHello, connect
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import Op

MAX_TIMEOUTS = 20
RESTART_ALLOWANCES = 3
"""All restarts together may take this many times as long as one start may."""
GRACE_SECONDS = 2.0
"""How long a worker may take to notice that a connection has closed."""
LOG_DELAY_SECONDS = 0.02
"""How long a line may take from the worker to our copy of its log."""
STDERR_LINES, STDOUT_LINES_AT_DEATH = 8, 5
"""How much of the log a finding shows. After a death it shows all the lines of stderr that are kept."""


class TakenOverError(CannotRun):
    """Another client, such as a live engine, is using the worker."""


class Death(NamedTuple):
    """How a worker has died, in words, and the last lines of its output."""

    how: str
    log: list[str]


class WorkerTarget:
    """A worker given by its address, by a command that starts it, or by both.

    `refused` is a HELLO that the worker will refuse. It shows whether the worker answers, and changes no state.
    """

    def __init__(
        self, address: Address | None, command: Command | None, timeout: float, startup: Startup, refused: Hello
    ) -> None:
        self._fixed, self._command, self._startup = address, command, startup
        self._greeting = encode_frame(Op.HELLO, 1, 1, encode_hello(refused))
        self._service: Service | None = None
        self.timeout, self.timeouts, self._restart_seconds = timeout, 0, 0.0
        self.has_answered = self.has_applied = False
        """Whether the worker has ever answered a request, and whether it has ever applied an entry."""
        self.gone = ""
        """Why no further case can run; empty while the worker is usable."""
        self.accepted_hello: Hello | None = None
        self._taken_over = ""
        if address and command:
            self._require_vacant(address)
        self._start()

    def _require_vacant(self, address: Address) -> None:
        """Refuse an address that is served before the command starts: the verdict would be on another program.

        A tunnel with nothing behind it yet accepts a connection and closes it, which counts as vacant.
        """
        deadline = time.monotonic() + GRACE_SECONDS
        with contextlib.closing(HelloProbe(address, self._greeting)) as probe:
            probe.poll(QUIET_SECONDS)
            while probe.is_waiting and time.monotonic() < deadline:
                probe.poll(QUIET_SECONDS)
            if probe.answered or probe.is_waiting:
                raise CannotRun(f"something listens at {address} before the worker command has started; stop it first")

    def _start(self) -> None:
        candidates = UrlCandidates(listeners() if self._command else set())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._service = Service(self._command, URL) if self._command else None
            self.address = self._await_answer(candidates)
            on_failure.pop_all()
        self._other_clients = OtherClients(self.address, self.connect, self.timeout)

    def _await_answer(self, candidates: UrlCandidates) -> Address:
        """Probe each URL that appears in the command's output, until a worker answers at one of them."""
        service, probes = self._service, dict[Address, HelloProbe]()
        if self._fixed:
            candidates.addresses, candidates.certain = [self._fixed], True

        def awaited() -> str:
            addresses = " or ".join(map(str, candidates.addresses))
            parts = [f"an answer at {addresses}" if addresses else "the worker's URL"]
            parts += [*list(candidates.passed_over.values())[-2:], service.last_line() if service else ""]
            return "; ".join(filter(None, parts))

        ending = ""
        with contextlib.ExitStack() as stack:
            for seconds_left in self._startup.turns(awaited):
                if service:
                    ending = service.ending()
                    candidates.read(service.matches())
                for address in candidates.addresses:
                    if address not in probes:
                        probes[address] = stack.enter_context(contextlib.closing(HelloProbe(address, self._greeting)))
                    probes[address].poll(seconds_left)
                    if probes[address].is_dspk or (candidates.certain and probes[address].answered):
                        return address
                if ending:
                    break
        if self._fixed and not service:
            return self._fixed  # the first real request will fail, and explain why
        if ending:
            what = f"ended before it {'answered' if candidates.addresses else 'printed its URL'} ({ending})"
        else:
            what = f"gave no answer at {' or '.join(map(str, probes))}" if probes else "printed no URL"
            what += f" within {self._startup.seconds:g} s; --startup-timeout allows more"
            if not candidates.certain:
                what += ". Does it flush its output? If its port is fixed, name its URL with --worker"
        raise self.cannot_run("; ".join([f"the worker command {what}", *list(candidates.passed_over.values())[-5:]]))

    def log(self) -> list[str]:
        """The end of the worker's output, if we have started it."""
        return self._service.tail() if self._service else []

    def errors_since(self, earlier_log: list[str]) -> list[str]:
        """The last lines that the worker has written to stderr since `log` returned `earlier_log`."""
        if self._service:
            time.sleep(LOG_DELAY_SECONDS)
        errors, earlier = ([line for line in log if line.startswith("stderr")] for log in (self.log(), earlier_log))
        old = next(size for size in range(len(errors), -1, -1) if earlier[len(earlier) - size :] == errors[:size])
        return errors[old:][-STDERR_LINES:]

    def cannot_run(self, complaint: str) -> CannotRun:
        return CannotRun("\n  ".join([complaint, *self.log()]))

    def ending(self) -> str:
        """The exit code or signal of the worker's command, in brackets; empty while it is running."""
        how = self._service.ending(QUIET_SECONDS) if self._service else ""
        return f" ({how})" if how else ""

    @property
    def timeout_text(self) -> str:
        return f"{self.timeout:g} s (--timeout allows more)"

    def connect(self, ofl_hello: OflHello | None = None) -> Connection:
        """Retries for a moment, since an ofl worker may refuse us until it notices that our last connection closed."""
        self.stop_if_taken_over()
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            try:
                connection = connect(self.address, self.timeout, ofl_hello)
                self.has_answered |= self.address.scheme == "ofl"  # the handshake counts as an answer
                self._other_clients.add_own(connection)
                return connection
            except (ConnectionResetError, BrokenPipeError):
                if not self.has_answered or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def require_sole_client(self) -> None:
        """Call this when the worker has closed our connection or lost our session, before using it again.

        Raises TakenOverError if another client has caused that. If it returns, the worker is to blame.
        """
        if not self._taken_over and (evidence := self._other_clients.evidence(self.accepted_hello)):
            self._taken_over = (
                f"another client, such as a live engine, has taken the worker at {self.address} back: {evidence}. "
                "A worker serves one client, so stop that one first, or watch its traffic with `servecheck tap`"
            )
        self.stop_if_taken_over()

    def stop_if_taken_over(self) -> None:
        if self._taken_over:
            raise TakenOverError(self._taken_over)

    def recover(self) -> Death | None:
        """Call after a lost reply. If the worker has died, restart it where possible and return how it died."""
        how = self._death()
        death = Death(how + self.ending(), self._log_at_death()) if how else None
        if self.timeouts >= MAX_TIMEOUTS:
            self.gone = f"the worker has timed out {MAX_TIMEOUTS} times, so the run ends here; is --timeout too short?"
        elif death and self._restart_seconds > RESTART_ALLOWANCES * self._startup.seconds:
            spent = f"restarts have taken {self._restart_seconds:.0f} s"
            self.gone = f"the worker keeps dying and {spent}, so the run ends here; --startup-timeout allows more"
        elif death and self._command:
            began = time.monotonic()
            self.close()
            try:
                self._start()
            except CannotRun as error:
                self.gone = f"the worker did not start again: {error}"
            self._restart_seconds += time.monotonic() - began
        elif death:
            self.gone = f"the worker at {self.address} is gone, so the run ends here; --worker-cmd would restart it"
        return death

    def _log_at_death(self) -> list[str]:
        stdout = [line for line in self.log() if line.startswith("stdout")]
        return stdout[-STDOUT_LINES_AT_DEATH:] + self.log()[len(stdout) :]

    def _death(self) -> str:
        """Empty if the worker still answers on a new connection; otherwise what is wrong with it."""
        try:
            with contextlib.closing(self.connect()) as connection:
                connection.send(self._greeting)
                connection.receive()
        except CodecError:
            return ""
        except TimeoutError:
            return f"a worker that answers nothing more within {self.timeout_text}"
        except OSError:
            return "a dead worker"
        return ""

    def close(self) -> None:
        if self._service:
            self._service.close()
            self._service = None
