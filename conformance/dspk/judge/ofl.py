"""Judges the ofl transport's headers and handshake on one connection, for both the client and the worker."""

from collections.abc import Iterator

from servecheck.conformance.dspk.judge.request import HANDSHAKE, RESERVED_ZERO, WELL_FORMED
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.transport import OFL_HEADER, OFL_HELLO, OflHeader, OflHello
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer
from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import OFL_BACKEND, OFL_BACKEND_RDMA, OFL_ECHO_OP, OFL_SERVICE, OflKind, Op
from servecheck.spec.layout import name_of


def carries_frame(envelope: OflHeader) -> bool:
    """Whether a client's message carries a DSPK frame, and is not a handshake or an echo request."""
    return envelope.kind == OflKind.REQUEST and envelope.op != OFL_ECHO_OP


def is_wrong_op(finding: Finding) -> bool:
    """Whether the finding is about the op of an ofl response, which a client need not check.

    It looks at `expected`, since that is all that stored captures say about the field.
    """
    return finding.rule == "dspk.ofl.response" and finding.expected.startswith("ofl op ")


class OflJudge:
    def __init__(self, exercised: set[str]) -> None:
        self._exercised = exercised
        self._hello: OflHello | None = None
        self._handshake_failed = False
        """True if the handshake was refused or answered wrongly, so that the client must not send a STEP."""
        self.over_rdma = False
        """The worker has accepted a handshake for RDMA, so no frame will cross this connection."""

    def request_faults(self, envelope: OflHeader, payload: Buffer) -> Iterator[Finding]:
        if envelope.nseg or envelope.status or envelope.reserved or any(envelope.unused):
            yield Finding(RESERVED_ZERO, "zeros in the ofl header's unused fields", OFL_HEADER.pack(envelope).hex())
        kind = OflKind.REQUEST if self._hello else OflKind.HELLO
        if envelope.kind != kind:
            yield Finding(WELL_FORMED, f"ofl kind {kind.name}", name_of(OflKind, envelope.kind))
        elif self._hello:
            yield from _frame_faults(envelope, payload, self._hello)
            if self._handshake_failed and envelope.op == Op.STEP:
                self._handshake_failed = False
                yield Finding(HANDSHAKE, "no STEP after an ofl handshake that was refused or answered wrongly", "one")
        elif len(payload) != OFL_HELLO.size:
            yield Finding(WELL_FORMED, f"an ofl HELLO of {OFL_HELLO.size} bytes", str(len(payload)))
        else:
            self._hello = OFL_HELLO.unpack(payload)
            yield from _grounds_for_refusal(self._hello)
            if not self._hello.max_inflight:
                yield Finding(WELL_FORMED, "an ofl max_inflight of at least 1", "0")
            queue_pair = self._hello.qpn or self._hello.psn or self._hello.mtu or any(self._hello.gid)
            if queue_pair and self._hello.backend != OFL_BACKEND_RDMA:
                yield Finding(RESERVED_ZERO, "zeros in the ofl HELLO's qpn, psn, gid and mtu", "other values")

    def response_faults(
        self, asked: OflHeader, sent: Buffer, envelope: OflHeader, payload: Buffer
    ) -> Iterator[Finding]:
        if asked.kind == OflKind.HELLO and len(sent) == OFL_HELLO.size:
            yield from self._answer_faults(OFL_HELLO.unpack(sent), envelope, payload)
        if asked.kind != OflKind.REQUEST or not self._hello:
            return
        rule = "dspk.ofl.response"
        self._exercised.add(rule)
        if envelope.kind != OflKind.RESPONSE:
            yield Finding(rule, "ofl kind RESPONSE", name_of(OflKind, envelope.kind))
        for name in ("op", "req_id", "generation"):
            if getattr(envelope, name) != getattr(asked, name):
                yield Finding(rule, f"ofl {name} {getattr(asked, name)}", str(getattr(envelope, name)))
        if envelope.status < 0 and payload:
            yield Finding(rule, f"no payload with ofl status {envelope.status}", f"{len(payload)} bytes")
        if asked.op == OFL_ECHO_OP and len(sent) <= min(asked.resp_max, self._hello.max_resp, self._hello.max_req):
            self._exercised.add("dspk.ofl.echo")
            if payload != sent or envelope.status < 0:
                actual = f"{len(payload)} other bytes with ofl status {envelope.status}"
                yield Finding("dspk.ofl.echo", f"the same {len(sent)} bytes back", actual)

    def _answer_faults(self, hello: OflHello, envelope: OflHeader, payload: Buffer) -> Iterator[Finding]:
        refuse = any(_grounds_for_refusal(hello))
        expected = layouts.OFL_MAGIC, layouts.OFL_VERSION, OflKind.HELLO_ANSWER
        readable = (envelope.magic, envelope.version, envelope.kind) == expected
        answer = OFL_HELLO.unpack(payload) if readable and len(payload) == OFL_HELLO.size else None
        self._handshake_failed = not answer or bool(answer.status) or any(hello.grant_faults(answer))
        if self._handshake_failed:
            self._exercised.add(HANDSHAKE)
        self.over_rdma = hello.backend == OFL_BACKEND_RDMA and answer is not None and not answer.status
        if not refuse and not (hello.max_inflight and hello.max_req and hello.max_resp):
            return  # the spec allows any answer to a limit of 0
        if answer and answer.status and (hello.backend == OFL_BACKEND_RDMA or hello.max_inflight > 1):
            refuse = True  # a worker may refuse RDMA, and a max_inflight above 1
        rule, verdict = ("dspk.ofl.refusal", layouts.OFL_REFUSED) if refuse else ("dspk.ofl.handshake", 0)
        self._exercised.add(rule)
        if not answer:
            actual = f"ofl kind {name_of(OflKind, envelope.kind)} with {len(payload)} bytes"
            yield Finding(rule, f"a HELLO_ANSWER of {OFL_HELLO.size} bytes", actual)
        elif answer.status != verdict:
            yield Finding(rule, f"status {verdict} in the HELLO_ANSWER", f"{answer.status} {_text(answer.text)!r}")
        elif refuse and not _text(answer.text):
            yield Finding(rule, "a reason in the HELLO_ANSWER", "none")
        elif not refuse:
            self._exercised.add("dspk.ofl.granted-limits")
            yield from hello.grant_faults(answer)


def _text(padded: bytes) -> bytes:
    return padded.partition(b"\0")[0]


def _grounds_for_refusal(hello: OflHello) -> Iterator[Finding]:
    if hello.backend not in (OFL_BACKEND, OFL_BACKEND_RDMA):
        yield Finding(WELL_FORMED, f"ofl backend {OFL_BACKEND} or {OFL_BACKEND_RDMA}", str(hello.backend))
    if _text(hello.service) != OFL_SERVICE:
        yield Finding(WELL_FORMED, f"ofl service {OFL_SERVICE!r}", repr(_text(hello.service)))
    for name, limit in (("max_req", layouts.MAX_FRAME), ("max_resp", layouts.OFL_MAX_RESPONSE)):
        if getattr(hello, name) > limit:
            yield Finding(WELL_FORMED, f"ofl {name} at most {limit}", str(getattr(hello, name)))


def _frame_faults(envelope: OflHeader, payload: Buffer, hello: OflHello) -> Iterator[Finding]:
    if len(payload) > hello.max_req:
        yield Finding(WELL_FORMED, f"a payload within the handshake's max_req {hello.max_req}", str(len(payload)))
    if carries_frame(envelope) and len(payload) >= codec.HEADER.size:
        header = codec.HEADER.unpack(payload)
        if envelope.op != header.op:
            yield Finding(WELL_FORMED, f"ofl op {header.op}, as in the frame", str(envelope.op))
        if envelope.generation != header.seq:
            yield Finding(WELL_FORMED, f"ofl generation {header.seq}, the frame's seq", str(envelope.generation))
