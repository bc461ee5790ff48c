"""`servecheck trace prepare` and `import`."""

import contextlib
import gc
import json
from collections.abc import Iterator
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from servecheck.commands.common import option
from servecheck.commands.trace.options import Redact
from servecheck.reference import trace as library
from servecheck.reference.errors import InputError
from servecheck.reference.trace import ImportOptions, PrepareOptions
from servecheck.reference.trace.ingest.dialects import FORMATS
from servecheck.reference.trace.ingest.writing import describe_dropped
from servecheck.reference.trace.store.checks import CHECK_DESCRIPTIONS
from servecheck.terminal import complain, progress, warn

_DECADE_SECONDS = 10 * 365 * 86_400

Trace = Annotated[
    Path, option("FILE", "The trace, as JSON Lines. It may be gzipped, or a pipe. For weka, also a folder.")
]
OutputRoot = Annotated[Path, option("DIR", "The bundle's folder. An earlier bundle in it is replaced.")]
RuntimeBlockSize = Annotated[int, option("TOKENS", "The server's block size.")]
WindowSeconds = Annotated[
    float | None, option("S", "Divide by this time to get request_rate.  [default: first arrival to last]")
]
ServedModelName = Annotated[str, option("NAME", "The model name to put in the private requests.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the tokenizer run code from its folder.")
]


FormatName = StrEnum("FormatName", list(FORMATS))  # type: ignore[misc]
Options = TypeVar("Options", PrepareOptions, ImportOptions)


def prepare(
    trace: Trace,
    model: Annotated[str, option("DIR|NAME", "A tokenizer's folder, or its name on a hub.")],
    output_root: OutputRoot,
    sampling_u_max: Annotated[list[float], option("U", "Select the rows with sampling_u <= U. Can be repeated.")],
    served_model_name: ServedModelName = PrepareOptions.served_model_name,
    max_model_len: Annotated[int, option("TOKENS", "Drop longer requests.")] = PrepareOptions.max_model_len,
    source_block_size: Annotated[
        int, option("TOKENS", "Tokens per id in hash_ids.")
    ] = PrepareOptions.source_block_size,
    runtime_block_size: RuntimeBlockSize = PrepareOptions.runtime_block_size,
    batch_size: Annotated[int, option("ROWS", "Prompts to tokenise at once.")] = PrepareOptions.batch_size,
    window_seconds: WindowSeconds = None,
    trust_remote_code: TrustRemoteCode = False,
    redact: Redact = True,
) -> None:
    """Make a bundle from a trace with prompts: a public CSV, private requests and a manifest."""
    options = _options(PrepareOptions, locals())
    with _without_garbage_collection():
        _conclude(trace, library.prepare(trace, model, output_root, options, progress=progress))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Preparing creates no reference cycles, and searching transformers for some takes a fifth of a small run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_(
    trace_format: Annotated[FormatName, typer.Option("--format", case_sensitive=False, help="The trace's format.")],
    trace: Trace,
    output_root: OutputRoot,
    sampling_u_max: Annotated[
        list[float] | None, option("U", "Select this share of the sessions. Can be repeated.  [default: 1]")
    ] = None,
    seed: Annotated[int, option("N", "The seed that chooses the sessions.")] = 0,
    max_model_len: Annotated[int | None, option("TOKENS", "Drop longer requests.  [default: none]")] = None,
    source_block_size: Annotated[
        int | None, option("TOKENS", "Tokens per id in hash_ids.  [default: the format's]")
    ] = None,
    runtime_block_size: RuntimeBlockSize = PrepareOptions.runtime_block_size,
    window_seconds: WindowSeconds = None,
    redact: Redact = True,
    time_unit: Annotated[str | None, option("s|ms|us|ns", "The unit of timestamp.  [default: the format's]")] = None,
    model: Annotated[
        str | None, option("DIR|NAME", "The tokenizer's folder or hub name, for --format prompts.")
    ] = None,
    served_model_name: ServedModelName = PrepareOptions.served_model_name,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Make a bundle from a published trace without text, or from a plain log of prompts."""
    sampling_u_max, time_unit = sampling_u_max or [1.0], time_unit and time_unit.lower()
    options = _options(ImportOptions, locals())
    _conclude(trace, library.import_trace(trace, trace_format.value, output_root, options, progress=progress))


def _options(kind: type[Options], arguments: dict[str, Any]) -> Options:
    """Fill each field of the options from the command's argument of the same name."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind)})


def _conclude(trace: Path, manifest: dict[str, Any]) -> None:
    """Print the manifest's warnings and summary, and exit with 1 if a contract check failed."""
    source, contract = manifest["source"], manifest["block_contract"]
    for warning in source.get("warnings", ()):
        warn(f"{trace}: {warning}")
    if source["eligible_requests"] < source["requests"]:
        warn(describe_dropped(source["dropped_requests"], source["requests"]))
    for entry in manifest["thresholds"]:
        if not entry["selected_requests"]:
            warn(f"--sampling-u-max {entry['sampling_u_max']:g} selects no request")
    if source["arrival_span_seconds"] > _DECADE_SECONDS:
        warn(f"{trace}: arrivals are decades apart; if only some times are dates, the public half shows them")
    elif (span := source["arrival_span_seconds"]) > (window := source["window_seconds"]):
        warn(f"arrivals span {span:g} s, but request_rate assumes {window:g} s; set --window-seconds")
    summary = {"status": manifest["status"], "failures": contract["failures"], "thresholds": manifest["thresholds"]}
    print(json.dumps(summary, sort_keys=True))
    for check, lines in contract["failure_lines"].items():
        first = ", ".join(f"line {line}" for line in lines)
        complain(f"{trace}: {CHECK_DESCRIPTIONS[check]} ({check}: {contract['failures'][check]}), first in {first}")
    if manifest["status"] != "pass":
        raise typer.Exit(InputError.exit_code)
