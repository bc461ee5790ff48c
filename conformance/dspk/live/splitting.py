"""Cutting one direction of a tcp or ofl stream into messages, wherever the packet boundaries fall."""

from typing import NamedTuple

from servecheck.reference.dspk.transport import OFL_HEADER, TCP_PREFIX, OflHeader
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_MAGIC, OFL_VERSION


class Piece(NamedTuple):
    """One message of the stream: its payload, or the problem that makes it unreadable."""

    envelope: OflHeader | None
    """The ofl header, or None over tcp."""
    payload: bytearray | None
    problem: tuple[str, str] | None = None
    """The `expected` and `actual` texts for a finding."""


class Splitter:
    """Buffers one message at a time, as its bytes arrive. After an invalid header it is `broken`, and of no use."""

    def __init__(self, *, ofl: bool) -> None:
        self.broken = False
        self._ofl, self._prefix_size = ofl, OFL_HEADER.size if ofl else TCP_PREFIX.size
        self._buffer = bytearray()
        self._envelope: OflHeader | None = None
        self._length: int | None = None

    @property
    def between_messages(self) -> bool:
        return self._length is None and not self._buffer

    def truncation(self) -> tuple[str, str]:
        """The `expected` and `actual` texts for a stream that has ended in the middle of a message."""
        expected = f"a prefix of {self._prefix_size}" if self._length is None else f"the announced {self._length}"
        return f"{expected} bytes", f"{len(self._buffer)} and the end of the stream"

    def take(self, data: memoryview) -> tuple[Piece | None, memoryview]:
        """Consume `data` up to the end of the next message. Returns that message, if complete, and the unused bytes."""
        if self._length is None:
            data = self._fill(data, self._prefix_size)
            if len(self._buffer) < self._prefix_size:
                return None, data
            self._envelope = OFL_HEADER.unpack(self._buffer) if self._ofl else None
            self._length = self._envelope.payload_len if self._envelope else TCP_PREFIX.unpack(self._buffer).length
            self._buffer.clear()
            if problem := self._problem(self._length):
                self.broken = True
                return Piece(self._envelope, None, problem), data[:0]
        data = self._fill(data, self._length)
        if len(self._buffer) < self._length:
            return None, data
        piece = Piece(self._envelope, self._buffer)
        self._buffer, self._length = bytearray(), None
        return piece, data

    def _fill(self, data: memoryview, size: int) -> memoryview:
        wanted = size - len(self._buffer)
        self._buffer += data[:wanted]
        return data[wanted:]

    def _problem(self, length: int) -> tuple[str, str] | None:
        if self._envelope and self._envelope.magic != OFL_MAGIC:
            return f"the ofl magic {OFL_MAGIC:#010x}", f"{self._envelope.magic:#010x}"
        if self._envelope and self._envelope.version != OFL_VERSION:
            return f"ofl version {OFL_VERSION}", str(self._envelope.version)
        return (f"a length of at most {MAX_FRAME}", str(length)) if length > MAX_FRAME else None
