"""Faults that engines ship, around a drafter whose rounding could hide them."""

from tests.mutants.dspk.faults.edits import SAMPLED, STORE
from tests.mutants.dspk.variant import before, on_context, on_table, slot, variant, worker

LIVE, DEAD, ROUTE = "dspk.draft.live-data", "dspk.draft.dead-data", "dspk.draft.any-route"
ABSORB = "absorb(row, position) for"
KEEP_ROLLED_BACK = before(slot, STORE, "self.dead = self.rows[len(kept) + len(fresh) :][:1]")


def reading(rows):
    """The draft attends to these in place of `context.rows`."""
    return on_context(f"context = context._replace(rows={rows})")


def fault(rule, *edits, drafter="Transformer", **options):
    return variant(rule, *edits, drafter=drafter, **options)


NEWEST_UNREAD = reading("context.rows[:-1]")
MASK_OFF_BY_ONE = reading("context.rows[index > 0 :]")

TRANSFORMER = {
    "transformer-newest-unread": fault(LIVE, NEWEST_UNREAD),
    "transformer-newest-unread-jittery": fault(LIVE, NEWEST_UNREAD, drafter="JitteryTransformer"),
    "transformer-ignores-every-row": fault(LIVE, reading("()"), drafter="JitteryTransformer"),
    "transformer-oldest-unread": fault(LIVE, reading("context.rows[1 - self._terms.window :]")),
    "transformer-no-rows-past-16k": fault(
        LIVE, slot(ABSORB, "absorb(row if position < 16384 else bytes(len(row)), position) for")
    ),
    "transformer-mixed-batch-loses-rows": fault(
        LIVE,
        before(
            worker,
            "status = slot.apply(",
            "if not entry.req_flags & 2 and any(e.req_flags & 2 for e in step.entries): "
            "rows = [bytes(len(row)) for row in rows]",
        ),
    ),
    "transformer-mask-off-by-one-in-batch": fault(ROUTE, MASK_OFF_BY_ONE),
    "transformer-mask-off-by-one-in-batch-jittery": fault(ROUTE, MASK_OFF_BY_ONE, drafter="JitteryTransformer"),
    "transformer-short-append-16-bit": fault(
        ROUTE, slot(ABSORB, "absorb(row, position % 65536 if kept and len(rows) <= 4 else position) for")
    ),
    "transformer-single-row-one-late": fault(
        ROUTE, slot(ABSORB, "absorb(row, position + bool(kept and len(rows) == 1)) for")
    ),
    "transformer-padding-writes-absent-slot": fault(
        DEAD,
        on_table(
            "if len(step.entries) == 3 and rows: absent = self._slots[6 - sum(e.slot for e in step.entries)]; "
            "absent.rows[-1:] = [self._drafter.absorb(rows[-1], absent.end - 1) for _ in absent.rows[-1:]]"
        ),
    ),
    "transformer-reads-entry-before": fault(
        DEAD, reading("(*self._slots[step.entries[index - 1].slot].rows[-1:] * (index > 0), *context.rows)")
    ),
    "transformer-reads-expired-row": fault(
        DEAD,
        before(slot, STORE, "self.dead = (kept + fresh)[: -terms.window][-1:]"),
        reading("(*slot.dead, *context.rows)"),
    ),
    "transformer-reads-rolled-back-row-jittery": fault(
        DEAD, KEEP_ROLLED_BACK, reading("(*context.rows, *slot.dead)"), drafter="JitteryTransformer"
    ),
    "transformer-q-reads-rolled-back-row": fault(
        DEAD, KEEP_ROLLED_BACK, reading("(*context.rows, *slot.dead * meta.mask)"), **SAMPLED
    ),
    "transformer-idle-slot-loses-rows": fault(
        ROUTE,
        on_table(
            "named = {e.slot for e in step.entries}; "
            "[setattr(s, 'idle', 0 if n in named else getattr(s, 'idle', 0) + 1) for n, s in enumerate(self._slots)]; "
            "[s.rows.__setitem__(0, s.rows[0] * 0) for s in self._slots if s.rows and s.idle == 100]"
        ),
    ),
    "transformer-short-draft-skips-a-row": fault(
        "dspk.draft.prefix", reading("context.rows[depth < self._terms.num_spec :]")
    ),
}
