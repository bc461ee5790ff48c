"""What the subcommands' parsers share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import option
from servecheck.reference.trace.store.records import FILE_NAMES, MANIFEST

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle, or its public half.")]
OneThreshold = Annotated[float | None, option("U", "Which threshold to read.  [default: the largest]")]


def bundle_files(folder: Path) -> Iterator[Path]:
    """The files that no report may replace."""
    return (path for name in (MANIFEST.name, *FILE_NAMES.values()) for path in folder.rglob(name))
