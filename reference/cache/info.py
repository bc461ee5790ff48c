"""What a trace holds: its shape, whether it is valid, and how unevenly its experts are picked."""

from typing import Any

import numpy as np

from servecheck.reference.cache.arrays import ids_of, in_chunks
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.simulator import replay
from servecheck.reference.cache.trace import Trace
from servecheck.reference.errors import InputError
from servecheck.spec.cache.constants import DEFAULT_TOP_K

INFO_FORMAT = 1


def describe(trace: Trace, top_k: int | None = None) -> dict[str, Any]:
    """`skew` has an entry a layer, unless the ids are invalid. `top_k` is the picks a token that it counts."""
    top_k = min(DEFAULT_TOP_K, trace.top_m) if top_k is None else top_k
    Options(max(top_k, 1), top_k=top_k, warmup=0).check(trace, None)
    id_fault = _first_fault(trace, bonus=0)
    fault = id_fault or (None if trace.ids_only else _first_fault(trace, bonus=1))
    return {
        "format": INFO_FORMAT,
        **{name: getattr(trace, name) for name in ("tokens", "layers", "experts", "top_m", "ids_only")},
        "valid": fault is None,
        "fault": fault,
        "warnings": list(trace.warnings),
        "top_k": top_k,
        "skew": [] if id_fault else [_skew(trace, layer, top_k) for layer in range(trace.layers)],
    }


def _first_fault(trace: Trace, bonus: float) -> str | None:
    """A cache that holds every expert simulates nothing, but checks every record."""
    try:
        replay(trace, Options(trace.experts, bonus=bonus, top_k=1, warmup=0))
    except InputError as error:
        return str(error)
    return None


def _skew(trace: Trace, layer: int, top_k: int) -> dict[str, float]:
    uses = np.zeros(trace.experts, np.int64)
    for chunk in in_chunks(ids_of(trace)[:, layer, :top_k]):
        uses += np.bincount(chunk.ravel(), minlength=trace.experts)
    shares = np.sort(uses)[::-1] / uses.sum()
    lorenz = np.concatenate([[0], shares.cumsum()])
    return {
        "unused_experts": int((uses == 0).sum()),
        "busiest_tenth_share": float(np.interp(trace.experts / 10, np.arange(trace.experts + 1), lorenz)),
        "gini": max(0.0, float((2 * lorenz.sum() - 1) / trace.experts - 1)),
    }
