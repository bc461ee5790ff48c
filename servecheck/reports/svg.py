"""A report's plot as an SVG element that can stand inside a page."""

import io
import re
import warnings

from servecheck.conformance.results import Plot
from servecheck.reference.text import printable

_INK = "#010203"
"""Stands for the page's text colour, which depends on the reader's light or dark mode."""
_SERIES = ["#2f7fd1", "#e8710a", "#2e9e5b", "#d6455d", "#9467bd", "#8a8f98"]


def plot_svg(plot: Plot) -> str:
    from matplotlib import rcsetup, style
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    settings = {
        **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
        "axes.prop_cycle": rcsetup.cycler(color=_SERIES),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "svg.fonttype": "none",
        "svg.hashsalt": plot.title,
    }
    written = io.StringIO()
    # "default" shuts out the user's matplotlibrc. The warnings are of glyphs that the browser will find itself.
    with style.context(["default", settings]), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(5.4, 3.2), layout="constrained")
        plot.draw(figure.subplots())
        for text in figure.findobj(Text):
            if not text.get_text().startswith(r"$\mathdefault"):  # as a logarithmic axis writes its powers
                text.set_text(printable(text.get_text(), 200).replace("$", r"\$"))
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(written, format="svg", transparent=True, metadata=nothing)
    element = "<svg" + written.getvalue().partition("<svg")[2]
    # A page needs no namespaces, and the groups' ids would repeat in each plot.
    return re.sub(r' xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"', "", element).replace(_INK, "currentColor")
