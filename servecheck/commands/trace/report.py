"""`servecheck trace report`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from servecheck.commands.trace.options import Folder, OneThreshold, option
from servecheck.reference import trace as library
from servecheck.reference.files import check_outputs
from servecheck.reference.plots import check_plottable
from servecheck.reference.text import printable
from servecheck.reference.trace import plotting
from servecheck.terminal import progress


def report(
    folder: Folder,
    sampling_u_max: OneThreshold = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    plot: Annotated[Path | None, option("FILE", "Draw it too, as .png, .svg or .pdf.")] = None,
) -> None:
    """Show request rate, lengths, sessions, dropped rows, and the prefix hit rate that vLLM's rules allow."""
    if plot:
        check_plottable(plot)
        check_outputs([plot])
    result = library.report(folder, sampling_u_max=sampling_u_max, progress=progress)
    if plot:
        plotting.plot(result, plot)
    print(json.dumps(result.summary, indent=2) if as_json else _report_text(result.summary))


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
