"""Computes the hits of an LRU prefix cache of every size in one pass, from stack distances.

A block's stack distance is the number of blocks that would be evicted after it: the blocks that later requests have
used, and those before it in its own prompt, since a request's last blocks are evicted first. The block is a hit in
exactly the caches that hold more blocks than that. We say that a request *holds* a block if it was the last to use it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import isqrt
from typing import Any

SHARES = (50, 90, 99, 100)
"""The percentages of all possible hits for which the summary gives the capacity needed."""


@dataclass(frozen=True)
class Curve:
    """Hit tokens as a function of a cache's capacity: straight between the listed points, and flat after the last."""

    block_size: int
    capacity_tokens: list[int]
    hit_tokens: list[int]

    def hits(self, capacity: int) -> int:
        """Return the prompt tokens that hit in a cache of `capacity` tokens, rounded down to whole blocks."""
        corner = bisect_right(self.capacity_tokens, capacity) - 1
        beyond = capacity - capacity % self.block_size - self.capacity_tokens[corner]
        return self.hit_tokens[corner] + beyond * self._slope(corner)

    def needed(self, hit_tokens: int) -> int:
        """The smallest capacity with this many hit tokens, which must not exceed those of an unlimited cache."""
        blocks = range(0, self.capacity_tokens[-1] + 1, self.block_size)
        return blocks[bisect_left(blocks, hit_tokens, key=self.hits)]

    def _slope(self, corner: int) -> int:
        if corner + 1 == len(self.hit_tokens):
            return 0
        rise = self.hit_tokens[corner + 1] - self.hit_tokens[corner]
        return rise // (self.capacity_tokens[corner + 1] - self.capacity_tokens[corner])

    def summary(self, capacities: Iterable[int], prompt_tokens: int) -> dict[str, Any]:
        """The report's `finite_cache`. Without capacities, it has rows at round sizes, up to one that loses no hit."""

        def row(capacity: int) -> dict[str, Any]:
            hits = self.hits(capacity)
            rate = hits / prompt_tokens if prompt_tokens else None
            return {"capacity_tokens": capacity, "hit_tokens": hits, "hit_rate": rate}

        return {
            "policy": "lru",
            "rows": list(map(row, sorted(set(capacities)) or self._round_sizes())),
            "needed_tokens": {f"{share}%": self.needed(-(-self.hit_tokens[-1] * share // 100)) for share in SHARES},
            "curve": {"capacity_tokens": self.capacity_tokens, "hit_tokens": self.hit_tokens},
        }

    def _round_sizes(self) -> list[int]:
        sizes = [digit * 10**power for power in range(20) for digit in (1, 2, 5)]
        last = bisect_left(sizes, max(self.capacity_tokens[-1], self.block_size))
        return [size for size in sizes[: last + 1][-10:] if size >= self.block_size]


class StackDistances:
    """Takes requests in order of time, and collects the stack distances of the blocks that they reuse."""

    def __init__(self, requests: int) -> None:
        self._group_size = isqrt(requests) + 1
        self._held: list[int] = []
        """The number of blocks that each request holds."""
        self._held_by_group: list[int] = []
        """The same, summed over groups of consecutive requests, so that a sum over many requests is quick."""
        self._holders: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        """For each run of `BlockNumbers`, by its start: a stack of (end, holder), with its first blocks on top."""
        self._slope_changes: defaultdict[int, int] = defaultdict(int)
        """By capacity in blocks: the change there in the number of hits that one more block of capacity gives."""

    def use(self, runs: list[range], most_hits: int) -> None:
        """Add the next request. All its blocks enter the cache, but only the first `most_hits` can count as hits."""
        request, depth = len(self._held), 0
        for run in runs:
            start, holders = run.start, self._holders[run.start]
            while holders and start < run.stop:
                end, holder = holders.pop() if holders[-1][0] <= run.stop else holders[-1]
                count = min(end, run.stop) - start
                self._take(holder, count, depth, hits=min(count, most_hits - depth))
                start, depth = start + count, depth + count
            holders.append((run.stop, request))
        if request % self._group_size == 0:
            self._held_by_group.append(0)
        self._held.append(sum(map(len, runs)))
        self._held_by_group[-1] += self._held[-1]

    def _take(self, holder: int, count: int, depth: int, hits: int) -> None:
        """Reuse the first `count` blocks that `holder` holds. `depth` blocks of the new request come before them."""
        group = holder // self._group_size
        later = sum(self._held[holder + 1 : (group + 1) * self._group_size]) + sum(self._held_by_group[group + 1 :])
        self._slope_changes[depth + later] += 1
        self._slope_changes[depth + later + hits] -= 1
        self._held[holder] -= count
        self._held_by_group[group] -= count

    def curve(self, block_size: int) -> Curve:
        capacities, hits, slope = [0], [0], 0
        for blocks, change in sorted(self._slope_changes.items()):
            if blocks and change:
                hits.append(hits[-1] + slope * (blocks * block_size - capacities[-1]))
                capacities.append(blocks * block_size)
            slope += change
        return Curve(block_size, capacities, hits)
