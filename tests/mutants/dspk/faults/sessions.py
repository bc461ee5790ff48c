"""Faults in HELLO, sessions, PING, STATS and RESET."""

from tests.mutants.dspk.faults.edits import CONFIG, EMPTY, MASKED, WIPE, seq_check, unchecked
from tests.mutants.dspk.variant import (
    before,
    on_frame,
    on_request,
    server,
    variant,
    worker,
)

SESSIONS = {
    "checks-tp-size": variant("dspk.hello.accept", worker(CONFIG, CONFIG + " or hello.tp_size != 2")),
    "checks-unused-taps": variant("dspk.hello.accept", worker(CONFIG, CONFIG + " or hello.tap_layer_ids[3]")),
    "wants-exact-versions": variant(
        "dspk.hello.accept",
        worker("hello.proto_min <= WIRE_VERSION <= hello.proto_max", "hello.proto_min == 1 == hello.proto_max"),
    ),
    "states-version-2": variant(
        "dspk.hello.reply", worker("return FrameStatus.OK, about", "return FrameStatus.OK, b'\\2' + about[1:]")
    ),
    "no-taps-capability": variant("dspk.hello.reply", worker("Capability.TAPS_BF16 | ", "")),
    "name-not-padded": variant("dspk.hello.name", worker('f"servecheck {__version__}".encode()', "b'name\\0junk'")),
    "long-hello-taken": variant(
        "dspk.hello.length", worker("decode_hello(body)", "decode_hello(body[: codec.HELLO.size])")
    ),
    "ignores-proto-min": variant("dspk.hello.version", worker("hello.proto_min <= WIRE_VERSION", "WIRE_VERSION")),
    "ignores-markov": variant("dspk.hello.identity", worker(" or hello.markov_identity != own.markov_identity", "")),
    "ignores-last-identity-byte": variant(
        "dspk.hello.identity",
        worker(
            "hello.drafter_identity != own.drafter_identity", "hello.drafter_identity[:31] != own.drafter_identity[:31]"
        ),
    ),
    **{
        f"ignores-{name.replace('_', '-')}": variant("dspk.hello.config", unchecked(name))
        for name in ("window", "hidden", "noise_token_id", "tap_layer_ids", "sample_mode")
    },
    "ignores-payload-kind": variant("dspk.hello.config", worker(" or hello.payload_kind != own.payload_kind", "")),
    "trusts-current-session": variant(
        "dspk.hello.config",
        worker(
            "if mismatch := self._mismatch(hello):",
            "if (mismatch := self._mismatch(hello)) and header.session != self._session:",
        ),
    ),
    "bare-version-refusal": variant(
        "dspk.hello.refusal-body", worker("return mismatch, about", "return mismatch, about * (mismatch != 1)")
    ),
    "bare-identity-refusal": variant(
        "dspk.hello.refusal-body", worker("return mismatch, about", "return mismatch, about * (mismatch != 2)")
    ),
    "refusal-mirrors-window": variant(
        "dspk.hello.refusal-body",
        worker(
            "return mismatch, about",
            "return mismatch, codec.encode_hello_reply(self._about._replace(window=hello.window))",
        ),
    ),
    "refusal-ends-session": variant(
        "dspk.hello.refusal-changes-nothing", before(worker, "return mismatch, about", "self._session = None")
    ),
    "refusal-takes-length": variant(
        "dspk.hello.refusal-changes-nothing",
        before(
            worker, "return mismatch, about", "self._terms = self._terms._replace(max_model_len=hello.max_model_len)"
        ),
    ),
    "refusal-takes-seq": variant(
        "dspk.hello.refusal-changes-nothing",
        before(worker, "return mismatch, about", "self._last_seq = max(self._last_seq, header.seq)"),
    ),
    "new-session-keeps-windows": variant(
        "dspk.session.new-id", worker(EMPTY, "self._slots = [Slot(s.generation, s.rows, s.end) for s in self._slots]")
    ),
    "new-session-keeps-generations": variant(
        "dspk.session.new-id", worker(EMPTY, "self._slots = [Slot(s.generation) for s in self._slots]")
    ),
    "new-session-keeps-last-slot": variant(
        "dspk.session.new-id", worker(EMPTY, "self._slots[:-1] = [Slot() for _ in self._slots[:-1]]")
    ),
    "new-session-keeps-seq": variant(
        "dspk.session.new-id",
        worker("= header.session, header.seq", "= header.session, max(header.seq, self._last_seq)"),
    ),
    "every-hello-empties": variant("dspk.session.same-id", before(worker, "return FrameStatus.OK, about", EMPTY)),
    "second-hello-forgets-seq": variant(
        "dspk.session.same-id", worker("= header.session, header.seq", "= header.session, 0")
    ),
    "reset-needs-no-session": variant(
        "dspk.session.required",
        worker(
            "if header.session != self._session:\n            return",
            "if header.session != self._session and header.op != 3:\n            return",
        ),
    ),
    "session-is-16-bits": variant(
        "dspk.session.required",
        worker(
            "if header.session != self._session:\n            return",
            "if self._session is None or (header.session ^ self._session) % 65536:\n            return",
        ),
    ),
    "starts-in-session-0": variant(
        "dspk.session.required", worker("self._session: int | None = None", "self._session = 0")
    ),
    "other-session-takes-seq": variant(
        "dspk.session.required",
        before(worker, 'return FrameStatus.NO_SESSION, b""', "self._last_seq = max(self._last_seq, header.seq)"),
    ),
    "equal-seq-is-fresh": variant("dspk.session.stale-seq", seq_check("header.seq < self._last_seq")),
    "stale-seq-is-stored": variant(
        "dspk.session.stale-seq",
        seq_check("header.seq <= self._last_seq and not setattr(self, '_last_seq', header.seq)"),
    ),
    "reset-keeps-seq-free": variant(
        "dspk.session.stale-seq",
        worker("self._last_seq = header.seq\n", "self._last_seq = self._last_seq if header.op == 3 else header.seq\n"),
    ),
    "seq-is-signed": variant(
        "dspk.session.any-higher-seq", seq_check("header.seq ^ 1 << 63 <= self._last_seq ^ 1 << 63")
    ),
    "seq-is-a-double": variant("dspk.session.any-higher-seq", seq_check("float(header.seq) <= float(self._last_seq)")),
    "connection-empties-slots": variant(
        "dspk.session.outlives-connection", before(server, "connection = Connection(stream)", WIPE)
    ),
    "ping-needs-session": variant(
        "dspk.ping.ok", worker("if header.op == Op.PING:", "if header.op == Op.PING and header.session:")
    ),
    "ping-has-body": variant("dspk.ping.ok", on_frame("if header.op == Op.PING: reply = b'pong'")),
    "ping-takes-seq": variant(
        "dspk.ping.changes-nothing",
        on_request(
            "if header.op == Op.PING and header.session == self._session: self._last_seq = max(self._last_seq, "
            "header.seq)"
        ),
    ),
    "stats-is-a-list": variant("dspk.stats.json", worker("codec.encode_stats(stats)", "b'[1]'")),
    "stats-has-nan": variant("dspk.stats.json", worker("codec.encode_stats(stats)", "b'{\"mean\": NaN}'")),
    "reset-empties-all": variant("dspk.reset.masked-slots", worker(MASKED, "Slot() if mask else slot")),
    "reset-skips-last-slot": variant(
        "dspk.reset.masked-slots", worker(MASKED, "Slot() if mask >> index & 1 and index < 3 else slot")
    ),
    "reset-forgets-others": variant(
        "dspk.reset.masked-slots",
        worker(MASKED, "Slot() if mask >> index & 1 else Slot(None if mask else slot.generation, slot.rows, slot.end)"),
    ),
    "long-reset-taken": variant("dspk.reset.length", worker("decode_reset(body)", "decode_reset(body[:4])")),
}
