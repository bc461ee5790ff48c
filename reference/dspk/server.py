"""Serving a worker over tcp:// or ofl://."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator

from servecheck.reference.dspk.transport import OFL_HEADER, OFL_HELLO, Address, Connection, OflHeader, Stream
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.errors import UsageError
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import OFL_ECHO_OP, OFL_MAGIC, OFL_REFUSED, OFL_VERSION, OflKind

OFL_CONNECTIONS = 4
OFL_HANDSHAKE_SECONDS = 5.0
_OFL_TOO_LARGE = -1
_log = logging.getLogger(__name__)


def listen(address: Address) -> tuple[socket.socket, Address]:
    """A listening socket, and its address with the port that it got."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UsageError(f"cannot listen on {address}: {reason}") from None
    return listener, Address(address.scheme, address.host, listener.getsockname()[1])


class Server:
    """Serves each connection in its own thread, and passes the worker one request at a time."""

    def __init__(self, worker: Worker, address: Address) -> None:
        self._listener, self.address = listen(address)
        self._worker, self._lock = worker, threading.Lock()
        self._streams: list[Stream] = []
        self._closed = False

    def serve_forever(self) -> None:
        """Accept connections until `close` is called."""
        while not self._closed:
            with contextlib.suppress(OSError):  # a client may be gone before it is accepted
                self._admit(Stream(self._listener.accept()[0], None))

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with self._lock:
            self._evict_all()

    def _admit(self, stream: Stream) -> None:
        with self._lock:
            if self.address.scheme == "tcp":
                self._evict_all()
            elif len(self._streams) == OFL_CONNECTIONS:
                return stream.close()
            self._streams.append(stream)
        return threading.Thread(target=self._serve, args=(stream,), daemon=True).start()

    def _evict_all(self) -> None:
        while self._streams:
            with contextlib.suppress(OSError):
                self._streams.pop().socket.shutdown(socket.SHUT_RDWR)

    def _serve(self, stream: Stream) -> None:
        try:
            with contextlib.suppress(OSError, CodecError):
                (self._serve_tcp if self.address.scheme == "tcp" else self._serve_ofl)(stream)
        finally:
            with self._lock:
                self._streams = [each for each in self._streams if each is not stream]
            stream.close()

    def _handle(self, stream: Stream, frame: Buffer) -> bytes:
        with self._lock:
            if stream not in self._streams:
                raise ConnectionAbortedError("a newer connection has taken over")
            return self._worker.handle(frame)

    def _serve_tcp(self, stream: Stream) -> None:
        connection = Connection(stream)
        while True:
            frame = connection.receive()
            connection.send(self._handle(stream, frame))

    def _serve_ofl(self, stream: Stream) -> None:
        stream.timeout = OFL_HANDSHAKE_SECONDS
        if (size := _next_header(stream, OflKind.HELLO).payload_len) != OFL_HELLO.size:
            _log.info("refused an ofl handshake: payload_len theirs %d, ours %d", size, OFL_HELLO.size)
            return
        hello = OFL_HELLO.unpack(stream.read(OFL_HELLO.size))
        objection = hello.objection()
        if objection:
            _log.info("refused an ofl handshake: %s", objection)
        answer = hello._replace(max_inflight=1, status=OFL_REFUSED if objection else 0, text=objection.encode())
        _write_message(stream, OflHeader(kind=OflKind.HELLO_ANSWER), OFL_HELLO.pack(answer))
        stream.timeout = None
        while not objection and (request := _next_header(stream, OflKind.REQUEST)).payload_len <= hello.max_req:
            payload = stream.read(request.payload_len)
            reply = payload if request.op == OFL_ECHO_OP else self._handle(stream, payload)
            response = OflHeader(
                kind=OflKind.RESPONSE, op=request.op, req_id=request.req_id, generation=request.generation
            )
            if len(reply) > min(request.resp_max, hello.max_resp):
                response, reply = response._replace(status=_OFL_TOO_LARGE), b""
            _write_message(stream, response, reply)


def _next_header(stream: Stream, kind: OflKind) -> OflHeader:
    stream.begin_message()
    header = OFL_HEADER.unpack(stream.read(OFL_HEADER.size))
    if (header.magic, header.version, header.kind) != (OFL_MAGIC, OFL_VERSION, kind):
        theirs, ours = (header.magic, header.version, header.kind), (OFL_MAGIC, OFL_VERSION, kind)
        _log.info("closed an ofl connection: magic, version and kind theirs %#x %d %d, ours %#x %d %d", *theirs, *ours)
        raise ConnectionAbortedError(f"not an ofl {kind.name} message")
    return header


def _write_message(stream: Stream, header: OflHeader, payload: Buffer) -> None:
    stream.write(OFL_HEADER.pack(header._replace(payload_len=len(payload))), payload)


@contextlib.contextmanager
def serving(worker: Worker, url: str = "tcp://127.0.0.1:0") -> Iterator[Address]:
    """Serve a worker in a background thread for the length of the `with` block, and yield its address."""
    server = Server(worker, Address.parse(url))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server.address
    finally:
        server.close()
