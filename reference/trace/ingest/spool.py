"""Rows wait on disk between the pass that checks them all and the pass that writes them."""

import math
import pickle
from collections.abc import Iterator
from typing import IO, NamedTuple

from servecheck.reference.trace.store.records import Request


class Pending(NamedTuple):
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

    def request(self, session: int, identities: str) -> Request:
        return Request(self.source_index, self.arrival, self.input_length, self.output_length, session, identities)


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        self.earliest = math.inf

    def append(self, row: Pending) -> None:
        pickle.dump(tuple(row), self._file)
        self._count, self.earliest = self._count + 1, min(self.earliest, row.arrival)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Pending]:
        self._file.seek(0)
        return (Pending(*pickle.load(self._file)) for _ in range(self._count))
