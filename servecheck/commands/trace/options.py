"""The arguments and options that several subcommands share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import option
from servecheck.reference.trace.store.records import DELAYS, FILE_NAMES, MANIFEST

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle, or its public half.")]
Redact = Annotated[
    bool,
    typer.Option(
        "--redact/--no-redact",
        help="Keep hashes of prompts, the log's own ids, dates, the host's name and paths out of what can be shared.",
    ),
]
OneThreshold = Annotated[float | None, option("U", "Which threshold to read.  [default: the largest]")]


def bundle_files(folder: Path) -> Iterator[Path]:
    """The files of the bundle in `folder`, so that the output check can protect them as inputs."""
    return (path for name in (MANIFEST.name, DELAYS, *FILE_NAMES.values()) for path in folder.rglob(name))
