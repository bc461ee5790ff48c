"""A trace's records as numpy arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from servecheck.reference.cache.q4rt.records import Record, Trace
from servecheck.reference.errors import InputError
from servecheck.spec.cache import layouts
from servecheck.spec.layout import fields

CHUNK_IDS = 1 << 21


def record_dtype(top_m: int) -> np.dtype[np.void]:
    """The layout of a record as a numpy type, with the fields `ids` and `logits`."""
    return np.dtype([(field.name, f"<{field.code}", (field.length,)) for field in fields(layouts.record(top_m))])


def in_chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Split an array of tokens into slices of about CHUNK_IDS values, so that copying a slice takes little memory."""
    step = max(1, CHUNK_IDS * len(array) // max(1, array.size))
    return (array[first : first + step] for first in range(0, len(array), step))


def ids_of(trace: Trace) -> NDArray[np.uint16]:
    """The trace's expert ids, as a view of shape [tokens, layers, top_m]."""
    return np.frombuffer(trace.records, record_dtype(trace.top_m))["ids"].reshape(trace.tokens, trace.layers, -1)


def checked_records(ids: ArrayLike, logits: ArrayLike | None, experts: int, first_token: int) -> NDArray[np.void]:
    """Check ids and logits, and convert them to records of shape [tokens, layers]. `first_token` is for messages."""
    ids = np.asarray(ids)
    if ids.ndim != 3 or ids.dtype.kind not in "iu":
        raise InputError(f"expected integer ids of shape [tokens, layers, picks], got {ids.dtype} {list(ids.shape)}")
    if logits is not None and np.shape(logits) != ids.shape:
        raise InputError(f"the logits have shape {list(np.shape(logits))}, but the ids have {list(ids.shape)}")
    records, ordered = np.empty(ids.shape[:2], record_dtype(ids.shape[2])), np.sort(ids)
    with np.errstate(over="ignore"):  # A logit that is too large for fp16 becomes infinite, and is refused below.
        records["ids"] = ids
        records["logits"] = np.uint16(layouts.NO_LOGIT).view(np.float16) if logits is None else logits
    stored = records["logits"]
    bad = ((ids < 0) | (ids >= experts)).any(-1) | (ordered[..., 1:] == ordered[..., :-1]).any(-1)
    if logits is not None:
        bad |= ~np.isfinite(stored).all(-1) | (stored[..., 1:] > stored[..., :-1]).any(-1)
    if bad.any():
        token, layer = np.argwhere(bad)[0]
        fault = Record(ids[token, layer].tolist(), stored[token, layer].tolist()).fault(experts, logits is not None)
        raise InputError(f"token {first_token + token}, layer {layer}: {fault}")
    return records
