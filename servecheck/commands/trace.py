"""`servecheck trace`."""

import contextlib
import gc
import json
import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from servecheck.commands.common import command_line
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference import trace as library
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import check_outputs
from servecheck.reference.plots import check_plottable
from servecheck.reference.text import counted, printable
from servecheck.reference.trace import PrepareOptions, plotting
from servecheck.reference.trace.checks import MEANINGS
from servecheck.reference.trace.importing import FORMATS
from servecheck.reference.trace.records import FILE_NAMES, MANIFEST
from servecheck.reference.trace.verifying import RULES
from servecheck.terminal import complain, progress, warn

app = command_line()
app.info.help = "Prepare, import, export, verify and report on exact prefix traces."


class SourceFormat(StrEnum):
    BAILIAN = "bailian"
    MOONCAKE = "mooncake"


class ExportFormat(StrEnum):
    FRONTIER = "frontier"
    MOONCAKE = "mooncake"


def _option(metavar: str, description: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=description)


Trace = Annotated[Path, _option("FILE", "JSON Lines, gzipped or not; a pipe will do.")]
OutputRoot = Annotated[Path, _option("DIR", "The bundle's folder. A bundle that is there is replaced.")]
RuntimeBlockSize = Annotated[int, _option("TOKENS", "The server's block size.")]
Redact = Annotated[bool, typer.Option("--redact", help="Keep the host's name and absolute paths out of the manifest.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle, or its public half.")]
OneThreshold = Annotated[float | None, _option("U", "Which threshold to read.  [default: the largest]")]


@app.command()
def prepare(
    trace: Trace,
    model: Annotated[str, _option("DIR|NAME", "A tokenizer's folder, or its name on a hub.")],
    output_root: OutputRoot,
    sampling_u_max: Annotated[list[float], _option("U", "Select the rows with sampling_u <= U. Can be repeated.")],
    served_model_name: Annotated[str, _option("NAME", "The requests' model.")] = PrepareOptions.served_model_name,
    max_model_len: Annotated[int, _option("TOKENS", "Drop longer requests.")] = PrepareOptions.max_model_len,
    source_block_size: Annotated[int, _option("TOKENS", "That of hash_ids.")] = PrepareOptions.source_block_size,
    runtime_block_size: RuntimeBlockSize = PrepareOptions.runtime_block_size,
    batch_size: Annotated[int, _option("ROWS", "How many to tokenise at once.")] = PrepareOptions.batch_size,
    window_seconds: Annotated[float, _option("S", "request_rate is per this time.")] = PrepareOptions.window_seconds,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the tokenizer's code.")] = False,
    redact: Redact = False,
) -> None:
    """Make a bundle from a trace with prompts: a public CSV, private requests and a manifest."""
    options = PrepareOptions(
        sampling_u_max=sampling_u_max,
        served_model_name=served_model_name,
        max_model_len=max_model_len,
        source_block_size=source_block_size,
        runtime_block_size=runtime_block_size,
        batch_size=batch_size,
        window_seconds=window_seconds,
        trust_remote_code=trust_remote_code,
        redact=redact,
    )
    with _quick_start_and_exit():
        _conclude(trace, library.prepare(trace, model, output_root, options, progress=progress))


@contextlib.contextmanager
def _quick_start_and_exit() -> Iterator[None]:
    """Preparing makes no cycles, and searching the objects of transformers for some is a fifth of a small run."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads would spin
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@app.command("import")
def import_(
    trace_format: Annotated[SourceFormat, typer.Option("--format", case_sensitive=False, help="The trace's format.")],
    trace: Trace,
    output_root: OutputRoot,
    sampling_u_max: Annotated[
        list[float] | None, _option("U", "Select this share of the sessions. Can be repeated.  [default: 1]")
    ] = None,
    seed: Annotated[int, _option("N", "Seeds the sampling.")] = 0,
    max_model_len: Annotated[int | None, _option("TOKENS", "Drop longer requests.  [default: none]")] = None,
    source_block_size: Annotated[int | None, _option("TOKENS", "That of hash_ids.  [default: the format's]")] = None,
    runtime_block_size: RuntimeBlockSize = PrepareOptions.runtime_block_size,
    window_seconds: Annotated[
        float | None, _option("S", "request_rate is per this time.  [default: the arrivals' span]")
    ] = None,
    redact: Redact = False,
) -> None:
    """Make the public half of a bundle from a trace without text."""
    options = library.ImportOptions(
        sampling_u_max=sampling_u_max or [1.0],
        seed=seed,
        max_model_len=max_model_len,
        source_block_size=source_block_size,
        runtime_block_size=runtime_block_size,
        window_seconds=window_seconds,
        redact=redact,
    )
    _conclude(trace, library.import_trace(trace, trace_format.value, output_root, options, progress=progress))


def _conclude(trace: Path, manifest: dict[str, Any]) -> None:
    source, contract = manifest["source"], manifest["block_contract"]
    if dropped := source["requests"] - source["eligible_requests"]:
        reasons = "{too_long} too long, {no_output} without output".format_map(source["dropped_requests"])
        warn(f"dropped {dropped} of {counted(source['requests'], 'row')}: {reasons}")
    if (span := source["arrival_span_seconds"]) > (window := source["window_seconds"]):
        warn(f"arrivals span {span:g} s, but request_rate is per a window of {window:g} s; set --window-seconds")
    summary = {"status": manifest["status"], "failures": contract["failures"], "thresholds": manifest["thresholds"]}
    print(json.dumps(summary, sort_keys=True))
    for check, lines in contract["failure_lines"].items():
        first = ", ".join(f"line {line}" for line in lines)
        complain(f"{trace}: {MEANINGS[check]} ({check}: {contract['failures'][check]}), first in {first}")
    if manifest["status"] != "pass":
        raise typer.Exit(InputError.exit_code)


@app.command()
def verify(folder: Folder, json: JsonReport = None, html: HtmlReport = None) -> None:
    """Check any producer's bundle: digests, block counts, public against private, and no prompt in public."""
    check_outputs([json, html], (path for name in (MANIFEST.name, *FILE_NAMES.values()) for path in folder.rglob(name)))
    result, verdict = library.verify(folder, progress=progress), Report(Settings(), targets={"trace": str(folder)})
    for warning in result.warnings:
        warn(warning)
    for rule in RULES:
        findings, reason = tuple(each for each in result.findings if each.rule == rule), result.undecided.get(rule, "")
        outcome = Status.UNDECIDED if reason else Status.PASSED
        verdict.cases.append(CaseResult(rule, (rule,), outcome, findings, reason="" if findings else reason))
    if not result.findings:
        sizes = ", ".join(f"{counted(count, 'request')} at {u:g}" for u, count in sorted(result.requests.items()))
        print(f"verified {'both halves' if result.private_checked else 'the public half alone'}: {sizes}")
    conclude(verdict, json, html)


@app.command()
def export(
    folder: Folder,
    output: Annotated[Path, _option("FILE", "Where to write.", "--output", "-o")],
    export_format: Annotated[
        ExportFormat, typer.Option("--format", case_sensitive=False, help="The consumer.")
    ] = ExportFormat.FRONTIER,
    sampling_u_max: OneThreshold = None,
    block_size: Annotated[int | None, _option("TOKENS", "Of Mooncake's hash_ids.  [default: 512]")] = None,
) -> None:
    """Write a CSV that Frontier runs without losing requests, or Mooncake's format."""
    if export_format is ExportFormat.MOONCAKE:
        size = FORMATS["mooncake"].block_size if block_size is None else block_size
        library.export_mooncake(folder, output, sampling_u_max=sampling_u_max, block_size=size)
    elif block_size is not None:
        raise UsageError("--block-size goes with --format mooncake; Frontier gets the bundle's own blocks")
    else:
        for warning in library.export_frontier(folder, output, sampling_u_max=sampling_u_max):
            warn(warning)


@app.command()
def report(
    folder: Folder,
    sampling_u_max: OneThreshold = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    plot: Annotated[Path | None, _option("FILE", "Draw it too, as .png, .svg or .pdf.")] = None,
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
