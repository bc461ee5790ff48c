"""`servecheck trace export`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import option
from servecheck.commands.trace.options import Folder, OneThreshold, Redact
from servecheck.reference import trace as library
from servecheck.reference.errors import UsageError
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.importing import FORMATS
from servecheck.terminal import progress, warn


class ExportFormat(StrEnum):
    FRONTIER = "frontier"
    MOONCAKE = "mooncake"


def export(
    folder: Folder,
    output: Annotated[Path, option("FILE", "Where to write.", "--output", "-o")],
    export_format: Annotated[
        ExportFormat, typer.Option("--format", case_sensitive=False, help="The consumer.")
    ] = ExportFormat.FRONTIER,
    sampling_u_max: OneThreshold = None,
    block_size: Annotated[int | None, option("TOKENS", "Of Mooncake's hash_ids.  [default: 512]")] = None,
    redact: Redact = True,
) -> None:
    """Write a CSV that Frontier runs without losing requests, or Mooncake's format."""
    if export_format is ExportFormat.MOONCAKE:
        size = FORMATS["mooncake"].block_size if block_size is None else block_size
        library.export_mooncake(
            folder, output, sampling_u_max=sampling_u_max, redact=redact, block_size=size, progress=progress
        )
    elif block_size is not None:
        raise UsageError("--block-size goes with --format mooncake; Frontier gets the bundle's own blocks")
    else:
        needs = library.write_frontier(folder, output, sampling_u_max=sampling_u_max, redact=redact, progress=progress)
        for warning in needs.warnings:
            warn(warning)
        # Not on stdout, which may be the output.
        print(
            f"Frontier needs max_tokens of {needs.max_tokens} or more, and at least {counted(needs.blocks, 'block')} of"
            f" {needs.block_size} tokens for the longest request; {needs.blocks_without_eviction} blocks hold every"
            " request at once",
            file=sys.stderr,
        )
