"""The options of `servecheck cache record`, `import` and `info`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.cache.replay import TracePath, open_trace
from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION
from servecheck.reference.errors import InputError
from servecheck.reference.files import is_private, read_text
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reports.sections.cache_trace import print_info, print_written
from servecheck.spec.cache.layouts import BASIC_TOP_M
from servecheck.terminal import progress, warn

Output = Annotated[Path, typer.Argument(metavar="OUTPUT", help="The trace to write.")]
Field = Annotated[str, typer.Option(metavar="NAME", help="The key under which a JSON line holds the picks.")]
Layers = Annotated[int | None, typer.Option(min=1, metavar="N", help="All of the model's layers, for SGLang captures.")]


def record(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model's name, or its folder.")],
    text: Annotated[Path, typer.Argument(metavar="TEXT", help="A UTF-8 text file.")],
    output: Output,
    top_m: Annotated[
        int, typer.Option(min=1, help="How many of the best experts to store per token and layer.")
    ] = BASIC_TOP_M,
    context: Annotated[int, typer.Option(min=1, help="How many tokens the model reads at a time.")] = 1024,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Stop after this many tokens.")] = None,
    device: Annotated[str, typer.Option(help="A PyTorch device.")] = "cpu",
) -> None:
    """Run a Hugging Face mixture-of-experts model on a text, and record its routers' choices as a trace."""
    check_outputs({Format.Q4RT: output}, [text])
    content = read_text(text).replace("\r\n", "\n")
    if not content.strip():
        raise InputError(f"{text}: holds no text")
    from transformers.utils import logging

    from servecheck.reference.cache.importing.recording import Recorder

    if not sys.stderr.isatty():
        logging.disable_progress_bar()  # type: ignore[no-untyped-call, unused-ignore]
    recorder = Recorder(model, device)
    tokens = recorder.tokenize(content)[:max_tokens]
    if not tokens:
        raise InputError(f"{text}: the tokenizer of {model} makes no tokens of it")
    with progress("recording", len(tokens)) as advance:
        shape, top_k, notes = recorder.record(tokens, output, top_m, context, is_private(text, output.parent), advance)
    for note in notes:
        warn(note)
    print_written(output, shape, top_k)


def import_(
    source: Annotated[Path, typer.Argument(metavar="PICKS", help="A .npy array, JSON Lines or a CSV of picks.")],
    output: Output,
    experts: Annotated[int | None, typer.Option(min=1, max=MAX_DIMENSION, help="The experts in each layer.")] = None,
    field: Field = "layers",
    layers: Layers = None,
    top_k: Annotated[int | None, typer.Option(min=1, metavar="N", help="Picks per token, for SGLang captures.")] = None,
) -> None:
    """Convert another tool's capture of picked experts to a trace without logits."""
    from servecheck.reference.cache.importing import Source, import_capture

    check_outputs({Format.Q4RT: output}, [source])
    shape, notes = import_capture(Source(source, top_k, layers, experts, field), output)
    for note in notes:
        warn(note)
    print_written(output, shape, top_k=shape[3])


def info(
    path: TracePath,
    top_k: Annotated[int | None, typer.Option(help="The model's picks per token. Default: the trace's.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with figures for each layer.")] = False,
) -> None:
    """Show a trace's shape and how unevenly its experts are picked. The exit code is 1 if a record is invalid."""
    from servecheck.reference.cache.info import describe

    facts = describe(open_trace(path), top_k)
    if as_json:
        print(json.dumps(facts))
    else:
        print_info(facts)
    if facts["fault"]:
        raise InputError(facts["fault"])
