"""Edits to the reference server's engine and model, for faulty and legal variants alike."""

from tests.mutants.server.variant import before, engine, model, requests, sampling, sequence

KNOWS_SEQUENCE = (
    before(engine, "return _Scheduled(sequence, work, [])", "work.sequence, work.decodes = sequence, False"),
    before(engine, "return _Scheduled(sequence, work, drafts)", "work.sequence, work.decodes = sequence, True"),
)
"""Lets the model see each `work`'s `sequence`, and whether it `decodes`."""
BLOCK_TOKENS = "sequence.tokens[start : start + self.options.block_size]"
ROOT = "ascii((request.adapter, request.salt))"
PUBLISH = "self._publish(sequence, sequence.computed)"
REJECTED = "self._random.random() * proposed[token] >= target[token]"
RESIDUAL = "np.maximum(target - proposed, 0)"
SETTINGS = "temperature, top_k, top_p = request.temperature, request.top_k, request.top_p"
GENERATOR = "None if request.seed is None else [request.seed % 2**64, choice]"
NO_SALT = requests('_field(body, "cache_salt", str, None)', "None")


def positions_off(expression):
    """Subtracts this from the positions of each `work` of the `batch`."""
    arange = "np.arange(work.start, len(work.tokens))"
    return *KNOWS_SEQUENCE, model(arange, f"{arange} - ({expression})")


def attending(expression):
    """The slots that a `work` attends to, in place of its `slots`. Also sees `batch`, `tables` and `place`."""
    place = "next(at for at, each in enumerate(batch) if each is work)"
    return *KNOWS_SEQUENCE, model(
        "self.cache[depth, slots])", f"self.cache[depth, (lambda place: {expression})({place})])"
    )


def stored(statement):
    """Runs after the keys and values of a `work` are stored in `self.cache[depth]`."""
    return *KNOWS_SEQUENCE, before(model, "count = work.wanted if", statement)


def on_batch(statement):
    """Sees the engine as `self`, and the `batch` before the model computes it."""
    return before(engine, "results = self.model.forward(", statement)


def on_settings(statement):
    """Sees `request` and `generated`, and may change `temperature`, `top_k`, `top_p` and the `scores`."""
    return sampling(SETTINGS, (SETTINGS, statement))


def on_token(statement):
    """Runs in a sequence before `token` is scored with `logits`."""
    return before(sequence, "self._unreported.append(", statement)
