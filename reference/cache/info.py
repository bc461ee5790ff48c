"""What a trace holds: its shape, whether it is valid, and how unevenly its experts are picked."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.arrays import ids_of, in_chunks
from servecheck.reference.cache.q4rt.trace import Trace
from servecheck.reference.cache.simulator import replay
from servecheck.reference.errors import InputError

INFO_FORMAT = 1


def describe(trace: Trace, top_k: int | None = None) -> dict[str, Any]:
    """`skew` has an entry a layer, unless the ids are invalid or neither the file nor `top_k` gives the picks."""
    top_k = trace.top_k if top_k is None else top_k
    if top_k is not None:
        Options(max(top_k, 1), top_k=top_k).for_trace(trace)
    id_fault = _first_fault(trace, bonus=0)
    fault = id_fault or (None if trace.ids_only else _first_fault(trace, bonus=1))
    layers = () if id_fault or top_k is None else ids_of(trace).swapaxes(0, 1)
    return {
        "format": INFO_FORMAT,
        **{name: getattr(trace, name) for name in ("tokens", "layers", "experts", "top_m", "ids_only")},
        "valid": fault is None,
        "fault": fault,
        "warnings": list(trace.warnings),
        "top_k": top_k,
        "skew": [_skew(layer[:, :top_k], trace.experts) for layer in layers],
    }


def _first_fault(trace: Trace, bonus: float) -> str | None:
    """A cache that holds every expert simulates nothing, but checks every record."""
    try:
        replay(trace, Options(trace.experts, bonus=bonus, top_k=1, warmup=0))
    except InputError as error:
        return str(error)
    return None


def _skew(picks: NDArray[np.uint16], experts: int) -> dict[str, float]:
    """Of one layer. The work grows with its picks, however many experts there are."""
    if picks.size < experts:
        uses = np.array(list(Counter(picks.ravel().tolist()).values()))
    else:
        uses = np.zeros(experts, np.int64)
        for chunk in in_chunks(picks):
            uses += np.bincount(chunk.ravel(), minlength=experts)
    lorenz = np.concatenate([[0], (np.sort(uses)[::-1] / picks.size).cumsum()])
    area = lorenz.sum() + (experts - len(uses))  # the curve stays at 1 over the experts that `uses` leaves out
    return {
        "unused_experts": experts - int(np.count_nonzero(uses)),
        "busiest_tenth_share": float(np.interp(experts / 10, np.arange(len(lorenz)), lorenz)),
        "gini": max(0.0, float((2 * area - 1) / experts - 1)),
    }
