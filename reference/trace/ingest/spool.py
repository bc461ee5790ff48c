"""Keeps rows on disk between the pass that checks them all and the pass that writes them."""

import math
import pickle
from collections.abc import Iterator
from typing import IO, NamedTuple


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


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        self.earliest = math.inf

    def append(self, row: SpooledRow) -> None:
        pickle.dump(tuple(row), self._file)
        self._count, self.earliest = self._count + 1, min(self.earliest, row.arrival)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[SpooledRow]:
        self._file.seek(0)
        return (SpooledRow(*pickle.load(self._file)) for _ in range(self._count))
