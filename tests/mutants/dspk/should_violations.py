"""Workers that each break one SHOULD. Each must get that warning, and pass all the same."""

from tests.mutants.dspk.faults.edits import MASKED, OFL, RECEIVE, SAMPLED, SEND, tickets
from tests.mutants.dspk.variant import (
    before,
    decoding,
    drafting,
    on_request,
    on_table,
    server,
    slot,
    variant,
    worker,
)

SHOULD_VIOLATIONS = {
    "waits-for-oversize": variant(
        "dspk.tcp.oversize",
        server(
            RECEIVE,
            "stream.begin_message(); size = int.from_bytes(stream.read(4), 'little'); frame = "
            "stream.read(min(size, 1 << 25))",
        ),
    ),
    "ofl-takes-any-request": variant(
        "dspk.ofl.unreadable", server("if (header.magic,", "if kind == OflKind.HELLO and (header.magic,"), **OFL
    ),
    "silent-on-garbage": variant(
        "dspk.frame.unreadable-answer",
        server(SEND, "r = self._handle(stream, frame); r[6:25] == bytes(18) + b'\\6' or connection.send(r)"),
    ),
    "refuses-reserved-bits": variant(
        "dspk.frame.reserved-ignored",
        decoding(
            "tamper.refusing(lambda s: s.header.reserved or any(s.padding) or any(e.req_flags > 7 for e in "
            "s.entries), body, limits)"
        ),
        before(worker, "if header.op == Op.HELLO:", "if header.flags: return 6, b''"),
    ),
    "internal-for-odd-token": variant(
        "dspk.frame.internal",
        before(slot, "if _is_bad(entry, terms):", "if entry.anchor_token < -1: raise IndexError"),
        also=("dspk.entry.anchor-token",),
    ),
    "extra-capability": variant("dspk.hello.capabilities", worker("Capability.TAPS_BF16 | ", "65 | ")),
    "takes-session-0": variant("dspk.hello.zero-session", worker("if header.session == 0:", "if False:")),
    "takes-any-limits": variant(
        "dspk.hello.limits", worker("if not 1 <= getattr(hello, limit) <= getattr(own, limit):", "if False:")
    ),
    "applies-asked-limits": variant(
        "dspk.hello.reply-limits-apply",
        worker(
            "Terms.agreed(hello, self._about)", "Terms.agreed(hello, self._about._replace(max_slots=hello.max_slots))"
        ),
    ),
    "hello-ignores-seq": variant("dspk.hello.seq", worker("elif header.seq <= self._last_seq:", "elif False:")),
    "hello-leaves-seq": variant(
        "dspk.hello.seq",
        worker(
            "= header.session, header.seq", "= header.session, self._last_seq if header.session == self._session else 0"
        ),
    ),
    "wants-hello-again": variant(
        "dspk.session.no-second-hello",
        before(server, "connection = Connection(stream)", "self._worker.fresh = True"),
        before(worker, "return FrameStatus.OK, about", "self.fresh = False"),
        worker(
            "if header.session != self._session:\n            return",
            "if header.session != self._session or self.fresh:\n            return",
        ),
    ),
    "stats-needs-nothing": variant("dspk.stats.session", on_request("if header.op == Op.STATS: return 0, b'{}'")),
    "reset-keeps-generation": variant(
        "dspk.reset.forgets-generation", worker(MASKED, "Slot(slot.generation) if mask >> index & 1 else slot")
    ),
    "ignores-sampled-flag": variant("dspk.step.sampled-in-greedy", worker("return not step.metas", "return True")),
    "bad-beats-stale": variant(
        "dspk.generation.stale-beats-bad-entry", slot("if ahead < 0:", "if ahead < 0 and not _is_bad(entry, terms):")
    ),
    "takes-any-position": variant("dspk.entry.max-position", slot(" <= terms.max_model_len", "")),
    "takes-any-anchor-token": variant(
        "dspk.entry.anchor-token", slot("return bool(entry.req_flags & NEED_DRAFT) and", "return False and")
    ),
    "errors-report-rows": variant(
        "dspk.entry.error-rows-zero",
        worker("APPLIED else 0", "APPLIED else min(len(slot.rows), max(0, entry.anchor_pos))"),
    ),
    "refuses-large-n-out": variant(
        "dspk.entry.large-n-out",
        slot("entry.n_rows > terms.window", "entry.n_rows > terms.window or entry.n_out > terms.num_spec"),
    ),
    "partial-when-undrafted": variant(
        "dspk.window.partial-undrafted", slot("partial and entry.req_flags & NEED_DRAFT", "partial")
    ),
    "reads-first-tap-only": variant(
        "dspk.draft.whole-input", slot("absorb(row, position) for", "absorb(row[:8], position) for")
    ),
    "takes-greedy-steps": variant(
        "pp3q.mode.sampled-only",
        worker("bool(step.metas) and full_depth and not step.header.step_flags & StepFlag.WANT_MARGIN", "full_depth"),
        **SAMPLED,
    ),
    "echoes-undrafted-mask": variant(
        "pp3q.trailer.undrafted-mask", on_table("table.mask[:] = [meta.mask for meta in step.metas]"), **SAMPLED
    ),
    "ticket-on-an-edge-goes-low": variant(
        "pp3q.draw.keyed", drafting("tickets[position]", "max(0, tickets[position] - 1)"), **SAMPLED
    ),
    "own-generator": variant("pp3q.draw.keyed", drafting("tickets[position]", "random.getrandbits(24)"), **SAMPLED),
    "key-without-slot": tickets("draw_ticket(draw_key(session, 0, 0, seed), step_id, pos)", rule="pp3q.draw.keyed"),
    "key-without-seed": tickets("draw_ticket(session, step_id, 8 * entry.slot + j)", rule="pp3q.draw.keyed"),
    "keyed-by-seed-and-position": variant(
        "pp3q.draw.keyed", worker("draw_ticket(key, step_id, entry", "draw_ticket(seed % 2**64, 0, entry"), **SAMPLED
    ),
}
