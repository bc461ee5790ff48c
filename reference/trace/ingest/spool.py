"""Rows wait on disk between the pass that checks them all and the pass that writes them."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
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

    def append(self, row: Pending) -> None:
        pickle.dump(tuple(row), self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Pending]:
        self._file.seek(0)
        return (Pending(*pickle.load(self._file)) for _ in range(self._count))


@contextlib.contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    """The file has no name, so nobody else can write to it, and a killed run leaves nothing of it."""
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file)
