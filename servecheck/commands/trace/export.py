"""`servecheck trace export`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from servecheck.commands.common import option
from servecheck.commands.trace.options import Folder, OneThreshold, Redact
from servecheck.reference import trace as library
from servecheck.reference.errors import UsageError
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.dialects import Mooncake
from servecheck.terminal import progress, warn


class ExportFormat(StrEnum):
    FRONTIER = "frontier"
    MOONCAKE = "mooncake"


def export(
    folder: Folder,
    output: Annotated[Path, option("FILE", "The file to write.", "--output", "-o")],
    export_format: Annotated[
        ExportFormat, typer.Option("--format", case_sensitive=False, help="The format to write.")
    ] = ExportFormat.FRONTIER,
    sampling_u_max: OneThreshold = None,
    block_size: Annotated[int | None, option("TOKENS", "Tokens per id, for --format mooncake.  [default: 512]")] = None,
    redact: Redact = True,
) -> None:
    """Write a bundle's requests as a CSV for the Frontier simulator, or in Mooncake's format."""
    shared: dict[str, Any] = {"sampling_u_max": sampling_u_max, "redact": redact, "progress": progress}
    if export_format is ExportFormat.MOONCAKE:
        size = Mooncake.block_size if block_size is None else block_size
        library.export_mooncake(folder, output, block_size=size, **shared)
    elif block_size is not None:
        raise UsageError("--block-size is only for --format mooncake; Frontier gets the bundle's block size")
    else:
        needs = library.write_frontier(folder, output, **shared)
        for warning in needs.warnings:
            warn(warning)
        # This goes to stderr, because the export itself may be written to stdout.
        print(
            f"Frontier needs max_tokens of {needs.max_tokens} or more, and at least {counted(needs.blocks, 'block')} of"
            f" {needs.block_size} tokens for the longest request; {needs.blocks_without_eviction} blocks hold every"
            " request at once",
            file=sys.stderr,
        )
