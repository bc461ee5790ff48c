"""The hits of an LRU prefix cache of every size, from one pass.

A larger LRU cache holds all that a smaller one does. So a block hits in exactly the caches that have room for it and
for all that is evicted after it. That is the blocks of later requests, and those before it in its own prompt, since
a request's last blocks are evicted first.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import isqrt
from typing import Any

from servecheck.reference.trace.analysis.timeline import Taken

SHARES = (50, 90, 99, 100)


@dataclass(frozen=True)
class Curve:
    """The corners of the curve, in tokens. It is straight between them, and level after the last."""

    block_size: int
    capacity_tokens: list[int]
    hit_tokens: list[int]

    def hits(self, capacity: int) -> int:
        """The hit tokens of a cache with room for this many tokens, in whole blocks."""
        corner = bisect_right(self.capacity_tokens, capacity) - 1
        beyond = capacity - capacity % self.block_size - self.capacity_tokens[corner]
        return self.hit_tokens[corner] + beyond * self._slope(corner)

    def needed(self, hit_tokens: int) -> int:
        """The smallest capacity with this many hits, which must be within reach."""
        blocks = range(0, self.capacity_tokens[-1] + 1, self.block_size)
        return blocks[bisect_left(blocks, hit_tokens, key=self.hits)]

    def _slope(self, corner: int) -> int:
        if corner + 1 == len(self.hit_tokens):
            return 0
        rise = self.hit_tokens[corner + 1] - self.hit_tokens[corner]
        return rise // (self.capacity_tokens[corner + 1] - self.capacity_tokens[corner])

    def summary(self, capacities: Iterable[int], prompt_tokens: int) -> dict[str, Any]:
        """Without capacities, its rows are at round sizes up to the one that loses no hit."""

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


class EvictionOrder:
    """Counts the blocks that each request holds. Sums over groups of requests keep a look-up short."""

    def __init__(self, requests: int) -> None:
        self._width = isqrt(requests) + 1
        self._held: list[int] = []
        self._groups: list[int] = []
        self._bends: defaultdict[int, int] = defaultdict(int)

    def use(self, blocks: int, taken: Taken, most_hits: int) -> None:
        """The next request in time. All its blocks are cached, but only the first `most_hits` can count as hits."""
        held, groups, width, depth = self._held, self._groups, self._width, 0
        for holder, count in taken:
            group = holder // width
            # What this request took from later holders is no longer theirs, but it was ahead too.
            ahead = depth + sum(held[holder + 1 : (group + 1) * width]) + sum(groups[group + 1 :])
            self._bends[ahead] += 1
            self._bends[ahead + min(count, most_hits - depth)] -= 1
            held[holder] -= count
            groups[group] -= count
            depth += count
        if len(held) % width == 0:
            groups.append(0)
        held.append(blocks)
        groups[-1] += blocks

    def curve(self, block_size: int) -> Curve:
        capacities, hits, slope = [0], [0], 0
        for blocks, bend in sorted(self._bends.items()):
            if blocks and bend:
                hits.append(hits[-1] + slope * (blocks * block_size - capacities[-1]))
                capacities.append(blocks * block_size)
            slope += bend
        return Curve(block_size, capacities, hits)
