"""The facts that `cache info` shows: a trace's shape, whether it is valid, and how unevenly experts are picked."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.arrays import ids_of, in_chunks
from servecheck.reference.cache.q4rt.records import Trace
from servecheck.reference.cache.simulator import replay
from servecheck.reference.errors import InputError

INFO_FORMAT = 1


def describe(trace: Trace, top_k: int | None = None) -> dict[str, Any]:
    """The JSON document. `skew` has one entry per layer, and is empty if the ids are invalid or top-k is unknown."""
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
    """Why the trace's first invalid record is invalid, or None. A `bonus` above 0 has the logits checked too.

    The C core checks the records while it replays them, and has nothing else to do if the cache holds every expert.
    """
    try:
        replay(trace, Options(trace.experts, bonus=bonus, top_k=1, warmup=0))
    except InputError as error:
        return str(error)
    return None


def _skew(picks: NDArray[np.uint16], experts: int) -> dict[str, float]:
    """How unevenly one layer's picks are spread over its experts."""
    if picks.size < experts:  # Count only the experts that occur, so that a short trace is quick however many exist.
        uses = np.array(list(Counter(picks.ravel().tolist()).values()))
    else:
        uses = np.zeros(experts, np.int64)
        for chunk in in_chunks(picks):
            uses += np.bincount(chunk.ravel(), minlength=experts)
    # lorenz[n] is the share of all picks that go to the n busiest experts.
    lorenz = np.concatenate([[0], (np.sort(uses)[::-1] / picks.size).cumsum()])
    area = lorenz.sum() + (experts - len(uses))  # the curve stays at 1 over the experts that `uses` leaves out
    return {
        "unused_experts": experts - int(np.count_nonzero(uses)),
        "busiest_tenth_share": float(np.interp(experts / 10, np.arange(len(lorenz)), lorenz)),
        "gini": max(0.0, float((2 * area - 1) / experts - 1)),
    }
