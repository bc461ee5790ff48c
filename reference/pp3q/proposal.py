"""Turns logits into the probabilities q, by the method that the PP3Q spec calls semantic 1."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from servecheck.reference.wire import CodecError
from servecheck.spec.pp3q.layouts import MASS, SUPPORT, TEMPERATURE


def dyadic24(logits: ArrayLike, ids: ArrayLike | None = None) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return the 32 likeliest token ids in ascending order, and their q as multiples of 2^-24 that sum to 1.

    `logits` covers the whole vocabulary, or else the distinct tokens `ids`. A logit of minus infinity rules its token
    out. Raises CodecError for fewer than 32 logits, or if the largest is not finite.
    """
    scores = np.asarray(logits, np.float32)
    tokens = np.arange(scores.size, dtype=np.int32) if ids is None else np.asarray(ids, np.int32)
    if scores.ndim != 1 or scores.size < SUPPORT or tokens.shape != scores.shape:
        expected = f"one row of at least {SUPPORT} values, one for each id"
        raise CodecError("pp3q.q.ascending", "logits", expected, f"shape {scores.shape} for {tokens.size} ids")
    if not math.isfinite(largest := scores.max()):
        raise CodecError("pp3q.q.dyadic", "logits", "no NaN and a finite maximum", largest)
    contenders = np.flatnonzero(scores >= np.partition(scores, -SUPPORT)[-SUPPORT])
    best_first = contenders[np.lexsort((tokens[contenders], -scores[contenders]))[:SUPPORT]]
    with np.errstate(over="ignore"):
        scaled = (scores[best_first] - largest) / np.float32(TEMPERATURE)
    # Rounding a float64 exp gives the same float32 everywhere; numpy's float32 exp differs between processors.
    weights = np.exp(scaled.astype(np.float64)).astype(np.float32).astype(np.float64)
    counts = np.floor(weights / math.fsum(weights) * MASS)
    counts[0] += MASS - counts.sum()
    by_id = np.argsort(tokens[best_first])
    return tokens[best_first][by_id], (counts[by_id] / MASS).astype(np.float32)
