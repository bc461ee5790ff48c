"""The drafter that a worker is built around, and the default one: a hash of the window."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk.profile import Profile
from servecheck.spec.pp3q.layouts import SUPPORT


class Context(NamedTuple):
    """All that a draft may depend on."""

    rows: Sequence[Any]
    """What `absorb` made of each row in the window, oldest first. The last is at `anchor_pos - 1`."""
    anchor_token: int
    anchor_pos: int


class Prediction(NamedTuple):
    logits: NDArray[np.float32]
    """At least 32 of them."""
    confidence: float
    ids: NDArray[np.int32] | None = None
    """The distinct token of each logit, ascending. None if the logits cover the whole vocabulary."""


class Batch(NamedTuple):
    """The shape of a STEP. It may change how a drafter rounds, and nothing else."""

    rows: int
    drafts: int
    """The entries with NEED_DRAFT."""


class Drafter(Protocol):
    """One that also has `begin_step(batch)` is told each STEP's `Batch` before any of its rows."""

    def absorb(self, row: memoryview, position: int) -> Any:
        """What to keep of one row. The view is part of the request, and keeping it keeps the whole request."""

    def predict(self, context: Context, drafted: Sequence[int]) -> Prediction:
        """The next draft position, after the tokens `drafted`."""


class HashDrafter:
    """Drafts that change with any bit of the window, the anchor or the tokens so far.

    A row is kept as its SHA-256. For each position, SHAKE-128 is run over the kept rows, the anchor token (i32), the
    anchor position (i64) and the tokens so far (i32 each), and gives 65 little-endian u32 words w. With
    s = vocab_size // 32, candidate i is the token i * s + w[i] % s, with the logit (w[32 + i] % 2048) / 256. The
    confidence is (w[64] % 65536) / 65536.
    """

    def __init__(self, profile: Profile) -> None:
        self._stride = profile.vocab_size // SUPPORT
        self._bases = np.arange(SUPPORT) * self._stride

    def absorb(self, row: memoryview, position: int) -> bytes:
        return hashlib.sha256(row).digest()

    def predict(self, context: Context, drafted: Sequence[int]) -> Prediction:
        tail = struct.pack(f"<iq{len(drafted)}i", context.anchor_token, context.anchor_pos, *drafted)
        words = np.frombuffer(hashlib.shake_128(b"".join(context.rows) + tail).digest(4 * (2 * SUPPORT + 1)), "<u4")
        ids = (self._bases + words[:SUPPORT] % self._stride).astype(np.int32)
        logits = (words[SUPPORT:-1] % 2048 / 256).astype(np.float32)
        return Prediction(logits, int(words[-1]) % 65536 / 65536, ids)
