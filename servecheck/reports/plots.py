"""The one way to draw a plot: into a PNG, SVG or PDF file, or as an SVG element of the HTML report."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from servecheck.reference.errors import UsageError
from servecheck.reference.files import atomic_path
from servecheck.reference.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from servecheck.conformance.results import Plot

SUFFIXES = (".png", ".svg", ".pdf")
_TEXT_COLOUR = "#010203"
"""A placeholder for the page's text colour, which depends on the reader's light or dark mode."""
_SERIES_COLOURS = ["#2f7fd1", "#e8710a", "#2e9e5b", "#d6455d", "#9467bd", "#8a8f98"]


def check_plottable(path: Path) -> None:
    """Refuse a file name of an unknown type before the work starts."""
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path}: a plot's name must end in {', '.join(SUFFIXES)}")


@contextlib.contextmanager
def plot_file(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """A figure of this size in inches. When the block ends, it is written in the format that the file's name gives."""
    with atomic_path(path) as staged, _figure(staged, width, height, {}, format=path.suffix[1:].lower()) as figure:
        yield figure


def plot_svg(plot: "Plot") -> str:
    """A report's plot as an `<svg>` element that takes its text colour from the page."""
    from matplotlib import rcsetup

    coloured = "text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"
    style = {
        **dict.fromkeys(coloured, _TEXT_COLOUR),
        "axes.prop_cycle": rcsetup.cycler(color=_SERIES_COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "svg.fonttype": "none",
        "svg.hashsalt": plot.title,
    }
    written, no_metadata = io.BytesIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with _figure(written, 5.4, 3.2, style, format="svg", transparent=True, metadata=no_metadata) as figure:
        plot.draw(figure.subplots())
    element = "<svg" + written.getvalue().decode().partition("<svg")[2]
    # A page needs no XML namespaces, and the ids of the groups would repeat from one plot to the next.
    return re.sub(r' xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"', "", element).replace(_TEXT_COLOUR, "currentColor")


@contextlib.contextmanager
def _figure(
    output: Path | IO[bytes], width: float, height: float, style: dict[str, Any], **save_options: Any
) -> Iterator["Figure"]:
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    # The "default" style overrides the user's matplotlibrc. The warnings are about characters that the font lacks.
    with matplotlib.style.context(["default", style]), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        # A label may hold a user's text, which must not be read as a formula. A logarithmic axis does use formulas.
        for text in figure.findobj(Text):
            if not text.get_text().startswith(r"$\mathdefault"):
                text.set_text(printable(text.get_text(), 200).replace("$", r"\$"))
        figure.savefig(output, **save_options)
