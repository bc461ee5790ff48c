"""Finds a worker that is starting: which URL in its output is its own, and when it begins to answer there."""

import contextlib
import ipaddress
import re
import select
import socket
import time
from collections.abc import Iterable, Set
from typing import NamedTuple

from servecheck.conformance.dspk.driver.other_clients import tcp_sockets
from servecheck.conformance.process.service import Line
from servecheck.reference.dspk.transport import Address, Connection, connect
from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import MAGIC

URL = re.compile(
    r"(?<![a-z0-9+])(?P<scheme>tcp|ofl|o1tcp|o1rdma)://"
    r"(?P<host>\[[\w:.%]+\]|::(?=:\d)|\*|(?:[\w.-]*\w)?)(?P<port>:\d+)?(?P<query>\?\S*)?",
    re.IGNORECASE,
)
_OF_ANOTHER = re.compile(
    r"(init.method|rendezvous|rdzv|dist.url|upstream|connect(ing|ed) to)(?!.*(listen|serving|ready))", re.IGNORECASE
)
"""A URL that follows these words in a log line belongs to some other service."""
_LOOPBACK = {"": "127.0.0.1", "*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]", "::": "[::1]"}
CONNECT_SECONDS = 5.0


class Listener(NamedTuple):
    host: str
    port: int
    pid: int | None

    def may_serve(self, address: Address) -> bool:
        """A wildcard or a host name may stand for any address of this machine."""
        by_name = address.host in _own_names()
        return self.port == address.port and (by_name or self.host in (address.host, "0.0.0.0", "::"))


def listeners() -> set[Listener]:
    return {Listener(each.laddr.ip, each.laddr.port, each.pid) for each in tcp_sockets() if each.status == "LISTEN"}


class UrlCandidates:
    """The addresses in a log that may be the worker's, in the order of the log."""

    def __init__(self, earlier: Set[Listener] = frozenset()) -> None:
        """`earlier` are the listeners from before the worker's command started. Their addresses get no request."""
        self._earlier = earlier
        self.addresses: list[Address] = []
        self.certain = False
        """Whether the one address was given by the user, or was the whole first line of stdout."""
        self.passed_over: dict[str, str] = {}
        """For each other URL in the log, why it is not tried."""
        self._read: set[Line] = set()
        self._earlier_in_log: set[Listener] = set()

    def read(self, lines: Iterable[Line]) -> None:
        if self._earlier_in_log and not self._earlier_in_log <= (still_there := self._earlier & listeners()):
            # The command has stopped an earlier listener, and may take its address. So read the log again.
            self._earlier, self._earlier_in_log, self._read = still_there, set(), set()
        for line in lines:
            if line not in self._read and not self.certain:
                self._read.add(line)
                start = 0
                for url in URL.finditer(line.text):
                    alone = (line.stream, line.number) == ("stdout", 0) and url[0] == line.text.strip().rstrip("/")
                    self._consider(url, line.text[start : url.start()], alone=alone)
                    start = url.end()

    def _consider(self, url: re.Match[str], before: str, *, alone: bool) -> None:
        shown = printable(url[0], 200)
        scheme = url["scheme"].lower().replace("o1rdma", "o1tcp")  # an RDMA worker accepts TCP on the same port
        try:
            address = Address.parse(f"{scheme}://{_LOOPBACK.get(url['host'], url['host'])}{url['port'] or ''}")
        except UsageError as error:
            self.passed_over[shown] = str(error)
            return
        if not address.port:
            self.passed_over[shown] = f"{shown} does not say which port it got"
        elif _is_this_machine(address.host) and (old := {each for each in self._earlier if each.may_serve(address)}):
            self._earlier_in_log |= old
            self.passed_over[shown] = f"{shown} had a listener before the command started"
        elif alone:
            self.addresses, self.certain = [address], True
        elif _OF_ANOTHER.search(before):
            self.passed_over[shown] = f"{shown} seems to be another service's"
        elif not _is_this_machine(address.host):
            self.passed_over[shown] = f"{shown} is not on this machine"
        elif address not in self.addresses:
            self.addresses.append(address)


def _own_names() -> tuple[str, str]:
    return "localhost", socket.gethostname().lower()


def _is_this_machine(host: str) -> bool:
    """Tries to bind to the address, which works only for local ones. This needs no DNS lookup and sends nothing."""
    if host in _own_names():
        return True
    try:
        number = ipaddress.ip_address(host)
        with socket.socket(socket.AF_INET6 if number.version == 6 else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except (ValueError, OSError):
        return False
    return not number.is_multicast


class HelloProbe:
    """Sends one HELLO to an address and waits for the answer, a little at each `poll`. It reconnects as needed."""

    def __init__(self, address: Address, frame: bytes) -> None:
        self.address, self._frame = address, frame
        self.answered = self.is_dspk = False
        self._connection: Connection | None = None
        self._began, self._next_try = time.monotonic(), 0.0

    @property
    def is_waiting(self) -> bool:
        """Whether the request has been sent on a connection that is still open."""
        return self._connection is not None

    def poll(self, seconds_left: float) -> None:
        if self.answered or time.monotonic() < self._next_try:
            return
        try:
            if self._connection is None:
                self._connection = connect(self.address, min(seconds_left, CONNECT_SECONDS))
                self._connection.send(self._frame)
            if select.select([self._connection.stream.socket], [], [], 0.02)[0]:
                self._listen(self._connection)
        except CodecError:  # an ofl worker with a faulty handshake, which the test cases will report
            self.answered = self.is_dspk = True
        except OSError:
            self.close()
            self._next_try = time.monotonic() + min((time.monotonic() - self._began) / 10, 2.0)

    def _listen(self, connection: Connection) -> None:
        if not (heard := connection.stream.socket.recv(1 << 12, socket.MSG_PEEK)):
            raise ConnectionResetError
        with contextlib.suppress(CodecError, OSError):
            heard += connection.receive()
        self.answered, self.is_dspk = True, self.address.scheme != "tcp" or MAGIC.to_bytes(4, "little") in heard
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
