"""Reads a bundle's requests one at a time, and remembers those that were sent. Prompts and block ids stay on disk."""

import contextlib
import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import decode_text, parse_json, scratch_file
from servecheck.reference.trace.ingest.source import Row
from servecheck.reference.trace.replay.prefixes import Blocks, PrefixTree
from servecheck.reference.trace.store.bundle import Bundle

_ID_MASK = (1 << 64) - 1
Extent = tuple[int, int]
"""The offset and the length of some bytes in a file."""


@dataclass(slots=True)
class TraceRequest:
    line: int
    """Its line in the bundle's CSV file."""
    arrival: float
    input_length: int
    output_length: int
    after: int | None
    """The line of the turn whose response must end before this one is sent, if the trace gives a delay."""
    delay: float
    blocks: Extent
    """Where its block ids are in the scratch file."""
    text: Extent | None
    """Where its body is in the bundle's private file."""
    opening: bytes = b""
    """The first bytes of the prompt, as many as a block has tokens."""


class Scratch:
    """Keeps byte strings in an unnamed temporary file, so that memory does not grow with the trace."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def put(self, data: bytes) -> Extent:
        offset = self._file.tell()
        self._file.write(data)
        self._file.flush()
        return offset, len(data)

    def get(self, extent: Extent) -> bytes:
        return os.pread(self._file.fileno(), extent[1], extent[0])


class Workload:
    """The first `limit` requests of one of a bundle's thresholds. A request's index is its place in `requests`."""

    def __init__(
        self, bundle: Bundle, entry: dict[str, Any], limit: int | None, scratch: Scratch, private: IO[bytes] | None
    ) -> None:
        self._bundle, self._entry, self._limit, self._private = bundle, entry, limit, private
        self.block_size, self.scratch, self.has_text = bundle.block_size, scratch, private is not None
        self.size: int = min(filter(None, (limit, entry["selected_requests"])), default=0)
        self.requests: list[TraceRequest] = []
        """Those that have been sent, in that order."""
        self.tree = PrefixTree(self.blocks)

    def read(self) -> Iterator[TraceRequest]:
        """The requests in the order of their times. Starting to read forgets any that were sent before."""
        self.requests, self.tree = [], PrefixTree(self.blocks)
        with _as_usage_error():
            for row in self._bundle.in_time_order(self._entry, self._limit):
                blocks = self.scratch.put(array("Q", [each & _ID_MASK for each in row.identities]).tobytes())
                lengths = row.input_length, row.output_length
                yield TraceRequest(row.line, row.arrival, *lengths, row.after, row.delay, blocks, row.private)

    def add(self, request: TraceRequest, prompt: str) -> int:
        """Note that a request is being sent, and return its index."""
        request.opening = prompt[: self.block_size].encode()[: self.block_size]
        self.requests.append(request)
        self.tree.add_next()
        return len(self.requests) - 1

    def blocks(self, index: int) -> Blocks:
        return np.frombuffer(self.scratch.get(self.requests[index].blocks), np.uint64)

    def body(self, request: TraceRequest) -> dict[str, Any]:
        """The request's JSON body from the bundle's private half. It is empty if the bundle has no text."""
        if not (self._private and request.text):
            return {}
        name, line = self._private.name, request.line - 1
        place, data = f"{name}, line {line}", os.pread(self._private.fileno(), request.text[1], request.text[0])
        with _as_usage_error():
            fields = parse_json(decode_text(data, place), place) if data else None
            if not (isinstance(fields, dict) and isinstance(body := fields.get("body"), dict)):
                raise InputError(f"{place}: expected a request with a body; `servecheck trace verify` says more")
            row = Row(name, line, body)
            row.text("model")
            row.text("prompt")
        if (fields.get("input_length"), body.get("max_tokens")) != (request.input_length, request.output_length):
            raise UsageError(f"{place}: expected the lengths of the CSV's row; `servecheck trace verify` says more")
        return body

    def predicted_hit(self, index: int, cache_block_size: int) -> int:
        """The tokens that an unlimited cache would serve: whole blocks of earlier prompts, but never the last token."""
        shared = min(self.tree.forks[index].depth * self.block_size, self.requests[index].input_length - 1)
        return shared - shared % cache_block_size


@contextlib.contextmanager
def open_workload(folder: str | Path, sampling_u_max: float | None, limit: int | None) -> Iterator[Workload]:
    with _as_usage_error():
        bundle = Bundle(folder)
        bundle.require_pass()
    path = bundle.private_file(entry := bundle.threshold(sampling_u_max))
    with scratch_file() as file, path.open("rb") if path else contextlib.nullcontext() as private:
        yield Workload(bundle, entry, limit, Scratch(file), private)


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    """A bad bundle must give exit code 2, because exit code 1 would mean that the server failed."""
    try:
        yield
    except InputError as error:
        raise UsageError(str(error)) from None
