"""What the commands that try many settings share: lists in, and tables out."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from servecheck.reference.files import atomic_path

T = TypeVar("T")
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on a Dask cluster.")]


def list_option(*flags: str, about: str) -> Any:
    return typer.Option(*flags, metavar="LIST", help=about)


def each_of(lists: Iterable[str], parse: Callable[[str], Iterable[T]]) -> list[T]:
    words = re.split(r"[,\s]+", ",".join(lists).strip(", "))
    return list(dict.fromkeys(value for word in words for value in parse(word)))


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with atomic_path(path) as staged, staged.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def print_table(table: Sequence[Sequence[str]]) -> None:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
