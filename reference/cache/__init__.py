"""Q4RT router traces, and their replay through expert caches.

`replay` and `miss_curve` run on the C core. `servecheck.reference.cache.model.replay` gives the same results in plain
Python that follows the spec line by line.
"""

from servecheck.reference.cache.keep import KeepMap, read_keep_map
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.records import Record, Trace
from servecheck.reference.cache.q4rt.trace import parse_trace, read_trace, write_trace
from servecheck.reference.cache.simulator import miss_curve, replay
from servecheck.spec.cache.layouts import Policy

__all__ = [
    "KeepMap",
    "Options",
    "Policy",
    "Record",
    "Trace",
    "miss_curve",
    "parse_trace",
    "read_keep_map",
    "read_trace",
    "replay",
    "write_trace",
]
