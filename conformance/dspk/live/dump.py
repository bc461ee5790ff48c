"""Reading DSPK frames from raw bytes or hex text, for `servecheck decode`."""

import codecs
from collections.abc import Iterator
from io import BufferedReader, BytesIO
from typing import IO, Any, NamedTuple

from servecheck.conformance.dspk.judge.ofl import carries_frame
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.transport import OFL_HEADER, TCP_PREFIX, OflHeader
from servecheck.reference.errors import InputError
from servecheck.reference.files import MAX_TEXT_BYTES, decode_text
from servecheck.reference.wire import CodecError, Packer
from servecheck.spec.dspk.layouts import (
    MAGIC,
    MAX_FRAME,
    OFL_ECHO_OP,
    OFL_MAGIC,
    WIRE_VERSION,
    FrameStatus,
    OflKind,
    Op,
)

_DSPK, _OFL = MAGIC.to_bytes(4, "little"), OFL_MAGIC.to_bytes(4, "little")
_VERSION = WIRE_VERSION.to_bytes(2, "little")
_PREFIXES: dict[str, Packer[Any]] = {"ofl": OFL_HEADER, "tcp": TCP_PREFIX, "": codec.HEADER}
_SEPARATORS = str.maketrans(",:", "  ")


class Dumped(NamedTuple):
    place: str
    envelope: OflHeader | None
    payload: bytes
    problem: str = ""
    """Why the message is incomplete or unreadable, if it is. No message follows such a one."""

    @property
    def is_frame(self) -> bool:
        if not (envelope := self.envelope):
            return True
        responds = envelope.kind == OflKind.RESPONSE and envelope.op != OFL_ECHO_OP and envelope.status >= 0
        return responds or carries_frame(envelope)

    @property
    def is_reply(self) -> bool:
        """Without an ofl header, the frame's shape decides. A PING looks the same both ways and counts as a request."""
        if self.envelope:
            return self.envelope.kind in (OflKind.HELLO_ANSWER, OflKind.RESPONSE)
        if len(self.payload) < codec.HEADER.size:
            return False
        header, body = codec.HEADER.unpack(self.payload), memoryview(self.payload)[codec.HEADER.size :]
        if header.status != FrameStatus.OK:
            return True
        if header.op == Op.STEP:
            return _step_is_reply(body)
        reply_sizes: dict[int, int] = {Op.HELLO: codec.HELLO_REPLY.size, Op.RESET: 0}
        return header.body_len > 0 if header.op == Op.STATS else header.body_len == reply_sizes.get(header.op)


def _step_is_reply(body: memoryview) -> bool:
    """Tries to decode the body as a request, then as a reply."""
    if len(body) < codec.STEP_HEADER.size or not codec.read_step(body)[1]:
        return False
    try:
        codec.decode_step_reply(body)
    except CodecError:
        # It is neither. A reply has num_spec at the offset where a request has step_flags, which are at most 3.
        return codec.REPLY_HEADER.unpack(body).num_spec > 3
    return True


def is_capture(stream: BufferedReader) -> bool:
    return not _is_binary(stream) and stream.peek().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def _is_binary(stream: BufferedReader) -> bool:
    return b"\0" in stream.peek()[: OFL_HEADER.size] or stream.peek().startswith((_DSPK, _OFL))


def read_dump(stream: BufferedReader, name: str) -> Iterator[Dumped]:
    """The messages in raw bytes or hex text: bare frames, or frames in the framing of either transport."""
    if _is_binary(stream):
        yield from _messages(stream, _framing(stream.peek(), name))
        return
    text = stream.read(MAX_TEXT_BYTES + 1)
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{name}: hex text larger than the limit of {MAX_TEXT_BYTES} bytes")
    lines = [
        (number, data)
        for number, line in enumerate(decode_text(text, name).splitlines(), 1)
        if (data := _from_hex(line, f"{name}, line {number}"))
    ]
    if not lines:
        raise InputError(f"{name}: empty, so there is nothing to decode")
    whole = b"".join(data for _, data in lines)
    if len(lines) > 1 and all(data.startswith(_DSPK) for _, data in lines):
        # Each line is a frame. Reading them separately keeps a wrong body_len in one from misaligning the next.
        for number, data in lines:
            yield from (each._replace(place=f"line {number}") for each in _messages(BytesIO(data), ""))
    else:
        yield from _messages(BytesIO(whole), _framing(whole, name))


def _from_hex(line: str, place: str) -> bytes:
    digits = line.partition("#")[0].lower().replace("0x", " ").replace("\\x", " ").translate(_SEPARATORS)
    try:
        return bytes.fromhex(digits)
    except ValueError:
        raise InputError(f"{place}: neither a capture's JSON nor pairs of hex digits") from None


def _framing(start: bytes, name: str) -> str:
    """`ofl`, `tcp`, or an empty string for bare frames."""
    if start.startswith(_OFL):
        return "ofl"
    # Look for the magic with and without a length prefix. If it is corrupt, look for the version that follows it.
    for mark, at in ((_DSPK, 0), (_VERSION, len(_DSPK))):
        for framing, skipped in (("", 0), ("tcp", TCP_PREFIX.size)):
            if start.startswith(mark, skipped + at):
                return framing
    raise InputError(f"{name}: not a capture, and it has no DSPK or ofl magic (it starts with {start[:8].hex()})")


def _messages(stream: IO[bytes], framing: str) -> Iterator[Dumped]:
    packer = _PREFIXES[framing]
    offset = 0
    while prefix := stream.read(packer.size):
        place, kept = f"byte {offset}", b"" if framing else prefix
        if len(prefix) < packer.size:
            yield Dumped(place, None, prefix, f"only {len(prefix)} of a header's {packer.size} bytes are there")
            return
        head = packer.unpack(prefix)
        envelope = head if framing == "ofl" else None
        length = head.payload_len if envelope else head.length if framing else head.body_len
        if framing != "tcp" and not prefix.startswith(_OFL if framing else _DSPK):
            yield Dumped(place, envelope, kept, f"the magic is {prefix[:4].hex()}, so no message starts here")
            return
        payload = stream.read(min(length, MAX_FRAME))
        if len(payload) < length:
            cause = f"the limit is {MAX_FRAME}" if length > MAX_FRAME else f"only {len(payload)} are there"
            yield Dumped(place, envelope, kept + payload, f"{length} bytes are announced, and {cause}")
            return
        yield Dumped(place, envelope, kept + payload)
        offset += packer.size + length
