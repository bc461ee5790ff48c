"""Vectors of framing: a stream of bytes, and the messages in it."""

from collections.abc import Iterator

from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import MAX_FRAME, OFL_HEADER, OFL_HELLO, OFL_MAX_RESPONSE, TCP_MESSAGE, OflKind, Op
from servecheck.vectors.dspk import samples
from servecheck.vectors.dspk.forms import Form, build, completed, patched, values_of
from servecheck.vectors.dspk.messages import U32, U64
from servecheck.vectors.store import Vector

_PING = build("frame", samples.FRAME)
_STEP = build("frame", {**samples.FRAME, "op": Op.STEP, "body": build("step", samples.STEP).hex()})
_HANDSHAKE: Form = {
    "backend": layouts.OFL_BACKEND,
    "max_req": MAX_FRAME,
    "max_resp": OFL_MAX_RESPONSE,
    "max_inflight": 1,
    "status": 0,
    "service": layouts.OFL_SERVICE.decode(),
    "text": "",
}


def vectors() -> Iterator[Vector]:
    yield from _tcp()
    yield from _ofl()


def _stream(name: str, rule: str, catches: str, data: bytes, messages: list[Form], then: str = "end") -> Vector:
    """`then` says what follows the whole messages: the `end`, an `incomplete` message, or an `invalid` one."""
    given = {"transport": name.partition("-")[0], "hex": data.hex()}
    return Vector(name, (rule,), catches, given, {"messages": messages, "then": then})


def _tcp() -> Iterator[Vector]:
    framing, split, cut = "dspk.tcp.framing", "dspk.tcp.any-split", "dspk.tcp.disconnect"
    for name, rule, catches, frames in (
        ("ping", framing, "A length that is big-endian or counts itself.", [_PING]),
        ("step", framing, "A length that counts only the body.", [_STEP]),
        ("joined", split, "Dropping what follows the first frame of a read.", [_PING, _STEP, _PING]),
        ("empty-frame", "dspk.frame.unreadable", "Treating a length of 0 as the end of the stream.", [b"", _PING]),
    ):
        data = b"".join(map(TCP_MESSAGE.build, frames))
        yield _stream(f"tcp-{name}", rule, catches, data, [{"frame": frame.hex()} for frame in frames])
    ping, first = TCP_MESSAGE.build(_PING), [{"frame": _PING.hex()}]
    for name, rule, catches, rest, then in (
        ("cut-in-length", cut, "Reading a length from fewer than 4 bytes.", ping[:3], "incomplete"),
        ("cut-in-frame", cut, "Passing on part of a frame.", ping[:-1], "incomplete"),
        ("length-at-limit", split, "A limit that is off by one.", _prefix(MAX_FRAME) + _PING, "incomplete"),
        ("length-2-31", "dspk.tcp.oversize", "A signed length.", _prefix(1 << 31) + _PING, "invalid"),
        ("length-max", "dspk.tcp.oversize", "Allocating whatever is announced.", _prefix(U32) + _PING, "invalid"),
    ):
        yield _stream(f"tcp-{name}", rule, catches, ping + rest, first, then)


def _prefix(length: int) -> bytes:
    return bytes(layouts.TCP_PREFIX.build({"length": length}))


def _message(kind: OflKind, payload: bytes | Form, **header: object) -> Form:
    """The form of an ofl message. `payload` is either raw bytes, or the form of a handshake."""
    blank = {"op": 0, "status": 0, "req_id": "0", "generation": "0", "resp_max": 0, "t_server_ns": "0"}
    form = completed(OFL_HEADER, {"kind": int(kind), **blank, **header})
    if isinstance(payload, bytes):
        return {**form, "payload": payload.hex()}
    payload = completed(OFL_HELLO, payload)
    return {**form, "payload": OFL_HELLO.build(values_of(OFL_HELLO, payload)).hex(), "handshake": payload}


def _built(form: Form) -> bytes:
    header, payload = values_of(OFL_HEADER, form), bytes.fromhex(form["payload"])
    return bytes(layouts.OFL_MESSAGE.build({"header": header, "payload": payload}))


def _ofl() -> Iterator[Vector]:
    echoed = {"op": int(Op.PING), "req_id": "1", "generation": samples.FRAME["seq"]}
    hello = _message(OflKind.HELLO, _HANDSHAKE)
    refusal = {**_HANDSHAKE, "status": layouts.OFL_REFUSED, "text": "unknown service"}
    deep, granted = (
        _message(OflKind.HELLO, {**_HANDSHAKE, "max_inflight": 8}),
        _message(OflKind.HELLO_ANSWER, _HANDSHAKE),
    )
    rdma = _message(OflKind.HELLO, {**_HANDSHAKE, "backend": layouts.OFL_BACKEND_RDMA})
    request = _message(OflKind.REQUEST, _PING, **echoed, resp_max=OFL_MAX_RESPONSE)
    response = _message(OflKind.RESPONSE, _PING, **echoed, t_server_ns="1250")
    echo = {**request, "op": layouts.OFL_ECHO_OP, "payload": b"any bytes".hex()}
    ends = {**response, "op": 0xFFFF, "req_id": str(U64), "generation": str(U64 - 1), "t_server_ns": str(U64 - 2)}
    for name, rule, catches, messages in (
        ("hello", "handshake", "Handshake fields in the wrong order.", [hello]),
        ("answer", "handshake", "An answer of the wrong kind.", [granted]),
        ("clamped", "granted-limits", "Assuming that the requested limits were granted.", [deep, granted]),
        ("rdma", "handshake", "A reader that knows only backend 1.", [rdma]),
        (
            "refusal",
            "refusal",
            "Looking for a refusal in the header only.",
            [_message(OflKind.HELLO_ANSWER, refusal)],
        ),
        ("request", "response", "Header fields in the wrong order.", [request]),
        ("response", "response", "A response that does not echo.", [response]),
        ("failure", "response", "An unsigned status.", [_message(OflKind.RESPONSE, b"", **echoed, status=-5)]),
        ("echo", "echo", "Expecting a frame in every request.", [echo]),
        ("integer-ends", "response", "Signed or narrow fields.", [ends]),
        ("joined", "any-split", "Dropping what follows the first message of a read.", [hello, request]),
    ):
        yield _stream(f"ofl-{name}", f"dspk.ofl.{rule}", catches, b"".join(map(_built, messages)), messages)
    data, cut, survives = _built(request), "dspk.ofl.disconnect", "dspk.frame.survives"
    for name, rule, catches, broken, then in (
        ("cut-in-header", cut, "Reading a header from fewer than 64 bytes.", data[:63], "incomplete"),
        ("cut-in-payload", cut, "Passing on part of a payload.", data[:-1], "incomplete"),
        ("magic", survives, "Not checking the magic.", patched(data, OFL_HEADER, magic=layouts.MAGIC), "invalid"),
        ("version", survives, "Not checking the version.", patched(data, OFL_HEADER, version=2), "invalid"),
        ("length-max", survives, "Trusting payload_len.", patched(data, OFL_HEADER, payload_len=U32), "invalid"),
    ):
        yield _stream(f"ofl-{name}", rule, catches, broken, [], then)
