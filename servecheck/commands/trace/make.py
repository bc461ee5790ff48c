"""`servecheck trace prepare` and `import`."""

import contextlib
import gc
import json
import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from servecheck.commands.common import option
from servecheck.commands.trace.options import Redact
from servecheck.reference import trace as library
from servecheck.reference.errors import InputError
from servecheck.reference.trace import PrepareOptions
from servecheck.reference.trace.ingest.writing import describe_dropped
from servecheck.reference.trace.store.checks import MEANINGS
from servecheck.terminal import complain, progress, warn

_DECADE_SECONDS = 10 * 365 * 86_400

Trace = Annotated[Path, option("FILE", "JSON Lines, gzipped or not; a pipe will do.")]
OutputRoot = Annotated[Path, option("DIR", "The bundle's folder. A bundle that is there is replaced.")]
RuntimeBlockSize = Annotated[int, option("TOKENS", "The server's block size.")]
WindowSeconds = Annotated[
    float | None, option("S", "Divide by this time to get request_rate.  [default: first arrival to last]")
]
ServedModelName = Annotated[str, option("NAME", "The requests' model.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the tokenizer's code.")]


class SourceFormat(StrEnum):
    BAILIAN = "bailian"
    MOONCAKE = "mooncake"
    PROMPTS = "prompts"


def prepare(
    trace: Trace,
    model: Annotated[str, option("DIR|NAME", "A tokenizer's folder, or its name on a hub.")],
    output_root: OutputRoot,
    sampling_u_max: Annotated[list[float], option("U", "Select the rows with sampling_u <= U. Can be repeated.")],
    served_model_name: ServedModelName = PrepareOptions.served_model_name,
    max_model_len: Annotated[int, option("TOKENS", "Drop longer requests.")] = PrepareOptions.max_model_len,
    source_block_size: Annotated[int, option("TOKENS", "That of hash_ids.")] = PrepareOptions.source_block_size,
    runtime_block_size: RuntimeBlockSize = PrepareOptions.runtime_block_size,
    batch_size: Annotated[int, option("ROWS", "How many to tokenise at once.")] = PrepareOptions.batch_size,
    window_seconds: WindowSeconds = None,
    trust_remote_code: TrustRemoteCode = False,
    redact: Redact = True,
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


def import_(
    trace_format: Annotated[SourceFormat, typer.Option("--format", case_sensitive=False, help="The trace's format.")],
    trace: Trace,
    output_root: OutputRoot,
    sampling_u_max: Annotated[
        list[float] | None, option("U", "Select this share of the sessions. Can be repeated.  [default: 1]")
    ] = None,
    seed: Annotated[int, option("N", "Seeds the sampling.")] = 0,
    max_model_len: Annotated[int | None, option("TOKENS", "Drop longer requests.  [default: none]")] = None,
    source_block_size: Annotated[int | None, option("TOKENS", "That of hash_ids.  [default: the format's]")] = None,
    runtime_block_size: RuntimeBlockSize = PrepareOptions.runtime_block_size,
    window_seconds: WindowSeconds = None,
    redact: Redact = True,
    time_unit: Annotated[str | None, option("s|ms|us|ns", "That of timestamp.  [default: the format's]")] = None,
    model: Annotated[str | None, option("DIR|NAME", "For prompts: a tokenizer's folder, or its name on a hub.")] = None,
    served_model_name: ServedModelName = PrepareOptions.served_model_name,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Make a bundle from a published trace without text, or from a plain log of prompts."""
    options = library.ImportOptions(
        sampling_u_max=sampling_u_max or [1.0],
        seed=seed,
        max_model_len=max_model_len,
        source_block_size=source_block_size,
        runtime_block_size=runtime_block_size,
        window_seconds=window_seconds,
        redact=redact,
        time_unit=time_unit and time_unit.lower(),
        model=model,
        served_model_name=served_model_name,
        trust_remote_code=trust_remote_code,
    )
    _conclude(trace, library.import_trace(trace, trace_format.value, output_root, options, progress=progress))


def _conclude(trace: Path, manifest: dict[str, Any]) -> None:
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
        warn(f"arrivals span {span:g} s, but request_rate is per a window of {window:g} s; set --window-seconds")
    summary = {"status": manifest["status"], "failures": contract["failures"], "thresholds": manifest["thresholds"]}
    print(json.dumps(summary, sort_keys=True))
    for check, lines in contract["failure_lines"].items():
        first = ", ".join(f"line {line}" for line in lines)
        complain(f"{trace}: {MEANINGS[check]} ({check}: {contract['failures'][check]}), first in {first}")
    if manifest["status"] != "pass":
        raise typer.Exit(InputError.exit_code)
