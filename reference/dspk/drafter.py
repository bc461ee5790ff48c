"""The interface between the reference worker and a drafter, and the default drafter, which hashes the window."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk.profile import Profile
from servecheck.spec.pp3q.layouts import SUPPORT


class Context(NamedTuple):
    """The only inputs that a draft may depend on."""

    rows: Sequence[Any]
    """The result of `absorb` for each row in the window, oldest first. The last is at `anchor_pos - 1`."""
    anchor_token: int
    anchor_pos: int


class Prediction(NamedTuple):
    """A drafter's scores for one draft position, and its confidence, from 0 to 1, that the token will be accepted."""

    logits: NDArray[np.float32]
    """The scores of at least 32 candidate tokens."""
    confidence: float
    ids: NDArray[np.int32] | None = None
    """The distinct token of each logit, ascending. None if the logits cover the whole vocabulary."""


class Batch(NamedTuple):
    """The size of a STEP. A drafter's rounding may depend on it, but nothing else may."""

    rows: int
    drafts: int
    """The number of entries with NEED_DRAFT."""


class Drafter(Protocol):
    """What `servecheck worker --drafter` needs. If a method raises, the entry gets INTERNAL and its slot is emptied.

    A drafter may also have `begin_step(batch)`, which is called with each STEP's `Batch` before any of its rows.
    """

    def absorb(self, row: memoryview, position: int) -> Any:
        """Return what the slot should store for this row. Storing the view itself keeps the whole request in memory."""

    def predict(self, context: Context, drafted: Sequence[int]) -> Prediction:
        """Return the scores for the next draft token, given the tokens `drafted` so far."""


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
