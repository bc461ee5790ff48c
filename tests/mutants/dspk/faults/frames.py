"""Faults in the transports and in frames."""

from tests.mutants.dspk.faults.edits import DECODE, OFL, RECEIVE, SEND, WIPE, granting
from tests.mutants.dspk.variant import (
    before,
    on_frame,
    on_reply,
    on_request,
    raw_frames,
    server,
    variant,
    worker,
)

TRANSPORT = {
    "big-endian-length": variant(
        "dspk.tcp.framing", server(SEND, "r = self._handle(stream, frame); stream.write(len(r).to_bytes(4, 'big'), r)")
    ),
    "announces-4-gb": variant(
        "dspk.tcp.framing",
        server(
            SEND, "r = self._handle(stream, frame); stream.write(b'\\xff' * 4, r) if r[6] == 4 else connection.send(r)"
        ),
    ),
    "one-read-per-frame": variant(
        "dspk.tcp.any-split", server(RECEIVE, "frame = stream.socket.recv(1 << 20)[4:] or connection.receive()")
    ),
    "short-read-timeout": variant(
        "dspk.tcp.any-split",
        server(
            RECEIVE,
            "stream.socket.recv(1, socket.MSG_PEEK); stream.timeout = 0.3; " + RECEIVE + "; stream.timeout = None",
        ),
    ),
    "half-frame-wipes": variant(
        "dspk.tcp.disconnect", before(server, "stream.close()\n\n    def _handle", f"if stream.received: {WIPE}")
    ),
    "old-connection-lives": variant(
        "dspk.tcp.newest-wins",
        server('== "tcp":\n                self._evict_all()', '== "tcp":\n                pass'),
    ),
    "ofl-answer-kind": variant("dspk.ofl.handshake", server("kind=OflKind.HELLO_ANSWER", "kind=OflKind.HELLO"), **OFL),
    "ofl-wants-largest": variant(
        "dspk.ofl.handshake",
        server("hello.objection()", "hello.objection() or 'no' * (hello.max_req < 1 << 24)"),
        **OFL,
    ),
    "ofl-any-service": variant(
        "dspk.ofl.refusal", server("hello.objection()", "hello._replace(service=b'dspark-v1').objection()"), **OFL
    ),
    "ofl-serves-after-refusal": variant(
        "dspk.ofl.handshake-first", server("while not objection and ", "while "), **OFL
    ),
    "ofl-grants-nothing": granting("max_req=0, max_resp=0, max_inflight=0"),
    "ofl-grants-a-short-request": granting("max_req=hello.max_req & ~63, max_inflight=1"),
    "ofl-grants-a-short-response": granting("max_resp=min(hello.max_resp, 65535), max_inflight=1"),
    "ofl-grants-its-own-depth": granting("max_inflight=4"),
    "ofl-clamps-to-nothing": granting("max_inflight=int(hello.max_inflight == 1)"),
    "ofl-clamps-max-req": variant(
        "dspk.ofl.refusal", server("hello.objection()", "hello._replace(max_req=1).objection()"), **OFL
    ),
    "ofl-no-reason": variant("dspk.ofl.refusal", server("text=objection.encode()", "text=b''"), **OFL),
    "ofl-short-generation": variant(
        "dspk.ofl.response", server("generation=request.generation", "generation=request.generation % 2**32"), **OFL
    ),
    "ofl-short-req-id": variant(
        "dspk.ofl.response", server("req_id=request.req_id", "req_id=request.req_id % 256"), **OFL
    ),
    "ofl-max-req-excluded": variant("dspk.ofl.response", server("<= hello.max_req", "< hello.max_req"), **OFL),
    "ofl-echo-handled": variant("dspk.ofl.echo", server("payload if request.op == OFL_ECHO_OP else ", ""), **OFL),
    "ofl-echo-applied": variant(
        "dspk.ofl.echo", server("reply = payload if", "reply = (self._handle(stream, payload), payload)[1] if"), **OFL
    ),
    "ofl-one-read": variant(
        "dspk.ofl.any-split",
        server(
            "stream.read(request.payload_len)",
            "stream.socket.recv(request.payload_len) if request.payload_len else b''",
        ),
        **OFL,
    ),
    "ofl-half-message-wipes": variant(
        "dspk.ofl.disconnect", before(server, "stream.close()\n\n    def _handle", f"if stream.received: {WIPE}"), **OFL
    ),
}

FRAMES = {
    "replies-twice": variant(
        "dspk.frame.one-reply",
        server(SEND, "r = self._handle(stream, frame); [connection.send(r) for _ in range(1 + (r[6] == 3))]"),
    ),
    "no-reply-to-unknown-op": variant(
        "dspk.frame.one-reply", server(SEND, "r = self._handle(stream, frame); r[24] == 9 or connection.send(r)")
    ),
    "dies-on-garbage": variant("dspk.frame.survives", on_frame("if not header.op and len(frame) > 200: os._exit(1)")),
    "wedges-on-a-ping-body": variant(
        "dspk.frame.survives", on_request("if header.op == Op.PING and body: time.sleep(999)")
    ),
    "wrong-magic-in-errors": variant(
        "dspk.frame.header", raw_frames("lambda r: tamper.with_header(r, magic=0) if status == 5 else r")
    ),
    "body-len-with-header": variant(
        "dspk.frame.header", raw_frames("lambda r: tamper.with_header(r, body_len=len(r)) if header.op == 4 else r")
    ),
    "echoes-32-bits-of-seq": variant("dspk.frame.echo", on_frame("header = header._replace(seq=header.seq % 2**32)")),
    "echoes-current-session": variant(
        "dspk.frame.echo", on_frame("if status == 4: header = header._replace(session=self._session or 0)")
    ),
    "ignores-magic": variant(
        "dspk.frame.unreadable", worker(DECODE, DECODE.replace("(frame)", "(tamper.repaired(frame, magic=0x31505344))"))
    ),
    "ignores-version": variant(
        "dspk.frame.unreadable", worker(DECODE, DECODE.replace("(frame)", "(tamper.repaired(frame, version=1))"))
    ),
    "ignores-body-len": variant(
        "dspk.frame.unreadable",
        worker(DECODE, DECODE.replace("(frame)", "(tamper.repaired(frame, body_len=len(frame) - 32))")),
    ),
    "unknown-op-malformed": variant(
        "dspk.frame.unknown-op", worker("FrameStatus.UNSUPPORTED_OP", "FrameStatus.MALFORMED")
    ),
    "op-is-one-byte": variant("dspk.frame.unknown-op", on_request("header = header._replace(op=header.op % 256)")),
    "header-flags-set": variant(
        "dspk.frame.reserved-zero", raw_frames("lambda r: tamper.with_header(r, flags=header.op == 3)")
    ),
    "reply-reserved-set": variant(
        "dspk.frame.reserved-zero", on_reply("encode(tamper.with_reply_header(reply, reserved=1 << 56))")
    ),
}
