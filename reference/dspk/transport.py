"""Addresses, and the client's end of both transports.

A connection raises TimeoutError, ConnectionError if the peer has closed or reset it, and CodecError if the peer
breaks the transport's rules.
"""

import contextlib
import ipaddress
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from servecheck.reference.dspk.codec import HEADER
from servecheck.reference.errors import UsageError
from servecheck.reference.findings import Finding
from servecheck.reference.text import printable
from servecheck.reference.wire import Buffer, CodecError, Packer, records
from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_MAX_RESPONSE, OflKind, Op

SCHEMES = ("tcp", "ofl")
_JOIN_BELOW = 1 << 16
_PARTS_PER_CALL = 16


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    bind: str = ""
    """The local IP address to connect from, or empty for any."""

    @classmethod
    def parse(cls, url: str) -> Self:
        """`tcp://HOST:PORT` or `ofl://HOST[:PORT][?bind=ADDRESS]`, also spelt `o1tcp://`. No host means loopback."""
        shown = repr(printable(url, 200))
        refusal = UsageError(f"{shown} is not tcp://HOST:PORT or ofl://HOST:PORT (also o1tcp://HOST:PORT?bind=ADDRESS)")
        try:
            parts = urlsplit(url.strip())
            scheme = "ofl" if parts.scheme == "o1tcp" else parts.scheme
            port = layouts.OFL_PORT if parts.port is None and scheme == "ofl" else parts.port
            host = (parts.hostname or "127.0.0.1").encode("idna").decode()
        except ValueError:
            raise refusal from None
        if scheme == "o1rdma":
            raise UsageError(f"{shown}: servecheck cannot speak RDMA; write o1tcp:// to use the same worker over TCP")
        if scheme not in SCHEMES or port is None or parts.path.strip("/") or parts.username:
            raise refusal
        if parts.query and (scheme != "ofl" or not parts.query.startswith("bind=")):
            raise refusal
        try:
            bind = parts.query and str(ipaddress.ip_address(parts.query.removeprefix("bind=").strip("[]")))
        except ValueError:
            raise UsageError(f"{shown}: bind takes one IP address of this machine, and is the only option") from None
        return cls(scheme, host, port, bind)

    @property
    def source(self) -> tuple[str, int] | None:
        """The `source_address` argument for `socket.create_connection`."""
        return (self.bind, 0) if self.bind else None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{f'?bind={self.bind}' if self.bind else ''}"


TcpPrefix = records.TcpPrefix
OflHeader = records.OflHeader


class OflHello(records.OflHello):
    __slots__ = ()

    def objection(self) -> str:
        """Why a worker without RDMA refuses this handshake; empty if it does not."""
        if (service := self.service.rstrip(b"\0")) != layouts.OFL_SERVICE:
            return f"unknown service: theirs {repr(service)[1:][:70]}, ours {layouts.OFL_SERVICE.decode()!r}"
        if self.backend != layouts.OFL_BACKEND:
            rdma = " (RDMA)" if self.backend == layouts.OFL_BACKEND_RDMA else ""
            return f"unknown backend: theirs {self.backend}{rdma}, ours {layouts.OFL_BACKEND} (TCP)"
        for name, limit in (("max_req", MAX_FRAME), ("max_resp", OFL_MAX_RESPONSE)):
            if getattr(self, name) > limit:
                return f"unsupported limits: {name} theirs {getattr(self, name)}, ours at most {limit}"
        return "" if self.max_inflight else "unsupported limits: max_inflight theirs 0, ours 1"

    def grant_faults(self, answer: "OflHello") -> Iterator[Finding]:
        """The limits in an accepting answer that a client cannot work with, given that it sent this handshake."""
        rule = "dspk.ofl.granted-limits"
        for name in ("max_req", "max_resp"):
            if getattr(answer, name) < getattr(self, name):
                yield Finding(rule, f"a {name} of at least the {getattr(self, name)} asked", str(getattr(answer, name)))
        if not 1 <= answer.max_inflight <= self.max_inflight:
            yield Finding(rule, f"a max_inflight from 1 to the {self.max_inflight} asked", str(answer.max_inflight))


TCP_PREFIX = Packer(layouts.TCP_PREFIX, TcpPrefix)
OFL_HEADER = Packer(layouts.OFL_HEADER, OflHeader)
OFL_HELLO = Packer(layouts.OFL_HELLO, OflHello)


class OflRefusedError(ConnectionError):
    """An ofl response with a negative status: the request got no DSPK reply."""


class Stream:
    """A socket that reads exact byte counts. `timeout` limits the time to read a whole message, not each read."""

    def __init__(self, sock: socket.socket, timeout: float | None) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.timeout = sock, timeout
        self.time_limit: Callable[[], float | None] = lambda: self.timeout
        """Gives the seconds allowed for the next write or message. Replace it to make them share one deadline."""
        self.received = 0
        """The bytes of the current message that have arrived."""
        self._deadline: float | None = None

    def write(self, *parts: Buffer) -> None:
        for part in [b"".join(parts)] if sum(map(len, parts)) < _JOIN_BELOW else parts:
            self.socket.settimeout(self.time_limit())
            self.socket.sendall(part)

    def write_gathered(self, parts: Sequence[Buffer]) -> None:
        """Write many small parts, such as the rows of a STEP, with few system calls and without joining them."""
        for start in range(0, len(parts), _PARTS_PER_CALL):
            group = parts[start : start + _PARTS_PER_CALL]
            self.socket.settimeout(self.time_limit())
            if (sent := self.socket.sendmsg(group)) < sum(map(len, group)):  # the socket's buffer is full
                self.write(memoryview(b"".join(group))[sent:])

    def begin_message(self) -> None:
        self.received = 0
        limit = self.time_limit()
        self._deadline = None if limit is None else time.monotonic() + limit

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            self.socket.settimeout(None if self._deadline is None else max(self._deadline - time.monotonic(), 1e-6))
            if not (count := self.socket.recv_into(missing)):
                raise ConnectionResetError("the connection was closed")
            self.received += count
            missing = missing[count:]
        return data

    def close(self, *, reset: bool = False) -> None:
        if reset:
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


class Connection:
    """Carries frames over tcp://."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def wrap(self, *parts: Buffer) -> list[Buffer]:
        """The pieces to write for a frame that is given in parts: the transport's prefix, then the parts."""
        return [TCP_PREFIX.pack(TcpPrefix(length=sum(map(len, parts)))), *parts]

    def send(self, *parts: Buffer) -> None:
        self.stream.write(*self.wrap(*parts))

    def receive(self) -> bytes:
        self.stream.begin_message()
        length = TCP_PREFIX.unpack(self.stream.read(TCP_PREFIX.size)).length
        if length > MAX_FRAME:
            raise CodecError("dspk.tcp.framing", "length", f"at most {MAX_FRAME}", length)
        return bytes(self.stream.read(length))

    def close(self) -> None:
        self.stream.close()


class OflConnection(Connection):
    """Carries frames over ofl://, after `handshake`."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.grant_faults: list[Finding] = []
        """The limits that the worker granted wrongly in the handshake. A client must not go on if there are any."""
        self._request = OflHeader()

    def handshake(self, hello: OflHello) -> OflHello:
        """Send the handshake and return the answer, even if it is a refusal."""
        self.stream.write(
            OFL_HEADER.pack(OflHeader(kind=OflKind.HELLO, payload_len=OFL_HELLO.size)), OFL_HELLO.pack(hello)
        )
        answer = self.receive_answer()
        self.grant_faults = [*hello.grant_faults(answer)]
        return answer

    def receive_answer(self) -> OflHello:
        self._read_header("dspk.ofl.handshake", kind=OflKind.HELLO_ANSWER, payload_len=OFL_HELLO.size)
        return OFL_HELLO.unpack(self.stream.read(OFL_HELLO.size))

    def wrap(self, *parts: Buffer, op: int | None = None) -> list[Buffer]:
        """Put an ofl header before the frame. Its op is `op` if given, and otherwise the frame's own."""
        frame = HEADER.unpack(b"".join(part[: HEADER.size] for part in parts).ljust(HEADER.size, b"\0"))
        self._request = OflHeader(
            kind=OflKind.REQUEST,
            op=(frame.op or max(Op) + 1) if op is None else op,  # ofl op 0 would ask for an echo
            req_id=self._request.req_id + 1,
            generation=frame.seq,
            payload_len=sum(map(len, parts)),
            resp_max=OFL_MAX_RESPONSE,
        )
        return [OFL_HEADER.pack(self._request), *parts]

    def receive(self) -> bytes:
        rule, request = "dspk.ofl.response", self._request
        echoes = {"op": request.op, "req_id": request.req_id, "generation": request.generation}
        header = self._read_header(rule, kind=OflKind.RESPONSE, **echoes)
        if header.payload_len > (limit := 0 if header.status < 0 else OFL_MAX_RESPONSE):
            raise CodecError(rule, "ofl.payload_len", f"at most {limit}", header.payload_len)
        if header.status < 0:
            raise OflRefusedError(f"ofl status {header.status}")
        return bytes(self.stream.read(header.payload_len))

    def _read_header(self, rule: str, **expected: int) -> OflHeader:
        self.stream.begin_message()
        header = OFL_HEADER.unpack(self.stream.read(OFL_HEADER.size))
        for name, value in {"magic": layouts.OFL_MAGIC, "version": layouts.OFL_VERSION, "nseg": 0, **expected}.items():
            if getattr(header, name) != value:
                raise CodecError(rule, f"ofl.{name}", int(value), getattr(header, name))
        return header


def open_stream(address: Address, timeout: float) -> Stream:
    return Stream(socket.create_connection((address.host, address.port), timeout, address.source), timeout)


def connect(address: Address, timeout: float = 10.0, ofl_hello: OflHello | None = None) -> Connection:
    """Open a connection that is ready for frames. `establish` describes the errors of the ofl handshake."""
    return establish(open_stream(address, timeout), address.scheme, ofl_hello)


def establish(stream: Stream, scheme: str, ofl_hello: OflHello | None = None) -> Connection:
    """Wrap a connected stream in its transport. If the ofl handshake is refused, close it and raise CodecError."""
    if scheme == "tcp":
        return Connection(stream)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(stream.close)
        connection = OflConnection(stream)
        answer = connection.handshake(ofl_hello or OflHello())
        if answer.status:
            reason = answer.text.partition(b"\0")[0].decode("ascii", "backslashreplace")
            raise CodecError("dspk.ofl.handshake", "ofl.status", 0, f"{answer.status} ({printable(reason)})")
        on_failure.pop_all()
    return connection
