"""Lines of the reference, and edits to them, that several variants share."""

from tests.mutants.dspk.variant import (
    before,
    decoding,
    drafting,
    on_context,
    server,
    variant,
    worker,
)

SEND = "connection.send(self._handle(stream, frame))"
RECEIVE = "frame = connection.receive()"
DECODE = "header, body = codec.decode_frame(frame)"
WIPE = "self._worker._slots = [type(s)() for s in self._worker._slots]"
EMPTY = "self._slots = [Slot() for _ in self._slots]"
MASKED = "Slot() if mask >> index & 1 else slot"
STALE = "return EntryStatus.STALE_GENERATION"
KEPT = "kept = [] if cut > self.end else self.rows[: max(0, len(self.rows) - (self.end - cut))]"
STORE = "self.rows, self.end = (kept + fresh)[-terms.window :], entry.anchor_pos"
SEQ_CHECK = 'if header.seq <= self._last_seq:\n            return FrameStatus.STALE_SEQ, b""\n        self._last'
CONFIG = "hello.shape != own.shape"
PICK = "pick(self.q[at], tickets[position])"
NEXT_NUMBER = "draw_ticket(1, next(self.count) % {}, 0)"
COUNTING = before(worker, "self._last_seq = self._steps = 0", "self.count = iter(range(1 << 60))")
SAMPLED, OFL = {"sampled": True}, {"scheme": "ofl"}


def granting(limits, rule="dspk.ofl.granted-limits"):
    return variant(rule, server("max_inflight=1", limits), **OFL)


def tickets(expression, *edits, rule="pp3q.draw.independent", **options):
    """The ticket of draft position `j`. Sees `session`, `key`, `seed`, `step_id`, `entry` and `pos`."""
    made = worker(
        "draw_ticket(key, step_id, entry.anchor_pos + j)", f"(lambda pos: {expression})(entry.anchor_pos + j)"
    )
    return variant(rule, made, *edits, **SAMPLED, **options)


def seq_check(condition):
    return worker(SEQ_CHECK, SEQ_CHECK.replace("header.seq <= self._last_seq", condition))


def unchecked(*fields):
    return worker(CONFIG, f"any(v != own.shape[k] for k, v in hello.shape.items() if k not in {fields})")


def unchecked_step(rule, **options):
    return variant(rule, decoding(f"tamper.ignoring({rule!r}, body, limits)"), **options)


def refused_step(rule, condition):
    return variant(rule, decoding(f"tamper.refusing(lambda step: {condition}, body, limits)"))


def rarely(rule, statement, **options):
    """At one position in 100."""
    return variant(
        rule, before(drafting, "drafted.append(token)", f"if tamper.sometimes(0.01): {statement}"), **options
    )


def leak(expression, *edits):
    """A draft that also depends on this."""
    return variant(
        "dspk.draft.dead-data", *edits, on_context(f"context = context._replace(rows=(*context.rows, {expression}))")
    )
