"""Faults in decoding, which a prompt of the same tokens does not have."""

from tests.mutants.server.engine_edits import attending, positions_off, stored
from tests.mutants.server.variant import engine, model, sequence, variant

AS_PROMPT = "server.decode.as-prompt"
NEW_SLOTS = "self.cache[depth, slots[work.start :]]"

FAULTS = {
    "decode-position-off-by-one": variant(AS_PROMPT, *positions_off("work.decodes")),
    "decode-position-wraps-at-512": variant(AS_PROMPT, *positions_off("512 * (work.decodes and work.start >= 512)")),
    "decode-loses-first-of-block": variant(
        AS_PROMPT, *stored("if work.decodes: self.cache[depth, [s for s in slots[work.start :] if s % 16 == 0]] = 0")
    ),
    "decode-sees-only-128-tokens": variant(AS_PROMPT, *attending("slots[-128:] if work.decodes else slots")),
    "decode-forgets-adapter": variant(
        AS_PROMPT,
        engine("len(drafts) + 1, sequence.blocks, sequence.request.adapter", "len(drafts) + 1, sequence.blocks, 0"),
    ),
    "rejected-draft-stays": variant(
        AS_PROMPT,
        *stored("if work.decodes and work.sequence.generated > 1: self.cache[depth, slots[work.start]] = old[0]"),
        model("qkv = inputs[first:end] @", (f"old = {NEW_SLOTS}", "qkv = inputs[first:end] @")),
    ),
    "last-chunk-of-one-token-sees-no-past": variant(
        AS_PROMPT, *attending("slots[-1:] if not work.decodes and len(slots) == work.start + 1 == 257 else slots")
    ),
    "one-token-prompt-is-not-stored": variant(AS_PROMPT, *stored(f"if len(slots) == 1: {NEW_SLOTS} *= -1")),
    "long-reply-forgets-its-prompt": variant(
        AS_PROMPT, *attending("slots[len(work.sequence.request.prompt) :] if work.sequence.generated > 100 else slots")
    ),
    "echo-is-one-position-late": variant(
        "server.decode.echo", sequence("logits[position - start - 1]", "logits[max(0, position - start - 2)]")
    ),
    "echo-restarts-at-each-chunk": variant(
        "server.decode.echo", sequence("logits[position - start - 1]", "logits[0 if start else position - 1]")
    ),
}
