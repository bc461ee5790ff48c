"""Faults in the prefix cache."""

from tests.mutants.server.engine_edits import BLOCK_TOKENS, PUBLISH, ROOT, attending, positions_off
from tests.mutants.server.variant import before, blocks, engine, model, requests, variant
from tests.mutants.server.wire import on_prompt

WHOLE, HIT, PREFIX, IN_FLIGHT, EVICTION, SALT, MODEL = (
    f"server.cache.{name}" for name in ("whole-prompt", "hit", "prefix-only", "in-flight", "eviction", "salt", "model")
)
CACHED = "(work.sequence.cached or 0)"
REFERENCES = "self._references[block] -= 1"
SALT_FIELD = '_field(body, "cache_salt", str, None)'

FAULTS = {
    "every-token-the-same": variant(
        WHOLE,
        before(
            model,
            "logits: Array = _normed(states)",
            "bias = 1e3 * (np.arange(bias.shape[1]) == 33); states = states * 0",
        ),
    ),
    "first-token-unread": variant(WHOLE, on_prompt("prompt = [5, *prompt[1:]] if len(prompt) > 8 else prompt")),
    "middle-of-long-prompt-unread": variant(
        WHOLE, on_prompt("prompt = [t if at < 256 or at >= len(prompt) - 512 else 5 for at, t in enumerate(prompt)]")
    ),
    "positions-restart-after-hit": variant(HIT, *positions_off(f"min(work.start, {CACHED})")),
    "hit-of-one-block-is-unread": variant(HIT, *attending(f"slots[16:] if {CACHED} == 16 else slots")),
    "second-chunk-after-hit-is-misplaced": variant(
        HIT, *positions_off(f"{CACHED} * (not work.decodes and work.start > {CACHED})")
    ),
    "unread-last-token-is-cached": variant(
        HIT, engine(PUBLISH, "self._publish(sequence, sequence.computed + bool(sequence.finish_reason))")
    ),
    "key-without-last-token": variant(PREFIX, engine(BLOCK_TOKENS, BLOCK_TOKENS + "[:-1]")),
    "key-without-order": variant(PREFIX, engine(BLOCK_TOKENS, f"sorted({BLOCK_TOKENS})")),
    "key-without-parent": variant(
        PREFIX, engine("sequence.keys[-1] if sequence.keys else ascii(", "bytes(len(sequence.keys)) + ascii(")
    ),
    "blocks-offered-before-computed": variant(
        IN_FLIGHT,
        before(
            engine,
            "self.running.append(self.waiting.popleft())",
            "self._publish(sequence, len(sequence.tokens) - 1)",
        ),
    ),
    "cancelled-prefill-is-cached": variant(
        IN_FLIGHT,
        before(
            engine,
            "self.running.remove(sequence)",
            "if not sequence.generated: self._publish(sequence, len(sequence.tokens))",
        ),
        before(engine, "self.step()", "await asyncio.sleep(0.01 if any(not s.generated for s in self.running) else 0)"),
    ),
    "shared-block-freed-with-first-user": variant(EVICTION, blocks(REFERENCES, "self._references[block] = 0")),
    "evicted-block-keeps-its-key": variant(
        EVICTION, blocks("del self._by_key[self._keys.pop(block)]", "del self._keys[block]")
    ),
    "salt-ignored-on-chat": variant(SALT, requests(SALT_FIELD, f"None if chat else {SALT_FIELD}")),
    "salt-cut-to-32-characters": variant(SALT, engine(ROOT, "ascii((request.adapter, (request.salt or '')[:32]))")),
    "key-without-adapter": variant(MODEL, engine(ROOT, "ascii(request.salt)")),
    "salt-replaces-adapter-in-key": variant(MODEL, engine(ROOT, "ascii(request.salt or request.adapter)")),
}
SHOULD_VIOLATIONS = {
    "cache-never-hits": variant("server.cache.reuse", engine(PUBLISH, "pass")),
}
