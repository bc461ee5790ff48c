"""Faults in STEPs, windows and replies."""

from tests.mutants.dspk.faults.edits import KEPT, STALE, STORE, rarely, refused_step, unchecked_step
from tests.mutants.dspk.variant import (
    before,
    decoding,
    on_context,
    on_entry,
    on_frame,
    on_reply,
    on_table,
    slot,
    variant,
    worker,
)

STEPS = {
    "refuses-full-batch": refused_step("dspk.step.accept", "step.header.n_rows == limits.max_rows"),
    "wants-sorted-slots": refused_step("dspk.step.accept", "list(step.entries) != sorted(step.entries)"),
    "refuses-larger-offset": refused_step("dspk.step.larger-offset", "len(step.padding) >= 64"),
    "capacity-is-malformed": variant("dspk.step.capacity", on_frame("status = 6 if status == 7 else status")),
    **{
        f"unchecked-{name}": unchecked_step(f"dspk.step.{name}")
        for name in ("capacity", "no-entry", "row-bytes", "offset", "length", "row-sum", "repeated-slot", "slot-range")
    },
    "applies-before-checking": variant(
        "dspk.step.refusal-applies-nothing", decoding("tamper.applying_first(self, body, limits)")
    ),
    "stale-is-taken": variant("dspk.generation.stale", slot("if ahead < 0:", "if ahead < 0 and not rows:")),
    "stale-empties": variant("dspk.generation.stale", before(slot, STALE, "self.rows = []")),
    "stale-is-adopted": variant("dspk.generation.stale", before(slot, STALE, "self.generation = entry.generation")),
    "new-gen-revives": variant(
        "dspk.generation.stale-beats-new-gen", slot("if ahead < 0:", "if ahead < 0 and not entry.req_flags & NEW_GEN:")
    ),
    "newer-keeps-window": variant("dspk.generation.newer", slot("ahead > 0 or ", "")),
    "generation-starts-at-0": variant(
        "dspk.generation.newer", slot("generation: int | None = None", "generation: int = 0")
    ),
    "generation-0-is-none": variant(
        "dspk.generation.newer", slot("if self.generation is None", "if not self.generation")
    ),
    "new-gen-ignored": variant("dspk.generation.new-gen", slot(" or entry.req_flags & NEW_GEN", "")),
    "generations-do-not-wrap": variant(
        "dspk.generation.serial",
        slot("generation_distance(entry.generation, self.generation)", "entry.generation - self.generation"),
    ),
    "one-row-too-many-taken": variant(
        "dspk.entry.too-many-rows", slot("entry.n_rows > terms.window", "entry.n_rows > terms.window + 1")
    ),
    "negative-position-taken": variant("dspk.entry.negative-position", slot("entry.first_pos < 0 or ", "")),
    "low-anchor-taken": variant(
        "dspk.entry.anchor", slot("entry.anchor_pos != entry.first_pos", "entry.anchor_pos > entry.first_pos")
    ),
    "bad-rows-stored": variant(
        "dspk.entry.bad-rows-not-applied",
        before(
            slot,
            "if _is_bad(entry, terms):",
            "if _is_bad(entry, terms) and entry.first_pos == self.end: self.rows += [b'x'] * len(rows); "
            "self.end += len(rows)",
        ),
    ),
    "error-fails-later-entries": variant(
        "dspk.entry.isolated",
        before(worker, "if depth := entry.consumed", "if any(r.status > 1 for r in results): status = 3"),
    ),
    "slots-share-state": variant(
        "dspk.entry.isolated", worker("self._slots[entry.slot]", "self._slots[entry.slot % 3]")
    ),
    "resync-empties": variant("dspk.entry.hints-ignored", slot("entry.req_flags & NEW_GEN", "entry.req_flags & 5")),
    "k-window-limits": variant(
        "dspk.entry.hints-ignored", slot("[-terms.window :]", "[-(entry.k_window or terms.window) :]")
    ),
    "undrafted-rows-skipped": variant(
        "dspk.window.append", on_entry("if not entry.req_flags & NEED_DRAFT: return EntryStatus.OK")
    ),
    "position-is-16-bits": variant("dspk.window.append", slot(STORE, STORE + " % 65536")),
    "gap-of-one-joins": variant("dspk.window.gap", slot("[] if cut > self.end else", "[] if cut > self.end + 1 else")),
    "replace-appends": variant(
        "dspk.window.replace",
        slot(KEPT, "kept = self.rows if rows and cut <= self.end else" + KEPT.removeprefix("kept =")),
    ),
    "replace-from-below-keeps": variant(
        "dspk.window.replace", slot("max(0, len(self.rows) - (self.end - cut))", "len(self.rows) - (self.end - cut)")
    ),
    "window-one-short": variant(
        "dspk.window.slide", slot("[-terms.window :]", "[-terms.window + (len(kept + fresh) > terms.window) :]")
    ),
    "expired-rows-return": variant(
        "dspk.window.slide",
        slot("[-terms.window :]", ""),
        worker("len(slot.rows) if status", "min(len(slot.rows), self._terms.window) if status"),
    ),
    "rollback-ignored": variant(
        "dspk.window.rollback", before(slot, "cut = entry.first_pos", "if not rows: return EntryStatus.OK")
    ),
    "rollback-uses-first-pos": variant(
        "dspk.window.rollback", slot("entry.first_pos if rows else entry.anchor_pos", "entry.first_pos")
    ),
    "rollback-goes-forward": variant(
        "dspk.window.bad-rollback", slot("entry.anchor_pos > self.end)", "entry.anchor_pos > self.end + 1)")
    ),
    "rollback-of-nothing": variant("dspk.window.bad-rollback", slot("not self.rows or ", "")),
    "never-partial": variant("dspk.window.partial", slot("partial = len", "partial = False and len")),
    "short-start-is-partial": variant(
        "dspk.window.partial", slot("min(terms.window, entry.anchor_pos)", "terms.window")
    ),
    "partial-one-late": variant(
        "dspk.window.partial", slot("min(terms.window, entry.anchor_pos)", "min(terms.window - 1, entry.anchor_pos)")
    ),
}

REPLIES = {
    "reply-is-padded": variant("dspk.reply.length", on_reply("encode(reply) + bytes(4)")),
    "step-id-is-32-bits": variant(
        "dspk.reply.echo", on_reply("encode(tamper.with_reply_header(reply, step_id=reply.header.step_id % 2**32))")
    ),
    "echoes-slot-generation": variant(
        "dspk.reply.echo", worker("else 0, entry.generation)", "else 0, slot.generation or 0)")
    ),
    "results-by-slot": variant(
        "dspk.reply.echo", on_table("results = [r for _, r in sorted(zip(step.entries, results))]")
    ),
    "num-spec-is-n-out": variant(
        "dspk.reply.num-spec",
        on_table(
            "n = step.entries[0].n_out or 5; table._terms = table._terms._replace(num_spec=n); table.tokens, "
            "table.confidence, table.margin = table.tokens[:, :n], table.confidence[:, :n], table.margin[:, :n]"
        ),
    ),
    "status-of-its-own": variant("dspk.reply.known-status", slot(STALE, "return 7")),
    "errors-report-window": variant("dspk.reply.window-bound", worker(" if status in APPLIED else 0", "")),
    "token-at-vocab-size": rarely("dspk.reply.token", "self.tokens[at] = self._terms.vocab_size"),
    "token-negative": rarely("dspk.reply.token", "self.tokens[at] = -1"),
    "confidence-nan": rarely("dspk.reply.confidence", "self.confidence[at] = np.nan"),
    "confidence-above-1": rarely("dspk.reply.confidence", "self.confidence[at] = 1.000001"),
    "margin-negative": rarely("dspk.reply.margin", "self.margin[at] = -1e-6"),
    "margin-infinite": rarely("dspk.reply.margin", "self.margin[at] = np.inf"),
    "drafts-past-n-out": variant("dspk.reply.unconsumed-zero", on_context("depth = self._terms.num_spec")),
    "unused-margin-left": variant("dspk.reply.unconsumed-zero", on_table("table.margin[table.confidence == 0] = 1")),
    "margins-always": variant("dspk.reply.sections", worker("want_margin = bool(", "want_margin = True or bool(")),
    "margins-never": variant("dspk.reply.sections", worker("want_margin = bool(", "want_margin = False and bool(")),
}
