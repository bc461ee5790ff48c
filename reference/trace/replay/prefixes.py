"""Finds the prefix that each prompt shares with the others, in memory that does not grow with the prompts' lengths."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = -1
Blocks = NDArray[np.uint64]


class Fork(NamedTuple):
    """The end of a shared prefix of `depth` blocks. `owner` is the first request that had this prefix, or ROOT."""

    owner: int
    depth: int


class PrefixTree:
    """A radix tree of prompts. Each request adds one edge, for the blocks that no earlier prompt had.

    Requests are numbered from 0. The tree stores no block ids: it asks `blocks_of(request)` for them.
    """

    def __init__(self, blocks_of: Callable[[int], Blocks]) -> None:
        self.forks: list[Fork] = []
        """For each request, the end of the longest prefix that it shares with an earlier request."""
        self._blocks_of = blocks_of
        self._ranks: list[int] = []
        self._edges: dict[tuple[int, int, int], int] = {}
        self._branching: dict[int, dict[int, list[int]]] = {}

    def add_next(self) -> None:
        index, owner, depth = len(self.forks), ROOT, 0
        blocks = self._blocks_of(index)
        while depth < len(blocks):
            if (next_owner := self._edges.setdefault((owner, depth, int(blocks[depth])), index)) == index:
                break
            theirs = self._blocks_of(next_owner)[: len(blocks)]
            differences = np.flatnonzero(theirs != blocks[: len(theirs)])
            owner, depth = next_owner, int(differences[0]) if len(differences) else len(theirs)
        branching = self._branching.setdefault(owner, {}).setdefault(depth, [])
        branching.append(index)
        self.forks.append(Fork(owner, depth))
        self._ranks.append(len(branching))

    def deepest(self, index: int, last: int) -> Fork:
        """The longest prefix that the request `index` shares with any other request numbered `last` or lower."""
        later = [depth for depth, branching in self._branching.get(index, {}).items() if branching[0] <= last]
        return Fork(index, max(later)) if later else self.forks[index]

    def branching_at(self, fork: Fork) -> list[int]:
        """The requests, in order, whose shared prefix ends at this fork."""
        return self._branching[fork.owner][fork.depth]

    def branches_taken(self, index: int) -> Iterator[tuple[int, int]]:
        """For each fork on the path to a request: its depth, and the number, from 1, of the branch that is taken."""
        while index != ROOT:
            yield self.forks[index].depth, self._ranks[index]
            index = self.forks[index].owner
