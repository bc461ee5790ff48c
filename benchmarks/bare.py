"""What the benchmarks of round trips share: a worker that takes no time, and a client that is only a socket."""

import contextlib
import multiprocessing
import socket
import time

import numpy as np

from servecheck.reference.dspk import codec, load_profile
from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry, EntryResult, ReplyHeader, StepReply
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import MAX_FRAME, EntryStatus, Op

PROFILE = load_profile()


def _read(sock: socket.socket, room: memoryview) -> memoryview:
    size = int.from_bytes(sock.recv(4, socket.MSG_WAITALL), "little")
    if not size or sock.recv_into(room[:size], size, socket.MSG_WAITALL) != size:
        raise ConnectionResetError
    return room[:size]


def _framed(frame: bytes) -> bytes:
    return len(frame).to_bytes(4, "little") + frame


def _answer(frame: memoryview, windows: dict[int, range], reference: Worker) -> bytes:
    """Keeps count of the rows, and never looks at them."""
    header, body = codec.decode_frame(frame)
    if header.op != Op.STEP:
        return reference.handle(bytes(frame))
    step, results = codec.decode_step(body), []
    for entry in step.entries:
        start = entry.first_pos if entry.req_flags & NEW_GEN else min(windows[entry.slot].start, entry.first_pos)
        window = windows[entry.slot] = range(max(start, entry.anchor_pos - PROFILE.window), entry.anchor_pos)
        is_partial = len(window) < min(PROFILE.window, entry.anchor_pos)
        results.append(EntryResult(EntryStatus.PARTIAL_WINDOW * is_partial, len(window), entry.generation))
    zeros = np.zeros((len(results), PROFILE.num_spec), np.int32)
    about = ReplyHeader(step.header.step_id, len(results), PROFILE.num_spec, 0, 0, 0)
    reply = codec.encode_step_reply(StepReply(about, results, zeros, zeros.astype(np.float32)))
    return codec.encode_frame(header.op, header.seq, header.session, reply)


def _serve(listener: socket.socket, seconds: float) -> None:
    room, windows, reference = memoryview(bytearray(MAX_FRAME)), {}, Worker(PROFILE)
    while True:
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                reply = _answer(_read(sock, room), windows, reference)
                if seconds:
                    time.sleep(seconds)
                sock.sendall(_framed(reply))


@contextlib.contextmanager
def instant_worker(seconds: float = 0):
    """The address of a worker in a process of its own, which sleeps for this long and drafts zeros."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, seconds), daemon=True)
        process.start()
        try:
            yield Address("tcp", *listener.getsockname())
        finally:
            process.kill()
            process.join()


class BareClient:
    """Sends from one buffer, in which it rewrites only what precedes the rows."""

    def __init__(self, address: Address, session: int) -> None:
        self.socket = socket.create_connection((address.host, address.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._session, self._seq, self._ends = session, 1, dict[int, int]()
        self._room = memoryview(bytearray(1 << 16))
        self._wire = memoryview(bytearray(b"\x3f" * MAX_FRAME))
        self.socket.sendall(_framed(codec.encode_frame(Op.HELLO, 1, session, codec.encode_hello(PROFILE.hello()))))
        _read(self.socket, self._room)

    def round_trip(self, requests: int, rows: int) -> float:
        """In milliseconds."""
        self._seq += 1
        entries = []
        for slot in range(requests):
            first = self._ends.get(slot, 0) % (PROFILE.max_model_len - 2 * PROFILE.window)
            flags = NEED_DRAFT | NEW_GEN * (first != self._ends.get(slot))
            entries.append(Entry(slot, flags, PROFILE.num_spec, 0, 1, first, rows, 7, first + rows))
            self._ends[slot] = first + rows
        data = self._wire[: requests * rows * PROFILE.row_bytes]
        step = codec.make_step(self._seq, entries, data, PROFILE.row_bytes)
        head = b"".join(codec.frame_parts(Op.STEP, self._seq, self._session, *codec.step_parts(step))[:-1])
        size = len(head) + len(data)
        self._wire[: 4 + len(head)] = size.to_bytes(4, "little") + head
        began = time.perf_counter()
        self.socket.sendall(self._wire[: 4 + size])
        _read(self.socket, self._room)
        return 1000 * (time.perf_counter() - began)

    def close(self) -> None:
        self.socket.close()
