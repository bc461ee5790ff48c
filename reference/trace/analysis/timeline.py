"""A bundle's requests in order of time, each with the earlier requests that last used its blocks.

A request *holds* its blocks until a later one uses them. Since that takes them from the front, what a request still
holds is one run at the end of its prompt. So memory has one entry for each request, and the ids can wait on disk.
A prompt passes through few holders: on average, their number grows at most with the logarithm of the requests.
"""

import os
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from servecheck.reference.files import scratch_file
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.store.bundle import Bundle, PublicRow
from servecheck.spec.trace.layouts import IDENTITY_BYTES

Taken = list[tuple[int, int]]
"""What a prompt shares with earlier ones, from its start: a holder's place in time, and how many blocks it gives."""


class Timed(NamedTuple):
    line: int
    arrival: float
    input_length: int
    output_length: int
    session_id: int
    blocks: int
    offset: int


def full_blocks(row: PublicRow, block_size: int) -> list[int]:
    return row.identities[: row.input_length // block_size]


def timeline(
    bundle: Bundle, entry: dict[str, Any], blocks_of: Callable[[PublicRow], list[int]], progress: Progress = no_progress
) -> Iterator[tuple[Timed, Taken]]:
    """`blocks_of` picks the identities that can be shared. Requests at one time keep the order of the file."""
    requests, offset = [], 0
    with scratch_file() as file:
        with progress("Reading", entry["selected_requests"]) as advance:
            for row in bundle.rows(entry):
                blocks, lengths = blocks_of(row), (row.input_length, row.output_length)
                requests.append(Timed(row.line, row.arrival, *lengths, row.session_id, len(blocks), offset))
                offset += file.write(b"".join(map(int.to_bytes, blocks, repeat(IDENTITY_BYTES))))
                advance(1)
        file.flush()
        requests.sort(key=attrgetter("arrival"))
        yield from zip(requests, _takings(requests, file.fileno()), strict=True)


def _takings(requests: list[Timed], descriptor: int) -> Iterator[Taken]:
    width = IDENTITY_BYTES
    holders: dict[int, int] = {}  # by the hash of the prompt up to and including the first block that is held
    for index, request in enumerate(requests):
        ids, at, taken = os.pread(descriptor, request.blocks * width, request.offset), 0, []
        while at < len(ids) and (holder := holders.pop(hash(ids[: at + width]), None)) is not None:
            earlier = requests[holder]
            held = os.pread(descriptor, min(earlier.blocks, request.blocks + 1) * width - at, earlier.offset + at)
            count = _common_bytes(ids[at : at + len(held)], held[: len(ids) - at]) // width
            taken.append((holder, count))
            at += count * width
            if following := held[count * width : (count + 1) * width]:
                holders[hash(ids[:at] + following)] = holder
        if ids:
            holders[hash(ids[:width])] = index
        yield taken


def _common_bytes(one: bytes, other: bytes) -> int:
    """How far two strings of one length agree."""
    difference = 0 if one == other else int.from_bytes(one) ^ int.from_bytes(other)
    return len(one) - (difference.bit_length() + 7) // 8
