"""Writing a matplotlib figure, the same way for every plot."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from servecheck.reference.errors import UsageError
from servecheck.reference.files import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")


def check_plottable(path: Path) -> None:
    """Raise now, before the work, what drawing would raise later."""
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path}: a plot's name must end in {', '.join(SUFFIXES)}")


def save_figure(figure: "Figure", path: Path) -> None:
    # matplotlib warns of each glyph of a file's name that its font lacks.
    with atomic_path(path) as staged, warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(staged, format=path.suffix[1:].lower())
