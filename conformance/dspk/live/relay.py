"""A relay between DSPK clients and their worker. It passes bytes on first, and looks at them afterwards."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Callable
from typing import cast

from servecheck.conformance.dspk.live.pairing import Wiretap
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.server import listen
from servecheck.reference.dspk.transport import Address
from servecheck.reference.errors import UsageError

CONNECT_SECONDS = 10.0
LINGER_SECONDS = 60.0
"""How long a connection that one side has ended may stay silent before the tap ends it."""
_TICK_SECONDS = 0.1
_LULL_SECONDS = 0.003
"""A client that has sent nothing for this long after a reply is busy with its own model."""


class Tap:
    """Listens as soon as it is created, and relays while `serve` runs."""

    def __init__(self, address: Address, worker: Address) -> None:
        if address.scheme != worker.scheme:
            raise UsageError(f"the tap changes no byte, so it must listen on {worker.scheme}:// as the worker does")
        self.worker, self.wiretap = worker, Wiretap(ofl=worker.scheme == "ofl")
        self.failure = ""
        """Why the traffic is no longer looked at, if it is not. It is still passed on."""
        self.epoch = time.time() - time.monotonic()
        """Taken once, so that setting the clock moves no round trip."""
        self._stopping = self._unreachable = False
        self._relays: set[_Relay] = set()
        self._in_order = asyncio.Lock()
        self._lull: asyncio.TimerHandle | None = None
        hosts = _resolve(worker)
        self._listener, self.address = listen(address)
        own = ipaddress.ip_address(self._listener.getsockname()[0])
        if self.address.port == worker.port and any(
            host == own or host.is_unspecified or (own.is_unspecified and host.is_loopback) for host in hosts
        ):
            self.close()
            raise UsageError(f"the tap would be its own worker at {worker}; listen on another port")

    def serve(self, on_exchange: Callable[[Exchange], None], on_trouble: Callable[[str], None]) -> None:
        """Relay until `stop`. `on_exchange` gets the traffic and `on_trouble` the warnings; neither may block."""
        self._on_exchange, self._on_trouble = on_exchange, on_trouble
        asyncio.run(self._serve())

    def stop(self) -> None:
        """Safe in a signal handler, and from any thread."""
        self._stopping = True

    def close(self) -> None:
        self._listener.close()

    def look(self, event: Callable[[], object] = lambda: None, *, hand_over: bool = True) -> None:
        """Tell the wiretap of an event, and hand over what is complete."""
        if self.failure:
            return
        try:
            event()
            for exchange in self.wiretap.ready(time.monotonic()) if hand_over else ():
                self._on_exchange(exchange)
        except Exception as error:  # noqa: BLE001 (no fault in a judge may cut off a live engine)
            self.failure = f"judging stopped at an internal error, and traffic still passes: {error!r}"
            self._on_trouble(self.failure)

    def passed_on(self, event: Callable[[], object], connection: int, *, to_worker: bool) -> None:
        """Judging takes time, so it waits until the worker has a whole request to work on, or the client is busy."""
        if self._lull:
            self._lull.cancel()
        self.look(event, hand_over=False)
        if not to_worker:
            self._lull = asyncio.get_running_loop().call_later(_LULL_SECONDS, self.look)
        elif not self.wiretap.is_in_a_request(connection):
            self.look()

    async def _serve(self) -> None:
        server = await asyncio.get_running_loop().create_server(self._admit, sock=self._listener)
        while not self._stopping:
            await asyncio.sleep(_TICK_SECONDS)
            self._relays = {relay for relay in self._relays if not relay.is_over()}
            self.look()
        server.close()
        for relay in self._relays:
            relay.abort()

    def _admit(self) -> asyncio.Protocol:
        relay = _Relay(self, self.wiretap.open())
        self._relays.add(relay)
        relay.connecting = asyncio.create_task(self._connect(relay))
        return relay.client

    async def _connect(self, relay: "_Relay") -> None:
        loop = asyncio.get_running_loop()
        try:
            # Over tcp the newest connection wins, so the worker must get them in the clients' order.
            async with self._in_order, asyncio.timeout(CONNECT_SECONDS):
                await relay.client.connected.wait()
                await loop.create_connection(
                    lambda: relay.worker, self.worker.host, self.worker.port, local_addr=self.worker.source
                )
        except OSError as error:
            if not self._unreachable:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error) or "timed out"
                self._on_trouble(f"cannot reach the worker at {self.worker}: {reason}")
            self._unreachable = True
            relay.abort()
        else:
            self._unreachable = False
            relay.worker.resume_writing()


def _resolve(worker: Address) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        return [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(worker.host, worker.port)]
    except OSError as error:
        raise UsageError(f"cannot find the worker's host in {worker}: {error.strerror}") from None


class _Relay:
    """A client's connection, and the one to the worker that stands in for it."""

    def __init__(self, tap: Tap, number: int) -> None:
        self.tap, self.number, wiretap = tap, number, tap.wiretap
        self.client = _End(self, wiretap.from_client, wiretap.client_ended)
        self.worker = _End(self, wiretap.from_worker, wiretap.worker_ended)
        self.connecting: asyncio.Task[None] | None = None
        self.active_at = time.monotonic()
        self.closed = False

    def other(self, end: "_End") -> "asyncio.Transport | None":
        return (self.worker if end is self.client else self.client).transport

    def close(self) -> None:
        """End both connections, once what is on its way has been delivered."""
        if not self.closed:
            self.closed = True
            for end in (self.client, self.worker):
                if end.transport:
                    end.transport.close()
            self.tap.look(lambda: self.tap.wiretap.close(self.number))

    def abort(self) -> None:
        for end in (self.client, self.worker):
            if end.transport:
                end.transport.abort()
        self.close()

    def is_over(self) -> bool:
        if (self.client.ended or self.worker.ended) and time.monotonic() - self.active_at > LINGER_SECONDS:
            self.abort()
        return self.closed and not (self.client.transport or self.worker.transport)


class _End(asyncio.Protocol):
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
            self.transport.pause_reading()  # until there is a worker to write to
        self.connected.set()

    def data_received(self, data: bytes) -> None:
        relay = self._relay
        relay.active_at = time.monotonic()
        if (other := relay.other(self)) and not other.is_closing():
            other.write(data)
        relay.tap.wiretap.now = relay.tap.epoch + relay.active_at
        relay.tap.passed_on(lambda: self._on_data(relay.number, data), relay.number, to_worker=self is relay.client)

    def eof_received(self) -> bool:
        relay = self._relay
        if other := relay.other(self):
            with contextlib.suppress(OSError):
                other.write_eof()
        self._end()
        if relay.client.ended and relay.worker.ended:
            relay.close()
        return True  # the other direction stays open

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
            relay.tap.look(lambda: self._on_end(relay.number))
        self.ended, relay.active_at = True, time.monotonic()
