"""Telling a worker that another client has taken back from one that drops connections or sessions by itself.

On the wire the two look alike. If the worker runs on this machine, the socket table shows whether anybody else has
connected to it. Otherwise we wait on an idle connection: a live engine takes the worker again, whereas a fault that one
of our requests set off does not recur.
"""

import contextlib
import random
import select
import time
from collections.abc import Callable
from typing import Any

import psutil

from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Hello
from servecheck.reference.dspk.transport import Address, Connection
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op

Endpoint = tuple[str, int]
SECONDS_BETWEEN_WAITS = 60.0
"""After a wait in which nobody came, there is no other for this long, or a faulty worker's run would take hours."""
FIRST_LOOK_SECONDS = 1.0
"""On ofl only a request shows that the session is gone. One is sent after this long, and one at the end of the wait."""


def tcp_sockets() -> list[Any]:
    """This machine's TCP sockets, as psutil lists them. Empty where only root may list them, as on macOS."""
    try:
        return list(psutil.net_connections("tcp"))
    except psutil.AccessDenied:
        return []


def _endpoint(address: tuple[Any, ...]) -> Endpoint:
    """An IPv6 listener sees an IPv4 address with a prefix, which is removed here."""
    return (address[0].removeprefix("::ffff:"), address[1]) if address else ("", 0)


class OtherClients:
    """Looks for clients of one worker other than ourselves. `connect` opens a new connection to that worker."""

    def __init__(self, address: Address, connect: Callable[[], Connection], wait_seconds: float) -> None:
        self._address, self._connect, self._wait_seconds = address, connect, wait_seconds
        self._worker: Endpoint | None = None
        self._ours: set[Endpoint] = set()
        self._earlier = {_endpoint(end) for each in tcp_sockets() for end in (each.laddr, each.raddr)}
        self._next_wait = 0.0

    def add_own(self, connection: Connection) -> None:
        with contextlib.suppress(OSError):  # the worker may have reset the connection already
            self._ours.add(_endpoint(connection.stream.socket.getsockname()))
            self._worker = _endpoint(connection.stream.socket.getpeername())

    def evidence(self, hello: Hello | None) -> str:
        """What shows that another client uses the worker; empty if nothing does. `hello` is one that it accepts."""
        if client := self._in_socket_table():
            return f"it has connected from {client[0]} port {client[1]}"
        if time.monotonic() < self._next_wait:
            return ""
        found = ""
        with contextlib.suppress(OSError, CodecError), contextlib.closing(self._connect()) as connection:
            _status(connection, codec.encode_frame(Op.PING, 1, 1))
            if self._table_shows_every_client(connection):
                pass
            elif self._address.scheme == "tcp":
                found = self._wait_for_close(connection)
            elif hello:
                found = self._wait_for_lost_session(connection, hello)
            self._next_wait = time.monotonic() + SECONDS_BETWEEN_WAITS
        return found

    def _in_socket_table(self) -> Endpoint | None:
        """On tcp every connection displaces ours, so one that has come and gone since the run began counts too."""
        for each in tcp_sockets():
            ends = {_endpoint(each.laddr), _endpoint(each.raddr)}
            if each.raddr and self._worker in ends:
                for client in ends - self._ours - {self._worker}:
                    is_new = self._address.scheme == "tcp" and client not in self._earlier
                    if is_new or each.status == psutil.CONN_ESTABLISHED:
                        return client
        return None

    def _table_shows_every_client(self, connection: Connection) -> bool:
        """True if a local process serves our connection and opens none itself, as a tunnel or a proxy would."""
        sockets, ours = tcp_sockets(), _endpoint(connection.stream.socket.getsockname())
        server = next((each.pid for each in sockets if _endpoint(each.raddr) == ours), None)
        return server is not None and all(
            self._worker in (_endpoint(each.laddr), _endpoint(each.raddr))
            for each in sockets
            if each.pid == server and each.status == psutil.CONN_ESTABLISHED
        )

    def _wait_for_close(self, connection: Connection) -> str:
        socket = connection.stream.socket
        with contextlib.suppress(ConnectionResetError):
            if not select.select([socket], [], [], self._wait_seconds)[0] or socket.recv(1):
                return ""
        return "our next connection was closed too, while we sent nothing"

    def _wait_for_lost_session(self, connection: Connection, hello: Hello) -> str:
        session = random.randrange(1, 1 << 31)

        def is_current(seq: int) -> bool:
            empty_reset = codec.encode_frame(Op.RESET, seq, session, codec.encode_reset(0))
            return _status(connection, empty_reset) != FrameStatus.NO_SESSION

        _status(connection, codec.encode_frame(Op.HELLO, 1, session, codec.encode_hello(hello)))
        if not is_current(2):  # a worker that never keeps a session is at fault itself
            return ""
        for seq, seconds in (3, FIRST_LOOK_SECONDS), (4, self._wait_seconds):
            time.sleep(seconds)
            if not is_current(seq):
                return "our next session was ended too, while we sent nothing"
        return ""


def _status(connection: Connection, frame: bytes) -> int:
    connection.send(frame)
    return read_reply(connection.receive())[0].status
