"""From logits to tokens: temperature, top_k and top_p, and the verification of speculative drafts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from servecheck.reference.server.model import Array
from servecheck.reference.server.requests import Request
from servecheck.reference.server.tokenizer import END

_GREEDY_BELOW = 1e-5


class Draft(NamedTuple):
    token: int
    probabilities: Array
    """The distribution from which the drafter drew it."""


class Sampler:
    """Draws the tokens of one choice, with a random generator of its own."""

    def __init__(self, request: Request, choice: int) -> None:
        self._request = request
        self._random = np.random.default_rng(None if request.seed is None else [request.seed % 2**64, choice])

    def distribution(self, logits: Array, generated: int) -> Array:
        """The probabilities of the token that follows `generated` others. Temperature comes first, and top_p last."""
        request, scores = self._request, logits.astype(np.float64)
        temperature, top_k, top_p = request.temperature, request.top_k, request.top_p
        if generated < request.min_tokens:
            scores[END] = -np.inf
        if temperature < _GREEDY_BELOW:
            weights = np.zeros(len(scores))
            weights[scores.argmax()] = 1
            return weights
        weights = np.exp((scores - scores.max()) / temperature)
        if top_k > 0 or top_p < 1:
            ranked = np.argsort(-scores, kind="stable")
            if top_k > 0:
                weights[ranked[top_k:]] = 0
            cumulative = weights[ranked].cumsum()
            kept = cumulative.searchsorted(top_p * cumulative[-1]) + 1  # with the token that reaches top_p
            weights[ranked[kept:]] = 0
        probabilities: Array = weights / weights.sum()
        return probabilities

    def draw(self, weights: Array) -> int:
        cumulative = weights.cumsum()
        return int(cumulative.searchsorted(self._random.random() * cumulative[-1], side="right"))

    def draft(self, logits: Array, generated: int) -> Draft:
        probabilities = self.distribution(logits, generated)
        return Draft(self.draw(probabilities), probabilities)

    def verify(self, drafts: list[Draft], logits: Array, generated: int) -> Iterator[int]:
        """Yields the accepted drafts and one more token. Each has the distribution that it would have without drafts.

        `logits` has a row for the position of each draft, and one for the position after them.
        """
        for offset, (token, proposed) in enumerate(drafts):
            target = self.distribution(logits[offset], generated + offset)
            if self._random.random() * proposed[token] >= target[token]:
                yield self.draw(np.maximum(target - proposed, 0))
                return
            yield token
        yield self.draw(self.distribution(logits[-1], generated + len(drafts)))
