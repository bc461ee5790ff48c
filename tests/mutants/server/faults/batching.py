"""Faults that need another request, at the same time or just before."""

from tests.mutants.server.engine_edits import attending, on_batch, positions_off
from tests.mutants.server.variant import before, engine, model, variant

NEIGHBOURS, SETTINGS, CHOICES, REUSED, CANCEL, PREEMPTION, ADAPTERS = (
    f"server.batch.{name}"
    for name in ("neighbours", "settings", "choices", "reused-slot", "cancel", "preemption", "adapters")
)
SHIFTED = 'getattr(work.sequence, "shifted", 0)'
RELEASE = "self.running.remove(sequence)"


def from_first(*fields):
    """Each request of a batch takes these fields from the first one."""
    taken = ", ".join(f"{name}=batch[0].sequence.request.{name}" for name in fields)
    return on_batch(f"for s, _, _ in batch: s.sampler._request = dataclasses.replace(s.request, {taken})")


FAULTS = {
    "mask-leaks-neighbour": variant(
        NEIGHBOURS, *attending("np.concatenate([tables[place - 1][-8:], slots]) if place and work.decodes else slots")
    ),
    "one-token-of-neighbour-leaks": variant(
        NEIGHBOURS, *attending("np.concatenate([tables[place - 1][:1], slots]) if place else slots")
    ),
    "ninth-sequence-is-misplaced": variant(NEIGHBOURS, *positions_off("any(work is each for each in batch[8:])")),
    "decode-beside-long-prefill-is-misplaced": variant(
        NEIGHBOURS, *positions_off("work.decodes and any(len(each.tokens) - each.start > 128 for each in batch)")
    ),
    "hit-in-a-batch-is-misplaced": variant(
        NEIGHBOURS, *positions_off("bool(work.sequence.cached and work is not batch[0])")
    ),
    "temperature-of-first-in-batch": variant(SETTINGS, from_first("temperature")),
    "stops-of-whole-batch": variant(
        SETTINGS,
        on_batch("for s, _, _ in batch: s.reply._stops = [stop for e in batch for stop in e.sequence.request.stop]"),
    ),
    "most-candidates-in-batch": variant(
        SETTINGS,
        on_batch("most = max(e.sequence.request.top or 0 for e in batch)"),
        before(
            engine,
            "for scheduled, logits in zip(batch",
            "for s, _, _ in batch: s.request = dataclasses.replace(s.request, top=s.request.top and most)",
        ),
    ),
    "choices-share-their-last-block": variant(
        CHOICES,
        on_batch(
            "for s, w, _ in batch: w.blocks = next((e.blocks for e in self.running if e.request is s.request "
            "and len(e.blocks) >= len(s.blocks)), s.blocks)"
        ),
    ),
    "stale-tail-of-block-is-read": variant(
        REUSED,
        *attending("np.concatenate([[slots[-1] + 1], slots]) if len(slots) < 12 and work.decodes else slots"),
    ),
    "slot-keeps-stop-strings": variant(
        REUSED,
        before(engine, RELEASE, "self.stops = sequence.request.stop"),
        before(
            engine,
            "if sequence.cached is None:",
            'sequence.reply._stops = sequence.request.stop or getattr(self, "stops", [])',
        ),
    ),
    "cancel-shifts-the-others": variant(
        CANCEL,
        *positions_off(SHIFTED),
        before(engine, RELEASE, "for each in self.running * (not sequence.finish_reason): each.shifted = 1"),
    ),
    "resumed-at-wrong-position": variant(
        PREEMPTION,
        *positions_off(f"{SHIFTED} * work.decodes"),
        before(engine, "self.counters.update(preemptions=1)", "sequence.shifted = 1"),
        options="--pool-tokens 4096",
    ),
    "adapter-of-first-in-batch": variant(ADAPTERS, model("layer.qkv[work.adapter]", "layer.qkv[batch[0].adapter]")),
}
