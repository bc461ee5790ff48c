"""A small transformer drafter with random weights, whose rounding resembles that of a drafter on a GPU.

One layer drafts all N positions at once, from the anchor token followed by noise tokens. It attends to the window and
to those N positions, with rotary embeddings. A head then scores a few candidate tokens for each position, given the
token before it.

Activations are bf16. Each matrix product is computed as two partial sums that are rounded separately. The batch size
decides where the sum is split, which imitates a GPU that picks another kernel for another batch size.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk.drafter import Batch, Context, Prediction
from servecheck.reference.dspk.profile import Profile

HEADS, HEAD_SIZE = 2, 16
WIDTH = HEADS * HEAD_SIZE
CANDIDATES = 64
_TABLE = 509
"""The size of each table that is indexed by token id. It is prime, so ids that collide share no bit pattern."""
_LARGEST = 1e4
_FREQUENCIES = 10000.0 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
Floats = NDArray[Any]


def bf16(values: Floats) -> Floats:
    """Round float32 values to the 8 significant bits of a bfloat16, by Veltkamp's splitting."""
    scaled = values * np.float32(65537)
    rounded: Floats = scaled - (scaled - values)
    return rounded


def _normed(values: Floats) -> Floats:
    return bf16(values / np.sqrt((values * values).sum(axis=-1, keepdims=True) / values.shape[-1] + np.float32(1e-12)))


def _rotated(values: Floats, positions: Any) -> Floats:
    """Turn each pair of values, read as a complex number, by an angle that grows with its row's position."""
    turns = np.exp(1j * np.multiply.outer(positions, _FREQUENCIES)).astype(np.complex64)
    pairs = values.view(np.complex64).reshape(len(values), -1, HEAD_SIZE // 2)
    return bf16((pairs * turns[:, None]).view(np.float32).reshape(values.shape))


class TransformerDrafter:
    """`seed` picks the weights. `sharpness` scales the attention scores, and `gain` the window's effect on a draft.

    Without `follows_batch`, rounding is the same for every batch size. With `jitter`, it changes randomly on each call.
    """

    def __init__(
        self,
        profile: Profile,
        *,
        seed: int = 0,
        sharpness: float = 0.5,
        gain: float = 1.0,
        follows_batch: bool = True,
        jitter: bool = False,
    ) -> None:
        source = np.random.default_rng(seed)

        def weights(rows: int, columns: int, scale: float) -> Floats:
            return bf16((source.standard_normal((rows, columns)) * scale).astype(np.float32))

        self._profile, self._follows_batch, self._jitter = profile, follows_batch, jitter
        self._score_scale, unit = np.float32(sharpness / HEAD_SIZE**0.5), WIDTH**-0.5
        # A row is reduced to WIDTH values by summing with random signs, which is cheap even for a wide model.
        values = profile.row_bytes // 2
        self._signs, self._folds = np.sign(weights(1, values, 1)[0]), np.arange(values) % WIDTH
        self._embeddings = weights(_TABLE, WIDTH, 0.7), weights(_TABLE, WIDTH, 0.7)
        self._row_kv, self._qkv = weights(WIDTH, 2 * WIDTH, unit), weights(WIDTH, 3 * WIDTH, unit)
        self._out = weights(WIDTH, WIDTH, gain * unit)
        self._up, self._down = weights(WIDTH, 2 * WIDTH, unit), weights(2 * WIDTH, WIDTH, unit / 2)
        count = min(CANDIDATES, profile.vocab_size)
        self._head, self._markov = weights(WIDTH, count, 1.5 * unit), weights(_TABLE, count, 1)
        self._confidence = weights(WIDTH, 1, 0.5 * unit)[:, 0]
        self._stride = profile.vocab_size // count
        self._bases = np.arange(count, dtype=np.int32) * self._stride
        self._batch = Batch(0, 0)
        self._block: tuple[Context, Floats, list[float]] | None = None

    def begin_step(self, batch: Batch) -> None:
        self._batch = batch

    def absorb(self, row: memoryview, position: int) -> Floats:
        """Return the row's attention key and value."""
        values = (np.frombuffer(row, "<u2").astype(np.uint32) << 16).view(np.float32)
        values = np.fmin(np.fmax(values, -_LARGEST), _LARGEST)  # fmin and fmax also replace NaN
        folded = np.bincount(self._folds, values * self._signs, WIDTH).astype(np.float32)
        kept = self._product(_normed(folded[None]), self._row_kv, self._batch.rows)
        kept[:, :WIDTH] = _rotated(kept[:, :WIDTH], [position])
        return kept

    def predict(self, context: Context, drafted: Sequence[int]) -> Prediction:
        """Return the scores of the candidates for the next draft token, given the tokens `drafted` so far."""
        if self._block is None or self._block[0] is not context or not drafted:
            self._block = context, *self._draft_block(context)
        _, logits, confidences = self._block
        at, before = len(drafted), drafted[-1] if drafted else context.anchor_token
        ids = self._bases + before * 40503 % self._stride
        return Prediction(logits[at] + self._markov[before % _TABLE], confidences[at], ids)

    def _draft_block(self, context: Context) -> tuple[Floats, list[float]]:
        depth, shape = self._profile.num_spec, self._batch.drafts
        tokens = np.array([context.anchor_token, *[self._profile.noise_token_id] * (depth - 1)])
        state = bf16(self._embeddings[0][tokens % _TABLE] + self._embeddings[1][tokens // _TABLE % _TABLE])
        qkv = self._product(_normed(state), self._qkv, shape)
        positions = np.minimum(context.anchor_pos + np.arange(depth), self._profile.max_model_len - 1)
        qkv[:, : 2 * WIDTH] = _rotated(qkv[:, : 2 * WIDTH], positions)
        attended = self._attention(qkv[:, :WIDTH], np.concatenate([*context.rows, qkv[:, WIDTH:]]))
        state = bf16(state + self._product(attended, self._out, shape))
        inner = np.maximum(self._product(_normed(state), self._up, shape), 0)
        state = _normed(state + self._product(inner, self._down, shape))
        return bf16(state @ self._head), (1 / (1 + np.exp(-(state @ self._confidence)))).tolist()

    def _attention(self, queries: Floats, kept: Floats) -> Floats:
        keys, values = kept.reshape(len(kept), 2, HEADS, HEAD_SIZE).transpose(1, 2, 0, 3)
        scores = queries.reshape(-1, HEADS, HEAD_SIZE).swapaxes(0, 1) @ keys.swapaxes(1, 2) * self._score_scale
        shares = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed = shares @ values / shares.sum(axis=2, keepdims=True)
        return bf16(mixed.swapaxes(0, 1).reshape(-1, WIDTH))

    def _product(self, left: Floats, right: Floats, shape: int) -> Floats:
        choice = random.randrange(len(right)) if self._jitter else 7 * shape * self._follows_batch
        cut = 1 + choice % (len(right) - 1)
        return bf16(bf16(left[:, :cut] @ right[:cut]) + bf16(left[:, cut:] @ right[cut:]))
