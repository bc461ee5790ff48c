"""Keeps rows on disk between the pass that checks them all and the pass that writes them."""

import pickle
from array import array
from collections.abc import Iterator
from typing import IO, NamedTuple


class KnownPrefix(NamedTuple):
    """How much of an imported prompt its `hash_ids` describe."""

    tokens: int
    block_size: int
    owner: int
    """A number for the prompt's session or request. Tokens beyond the ids are shared only if this number is equal."""


class SpooledRow(NamedTuple):
    """An eligible row whose session is not yet known."""

    line: int
    source_index: int
    chat_id: int
    arrival: float
    input_length: int
    output_length: int
    hash_ids: list[int]
    sampling_u: float = 0.0
    prompt: str = ""
    known: KnownPrefix = KnownPrefix(0, 1, 0)


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets, self._arrivals = file, array("q"), array("d")
        self.earliest = float("inf")

    def append(self, row: SpooledRow) -> None:
        self._offsets.append(self._file.tell())
        self._arrivals.append(row.arrival)
        self.earliest = min(self.earliest, row.arrival)
        pickle.dump(row, self._file)

    def set_arrivals(self, arrivals: list[float], sort: bool) -> None:
        """Replace the rows' times, once all rows are in. With `sort`, the rows are then read in order of time."""
        order = sorted(range(len(self)), key=arrivals.__getitem__) if sort else range(len(self))
        self._offsets = array("q", [self._offsets[position] for position in order])
        self._arrivals = array("d", [arrivals[position] for position in order])
        self.earliest = min(arrivals, default=0.0)

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[SpooledRow]:
        for offset, arrival in zip(self._offsets, self._arrivals, strict=True):
            self._file.seek(offset)
            yield pickle.load(self._file)._replace(arrival=arrival)
