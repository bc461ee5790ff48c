"""The contract's numbers. `layouts` offers them too, but importing `construct` takes as long as a replay."""

from enum import IntEnum

MAGIC = b"Q4RT"
FORMAT_VERSION = 1
NO_LOGIT = 0x7E00
"""The NaN that stands for every logit of an ids-only trace."""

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
    LRU = 0
    LFU = 1
    EMA = 2
    NEAR_PICK = 3
    INV_ROUTER = 4
    BELADY = 5

    @property
    def label(self) -> str:
        """The name on a command line and in results."""
        return self.name.lower().replace("_", "-")
