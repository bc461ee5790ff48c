"""The keyed draw: the random choice of a draft token, which anyone who sees the traffic can recompute."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

from servecheck.reference.wire import Packer
from servecheck.reference.wire.records import KeyInput
from servecheck.spec.pp3q.layouts import COUNTER_TAG, DRAW_KEY, KEY_BYTES, KEY_PERSON, MASS

_KEY = Packer(DRAW_KEY, KeyInput)
_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def draw_key(session: int, slot: int, generation: int, seed: int) -> int:
    """The 64-bit key of an entry's draws. Raises CodecError if an argument does not fit its field on the wire."""
    data = _KEY.pack(KeyInput(session, slot, generation, seed))
    return int.from_bytes(hashlib.blake2b(data, digest_size=KEY_BYTES, person=KEY_PERSON).digest(), "little")


def philox4x32(key: int, counter: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """Philox4x32-10 (Salmon et al., SC 2011). The key's low half is its word 0."""
    key_low, key_high = key & _WORD, key >> 32
    for _ in range(10):
        first_high, first_low = divmod(_MULTIPLIERS[0] * counter[0], 1 << 32)
        second_high, second_low = divmod(_MULTIPLIERS[1] * counter[2], 1 << 32)
        counter = second_high ^ counter[1] ^ key_low, second_low, first_high ^ counter[3] ^ key_high, first_low
        key_low, key_high = (key_low + _KEY_STEPS[0]) & _WORD, (key_high + _KEY_STEPS[1]) & _WORD
    return counter


def draw_ticket(key: int, step_id: int, position: int) -> int:
    """The random number below 2^24 for one draft token. `position` is `anchor_pos + j` for the draft's token j."""
    counter = step_id & _WORD, step_id >> 32, position & _WORD, (position >> 32 & _WORD) ^ COUNTER_TAG
    return philox4x32(key, counter)[0] % MASS


def pick(q: ArrayLike, ticket: int) -> int:
    """The index that a ticket selects: the first at which the cumulative sum of q, times 2^24, exceeds the ticket."""
    return int(np.searchsorted(np.cumsum(q, dtype=np.float64) * MASS, ticket, side="right"))
