"""Entries as an engine makes them: a prefill for each new request, then decode rounds with a rollback now and then."""

import random
from dataclasses import dataclass

from servecheck.conformance.dspk.entries import ROW_IDS, Planned, entry
from servecheck.reference.dspk.messages import Terms

_ROLLBACK_SHARE = 0.15
_DRAWN_SHARE = 0.75
"""Of the requests in a sampled session. The others are greedy, as those with a temperature of 0 are."""


@dataclass
class _Request:
    generation: int
    seed: int
    mask: int
    start: int
    end: int


class Engine:
    def __init__(self, terms: Terms, source: random.Random) -> None:
        self._terms, self._random = terms, source
        self._requests: dict[int, _Request] = {}

    def any_position(self) -> int:
        """Half of them even over the model's length, and half over its orders of magnitude."""
        longest = self._terms.max_model_len
        return self._random.choice((self._random.randrange(longest), int(longest ** self._random.random()) - 1))

    def prefill(self, slot: int, rows: int, first_pos: int) -> Planned:
        """A new request takes the slot."""
        rows = min(rows, self._terms.max_model_len)
        first_pos = min(first_pos, self._terms.max_model_len - rows)
        generation = (self._requests[slot].generation + 1) % (1 << 32) if slot in self._requests else 1
        mask = int(self._terms.sampled and self._random.random() < _DRAWN_SHARE)
        self._requests[slot] = _Request(generation, self._random.getrandbits(63), mask, first_pos, first_pos)
        return self._entry(slot, rows, first_pos, new_gen=True)

    def decode(self, slot: int, rows: int) -> Planned:
        """The rows of the positions that a round has accepted. At the model's length, a request rolls back."""
        request, back = self._requests[slot], 0
        if self._random.random() < _ROLLBACK_SHARE:
            back = min(self._random.randint(1, self._terms.num_spec), request.end - request.start - 1)
        rows = min(rows, self._terms.max_model_len)
        first_pos = min(request.end - back, self._terms.max_model_len - rows)
        return self._entry(slot, rows, first_pos, k_window=min(self._terms.num_spec, 255))

    def _entry(self, slot: int, rows: int, first_pos: int, *, new_gen: bool = False, k_window: int = 0) -> Planned:
        request = self._requests[slot]
        request.end = first_pos + rows
        request.start = max(min(request.start, first_pos), request.end - self._terms.window)
        return entry(
            slot=slot,
            generation=request.generation,
            first_pos=first_pos,
            rows=self._random.choices(range(ROW_IDS), k=rows),
            anchor_token=self._random.randrange(self._terms.vocab_size),
            new_gen=new_gen,
            k_window=k_window,
            mask=request.mask,
            seed=request.seed,
        )
