"""Starts and stops an OpenAI-style server from the user's `--server-cmd`."""

import contextlib
import re
import shlex
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus

from servecheck.conformance.process.command import Command
from servecheck.conformance.process.service import QUIET_SECONDS, Service, Startup
from servecheck.reference.errors import InputError, ServecheckError, UsageError
from servecheck.reference.openai.client import LOOKUP_SECONDS, MODELS, Unreachable, connect, run
from servecheck.reference.openai.quoting import without_key

PORT = "{port}"
_NO_LINE = re.compile("(?!)")


class ServerCommand:
    def __init__(self, text: str, startup_seconds: float, say: Callable[[str], None] | None = None) -> None:
        """`say` shows the progress of a slow start; by default it goes to stderr."""
        try:
            self._words = shlex.split(text)
        except ValueError as error:
            raise UsageError(f"cannot split --server-cmd: {error}") from None
        if PORT not in text:
            raise UsageError(f"--server-cmd must have {PORT} where the server's port goes")
        if not startup_seconds > 0:
            raise UsageError(f"--startup-timeout must be above 0, not {startup_seconds}")
        self._startup = Startup(startup_seconds, say or _say)
        self._service: Service | None = None

    @contextlib.contextmanager
    def running(self, log: bytearray) -> Iterator[str]:
        """Gives the URL of a fresh server once it is ready."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = Command(tuple(word.replace(PORT, str(port)) for word in self._words), self._startup.seconds)
        with contextlib.closing(Service(command, _NO_LINE, log)) as service:
            self._service = service
            self._await_ready(service, url := f"http://127.0.0.1:{port}")
            try:
                yield url
            except ServecheckError as error:
                if ending := service.ending(QUIET_SECONDS):
                    raise InputError(_with_log(f"the server ended ({ending}): {error}", service)) from None
                raise

    def ending(self) -> list[str]:
        """How the running server has ended, and then the last lines of its log. Empty while it lives."""
        if self._service and (ending := self._service.ending(QUIET_SECONDS)):
            return [f"The server ended ({ending})", *self._service.tail()]
        return []

    def _await_ready(self, service: Service, url: str) -> None:
        for seconds_left in self._startup.turns(lambda: f"an answer at {url}; {service.last_line()}"):
            if ending := service.ending():
                raise UsageError(_with_log(f"the server ended before it was ready ({ending})", service))
            if run(partial(_is_ready, url, min(seconds_left, LOOKUP_SECONDS))):
                return
        late = f"the server was not ready at {url} within {self._startup.seconds:g} s; --startup-timeout allows more"
        raise UsageError(_with_log(late, service))


async def _is_ready(url: str, seconds: float) -> bool:
    """A server may listen, and even list its model, while it is still loading it."""
    with contextlib.suppress(Unreachable):
        async with connect(url, seconds) as client:
            return HTTPStatus.SERVICE_UNAVAILABLE not in [(await client.get(path))[0] for path in ("/health", MODELS)]
    return False


def _with_log(complaint: str, service: Service) -> str:
    return without_key("\n  ".join([complaint, *service.tail()]).encode()).decode()


def _say(line: str) -> None:
    print(f"servecheck: {without_key(line.encode()).decode()}", file=sys.stderr, flush=True)
