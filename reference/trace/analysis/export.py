"""Writes a bundle's public rows in the forms that simulators read, in order of time, since they send in file order."""

import json
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_path
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.text import counted
from servecheck.reference.trace.analysis.timeline import Timed, full_blocks, timeline
from servecheck.reference.trace.ingest.importing import FORMATS
from servecheck.reference.trace.store.bundle import Bundle, PublicRow
from servecheck.reference.trace.store.records import CSV_HEADER, Request, block_count

FRONTIER_MAX_CELL = 131072
FRONTIER_MAX_TOKENS = 4096
_MOONCAKE = FORMATS["mooncake"]


@dataclass(frozen=True)
class FrontierNeeds:
    """The settings without which Frontier clips or drops requests in silence."""

    max_tokens: int
    block_size: int
    blocks: int
    """For the longest request, with its output."""
    blocks_without_eviction: int
    """For every request at once, with shared blocks counted once."""
    warnings: list[str]


def export_frontier(folder: str | Path, output: str | Path, *, sampling_u_max: float | None = None) -> list[str]:
    """As `write_frontier`, but returns only the warnings."""
    return write_frontier(folder, output, sampling_u_max=sampling_u_max).warnings


def write_frontier(
    folder: str | Path, output: str | Path, *, sampling_u_max: float | None = None, progress: Progress = no_progress
) -> FrontierNeeds:
    """Write a CSV of which Frontier runs every request, from one threshold (the largest by default)."""
    bundle = _exportable(folder, Path(output), Format.FRONTIER)
    entry, size = bundle.threshold(sampling_u_max), bundle.block_size
    totals, empty, all_blocks = [], 0, 0
    with atomic_path(Path(output)) as staged, staged.open("wb") as stream:
        stream.write(CSV_HEADER)
        # Frontier never completes a request that shares a partial block, so each gets an id of its own.
        for row, ids, shared in _numbered(bundle, entry, lambda row: full_blocks(row, size), size, progress):
            # Without brackets, a column of single ids is read as numbers and crashes it.
            cell = str(ids).replace(", ", "|")
            if len(cell) > FRONTIER_MAX_CELL:
                raise InputError(
                    f"{bundle.path(bundle.public, entry)}, line {row.line}: the ids of {row.input_length} tokens take"
                    f" {len(cell)} characters, and Frontier reads at most {FRONTIER_MAX_CELL}; make the bundle with"
                    " a smaller --max-model-len or a larger --runtime-block-size"
                )
            stream.write(Request(0, row.arrival, row.input_length, row.output_length, row.session_id, cell).csv_line())
            totals.append(row.input_length + row.output_length)
            all_blocks += block_count(totals[-1], size) - shared
            empty += not row.input_length
    longest = max(totals, default=0)
    warnings = [f"{counted(empty, 'request')} with an empty prompt, which a simulator may not run"] * bool(empty)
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
    block_size: int = _MOONCAKE.block_size,
    progress: Progress = no_progress,
) -> None:
    """Write Mooncake's JSON Lines from one threshold (the largest by default)."""
    bundle = _exportable(folder, Path(output), Format.MOONCAKE)
    if block_size <= 0 or block_size % bundle.block_size:
        wanted = f"a positive multiple of the bundle's block size ({bundle.block_size})"
        raise UsageError(f"--block-size must be {wanted}, not {block_size}")
    step = block_size // bundle.block_size

    def lasts(row: PublicRow) -> list[int]:
        """An identity stands for the whole prefix, so the last one in a larger block names that block."""
        return row.identities[:-1][step - 1 :: step] + row.identities[-1:]

    with atomic_path(Path(output)) as staged, staged.open("w", encoding="utf-8", newline="") as stream:
        for row, ids, _ in _numbered(bundle, bundle.threshold(sampling_u_max), lasts, block_size, progress):
            request = {
                "timestamp": round(Fraction(row.arrival) * _MOONCAKE.ticks_per_second),
                "input_length": row.input_length,
                "output_length": row.output_length,
                "hash_ids": ids,
            }
            stream.write(json.dumps(request) + "\n")


def _numbered(
    bundle: Bundle, entry: dict[str, Any], blocks_of: Callable[[PublicRow], list[int]], size: int, progress: Progress
) -> Iterator[tuple[Timed, list[int], int]]:
    """Each request, its blocks of `size` as serial numbers by first use, and how many of them came before."""
    held: list[array[int]] = []
    total = 0
    for request, taken in timeline(bundle, entry, blocks_of, progress):
        numbers = array("I")
        for holder, count in taken:
            numbers += held[holder][:count]
            del held[holder][:count]
        shared, new = len(numbers), block_count(request.input_length, size) - len(numbers)
        ids = [*numbers, *range(total, total + new)]
        held.append(array("I", ids))
        total += new
        yield request, ids, shared


def _exportable(folder: str | Path, output: Path, file_format: Format) -> Bundle:
    bundle = Bundle(folder)
    bundle.require_pass()
    halves = filter(None, (bundle.public, bundle.private))
    own = [bundle.manifest_path, *(bundle.path(half, entry) for half in halves for entry in bundle.thresholds)]
    check_outputs({file_format: output}, own)
    return bundle
