"""Q4RT router traces and expert-cache replay.

`replay` and `miss_curve` run on the native core. `servecheck.reference.cache.model.replay` gives the same results
from plain Python that follows the spec line by line.
"""

from servecheck.reference.cache.keep import KeepMap, read_keep_map
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.trace import Record, Trace, parse_trace, read_trace, write_trace
from servecheck.reference.cache.result import LayerCounts, Result
from servecheck.reference.cache.simulator import miss_curve, replay
from servecheck.spec.cache.constants import Policy

__all__ = [
    "KeepMap",
    "LayerCounts",
    "Options",
    "Policy",
    "Record",
    "Result",
    "Trace",
    "miss_curve",
    "parse_trace",
    "read_keep_map",
    "read_trace",
    "replay",
    "write_trace",
]
