"""The layout of a Q4RT file, and the constants of the cache contract."""

import os
from enum import IntEnum
from typing import Any

from construct import (
    Array,
    Bytes,
    Computed,
    Const,
    Default,
    Float16l,
    FocusedSeq,
    If,
    Int16ul,
    Int32ul,
    Optional,
    Peek,
    Seek,
    Struct,
    Tell,
    this,
)

from servecheck.spec.layout import Layout

MAGIC = b"Q4RT"
FORMAT_VERSION = 1
NO_LOGIT = 0x7E00
"""The NaN that an ids-only trace stores in place of every logit."""

DEFAULT_TOP_K = 10
DEFAULT_WARMUP = 64
DEFAULT_DECAY = 0.99
DEFAULT_WINDOW = 48
MIN_DECAY = 1e-100

MIN_SPREAD = 1e-4
NEAR_CREDIT = 0.35
RESCALE_ABOVE = 1e100

BASIC_LAYERS = 48
BASIC_EXPERTS = 512
BASIC_TOP_M = 64
LARGE_LAYERS = 128
LARGE_EXPERTS = 2048
LARGE_TOP_M = 256


class Policy(IntEnum):
    """An eviction policy. The value is the number that selects it on a simulator's command line."""

    LRU = 0
    LFU = 1
    EMA = 2
    NEAR_PICK = 3
    INV_ROUTER = 4
    BELADY = 5

    @property
    def label(self) -> str:
        """The name used on the command line and in results, such as `near-pick`."""
        return self.name.lower().replace("_", "-")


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


def record(top_m: Any) -> Layout:
    """One token's candidates in one layer, best first. `top_m` is a number or a `construct` expression."""
    return Struct("ids" / Array(top_m, Int16ul), "logits" / Array(top_m, Float16l))


def _token_count(context: Any) -> int:
    """The header's count, limited to the whole tokens that the file holds. A count of 0 means all of those."""
    if context._building:
        return len(context.records)
    held = (context._file_size - HEADER.sizeof()) // context._token_size if context._token_size else 0
    return int(min(context.header.tokens or held, held))


def _file(records: Layout) -> Layout:
    return Struct(
        "header" / HEADER,
        "_file_size" / Peek(FocusedSeq("end", Seek(0, os.SEEK_END), "end" / Tell)),
        "_token_size" / Computed(lambda context: context.header.layers * record(context.header.top_m).sizeof()),
        "tokens" / Computed(_token_count),
        "records" / records,
        "footer" / If(this.header.tokens == this.tokens, Optional(FOOTER)),
    )


TRACE = _file(Array(this.tokens, Array(this.header.layers, record(this._.header.top_m))))
"""A whole file. `records[token][layer]` has `ids` and `logits`, and `footer` is None if the file has none."""
TRACE_WITHOUT_RECORDS = _file(Seek(this.tokens * this._token_size, os.SEEK_CUR))
"""The same layout, but it skips the records, so it takes no longer on a large file."""
