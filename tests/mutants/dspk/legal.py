"""Workers that keep every MUST and SHOULD, and use a freedom differently from the reference. Each must pass."""

from tests.mutants.dspk.faults.edits import OFL, SAMPLED, SEND, granting
from tests.mutants.dspk.variant import before, decoding, on_frame, on_table, server, slot, variant, worker

BAD = "if _is_bad(entry, terms):"
UNREADABLE = "r[6:25] == bytes(18) + b'\\6'"
NO_MARGINS = worker("Capability.HAS_MARGIN | ", ""), worker("want_margin = bool(", "want_margin = False and bool(")
DOUBLE = {"test_double": True}


def legal(*edits, **options):
    return variant("", *edits, **options)


LEGAL = {
    "echoes-unreadable-header": legal(
        on_frame("if not header.op and len(frame) >= 32: header = codec.HEADER.unpack(frame)")
    ),
    "bad-version-for-version": legal(
        worker("status, reply = error.status,", "status, reply = 1 if error.field == 'version' else error.status,")
    ),
    "closes-on-unreadable": legal(
        server(
            SEND, f"r = self._handle(stream, frame); stream.close(reset=True) if {UNREADABLE} else connection.send(r)"
        )
    ),
    "ofl-status-on-unreadable": legal(
        server("if len(reply) > min(", f"if request.op and (lambda r: {UNREADABLE})(reply) or len(reply) > min("), **OFL
    ),
    "ofl-one-connection": legal(server("OFL_CONNECTIONS = 4", "OFL_CONNECTIONS = 1"), **OFL),
    "ofl-refuses-depth": legal(
        server("hello.objection()", "hello.objection() or 'too deep' * (hello.max_inflight > 1)"), **OFL
    ),
    "ofl-grants-more": granting("max_req=1 << 24, max_resp=1 << 16, max_inflight=min(hello.max_inflight, 8)", rule=""),
    "ofl-newest-wins": legal(server('if self.address.scheme == "tcp":', "if True:"), **OFL),
    "refusal-leaves-seq": legal(
        before(worker, "header = Header()", "seq = self._last_seq"),
        on_frame("if status in (6, 7): self._last_seq = seq"),
    ),
    "errors-in-another-order": legal(
        decoding("tamper.last_fault_wins(body, limits)"),
        before(
            worker,
            "if header.op == Op.HELLO:",
            "if header.op == Op.STEP: tamper.last_fault_wins(body, self._terms.limits)",
        ),
        before(worker, "own = self._own", "if hello.shape != self._own.shape: return FrameStatus.CONFIG_MISMATCH"),
    ),
    "errors-have-text": legal(on_frame("if status > 3: reply = b'no'")),
    "bad-entry-empties": legal(
        before(slot, BAD, "if _is_bad(entry, terms) or not rows and entry.anchor_pos > self.end: self.rows = []")
    ),
    "bad-entry-adopts": legal(before(slot, BAD, "if _is_bad(entry, terms): self.generation = entry.generation")),
    "bad-entry-does-as-it-likes": legal(
        before(slot, BAD, "if _is_bad(entry, terms) and random.random() < 0.5: self.rows = []"),
        before(
            slot,
            "if ahead > 0 or",
            "if not rows and (ahead > 0 or entry.req_flags & NEW_GEN): return EntryStatus.BAD_ENTRY",
        ),
    ),
    "half-cycle-is-newer": legal(before(slot, "if ahead < 0:", "ahead = 1 if ahead == -(2**31) else ahead")),
    "empty-at-0-is-ok": legal(slot("not self.rows or", "not self.rows and entry.anchor_pos or")),
    "deep-rollback-is-bad": legal(
        slot("entry.anchor_pos > self.end)", "not self.end - len(self.rows) < entry.anchor_pos <= self.end)")
    ),
    "grants-what-is-asked": legal(
        before(
            worker,
            "if header.session == 0:",
            "granted = self._about._replace(max_slots=hello.max_slots, "
            "max_rows_per_step=hello.max_rows_per_step); about = codec.encode_hello_reply(granted)",
        ),
        worker("Terms.agreed(hello, self._about)", "Terms.agreed(hello, granted)"),
    ),
    "longer-model": legal(shape={"max_model_len": 1048576}),
    "no-margins": legal(*NO_MARGINS),
    "hostile-text": legal(
        worker('f"servecheck {__version__}".encode()', "b'<script>x()</script>\\x1b[2J[/red]\\x07'"),
        worker("codec.encode_stats(stats)", '\' {"<img src=x>": "\\\\u001b]0;x\\\\u0007 \u202e"}\\n\'.encode()'),
    ),
    "trickles-replies": legal(
        server(
            SEND,
            "r = self._handle(stream, frame); w = b''.join(connection.wrap(r)); [stream.write(w[a:b]) for a, b "
            "in ((0, 1), (1, 9), (9, None))]",
        )
    ),
    "greedy-ids-are-any": legal(on_table("table.ids[table.mask == 0] = 77"), shape={"num_spec": 4}, **SAMPLED),
    "one-small-slot": legal(shape={"max_slots": 1, "window": 4, "max_rows_per_step": 4, "num_spec": 1}),
    "few-rows-a-step": legal(shape={"window": 13, "max_rows_per_step": 5, "max_slots": 3}),
    "many-slots": legal(shape={"max_slots": 256, "max_rows_per_step": 2048}),
    "many-slots-sampled": legal(shape={"max_slots": 60, "max_rows_per_step": 480}, **SAMPLED, **OFL),
    "slow": legal(drafter="Slow"),
    "constant": legal(drafter="Constant", **DOUBLE),
    "zeros": legal(drafter="Zeros", **SAMPLED, **DOUBLE),
    "noisy": legal(drafter="Noisy"),
    "noisy-without-margins": legal(*NO_MARGINS, drafter="Noisy"),
    "noisy-sampled": legal(drafter="Noisy", **SAMPLED),
    "jittery": legal(drafter="Jittery"),
    "smooth": legal(drafter="Smooth"),
    "transformer": legal(drafter="Transformer"),
    "transformer-exact": legal(drafter="ExactTransformer"),
    "transformer-jittery": legal(drafter="JitteryTransformer"),
    "transformer-sharp": legal(drafter="SharpTransformer"),
    "transformer-faint": legal(drafter="FaintTransformer", shape={"window": 32, "max_rows_per_step": 128}),
    "transformer-fading": legal(drafter="FadingTransformer", shape={"window": 48, "max_rows_per_step": 192}),
    "transformer-saturated": legal(drafter="SaturatedTransformer", shape={"window": 64, "max_rows_per_step": 256}),
    "transformer-tied": legal(drafter="TiedTransformer"),
    "transformer-deaf-jittery": legal(drafter="DeafJitteryTransformer", **DOUBLE),
    "transformer-sampled": legal(drafter="Transformer", **SAMPLED),
    "transformer-jittery-sampled": legal(drafter="JitteryTransformer", **SAMPLED),
}
