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
from servecheck.reports.sections import trace_plot
from servecheck.reports.tables import print_table
from servecheck.terminal import progress

_CAPACITIES, _ROUND_SIZES = "--capacities", "auto"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


class WithBareCapacities(TyperCommand):
    """typer has no option whose value may be left out."""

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
            _CAPACITIES, about="Add LRU caches of these sizes in tokens, such as 500k,3M; alone, of round sizes."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    plot: Annotated[Path | None, option("FILE", "Draw it too, as .png, .svg or .pdf.")] = None,
) -> None:
    """Show request rate, lengths, sessions, dropped rows, and the prefix hit rate that vLLM's rules allow."""
    if plot:
        check_plottable(plot)
        check_outputs({Format.PLOT: plot})
    sizes = each_of(capacities, _tokens) if capacities else None
    result = library.report(folder, sampling_u_max=sampling_u_max, capacities=sizes, progress=progress)
    if plot:
        trace_plot.plot(result, plot)
    print(json.dumps(result.summary, indent=2) if as_json else _report_text(result.summary))
    if result.curve and not as_json:
        _print_finite_cache(result.summary["finite_cache"])


def _tokens(word: str) -> list[int]:
    if word.lower() == _ROUND_SIZES:
        return []
    # A leading zero is what 1,000,000 leaves.
    match = re.fullmatch(r"(?!0\d)(\d[\d_]{0,18}\d|\d|\d{0,19}\.\d{1,19})(e\d)?([a-z]*)", word.lower())
    if not match or match[3] not in _UNITS:
        shown = printable(word, 40)
        raise UsageError(
            f"{_CAPACITIES}: '{shown}' is not a number of tokens such as 4096, 500k or 1.5M; commas part them"
        )
    return [int(Fraction(match[1].replace("_", "") + (match[2] or "")) * _UNITS[match[3]])]


def _print_finite_cache(cache: dict[str, Any]) -> None:
    print()
    rows = [(f"{row['capacity_tokens']:,}", f"{row['hit_rate'] or 0:.2%}") for row in cache["rows"]]
    print_table([("LRU cache, in tokens", "hit rate"), *rows])
    print()
    needs = [(share, f"{tokens:,}") for share, tokens in cache["needed_tokens"].items()]
    print_table([("share of the hits", "tokens needed"), *needs])


def _report_text(summary: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return ", ".join(f"{key} {round(value, 1):.12g}" for key, value in (summary[name] or {}).items()) or "none"

    rate, hit_rate = summary["request_rate"], summary["prefix_hit_rate"]
    dropped = (f"{count} {reason.replace('_', ' ')}" for reason, count in summary["dropped_requests"].items())
    hits = "{hit_tokens} of {prompt_tokens} prompt tokens; blocks of {block_size}, no eviction".format_map(summary)
    rows = {
        "requests": "{requests} of {source_requests}, at threshold {sampling_u_max:g}".format_map(summary),
        "dropped": printable(", ".join(dropped)),
        "request rate": f"{rate:.4g}/s over {summary['arrival_span_seconds']:g} s" if rate else "none: no time passes",
        "input length": spread("input_length"),
        "output length": spread("output_length"),
        "sessions": str(summary["sessions"]),
        "session length": spread("requests_per_session"),
        "prefix hit rate": "none" if hit_rate is None else f"{hit_rate:.2%} ({hits})",
    }
    return "\n".join(f"{label:17}{value}" for label, value in rows.items())
