"""The one HTTP client. It has no limit on connections, follows no redirect, and sends nothing twice."""

import asyncio
import contextlib
import errno
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from http import HTTPStatus
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import aiohttp

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.address import CHAT as CHAT
from servecheck.reference.openai.address import COMPLETIONS as COMPLETIONS
from servecheck.reference.openai.address import MODELS as MODELS
from servecheck.reference.openai.address import ServerAddress
from servecheck.reference.openai.chunks import parse_object
from servecheck.reference.openai.events import DONE
from servecheck.reference.openai.quoting import KEY_VARIABLE, api_key, quoted
from servecheck.reference.openai.response import Aspect, Flaw, Response
from servecheck.reference.openai.tokens import objects
from servecheck.reference.text import printable

LOOKUP_SECONDS = 10.0
LINGER_SECONDS = 2.0
"""How long a response may stay open after its `[DONE]`."""
STALL_SECONDS = 1.0
"""A timeout that fires this much too late means that this process was suspended or starved, not the server."""
MAX_DOCUMENT_BYTES = 8 << 20
EVENT_STREAM = "text/event-stream"
_DENIED = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN
_OUT_OF_SOCKETS = errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS
T = TypeVar("T")


class Unreachable(UsageError):
    """No server answers at the address, or it is not ready yet."""


class Model(NamedTuple):
    name: str
    listed: dict[str, Any]
    """The server's entry for it, if it has one."""
    doubt: str = ""
    """Why the name may be wrong. Only a request can tell, since many servers answer to names that they do not list."""


def is_local(url: str) -> bool:
    return ServerAddress.parse(url).is_loopback


class Client:
    def __init__(self, session: aiohttp.ClientSession, address: ServerAddress, timeout: float) -> None:
        self._session, self._timeout, self._proxy = session, timeout, address.proxy
        self.address, self.url = address, str(address)
        # Not the session's default headers, which aiohttp would also give to a proxy that only opens a tunnel.
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key := api_key():
            self._headers["Authorization"] = f"Bearer {key}"

    def _open(self, path: str, body: bytes | None = None) -> contextlib.AbstractAsyncContextManager[Any]:
        method, url = "GET" if body is None else "POST", self.address.url(path)
        return self._session.request(
            method, url, data=body, headers=self._headers, proxy=self._proxy, allow_redirects=False
        )

    async def get(self, path: str, body: bytes | None = None) -> tuple[int, str]:
        """The status and text of a quick look-up, which is a POST if it has a body. Raises Unreachable."""
        seconds = min(self._timeout, LOOKUP_SECONDS)
        try:
            async with asyncio.timeout(seconds), self._open(path, body) as response:
                return response.status, await _text(response)
        except TimeoutError:
            raise Unreachable(f"nothing answers at {self.url}: no response within {seconds:g} s") from None
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise Unreachable(f"nothing answers at {self.url}: {_cause(error)}") from None

    async def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models` by name. Raises UsageError if the server is not there or wants another key."""
        status, text = await self.get(MODELS)
        if mistake := self._wrong_place(status, MODELS, quoted(text)):
            raise mistake
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            raise Unreachable(f'{self.url} is not ready: HTTP {status} "{quoted(text)}"')
        entries = json_object(text).get("data") if status == HTTPStatus.OK else None
        return {each["id"]: each for each in objects(entries) if isinstance(each.get("id"), str)}

    async def model(self, asked: str | None, fallback: str = "") -> Model:
        """The model that was asked for, else the server's only one, else `fallback`."""
        served = await self.models()
        name = asked or (next(iter(served)) if len(served) == 1 else fallback)
        if name in served:
            return Model(name, served[name])
        names = printable(", ".join(served), 300)
        if served and not asked:
            raise UsageError(f"{self.url} serves {len(served)} models; choose one with --model: {names}")
        listing = f"it lists {names}" if served else f"{MODELS} lists none"
        return Model(name, {}, f"{self.url} does not list the model {name!r} ({listing})" if name else listing)

    def misdirected(self, reply: Response, path: str, model: Model) -> UsageError | None:
        """If a first request was refused because of a wrong URL, key or model name, the error that says so."""
        said = reply.flaw.actual if reply.flaw else ""
        if mistake := self._wrong_place(reply.status, path, said.partition(" ")[2].partition(" ")[2].strip('"')):
            return mistake
        if model.doubt and reply.status in (400, 404, 422) and "model" in said.lower():
            return UsageError(f"{model.doubt}, and the server answers {said}; name the model with --model")
        if reply.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            return UsageError(f"{self.address.url(path)} answers {said}; check the server's URL and --model")
        return None

    def _wrong_place(self, status: int, path: str, message: str) -> UsageError | None:
        """The error for a status which shows that the request never reached a model server."""
        answer = f'{self.address.url(path)} answers HTTP {status} "{message}"'
        if status in _DENIED:
            advice = f"it refuses the key in {KEY_VARIABLE}" if api_key() else f"put its key in {KEY_VARIABLE}"
            return UsageError(f"{answer}; {advice} (OPENAI_API_KEY is never sent)")
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            return UsageError(f"{answer}, a redirect; none is followed, so give the URL that it leads to")
        if status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT):
            return Unreachable(f"{answer}: a gateway or proxy is there, but the server behind it is not")
        if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            return UsageError(f"{answer}; the proxy wants a user and password in its URL")
        return None

    async def stream(self, path: str, body: bytes, reply: Response) -> None:
        """Sends one request and fills `reply` in. What the server does wrong is stored in `reply.flaw`, not raised."""
        reply.sent = perf_counter()
        try:
            cut = await self._receive(path, body, reply)
            if cut and reply.status != HTTPStatus.OK:
                raise cut
            reply.close(perf_counter(), cut)
            reply.untidy = cut.actual if cut else reply.untidy
        except Flaw as flaw:
            # Store a copy: the traceback of the original would keep the request's body in memory.
            reply.flaw, reply.ended = Flaw(flaw.aspect, flaw.expected, flaw.actual), perf_counter()

    async def _receive(self, path: str, body: bytes, reply: Response) -> Flaw | None:
        """Returns how the response was cut short, if it was."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._timeout) as limit, self._open(path, body) as response:
                reply.status, reply.headers, reply.headers_at = response.status, response.headers, perf_counter()
                if response.status != HTTPStatus.OK:
                    said = reply.quote(await _text(response))
                    return Flaw(Aspect.STATUS, "HTTP 200", f'HTTP {response.status} "{said}"')
                if response.content_type != EVENT_STREAM:
                    reply.untidy = f"the content type {reply.quote(response.content_type)}"
                while data := await response.content.readany():
                    was_done = reply.done
                    reply.feed(data, perf_counter())
                    if reply.done and not was_done and not limit.expired():
                        limit.reschedule(loop.time() + LINGER_SECONDS)
        except TimeoutError:
            if reply.done:
                return Flaw(Aspect.DONE, "its end", f"a response still open {LINGER_SECONDS:g} s after {DONE}")
            if perf_counter() - reply.sent > self._timeout + STALL_SECONDS:
                raise UsageError(
                    "this client was suspended for longer than --timeout, which is no fault of the server"
                ) from None
            actual = f"an unfinished one {reply.progress}" if reply.status else "no response"
            return Flaw(Aspect.IN_TIME, f"a whole stream within {self._timeout:g} s (--timeout)", actual)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if getattr(error, "errno", None) in _OUT_OF_SOCKETS:
                cause = f"this client cannot open another connection ({_cause(error)}), which is no fault of the server"
                raise UsageError(f"{cause}; raise `ulimit -n`, or send fewer requests at a time") from None
            if reply.status == HTTPStatus.OK:
                return Flaw(Aspect.DONE, f"a last event {DONE}", f"a broken connection {reply.progress}")
            return Flaw(Aspect.STATUS, "HTTP 200", f"HTTP {reply.status}" if reply.status else _cause(error))
        return None


@contextlib.asynccontextmanager
async def connect(url: str, timeout: float) -> AsyncIterator[Client]:
    """Gives a client for the server at `url`. `timeout` is the most seconds that one whole response may take."""
    if not 0 < timeout <= 86400:
        raise UsageError(f"--timeout must be above 0 and at most 86400 seconds, not {timeout}")
    address = ServerAddress.parse(url)
    async with aiohttp.ClientSession(
        # Each request gets a new connection. A server may close an idle one just as it is reused, failing the request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield Client(session, address, timeout)


def run(job: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Like `asyncio.run`, but every signal that raises KeyboardInterrupt first cancels the job, so it can clean up."""
    is_main = threading.current_thread() is threading.main_thread()
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
    ours = [number for number in stops if signal.getsignal(number) is signal.default_int_handler]
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(job())
        try:
            for number in ours:
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(task.cancel))
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            for number in ours:
                signal.signal(number, signal.default_int_handler)


def json_object(text: str) -> dict[str, Any]:
    """The JSON object that the text is, or else an empty one."""
    return parse_object(text) or {}


async def _text(response: aiohttp.ClientResponse) -> str:
    data = bytearray()
    while len(data) < MAX_DOCUMENT_BYTES and (more := await response.content.readany()):
        data += more
    return data.decode(errors="replace")


def _cause(error: Exception) -> str:
    """Why a request failed. aiohttp's own message is not used, since it may quote the response and so the prompt."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"HTTP {error.status} from the proxy"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"no connection to the proxy {error.host}:{error.port}"
    if isinstance(error, aiohttp.ClientSSLError):
        return f"a TLS error ({printable(str(error.os_error), 200)})"
    if isinstance(error, UnicodeError | aiohttp.InvalidURL):
        return "a host name that cannot be looked up"
    if isinstance(error, OSError) and error.errno:
        return (os.strerror(error.errno) if error.errno > 0 else str(error.strerror)).lower()
    closed = isinstance(error, aiohttp.ClientConnectionError | OSError)
    return "a connection that closed without a response" if closed else "a response that is not valid HTTP"
