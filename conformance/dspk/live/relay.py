"""A TCP relay between DSPK clients and their worker. It forwards bytes first, and parses them afterwards."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Callable
from typing import cast

from servecheck.conformance.dspk.live.pairing import Pairer
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.server import listen
from servecheck.reference.dspk.transport import Address
from servecheck.reference.errors import UsageError

CONNECT_SECONDS = 10.0
LINGER_SECONDS = 60.0
"""How long a half-closed connection may stay silent before the tap closes it."""
_TICK_SECONDS = 0.1
_IDLE_SECONDS = 0.003
"""A client that sends nothing for this long after a reply is assumed to be busy running its own model."""


class Tap:
    """Listens as soon as it is created, and relays while `serve` runs."""

    def __init__(self, address: Address, worker: Address) -> None:
        if address.scheme != worker.scheme:
            raise UsageError(f"the tap forwards bytes unchanged, so it must listen on {worker.scheme}:// as well")
        self.worker, self.pairer = worker, Pairer(ofl=worker.scheme == "ofl")
        self.failure = ""
        """The internal error that stopped the parsing of the traffic, if any. The traffic is still forwarded."""
        self.clock_offset = time.time() - time.monotonic()
        """Converts monotonic time to wall time. It is read once, so a clock adjustment cannot distort a round trip."""
        self._stopping = self._unreachable = False
        self._relays: set[_Relay] = set()
        self._connecting = asyncio.Lock()
        self._idle_timer: asyncio.TimerHandle | None = None
        try:
            hosts = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(worker.host, worker.port)]
        except OSError as error:
            raise UsageError(f"cannot find the worker's host in {worker}: {error.strerror}") from None
        self._listener, self.address = listen(address)
        own = ipaddress.ip_address(self._listener.getsockname()[0])
        if self.address.port == worker.port and any(
            host == own or host.is_unspecified or (own.is_unspecified and host.is_loopback) for host in hosts
        ):
            self.close()
            raise UsageError(f"the tap would be its own worker at {worker}; listen on another port")

    def serve(self, on_exchange: Callable[[Exchange], None], warn: Callable[[str], None]) -> None:
        """Relay until `stop`. `on_exchange` gets the traffic and `warn` the warnings; neither may block."""
        self._on_exchange, self._warn = on_exchange, warn
        asyncio.run(self._serve())

    def stop(self) -> None:
        """Make `serve` return. Safe to call in a signal handler, and from any thread."""
        self._stopping = True

    def close(self) -> None:
        self._listener.close()

    def observe(self, update: Callable[[], object] = lambda: None, *, flush: bool = True) -> None:
        """Run an update of the pairer. With `flush`, then pass every finished exchange to `on_exchange`."""
        if self.failure:
            return
        try:
            update()
            for exchange in self.pairer.ready(time.monotonic()) if flush else ():
                self._on_exchange(exchange)
        except Exception as error:  # noqa: BLE001 (a bug in our parsing must not cut off a live engine)
            self.failure = f"judging stopped at an internal error, but traffic is still forwarded: {error!r}"
            self._warn(self.failure)

    def observe_data(self, update: Callable[[], object], connection: int, *, to_worker: bool) -> None:
        """Like `observe`, but flush only while the worker or the client is busy, since judging competes for the CPU."""
        if self._idle_timer:
            self._idle_timer.cancel()
        self.observe(update, flush=False)
        if not to_worker:
            self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.observe)
        elif not self.pairer.is_in_a_request(connection):
            self.observe()

    async def _serve(self) -> None:
        server = await asyncio.get_running_loop().create_server(self._accept, sock=self._listener)
        while not self._stopping:
            await asyncio.sleep(_TICK_SECONDS)
            self._relays = {relay for relay in self._relays if not relay.is_over()}
            self.observe()
        server.close()
        for relay in self._relays:
            relay.close(abort=True)

    def _accept(self) -> asyncio.Protocol:
        relay = _Relay(self, self.pairer.open())
        self._relays.add(relay)
        relay.connecting = asyncio.create_task(self._connect(relay))
        return relay.client

    async def _connect(self, relay: "_Relay") -> None:
        loop, worker = asyncio.get_running_loop(), self.worker
        try:
            # A tcp worker keeps only its newest connection, so we must connect in the order in which the clients did.
            async with self._connecting, asyncio.timeout(CONNECT_SECONDS):
                await relay.client.connected.wait()
                await loop.create_connection(lambda: relay.worker, worker.host, worker.port, local_addr=worker.source)
        except OSError as error:
            if not self._unreachable:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error) or "timed out"
                self._warn(f"cannot reach the worker at {worker}: {reason}")
            self._unreachable = True
            relay.close(abort=True)
        else:
            self._unreachable = False
            relay.worker.resume_writing()


class _Relay:
    """A client's connection to the tap, together with the tap's matching connection to the worker."""

    def __init__(self, tap: Tap, number: int) -> None:
        self.tap, self.number = tap, number
        self.client = _Socket(self, tap.pairer.from_client, tap.pairer.client_ended)
        self.worker = _Socket(self, tap.pairer.from_worker, tap.pairer.worker_ended)
        self.connecting: asyncio.Task[None] | None = None
        self.active_at = time.monotonic()
        self.closed = False

    def other(self, side: "_Socket") -> "asyncio.Transport | None":
        return (self.worker if side is self.client else self.client).transport

    def close(self, *, abort: bool = False) -> None:
        """Close both connections. Buffered data is still delivered, unless `abort` is set."""
        for transport in filter(None, (self.client.transport, self.worker.transport)):
            (transport.abort if abort else transport.close)()
        if not self.closed:
            self.closed = True
            self.tap.observe(lambda: self.tap.pairer.close(self.number))

    def is_over(self) -> bool:
        if (self.client.ended or self.worker.ended) and time.monotonic() - self.active_at > LINGER_SECONDS:
            self.close(abort=True)
        return self.closed and not (self.client.transport or self.worker.transport)


class _Socket(asyncio.Protocol):
    """One of a relay's two connections. It copies data, closes and back-pressure to the other one."""

    def __init__(self, relay: _Relay, on_data: Callable[[int, bytes], None], on_end: Callable[[int], None]) -> None:
        self._relay, self._on_data, self._on_end = relay, on_data, on_end
        self.transport: asyncio.Transport | None = None
        self.connected = asyncio.Event()
        self.ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._relay.closed:
            self.transport.abort()
        elif self is self._relay.client:
            self.transport.pause_reading()  # until the connection to the worker is open
        self.connected.set()

    def data_received(self, data: bytes) -> None:
        relay = self._relay
        relay.active_at = time.monotonic()
        if (other := relay.other(self)) and not other.is_closing():
            other.write(data)
        relay.tap.pairer.now = relay.tap.clock_offset + relay.active_at
        relay.tap.observe_data(lambda: self._on_data(relay.number, data), relay.number, to_worker=self is relay.client)

    def eof_received(self) -> bool:
        relay = self._relay
        if other := relay.other(self):
            with contextlib.suppress(OSError):
                other.write_eof()
        self._end()
        if relay.client.ended and relay.worker.ended:
            relay.close()
        return True  # this tells asyncio to keep the other direction open

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._end()
        self._relay.close()

    def pause_writing(self) -> None:
        if other := self._relay.other(self):
            other.pause_reading()

    def resume_writing(self) -> None:
        if other := self._relay.other(self):
            other.resume_reading()

    def _end(self) -> None:
        relay = self._relay
        if not (self.ended or relay.closed):
            relay.tap.observe(lambda: self._on_end(relay.number))
        self.ended, relay.active_at = True, time.monotonic()
