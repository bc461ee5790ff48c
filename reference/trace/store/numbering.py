"""Serial numbers for blocks and sessions, which replace the ids that could give away a prompt or a user."""

import os
from typing import IO

import numpy as np

from servecheck.native.traces.blocks import join_range
from servecheck.spec.trace.layouts import EARLIEST_DATE, IDENTITY_BYTES

LABEL_BYTES = IDENTITY_BYTES
_NO_BLOCK = -1
_BUFFER_BYTES = 8 << 20


class SerialNumbers(dict[object, int]):
    """Numbers its keys 0, 1, 2 and so on as they are first looked up."""

    def __missing__(self, key: object) -> int:
        number = self[key] = len(self)
        return number


class BlockNumbers:
    """Numbers blocks in order of first appearance. Two blocks get one number if their prompts agree up to their ends.

    Once a prompt differs from all earlier ones, all its further blocks are new, so they get one run of consecutive
    numbers. Memory holds one entry for each such run. The blocks' labels are kept in order of their numbers: the
    latest in memory, and the others in `file`.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self._file, self._bytes_in_file, self._latest = file, 0, bytearray()
        self._runs: dict[tuple[int, bytes], range] = {}
        """Each run, by the number of the block before it and the label of its own first block."""

    def number(self, labels: bytes) -> list[range]:
        """Return the numbers of a prompt's blocks. `labels` has LABEL_BYTES for each block, equal for equal content."""
        runs, offset, previous = [], 0, _NO_BLOCK
        while run := self._runs.get((previous, labels[offset : offset + LABEL_BYTES])):
            ours = labels[offset : offset + len(run) * LABEL_BYTES]
            theirs = self._read(run.start * LABEL_BYTES, len(ours))
            runs.append(shared := run[: _common_prefix_length(ours, theirs) // LABEL_BYTES])
            offset, previous = offset + len(shared) * LABEL_BYTES, shared[-1]
        if new := labels[offset:]:
            runs.append(range(self.count, self.count + len(new) // LABEL_BYTES))
            self._runs[previous, new[:LABEL_BYTES]], self.count = runs[-1], runs[-1].stop
            self._append(new)
        return runs

    def _append(self, labels: bytes) -> None:
        if len(self._latest) > _BUFFER_BYTES:
            self._bytes_in_file += self._file.write(self._latest)
            self._file.flush()
            self._latest.clear()
        self._latest += labels

    def _read(self, offset: int, length: int) -> bytes:
        """Part of one run, which is either wholly in the file or wholly among the latest labels."""
        if offset < self._bytes_in_file:
            return os.pread(self._file.fileno(), length, offset)
        return bytes(self._latest[offset - self._bytes_in_file : offset - self._bytes_in_file + length])


def join_numbers(runs: list[range]) -> str:
    """The numbers in decimal, joined by `|`."""
    return "|".join([join_range(run.start, run.stop) for run in runs])


def _common_prefix_length(one: bytes, other: bytes) -> int:
    """The number of bytes before the first difference between two strings of the same length."""
    if one == other:
        return len(one)
    return int((np.frombuffer(one, np.uint8) != np.frombuffer(other, np.uint8)).argmax())


def time_origin(earliest: float) -> float:
    """What to subtract from a trace's times so that they show no date. Times that already count from 0 are kept."""
    return earliest if abs(earliest) >= EARLIEST_DATE else 0.0
