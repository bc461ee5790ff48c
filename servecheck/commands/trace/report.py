"""`servecheck trace report`."""

import json
import re
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from servecheck.commands.common import option
from servecheck.commands.list_options import each_of, list_option
from servecheck.commands.trace.options import Folder, OneThreshold
from servecheck.reference import trace as library
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import printable
from servecheck.reports.plots import check_plottable
from servecheck.reports.sections import trace as section
from servecheck.terminal import progress

_CAPACITIES, _ROUND_SIZES = "--capacities", "auto"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


class WithBareCapacities(TyperCommand):
    """Lets --capacities stand without a value, which typer does not support, by rewriting it to --capacities=auto."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_bare(word: str, following: str) -> bool:
            return word == _CAPACITIES and (not re.match(rf"(?i)-?\.?\d|{_ROUND_SIZES}$", following))

        words = [f"{word}={_ROUND_SIZES}" if is_bare(word, after) else word for word, after in pairwise([*args, ""])]
        return super().parse_args(ctx, words)


def report(
    folder: Folder,
    sampling_u_max: OneThreshold = None,
    capacities: Annotated[
        list[str] | None,
        list_option(
            _CAPACITIES, about="Show LRU caches of these sizes in tokens, such as 500k,3M. Default: round sizes."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    plot: Annotated[Path | None, option("FILE", "Also draw the report, as .png, .svg or .pdf.")] = None,
) -> None:
    """Show request rate, lengths, sessions, dropped rows, and the best possible prefix hit rate."""
    if plot:
        check_plottable(plot)
        check_outputs({Format.PLOT: plot})
    sizes = each_of(capacities, _tokens) if capacities else None
    result = library.report(folder, sampling_u_max=sampling_u_max, capacities=sizes, progress=progress)
    if plot:
        section.plot(result, plot)
    if as_json:
        print(json.dumps(result.summary, indent=2))
    else:
        section.print_summary(result.summary)


def _tokens(word: str) -> list[int]:
    if word.lower() == _ROUND_SIZES:
        return []
    # A leading zero is refused, because it means that a number such as 1,000,000 was split at its commas.
    match = re.fullmatch(r"(?!0\d)(\d[\d_]{0,18}\d|\d|\d{0,19}\.\d{1,19})(e\d)?([a-z]*)", word.lower())
    if not match or match[3] not in _UNITS:
        shown = printable(word, 40)
        raise UsageError(
            f"{_CAPACITIES}: '{shown}' is not a number of tokens such as 4096, 500k or 1.5M; commas separate sizes"
        )
    return [int(Fraction(match[1].replace("_", "") + (match[2] or "")) * _UNITS[match[3]])]
