"""Which prompts share which blocks, in memory that grows with the requests but not with their prompts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = -1
Blocks = NDArray[np.uint64]


class Fork(NamedTuple):
    """The place after `depth` blocks. The last of them came first with the request `owner`."""

    owner: int
    depth: int


class PrefixTree:
    """A radix tree with one edge for each request: the blocks that were new with it. Those stay with the caller."""

    def __init__(self, blocks_of: Callable[[int], Blocks]) -> None:
        self.forks: list[Fork] = []
        """Where each request leaves all earlier ones."""
        self._blocks_of = blocks_of
        self._ranks: list[int] = []
        self._edges: dict[tuple[int, int, int], int] = {}
        self._leaving: dict[int, dict[int, list[int]]] = {}

    def add_next(self) -> None:
        index, owner, depth = len(self.forks), ROOT, 0
        blocks = self._blocks_of(index)
        while depth < len(blocks):
            if (follower := self._edges.setdefault((owner, depth, int(blocks[depth])), index)) == index:
                break
            theirs = self._blocks_of(follower)[: len(blocks)]
            differences = np.flatnonzero(theirs != blocks[: len(theirs)])
            owner, depth = follower, int(differences[0]) if len(differences) else len(theirs)
        leaving = self._leaving.setdefault(owner, {}).setdefault(depth, [])
        leaving.append(index)
        self.forks.append(Fork(owner, depth))
        self._ranks.append(len(leaving))

    def deepest(self, index: int, last: int) -> Fork:
        """How far a request goes along with any other, up to and including the request `last`."""
        later = [depth for depth, leaving in self._leaving.get(index, {}).items() if leaving[0] <= last]
        return Fork(index, max(later)) if later else self.forks[index]

    def leaving(self, fork: Fork) -> list[int]:
        """In order, the requests that leave the owner's way at a fork."""
        return self._leaving[fork.owner][fork.depth]

    def turns(self, index: int) -> Iterator[tuple[int, int]]:
        """Each depth at which a request's way leaves an owner's, and its number among the ways that do, from 1."""
        while index != ROOT:
            yield self.forks[index].depth, self._ranks[index]
            index = self.forks[index].owner
