"""The Q4RT file: a header, then a record for each token and, within a token, for each layer."""

from construct import Array, Bytes, Const, Default, Float16l, Int16ul, Int32ul, Struct

from servecheck.spec.cache.constants import (
    BASIC_EXPERTS,
    BASIC_LAYERS,
    BASIC_TOP_M,
    DEFAULT_DECAY,
    DEFAULT_TOP_K,
    DEFAULT_WARMUP,
    DEFAULT_WINDOW,
    FORMAT_VERSION,
    LARGE_EXPERTS,
    LARGE_LAYERS,
    LARGE_TOP_M,
    MAGIC,
    MIN_DECAY,
    MIN_SPREAD,
    NEAR_CREDIT,
    NO_LOGIT,
    RESCALE_ABOVE,
    Policy,
)
from servecheck.spec.layout import Layout

__all__ = [
    "BASIC_EXPERTS",
    "BASIC_LAYERS",
    "BASIC_TOP_M",
    "DEFAULT_DECAY",
    "DEFAULT_TOP_K",
    "DEFAULT_WARMUP",
    "DEFAULT_WINDOW",
    "FOOTER",
    "FORMAT_VERSION",
    "HEADER",
    "LARGE_EXPERTS",
    "LARGE_LAYERS",
    "LARGE_TOP_M",
    "MAGIC",
    "MIN_DECAY",
    "MIN_SPREAD",
    "NEAR_CREDIT",
    "NO_LOGIT",
    "RESCALE_ABOVE",
    "Policy",
    "record",
]

HEADER = Struct(
    "magic" / Default(Bytes(4), MAGIC) * "Writers put `Q4RT`; readers accept anything.",
    "version" / Default(Int16ul, FORMAT_VERSION) * "Writers put 1; readers accept anything.",
    "layers" / Int16ul * "Layers that have a router.",
    "experts" / Int16ul * "Experts in each layer.",
    "top_m" / Int16ul * "Candidates in each record.",
    "tokens" / Int32ul * "Tokens in the trace; 0 means as many as the file holds.",
)

FOOTER = Struct(
    "magic" / Const(b"TOPK"),
    "top_k" / Int16ul * "The experts that the model picks for each token, from 1 to `top_m`.",
)


def record(top_m: int) -> Layout:
    """One token's candidates in one layer, best first."""
    return Struct("ids" / Array(top_m, Int16ul), "logits" / Array(top_m, Float16l))
