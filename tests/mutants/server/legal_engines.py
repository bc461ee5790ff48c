"""Legal servers whose engines differ from the reference's: in shapes, rounding, sampling order and logprobs."""

from tests.mutants.server.engine_edits import (
    GENERATOR,
    KNOWS_SEQUENCE,
    NO_SALT,
    REJECTED,
    RESIDUAL,
    on_settings,
    on_token,
    stored,
)
from tests.mutants.server.variant import before, engine, model, requests, sampling, sequence, variant
from tests.mutants.server.wire import NO_IDS, NO_LOGPROBS

LOGITS = "self._logits(state[end - work.wanted : end], work.tokens)"
TEXT_PROMPTS = requests("if isinstance(prompt, list) and prompt and", "if False and")


def rounding_where(condition, size):
    """Adds noise of this standard deviation to the logits of a `work`, where the condition holds."""
    noise = f"({size}) * np.random.randn(work.wanted, tokenizer.VOCAB_SIZE)"
    return *KNOWS_SEQUENCE, model(LOGITS, f"{LOGITS} + bool({condition}) * {noise}")


LEGAL = {
    "blocks-of-one-token": variant("", options="--block-size 1 --chunk 37 --speculate 0"),
    "blocks-of-128-tokens": variant("", options="--block-size 128 --speculate 4"),
    "pool-of-one-context": variant("", options="--context 512 --pool-tokens 512"),
    "one-request-at-a-time": variant("", engine("MAX_RUNNING = 16", "MAX_RUNNING = 1")),
    "no-salt-and-no-ids": variant("", NO_SALT, NO_IDS, TEXT_PROMPTS),
    "ids-without-logprobs": variant("", NO_LOGPROBS),
    "rounds-only-in-a-batch": variant("", *rounding_where("len(batch) > 1", 0.08)),
    "rounds-only-on-a-full-hit": variant(
        "", *rounding_where("(work.sequence.cached or -99) + 16 >= len(work.sequence.request.prompt)", 0.08)
    ),
    "rounds-more-in-long-contexts": variant("", *rounding_where("True", "0.01 + len(work.tokens) / 25000")),
    "experts-flip-now-and-then": variant("", *rounding_where("True", "0.4 if random.random() < 0.02 else 0.03")),
    "eight-bit-cache": variant(
        "", *stored("self.cache[depth][slots[work.start :]] = np.round(qkv[:, WIDTH:] * 24) / 24")
    ),
    "logprobs-after-temperature": variant("", on_token("logits = logits / (request.temperature or 1)")),
    "logprobs-after-all-settings": variant(
        "",
        on_token(
            "if request.temperature: logits = np.log(self.sampler.distribution(logits, self.generated - 1) + 1e-300)"
        ),
    ),
    "logprobs-with-two-decimals": variant("", sequence(".round(6)", ".round(2)")),
    "five-candidates-at-most": variant("", requests("MAX_TEMPERATURE = 16, 20,", "MAX_TEMPERATURE = 16, 5,")),
    "temperature-last": variant(
        "",
        sampling("(scores - scores.max()) / temperature)", "scores - scores.max())"),
        before(sampling, "probabilities: Array = weights /", "weights **= 1 / temperature"),
    ),
    "top-p-before-top-k": variant(
        "",
        sampling("weights[ranked[top_k:]] = 0", "pass"),
        before(sampling, "weights[ranked[kept:]] = 0", "kept = min(kept, top_k) if top_k > 0 else kept"),
    ),
    "top-k-keeps-ties": variant(
        "", sampling("weights[ranked[top_k:]] = 0", "weights[scores < scores[ranked[:top_k][-1]]] = 0")
    ),
    "fixed-top-k-of-40": variant("", on_settings("top_k = 40")),
    "accepts-drafts-that-equal-a-draw": variant(
        "",
        sampling(REJECTED, "(drawn := self.draw(target)) != token"),
        sampling(f"self.draw({RESIDUAL})", "drawn"),
    ),
    "choices-get-consecutive-seeds": variant(
        "", sampling(GENERATOR, "None if request.seed is None else (request.seed + choice) % 2**64")
    ),
}
