"""Exports a bundle's public rows for simulators. Rows are sorted by time, since simulators send in file order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_path, scratch_file
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.dialects import Mooncake
from servecheck.reference.trace.store.bundle import Bundle, PublicRow, packed_ids
from servecheck.reference.trace.store.numbering import (
    LABEL_BYTES,
    BlockNumbers,
    SerialNumbers,
    join_numbers,
    time_origin,
)
from servecheck.reference.trace.store.records import CSV_HEADER, Request, block_count

FRONTIER_MAX_CELL = 131072
FRONTIER_MAX_TOKENS = 4096


@dataclass(frozen=True)
class FrontierNeeds:
    """The settings that Frontier needs for an export. With smaller ones it silently clips or drops requests."""

    max_tokens: int
    block_size: int
    blocks: int
    """The blocks that the longest request needs, with its output."""
    blocks_without_eviction: int
    """The blocks that hold every request at once, with shared blocks counted once."""
    warnings: list[str]


def export_frontier(folder: str | Path, output: str | Path, *, sampling_u_max: float | None = None) -> list[str]:
    """Like `write_frontier`, with the same arguments and errors, but returns only the list of warnings."""
    return write_frontier(folder, output, sampling_u_max=sampling_u_max).warnings


def write_frontier(
    folder: str | Path,
    output: str | Path,
    *,
    sampling_u_max: float | None = None,
    redact: bool = True,
    progress: Progress = no_progress,
) -> FrontierNeeds:
    """Write one threshold of the bundle in `folder` to `output`, as a CSV of which Frontier runs every request.

    `sampling_u_max` chooses the threshold, by default the largest. With `redact` off, the bundle's session ids and
    dates are copied as they are. Returns the settings that Frontier needs. Raises InputError if the bundle is damaged
    or a request is too long for Frontier, and UsageError for a wrong argument.
    """
    bundle = _exportable(folder, Path(output), Format.FRONTIER)
    entry, size = bundle.threshold(sampling_u_max), bundle.block_size
    totals, empty, all_blocks = [], 0, 0
    with atomic_path(Path(output)) as staged, staged.open("wb") as stream, scratch_file() as scratch:
        numbers = BlockNumbers(scratch)
        stream.write(CSV_HEADER)
        for row in _rows(bundle, entry, redact, progress):
            labels, known = packed_ids(row.identities[: row.input_length // size]), numbers.count
            # Frontier never completes a request that shares a partial block, so each gets a label of its own.
            if row.input_length % size:
                labels += (-row.line).to_bytes(LABEL_BYTES, signed=True)
            # Without brackets, Frontier reads a column of single ids as numbers and crashes.
            cell = f"[{join_numbers(numbers.number(labels))}]"
            if len(cell) > FRONTIER_MAX_CELL:
                raise InputError(
                    f"{bundle.public_file(entry)}, line {row.line}: the ids of {row.input_length} tokens take"
                    f" {len(cell)} characters, and Frontier reads at most {FRONTIER_MAX_CELL}; make the bundle with"
                    " a smaller --max-model-len or a larger --runtime-block-size"
                )
            stream.write(Request(0, row.arrival, row.input_length, row.output_length, row.session_id, cell).csv_line())
            totals.append(row.input_length + row.output_length)
            all_blocks += numbers.count - known + block_count(totals[-1], size) - len(row.identities)
            empty += not row.input_length
    longest, warnings = max(totals, default=0), []
    if empty:
        warnings.append(f"{counted(empty, 'request')} with an empty prompt, which a simulator may not run")
    if clipped := sum(total > FRONTIER_MAX_TOKENS for total in totals):
        warnings.append(
            f"set Frontier's max_tokens to {longest} or more: "
            f"at its default of {FRONTIER_MAX_TOKENS} it silently clips {counted(clipped, 'request')}"
        )
    return FrontierNeeds(longest, size, block_count(longest, size), all_blocks, warnings)


def export_mooncake(
    folder: str | Path,
    output: str | Path,
    *,
    sampling_u_max: float | None = None,
    block_size: int = Mooncake.block_size,
    redact: bool = True,
    progress: Progress = no_progress,
) -> None:
    """Write one threshold of the bundle in `folder` to `output`, as Mooncake's JSON Lines.

    `block_size` is the number of tokens for each id, a multiple of the bundle's block size. The other arguments and
    the errors are those of `write_frontier`.
    """
    bundle = _exportable(folder, Path(output), Format.MOONCAKE)
    if block_size <= 0 or block_size % bundle.block_size:
        wanted = f"a positive multiple of the bundle's block size ({bundle.block_size})"
        raise UsageError(f"--block-size must be {wanted}, not {block_size}")
    step = block_size // bundle.block_size
    with atomic_path(Path(output)) as staged, staged.open("wb") as stream, scratch_file() as scratch:
        numbers = BlockNumbers(scratch)
        for row in _rows(bundle, bundle.threshold(sampling_u_max), redact, progress):
            # An id stands for the whole prefix, so the last id within a larger block identifies that block.
            labels = packed_ids(row.identities[:-1][step - 1 :: step] + row.identities[-1:])
            request = {
                "timestamp": round(Fraction(row.arrival) * Mooncake.ticks_per_second),
                "input_length": row.input_length,
                "output_length": row.output_length,
                "hash_ids": [number for run in numbers.number(labels) for number in run],
            }
            stream.write(json.dumps(request).encode() + b"\n")


def _rows(bundle: Bundle, entry: dict[str, Any], redact: bool, progress: Progress) -> Iterator[PublicRow]:
    """The rows in order of time. With `redact`, sessions are serial numbers and dates are offsets from the first."""
    sessions, origin = SerialNumbers(), None
    with progress("Exporting", entry["selected_requests"]) as advance:
        for row in Bundle(bundle.public).in_time_order(entry):
            if origin is None:
                origin = time_origin(row.arrival)
            yield row._replace(arrival=row.arrival - origin, session_id=sessions[row.session_id]) if redact else row
            advance(1)


def _exportable(folder: str | Path, output: Path, file_format: Format) -> Bundle:
    bundle = Bundle(folder)
    bundle.require_pass()
    check_outputs({file_format: output}, bundle.files())
    return bundle
