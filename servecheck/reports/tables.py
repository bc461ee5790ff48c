"""The one way to write a table: aligned in the terminal, or as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from servecheck.reference.files import atomic_path
from servecheck.reference.text import printable

if TYPE_CHECKING:
    from servecheck.conformance.results import Table


def cell_text(value: object) -> str:
    """A value as a table shows it. A float has 4 significant digits, and a missing value is a dash."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else printable(str(value))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows, headings first, with the first column aligned to the left and the others to the right."""
    cells = [list(map(cell_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *others in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip(), flush=True)


def print_columns(table: "Table", *names: str) -> None:
    """Print the named columns of a report's table, or all of them. A column without any value is left out."""
    columns = [[row[table.columns.index(name)] for row in table.rows] for name in names or table.columns]
    shown = [
        [name.replace("_", " "), *values]
        for name, values in zip(names or table.columns, columns, strict=True)
        if any(value is not None for value in values)
    ]
    print_table(list(zip(*shown, strict=True)))
    print()


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with atomic_path(path) as staged, staged.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
