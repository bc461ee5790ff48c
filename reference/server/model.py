"""A two-layer transformer with seeded random weights, whose keys and values live in a paged cache."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.server import tokenizer
from servecheck.reference.server.options import Options

Array = NDArray[Any]
LAYERS, HEADS, HEAD_SIZE = 2, 2, 24
WIDTH = HEADS * HEAD_SIZE
_LOGIT_SCALE = 3.5
"""Makes the distributions about as peaked as a trained model's."""
_UNLIKELY = -30.0
"""Added to the logit of a token that would not fit here, such as half a character."""
_RECENCY_SLOPES = np.array([0.1, 0.0], np.float32)[:, None, None]
"""The first head prefers recent tokens. The second has no preference, so that distant tokens matter too."""
_LOWEST_SCORE = np.float32(-60)
"""A token with this attention score has no effect. Lower scores would give subnormal weights, which are slow."""


@dataclass
class Work:
    """One sequence's share of a step: compute `tokens[start:]`, and give logits after the last `wanted` of them."""

    tokens: list[int]
    start: int
    wanted: int
    blocks: list[int]
    adapter: int
    """0 is the base model."""


class _Layer(NamedTuple):
    qkv: Array
    """One matrix for the base model, and one for each adapter."""
    output: Array
    up: Array
    down: Array


def _normed(rows: Array) -> Array:
    scale: Array = (np.square(rows).sum(axis=-1, keepdims=True) / rows.shape[-1] + np.float32(1e-12)) ** -0.5
    return rows * scale


class Model:
    def __init__(self, options: Options) -> None:
        random = np.random.default_rng(options.seed)

        def matrix(rows: int, columns: int) -> Array:
            return random.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)

        def layer() -> _Layer:
            base = matrix(WIDTH, 3 * WIDTH)
            qkv = np.array([base, *(base + matrix(WIDTH, 3 * WIDTH) / 3 for _ in range(options.adapters))])
            return _Layer(qkv, matrix(WIDTH, WIDTH) / 2, matrix(WIDTH, WIDTH), matrix(WIDTH, WIDTH) / 2)

        self._embeddings = _normed(matrix(tokenizer.VOCAB_SIZE, WIDTH))
        self._head = matrix(WIDTH, tokenizer.VOCAB_SIZE) * _LOGIT_SCALE
        self._layers = [layer() for _ in range(LAYERS)]
        # Each position flips the signs of its own choice of features before attention. That encodes the order of the
        # tokens, and keeps the values of a long prompt from averaging out to the same vector for every prompt.
        self._signs = np.sign(matrix(options.context, WIDTH))
        self._recency = _RECENCY_SLOPES * np.arange(1 - options.context, 1, dtype=np.float32)
        self._spelling = np.full((2, tokenizer.VOCAB_SIZE), _UNLIKELY, np.float32)
        self._spelling[0, tokenizer.OPENING_TOKENS] = self._spelling[1, tokenizer.CONTINUING_TOKENS] = 0
        self._block_size = options.block_size
        self.cache = np.zeros((LAYERS, options.blocks * options.block_size, 2 * WIDTH), np.float32)
        """For each layer, the key and the value in every slot of every block."""

    def forward(self, batch: list[Work]) -> list[Array]:
        """Stores the keys and values of the new tokens, and returns the wanted logits of each sequence."""
        edges = list(pairwise(accumulate((len(work.tokens) - work.start for work in batch), initial=0)))
        positions = np.concatenate([np.arange(work.start, len(work.tokens)) for work in batch])
        tables = [self._slots(work) for work in batch]
        state = self._embeddings[[token for work in batch for token in work.tokens[work.start :]]]
        for depth, layer in enumerate(self._layers):
            inputs, attended = _normed(state) * self._signs[positions], np.zeros_like(state)
            for work, slots, (first, end) in zip(batch, tables, edges, strict=True):
                qkv = inputs[first:end] @ layer.qkv[work.adapter]
                self.cache[depth, slots[work.start :]] = qkv[:, WIDTH:]
                # Nothing reads the last layer's output for a token whose logits are not wanted.
                count = work.wanted if depth == LAYERS - 1 else end - first
                if count:
                    attended[end - count : end] = self._attention(qkv[-count:, :WIDTH], self.cache[depth, slots])
            state = state + attended @ layer.output
            state = state + np.tanh(_normed(state) @ layer.up) @ layer.down
        return [
            self._logits(state[end - work.wanted : end], work.tokens)
            for work, (_, end) in zip(batch, edges, strict=True)
        ]

    def draft_logits(self, tokens: list[int]) -> Array:
        """A cheap guess at the logits after these tokens, from the last one's embedding alone."""
        logits: Array = self._logits(self._embeddings[tokens[-1:]], tokens)[0]
        return logits

    def _slots(self, work: Work) -> Array:
        """The place in the cache of each of the sequence's tokens."""
        slots: Array = np.add.outer(np.array(work.blocks) * self._block_size, np.arange(self._block_size)).ravel()
        return slots[: len(work.tokens)]

    def _attention(self, queries: Array, past: Array) -> Array:
        """Causal attention. The queries belong to the last rows of `past`, which holds keys and values."""
        count = len(queries)
        keys, values = past.reshape(-1, 2, HEADS, HEAD_SIZE).transpose(1, 2, 0, 3)
        scores = (queries / HEAD_SIZE**0.5).reshape(count, HEADS, HEAD_SIZE).swapaxes(0, 1) @ keys.swapaxes(1, 2)
        scores += self._recency[..., -len(past) :]
        if count > 1:
            scores[..., -count:][:, ~np.tri(count, dtype=bool)] = -np.inf
        scores -= scores.max(axis=2, keepdims=True)
        weights = np.exp(np.maximum(scores, _LOWEST_SCORE, out=scores), out=scores)
        # Norming each head's result makes it needless to divide by the sum of the weights.
        return _normed(weights @ values).swapaxes(0, 1).reshape(count, WIDTH)

    def _logits(self, states: Array, tokens: list[int]) -> Array:
        """`states` belong to the last tokens. The bias makes the model finish a character once it has begun one."""
        ends = range(len(tokens) - len(states) + 1, len(tokens) + 1)
        bias = self._spelling[[int(tokenizer.is_inside_character(tokens, end)) for end in ends]]
        logits: Array = _normed(states) @ self._head + bias
        return logits
