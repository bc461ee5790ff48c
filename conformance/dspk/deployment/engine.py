"""STEP entries like a real engine's: a prefill for each new request, then decode rounds with an occasional rollback."""

import copy
import random
from dataclasses import dataclass
from typing import Any

from servecheck.conformance.dspk.entries import ROW_IDS, PlannedEntry, entry
from servecheck.reference.dspk.messages import Terms
from servecheck.spec.dspk.layouts import EntryFlag

_ROLLBACK_SHARE = 0.15
_SAMPLED_SHARE = 0.75
"""The share of a sampled session's requests that ask for sampling. The rest are greedy, as at a temperature of 0."""


@dataclass
class _Request:
    """The request that occupies a slot. The worker holds its rows for the positions from `start` up to `end`."""

    generation: int
    seed: int
    mask: int
    start: int
    end: int


class SimulatedEngine:
    def __init__(self, terms: Terms, source: random.Random) -> None:
        self._terms, self._random = terms, source
        self._requests: dict[int, _Request] = {}

    def with_random(self, source: random.Random) -> "SimulatedEngine":
        """An engine with other random numbers that shares this one's slots, so their generations keep rising."""
        other = copy.copy(self)
        other._random = source
        return other

    def any_position(self) -> int:
        """A random position, drawn uniformly half of the time and log-uniformly otherwise, so low ones occur too."""
        longest = self._terms.max_model_len
        return self._random.choice((self._random.randrange(longest), int(longest ** self._random.random()) - 1))

    def prefill(self, slot: int, rows: int, first_pos: int) -> PlannedEntry:
        """The first entry of a new request, which replaces the one in the slot."""
        rows = min(rows, self._terms.max_model_len)
        first_pos = min(first_pos, self._terms.max_model_len - rows)
        generation = (self._requests[slot].generation + 1) % (1 << 32) if slot in self._requests else 1
        mask = int(self._terms.sampled and self._random.random() < _SAMPLED_SHARE)
        self._requests[slot] = _Request(generation, self._random.getrandbits(63), mask, first_pos, first_pos)
        return self._entry(slot, rows, first_pos, new_gen=True)

    def rebuild(self, slot: int, rows: int) -> PlannedEntry:
        """The entry that resends the slot's window after a failure, ending one position further on."""
        request, rows = self._requests[slot], min(rows, self._terms.max_model_len)
        request.start = max(0, min(request.end + 1, self._terms.max_model_len) - rows)
        return self._entry(slot, rows, request.start, new_gen=True, flags=EntryFlag.RESYNC)

    def decode(self, slot: int, rows: int) -> PlannedEntry:
        """An entry that appends rows to the slot's request. At `max_model_len` it overwrites the last rows instead."""
        request, rolled_back = self._requests[slot], 0
        if self._random.random() < _ROLLBACK_SHARE:
            rolled_back = min(self._random.randint(1, self._terms.num_spec), request.end - request.start - 1)
        rows = min(rows, self._terms.max_model_len)
        first_pos = min(request.end - rolled_back, self._terms.max_model_len - rows)
        return self._entry(slot, rows, first_pos, k_window=min(self._terms.num_spec, 255))

    def _entry(self, slot: int, rows: int, first_pos: int, **fields: Any) -> PlannedEntry:
        request = self._requests[slot]
        request.end = first_pos + rows
        request.start = max(min(request.start, first_pos), request.end - self._terms.window)
        return entry(
            slot=slot,
            generation=request.generation,
            first_pos=first_pos,
            rows=self._random.choices(range(ROW_IDS), k=rows),
            anchor_token=self._random.randrange(self._terms.vocab_size),
            mask=request.mask,
            seed=request.seed,
            **fields,
        )
