"""Faults that leave every status right: in drafts, proposals and draws."""

from tests.mutants.dspk.faults.edits import (
    COUNTING,
    NEXT_NUMBER,
    PICK,
    SAMPLED,
    STALE,
    STORE,
    leak,
    rarely,
    tickets,
    unchecked_step,
)
from tests.mutants.dspk.variant import (
    before,
    drafting,
    on_context,
    on_reply,
    on_table,
    slot,
    variant,
    worker,
)

DRAFTS = {
    "sees-rolled-back-row": leak(
        "getattr(slot, 'cut', b'')",
        before(slot, STORE, "if not rows and len(kept) < len(self.rows): self.cut = self.rows[-1]"),
    ),
    "sees-expired-row": leak(
        "getattr(slot, 'old', b'')", before(slot, STORE, "self.old = b''.join((kept + fresh)[: -terms.window])")
    ),
    "sees-stale-rows": leak("getattr(slot, 'old', b'')", before(slot, STALE, "self.old = b''.join(rows)")),
    "sees-earlier-anchor": leak(
        "getattr(slot, 'old', b'')",
        on_table("for e in step.entries: self._slots[e.slot].old = str(e.anchor_token).encode()"),
    ),
    "sees-padding": leak("bytes(step.padding).strip(bytes(1))"),
    "sees-neighbour": leak("b''.join(self._slots[entry.slot + 1 & 3].rows)"),
    "sees-generation": leak("str(entry.generation).encode()"),
    "replace-keeps-old-row": variant(
        "dspk.draft.dead-data",
        before(
            slot,
            STORE,
            "if fresh and len(kept) < len(self.rows) and cut < self.end and kept: fresh[0] = self.rows[len(kept)]",
        ),
    ),
    "refused-rows-not-skipped": variant(
        "dspk.draft.dead-data",
        before(
            worker,
            "status = slot.apply(",
            "if results and results[-1].status > 1 and rows: rows = [step.rows[: len(rows[0])]] * len(rows)",
        ),
    ),
    "tiny-leak": variant(
        "dspk.draft.dead-data", on_table("table.confidence *= 1 - 1e-4 * (sum(b''.join(self._slots[1].rows)) % 7)")
    ),
    "ignores-every-row": variant("dspk.draft.live-data", on_context("context = context._replace(rows=())")),
    "constant-drafts": variant("dspk.draft.live-data", drafter="Constant"),
    "q-ignores-every-row": variant(
        "dspk.draft.live-data",
        on_context("context = context._replace(rows=() if meta.mask else context.rows)"),
        **SAMPLED,
    ),
    "oldest-row-unused": variant(
        "dspk.draft.live-data", on_context("context = context._replace(rows=context.rows[1 - self._terms.window :])")
    ),
    "inner-row-unused": variant(
        "dspk.draft.live-data", on_context("context = context._replace(rows=context.rows[:5] + context.rows[6:])")
    ),
    "undrafted-rows-blank": variant(
        "dspk.draft.live-data",
        slot("absorb(row, position) for", "absorb(row, position) if entry.req_flags & NEED_DRAFT else b'' for"),
    ),
    "draft-overwrites-oldest": variant(
        "dspk.draft.live-data",
        on_table(
            "for s in self._slots: s.rows[: len(s.rows) == self._terms.window] = [b''] * (len(s.rows) == "
            "self._terms.window)"
        ),
    ),
    "pieces-out-of-order": variant("dspk.draft.any-route", slot("(kept + fresh)", "(fresh + kept)")),
    "undrafted-stale-rows-stored": variant(
        "dspk.draft.any-route",
        before(slot, STALE, "if entry.req_flags & 3 == 1 and rows and self.rows: self.rows[-1] = absorb(rows[0], 0)"),
    ),
    "depends-on-slot": variant(
        "dspk.draft.any-route", on_context("context = context._replace(anchor_pos=context.anchor_pos + entry.slot)")
    ),
    "rows-from-least-offset": variant(
        "dspk.step.larger-offset",
        before(
            worker,
            "started, table, results",
            "if len(step.padding) >= 64: step = step._replace(rows=(bytes(step.padding) + bytes(step.rows))[: "
            "len(step.rows)])",
        ),
    ),
    "pieces-out-of-order-sampled": variant("dspk.draft.any-route", slot("(kept + fresh)", "(fresh + kept)"), **SAMPLED),
    "mask-0-samples-in-a-mixed-batch": variant(
        "dspk.draft.dead-data",
        worker(" if meta.mask else []", " if any(each.mask for each in step.metas) else []"),
        on_table("table.mask *= [meta.mask for meta in step.metas]; table.q[table.mask == 0] = 0"),
        **SAMPLED,
    ),
    "n-out-changes-draft": variant(
        "dspk.draft.prefix", on_context("context = context._replace(anchor_pos=context.anchor_pos + 5 - depth)")
    ),
    "n-out-one-short": variant("dspk.draft.prefix", on_context("depth -= 0 < entry.n_out < 5")),
    "partial-not-drafted": variant("dspk.draft.partial-window", on_context("depth *= status == 0")),
}

PP3Q = {
    "no-top32-capability": variant("pp3q.mode.hello", worker("Capability.TOP32 if sampled else 0", "0"), **SAMPLED),
    "unchecked-meta-mask": unchecked_step("pp3q.mode.meta-mask", **SAMPLED),
    "no-trailer-when-greedy": variant(
        "pp3q.trailer.present",
        on_reply(
            "encode(reply if reply.trailer.mask.any() else tamper.with_reply_header(reply, "
            "reply_flags=0)._replace(trailer=None))"
        ),
        **SAMPLED,
    ),
    "semantic-2": variant(
        "pp3q.trailer.header", on_reply("tamper.resealed(encode(reply), b'PP3Q\\1', b'PP3Q\\2')"), **SAMPLED
    ),
    "crc-without-header": variant(
        "pp3q.trailer.crc",
        on_reply("encode(reply)[:-4] + zlib.crc32(encode(reply)[32:-4]).to_bytes(4, 'little')"),
        **SAMPLED,
    ),
    "samples-everything": variant("pp3q.trailer.mask", worker(" if meta.mask else []", ""), **SAMPLED),
    "unused-ids-negative": variant("pp3q.trailer.ids", on_table("table.ids[table.mask == 0] = -1"), **SAMPLED),
    "q-for-greedy-entries": variant(
        "pp3q.q.unused-zero", on_table("table.q[table.mask == 0, -1, -1] = 2**-24"), **SAMPLED
    ),
    "ids-repeat": rarely("pp3q.q.ascending", "self.ids[at][1] = self.ids[at][0]", **SAMPLED),
    "half-tickets": rarely("pp3q.q.dyadic", "self.q[at][self.q[at].argmin()] += 2**-25", **SAMPLED),
    "one-ticket-short": rarely("pp3q.q.sum", "self.q[at][self.q[at].argmax()] -= 2**-24", **SAMPLED),
    "token-outside-support": rarely("pp3q.q.token", "self.tokens[at] ^= 1", **SAMPLED),
    "ticket-0-takes-first-id": variant(
        "pp3q.q.token", drafting(PICK, f"{PICK} if tickets[position] else 0"), drafter="Certain", **SAMPLED
    ),
    "always-likeliest": variant("pp3q.draw.follows-q", drafting(PICK, "self.q[at].argmax()"), **SAMPLED),
    "likeliest-1-in-20": variant(
        "pp3q.draw.follows-q", drafting(PICK, f"self.q[at].argmax() if tamper.sometimes(0.05) else {PICK}"), **SAMPLED
    ),
    "first-token-greedy-behind-a-greedy-draft": variant(
        "pp3q.draw.follows-q",
        drafting(PICK, f"{PICK} if position or self.mask[0] else self.q[at].argmax()"),
        **SAMPLED,
    ),
    "temperature-0.8": variant(
        "pp3q.draw.follows-q", drafting(PICK, "random.choices(range(32), self.q[at] ** 0.875)[0]"), **SAMPLED
    ),
    "top-8-only": variant(
        "pp3q.draw.follows-q",
        drafting(PICK, "random.choices(range(32), self.q[at] * (self.q[at] >= np.sort(self.q[at])[-8]))[0]"),
        **SAMPLED,
    ),
    "ticket-is-23-bits": variant(
        "pp3q.draw.follows-q", drafting("tickets[position]", "tickets[position] // 2"), **SAMPLED
    ),
    "one-ticket-per-entry": variant("pp3q.draw.independent", drafting("tickets[position]", "tickets[0]"), **SAMPLED),
    "last-ticket-reused": variant(
        "pp3q.draw.independent", drafting("tickets[position]", "tickets[position % 4]"), **SAMPLED
    ),
    "same-tickets-in-a-batch": variant(
        "pp3q.draw.independent",
        worker("draw_ticket(key, step_id, entry.anchor_pos + j)", "draw_ticket(session, step_id, j)"),
        **SAMPLED,
    ),
    "same-tickets-each-step": variant(
        "pp3q.draw.independent",
        worker("draw_ticket(key, step_id, entry.anchor_pos + j)", "draw_ticket(key, 0, j)"),
        **SAMPLED,
    ),
    "streams-overlap-across-steps": tickets("draw_ticket(key, step_id + j, 0)"),
    "streams-overlap-by-one": tickets("draw_ticket(key, 4 * step_id + j, 0)"),
    "streams-overlap-across-slots": tickets("draw_ticket(session, step_id, 4 * entry.slot + j)"),
    "batches-overlap-by-one": tickets("draw_ticket(session, 19 * step_id + 5 * entry.slot + j, 0)"),
    "slot-added-to-step": tickets("draw_ticket(session, step_id + entry.slot, j)"),
    "step-added-to-position": tickets("draw_ticket(key, step_id + pos, 0)"),
    "four-numbers-an-anchor": tickets("draw_ticket(key, 4 * entry.anchor_pos + j, 0)"),
    "every-other-number": tickets("draw_ticket(key, entry.anchor_pos + 2 * j, 0)"),
    "keyed-by-position-alone": tickets("draw_ticket(1, 0, pos)"),
    "key-without-slot-or-seed": tickets("draw_ticket(draw_key(session, 0, entry.generation, 0), step_id, pos)"),
    "key-without-generation-or-seed": tickets("draw_ticket(draw_key(session, entry.slot, 0, 0), 0, pos)"),
    "key-without-session-or-seed": tickets("draw_ticket(draw_key(0, entry.slot, entry.generation, 0), step_id, pos)"),
    "step-counter-is-16-bits": tickets("draw_ticket(key, step_id % 65536, j)"),
    "generator-with-period-4096": tickets(NEXT_NUMBER.format(4096), COUNTING),
    "generator-reseeded-each-session": tickets(
        NEXT_NUMBER.format(1 << 60), before(worker, "self._terms = Terms.agreed(hello", COUNTING[2][0])
    ),
    "gumbel-noise-overlaps-across-steps": tickets(
        "draw_ticket(key, step_id + j, 0)",
        drafting(PICK, "(self.q[at] / np.random.default_rng(tickets[position]).exponential(size=32)).argmax()"),
    ),
}
