"""The worker under test: where it is, whether it is still alive, and how to bring it back."""

import contextlib
import time
from typing import NamedTuple

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.driver.other_clients import OtherClients
from servecheck.conformance.dspk.driver.startup import URL, Knock, Leads, listeners
from servecheck.conformance.process.command import Command
from servecheck.conformance.process.service import QUIET_SECONDS, Service, Startup
from servecheck.reference.dspk.codec import encode_frame, encode_hello
from servecheck.reference.dspk.messages import Hello
from servecheck.reference.dspk.transport import Address, Connection, OflHello, connect
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import Op

MAX_HANGS = 20
RESTART_ALLOWANCES = 3
"""All restarts together may take this many times as long as one start may."""
GRACE_SECONDS = 2.0
"""How long a worker may take to notice that a connection has closed."""


class TakenOverError(CannotRun):
    """Another client, such as a live engine, is using the worker."""


class Death(NamedTuple):
    how: str
    log: list[str]


class WorkerTarget:
    """A worker at an address, one that a command starts, or both. `stranger` is a HELLO that it will refuse."""

    def __init__(
        self, address: Address | None, command: Command | None, timeout: float, startup: Startup, stranger: Hello
    ) -> None:
        self._fixed, self._command, self._startup = address, command, startup
        self._greeting = encode_frame(Op.HELLO, 1, 1, encode_hello(stranger))
        self._service: Service | None = None
        self.timeout, self._hangs, self._restart_seconds = timeout, 0, 0.0
        self.has_answered = self.has_applied = False
        self.gone = ""
        """Why no further case can run."""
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
        with contextlib.closing(Knock(address, self._greeting)) as knock:
            knock.poll(QUIET_SECONDS)
            while knock.is_waiting and time.monotonic() < deadline:
                knock.poll(QUIET_SECONDS)
            if knock.answered or knock.is_waiting:
                raise CannotRun(f"something listens at {address} before the worker command has started; stop it first")

    def _start(self) -> None:
        leads = Leads(listeners() if self._command else set())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._service = Service(self._command, URL) if self._command else None
            self.address = self._await_answer(leads)
            on_failure.pop_all()
        self._other_clients = OtherClients(self.address, self.connect, self.timeout)

    def _await_answer(self, leads: Leads) -> Address:
        service, knocks = self._service, dict[Address, Knock]()
        if self._fixed:
            leads.addresses, leads.certain = [self._fixed], True

        def awaited() -> str:
            return f"an answer at {' or '.join(map(str, leads.addresses))}" if leads.addresses else "the worker's URL"

        def state() -> str:
            said = service.last_line() if service else ""
            return "; ".join(filter(None, [awaited(), *list(leads.passed_over.values())[-2:], said]))

        ending = ""
        with contextlib.ExitStack() as stack:
            for seconds_left in self._startup.turns(state):
                if service:
                    ending = service.ending()
                    leads.read(service.matches())
                for address in leads.addresses:
                    if address not in knocks:
                        knocks[address] = stack.enter_context(contextlib.closing(Knock(address, self._greeting)))
                    knocks[address].poll(seconds_left)
                    if knocks[address].is_dspk or (leads.certain and knocks[address].answered):
                        return address
                if ending:
                    break
        if self._fixed and not service:
            return self._fixed  # the first request will say what is wrong there
        if ending:
            what = f"ended before it {'answered' if leads.addresses else 'printed its URL'} ({ending})"
        else:
            what = f"gave no answer at {' or '.join(map(str, knocks))}" if knocks else "printed no URL"
            what += f" within {self._startup.seconds:g} s; --startup-timeout allows more"
            what += "" if leads.certain else ". Does it flush? If its port is fixed, name its URL with --worker"
        raise self.cannot_run("; ".join([f"the worker command {what}", *list(leads.passed_over.values())[-5:]]))

    def log(self) -> list[str]:
        """The end of the worker's output, if we have started it."""
        return self._service.tail() if self._service else []

    def cannot_run(self, complaint: str) -> CannotRun:
        return CannotRun("\n  ".join([complaint, *self.log()]))

    def ending(self) -> str:
        """How the worker's command has ended, in brackets, if it has."""
        how = self._service.ending(QUIET_SECONDS) if self._service else ""
        return f" ({how})" if how else ""

    @property
    def patience(self) -> str:
        return f"{self.timeout:g} s (--timeout allows more)"

    def hung(self) -> None:
        self._hangs += 1

    def connect(self, ofl_hello: OflHello | None = None) -> Connection:
        """An ofl worker may be at its limit of connections until it notices that our last one has closed."""
        self.stop_if_taken_over()
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            try:
                connection = connect(self.address, self.timeout, ofl_hello)
                self.has_answered |= self.address.scheme == "ofl"  # its handshake is an answer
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
        """After a lost reply: how the worker has died, or nothing if it lives. Restarts it if we can."""
        how = self._death()
        death = Death(how + self.ending(), self.log()) if how else None
        if self._hangs >= MAX_HANGS:
            self.gone = f"the worker has hung {MAX_HANGS} times, so the run ends here; is --timeout too short?"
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

    def _death(self) -> str:
        try:
            with contextlib.closing(self.connect()) as connection:
                connection.send(self._greeting)
                connection.receive()
        except CodecError:
            return ""
        except TimeoutError:
            return f"a worker that answers nothing more within {self.patience}"
        except OSError:
            return "a dead worker"
        return ""

    def close(self) -> None:
        if self._service:
            self._service.close()
            self._service = None
