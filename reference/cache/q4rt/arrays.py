"""Records as numpy arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from servecheck.reference.cache.q4rt.records import Record, Trace
from servecheck.reference.errors import InputError
from servecheck.spec.cache.constants import NO_LOGIT

CHUNK_IDS = 1 << 21


def in_chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Runs of whole tokens, small enough to copy."""
    step = max(1, CHUNK_IDS * len(array) // max(1, array.size))
    return (array[first : first + step] for first in range(0, len(array), step))


def ids_of(trace: Trace) -> NDArray[np.uint16]:
    """A view of shape [tokens, layers, top_m]."""
    return np.frombuffer(trace.records, "<u2").reshape(trace.tokens, trace.layers, 2, trace.top_m)[:, :, 0]


def packed(ids: ArrayLike, logits: ArrayLike | None, experts: int, first_token: int) -> NDArray[np.uint16]:
    """Valid records of shape [tokens, layers, 2, top_m], as they stand in a file."""
    ids = np.asarray(ids)
    if ids.ndim != 3 or ids.dtype.kind not in "iu":
        raise InputError(f"expected integer ids of shape [tokens, layers, picks], got {ids.dtype} {list(ids.shape)}")
    ordered = np.sort(ids)
    bad = ((ids < 0) | (ids >= experts)).any(-1) | (ordered[..., 1:] == ordered[..., :-1]).any(-1)
    if logits is None:
        halves = np.full(ids.shape, NO_LOGIT, "<u2").view("<f2")
    else:
        with np.errstate(over="ignore"):
            halves = np.asarray(logits).astype("<f2")
        if halves.shape != ids.shape:
            raise InputError(f"the logits have shape {list(halves.shape)}, but the ids {list(ids.shape)}")
        bad |= ~np.isfinite(halves).all(-1) | (halves[..., 1:] > halves[..., :-1]).any(-1)
    if bad.any():
        token, layer = np.argwhere(bad)[0]
        fault = Record(ids[token, layer].tolist(), halves[token, layer].tolist()).fault(experts, logits is not None)
        raise InputError(f"token {first_token + token}, layer {layer}: {fault}")
    return np.stack([ids.astype("<u2"), halves.view("<u2")], axis=2)
