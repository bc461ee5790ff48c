"""A bundle's requests in the order of their times. Prompts stay on disk until they are sent."""

import contextlib
import math
import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import decode_text, parse_json, scratch_file
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.ingest.source import Row
from servecheck.reference.trace.replay.prefixes import Blocks, PrefixTree
from servecheck.reference.trace.store.bundle import Bundle

_ID_MASK = (1 << 64) - 1
Extent = tuple[int, int]
"""An offset in a file, and a length."""


@dataclass(slots=True)
class Request:
    line: int
    """In the bundle's CSV."""
    arrival: float
    input_length: int
    output_length: int
    blocks: Extent
    text: Extent | None
    opening: bytes = b""
    """As many bytes of the prompt as a block has tokens."""


class Scratch:
    """Bytes that wait in a file which only this process can reach."""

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
    def __init__(self, block_size: int, scratch: Scratch, private: IO[bytes] | None) -> None:
        self.block_size, self.scratch, self._private = block_size, scratch, private
        self.requests: list[Request] = []
        self.empty_prompts = 0
        """Left out, since servers refuse them."""
        self.tree = PrefixTree(self.blocks)

    @property
    def has_text(self) -> bool:
        return self._private is not None

    def blocks(self, index: int) -> Blocks:
        return np.frombuffer(self.scratch.get(self.requests[index].blocks), np.uint64)

    def body(self, index: int) -> dict[str, Any]:
        """The private request's body; empty if the bundle has no text."""
        request = self.requests[index]
        if not (self._private and request.text):
            return {}
        name, line = self._private.name, request.line - 1
        place, data = f"{name}, line {line}", os.pread(self._private.fileno(), request.text[1], request.text[0])
        fields = parse_json(decode_text(data, place), place) if data else None
        if not (isinstance(fields, dict) and isinstance(body := fields.get("body"), dict)):
            raise InputError(f"{place}: expected a request with a body; `servecheck trace verify` says more")
        row = Row(name, line, body)
        row.text("model")
        row.text("prompt")
        if (fields.get("input_length"), body.get("max_tokens")) != (request.input_length, request.output_length):
            raise InputError(f"{place}: expected the lengths of the CSV's row; `servecheck trace verify` says more")
        return body

    def predicted_hit(self, index: int) -> int:
        """As `trace report` counts: whole blocks of earlier prompts, and never the last token."""
        most = (self.requests[index].input_length - 1) // self.block_size
        return self.block_size * min(self.tree.forks[index].depth, most)

    def read(self, bundle: Bundle, entry: dict[str, Any], limit: int | None, progress: Progress) -> None:
        with progress("Reading", min(limit or math.inf, entry["selected_requests"])) as advance:
            for row in bundle.in_time_order(entry, limit):
                advance(1)
                if not row.input_length:
                    self.empty_prompts += 1
                    continue
                blocks = self.scratch.put(array("Q", [each & _ID_MASK for each in row.identities]).tobytes())
                request = Request(row.line, row.arrival, row.input_length, row.output_length, blocks, row.private)
                self.requests.append(request)
                self.tree.add_next()
                request.opening = self.body(-1).get("prompt", "").encode()[: self.block_size]


@contextlib.contextmanager
def open_workload(
    folder: str | Path, sampling_u_max: float | None = None, limit: int | None = None, progress: Progress = no_progress
) -> Iterator[Workload]:
    """The first `limit` requests of one threshold. A bad bundle is a UsageError: it says nothing of a server."""
    with scratch_file() as file, contextlib.ExitStack() as stack:
        try:
            bundle = Bundle(folder)
            bundle.require_pass()
            entry = bundle.threshold(sampling_u_max)
            path = bundle.private_file(entry)
            private = stack.enter_context(path.open("rb")) if path else None
            workload = Workload(bundle.block_size, Scratch(file), private)
            workload.read(bundle, entry, limit, progress)
        except InputError as error:
            raise UsageError(str(error)) from None
        if not workload.requests:
            raise UsageError(f"{folder}: no request to send at the threshold {entry['sampling_u_max']:g}")
        yield workload
