"""Writes a bundle's public rows in the forms that simulators read."""

import json
from fractions import Fraction
from pathlib import Path

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_path, check_outputs
from servecheck.reference.text import counted
from servecheck.reference.trace.bundle import Bundle, DenseIds
from servecheck.reference.trace.importing import FORMATS
from servecheck.reference.trace.records import CSV_HEADER

FRONTIER_MAX_CELL = 131072
FRONTIER_MAX_TOKENS = 4096
_MOONCAKE = FORMATS["mooncake"]


def export_frontier(folder: str | Path, output: str | Path, *, sampling_u_max: float | None = None) -> list[str]:
    """Write a CSV of which Frontier runs every request, from one threshold (the largest by default).

    Returns warnings about settings that Frontier needs for it.
    """
    bundle, dense = _exportable(folder, Path(output)), DenseIds()
    entry, totals, empty = bundle.threshold(sampling_u_max), [], 0
    with atomic_path(Path(output)) as staged, staged.open("wb") as stream:
        stream.write(CSV_HEADER)
        for row in bundle.rows(entry):
            # Frontier never completes a request that shares a partial block, so each gets an id of its own.
            keys = [*row.identities[:-1], -row.line] if row.input_length % bundle.block_size else row.identities
            # Without brackets, a column of single ids is read as numbers and crashes it.
            cell = f"[{'|'.join(map(str, map(dense.__getitem__, keys)))}]"
            if len(cell) > FRONTIER_MAX_CELL:
                raise InputError(
                    f"{bundle.path(bundle.public, entry)}, line {row.line}: the ids of {row.input_length} tokens take"
                    f" {len(cell)} characters, and Frontier reads at most {FRONTIER_MAX_CELL}; make the bundle with"
                    " a smaller --max-model-len or a larger --runtime-block-size"
                )
            stream.write(row.text.rpartition(b",")[0] + f",{cell}\n".encode())
            totals.append(row.input_length + row.output_length)
            empty += not row.input_length
    warnings = [f"{counted(empty, 'request')} with an empty prompt, which a simulator may not run"] * bool(empty)
    if clipped := sum(total > FRONTIER_MAX_TOKENS for total in totals):
        warnings.append(
            f"set Frontier's max_tokens to {max(totals)} or more: "
            f"at its default of {FRONTIER_MAX_TOKENS} it silently clips {counted(clipped, 'request')}"
        )
    return warnings


def export_mooncake(
    folder: str | Path,
    output: str | Path,
    *,
    sampling_u_max: float | None = None,
    block_size: int = _MOONCAKE.block_size,
) -> None:
    """Write Mooncake's JSON Lines from one threshold (the largest by default)."""
    bundle, dense = _exportable(folder, Path(output)), DenseIds()
    if block_size <= 0 or block_size % bundle.block_size:
        wanted = f"a positive multiple of the bundle's block size ({bundle.block_size})"
        raise UsageError(f"--block-size must be {wanted}, not {block_size}")
    step = block_size // bundle.block_size
    with atomic_path(Path(output)) as staged, staged.open("w", encoding="utf-8", newline="") as stream:
        for row in bundle.rows(bundle.threshold(sampling_u_max)):
            # An identity stands for the whole prefix, so the last one in a larger block names that block.
            lasts = (row.identities[start : start + step][-1] for start in range(0, len(row.identities), step))
            request = {
                "timestamp": round(Fraction(row.arrival) * _MOONCAKE.ticks_per_second),
                "input_length": row.input_length,
                "output_length": row.output_length,
                "hash_ids": [dense[identity] for identity in lasts],
            }
            stream.write(json.dumps(request) + "\n")


def _exportable(folder: str | Path, output: Path) -> Bundle:
    bundle = Bundle(folder)
    bundle.require_pass()
    halves = filter(None, (bundle.public, bundle.private))
    own = [bundle.manifest_path, *(bundle.path(half, entry) for half in halves for entry in bundle.thresholds)]
    check_outputs([output], own)
    return bundle
