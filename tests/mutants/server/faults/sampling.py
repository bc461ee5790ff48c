"""Faults in sampling and in the verification of drafts. Their logprobs look right unless the name says otherwise."""

from tests.mutants.server.engine_edits import GENERATOR, REJECTED, RESIDUAL, on_settings
from tests.mutants.server.variant import before, engine, sampling, sequence, variant
from tests.mutants.server.wire import TEXT_ONLY

GREEDY, LOGPROBS, DISTRIBUTION, TEMPERATURE, TOP_K, TOP_P, INDEPENDENT = (
    f"server.sampling.{name}"
    for name in ("greedy", "logprobs", "distribution", "temperature", "top-k", "top-p", "independent")
)
ALWAYS_GREEDY, ALWAYS_SAMPLED = on_settings("temperature = 0"), on_settings("temperature = temperature or 1")
ONE_TOO_MANY = on_settings("top_k += top_k > 0")
BONUS = "self.draw(self.distribution(logits[-1], generated + len(drafts)))"

FAULTS = {
    "zero-temperature-means-one": variant(GREEDY, ALWAYS_SAMPLED),
    "zero-temperature-means-one-text-only": variant(GREEDY, ALWAYS_SAMPLED, *TEXT_ONLY),
    "greedy-accepts-second-best-draft": variant(
        GREEDY,
        sampling(REJECTED, f"{REJECTED} and (self._request.temperature or token != logits[offset].argsort()[-2])"),
    ),
    "logprobs-of-first-row": variant(GREEDY, engine("sequence.append(token, row)", "sequence.append(token, rows[0])")),
    "logprob-of-best-token": variant(LOGPROBS, sequence("float(logprobs[token])", "float(logprobs.max())")),
    "logprobs-not-normalised": variant(LOGPROBS, sequence("np.log(np.exp(shifted).sum())", "0.01")),
    "accepts-too-readily": variant(DISTRIBUTION, sampling(REJECTED, REJECTED + " * 3")),
    "residual-is-the-target": variant(DISTRIBUTION, sampling(RESIDUAL, "target")),
    "residual-is-greedy": variant(DISTRIBUTION, sampling(f"self.draw({RESIDUAL})", "int(target.argmax())")),
    "token-after-drafts-is-greedy": variant(
        DISTRIBUTION, sampling(BONUS, f"int(logits[-1].argmax()) if drafts else {BONUS}")
    ),
    "hidden-top-k-of-40": variant(DISTRIBUTION, on_settings("top_k = top_k if top_k > 0 else 40")),
    "hidden-min-p": variant(DISTRIBUTION, on_settings("scores[scores < scores.max() - 3] = -np.inf")),
    "temperature-ignored": variant(TEMPERATURE, on_settings("temperature = float(temperature > 0)")),
    "temperature-applied-twice": variant(TEMPERATURE, on_settings("temperature **= 2")),
    "always-greedy-text-only": variant(TEMPERATURE, ALWAYS_GREEDY, *TEXT_ONLY),
    "temperature-ignored-text-only": variant(
        TEMPERATURE, on_settings("temperature = float(temperature > 0)"), *TEXT_ONLY
    ),
    "top-k-one-too-many": variant(TOP_K, ONE_TOO_MANY),
    "top-k-one-too-many-text-only": variant(TOP_K, ONE_TOO_MANY, *TEXT_ONLY),
    "top-k-one-too-few": variant(TOP_K, on_settings("top_k -= top_k > 1")),
    "top-k-ignored-on-chat": variant(TOP_K, on_settings("top_k *= not request.chat")),
    "top-p-ignored": variant(TOP_P, on_settings("top_p = 1")),
    "top-p-ignored-text-only": variant(TOP_P, on_settings("top_p = 1"), *TEXT_ONLY),
    "top-p-ignored-with-top-k": variant(TOP_P, on_settings("top_p = 1 if top_k > 0 else top_p")),
    "top-p-drops-last-token": variant(TOP_P, before(sampling, "weights[ranked[kept:]] = 0", "kept = max(1, kept - 1)")),
    "choices-share-a-seed": variant(INDEPENDENT, sampling(", choice]", ", 0]")),
    "no-seed-means-zero": variant(INDEPENDENT, sampling(GENERATOR, "[(request.seed or 0) % 2**64, choice]")),
    "one-random-number-for-a-reply": variant(
        INDEPENDENT,
        sampling("self._random.random() * cumulative[-1]", "self.number * cumulative[-1]"),
        before(
            sampling,
            "def distribution(",
            "number = property(lambda self: vars(self).setdefault('n', self._random.random()))",
        ),
        options="--speculate 0",
    ),
}
SHOULD_VIOLATIONS = {
    "seed-ignored": variant("server.sampling.seed", sampling(GENERATOR, "None")),
}
