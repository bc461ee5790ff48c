"""`servecheck cache record`, `import` and `info`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.cache.replay import TracePath, open_trace
from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION, permissions_like
from servecheck.reference.errors import InputError
from servecheck.reference.files import inherited_descriptor, read_text
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted, printable
from servecheck.spec.cache.constants import BASIC_TOP_M
from servecheck.terminal import progress, warn

Output = Annotated[Path, typer.Argument(metavar="OUTPUT", help="The trace to write.")]
Field = Annotated[str, typer.Option(metavar="NAME", help="The field of a JSON line that holds the picks.")]
Layers = Annotated[int | None, typer.Option(min=1, metavar="N", help="The layers of a flat capture, with dense ones.")]


def record(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    text: Annotated[Path, typer.Argument(metavar="TEXT", help="A UTF-8 text file.")],
    output: Output,
    top_m: Annotated[int, typer.Option(min=1, help="Candidates to keep in a record.")] = BASIC_TOP_M,
    context: Annotated[int, typer.Option(min=1, help="Tokens that the model reads at a time.")] = 1024,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Stop after this many tokens.")] = None,
    device: Annotated[str, typer.Option(help="A PyTorch device.")] = "cpu",
) -> None:
    """Record a trace: a Hugging Face mixture-of-experts model reads a text."""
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
        shape = recorder.record(tokens, output, top_m, context, permissions_like(text), advance)
    _announce(output, shape, f"; replay takes --top-k {recorder.top_k} from it" if recorder.top_k else "")


def import_(
    source: Annotated[Path, typer.Argument(metavar="PICKS", help="A .npy array, JSON Lines or a CSV of picks.")],
    output: Output,
    experts: Annotated[int | None, typer.Option(min=1, max=MAX_DIMENSION, help="The model's experts a layer.")] = None,
    field: Field = "layers",
    layers: Layers = None,
    top_k: Annotated[int | None, typer.Option(min=1, metavar="N", help="The picks a token of a flat capture.")] = None,
) -> None:
    """Make an ids-only trace from another tool's capture of picks."""
    from servecheck.reference.cache.importing import Source, import_capture

    check_outputs({Format.Q4RT: output}, [source])
    shape, notes = import_capture(Source(source, top_k, layers, experts, field), output)
    for note in notes:
        warn(note)
    _announce(output, shape, f"; replay takes --top-k {shape[3]} from it")


def _announce(output: Path, shape: tuple[int, ...], advice: str) -> None:
    # The trace itself may be going to stdout.
    stream = sys.stdout if output.is_file() and inherited_descriptor(output) is None else sys.stderr
    print(f"{printable(str(output))}: {_shape(*shape)}{advice}", file=stream)


def _shape(*sizes: int) -> str:
    return ", ".join(map(counted, sizes, ("token", "layer", "expert", "candidate"))) + " a record"


def info(
    path: TracePath,
    top_k: Annotated[int | None, typer.Option(help="The model's picks per token. Default: the trace's.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each layer's skew.")] = False,
) -> None:
    """Show a trace's shape, validity and expert skew. Exit code 1 if it is invalid."""
    from statistics import fmean

    from servecheck.reference.cache.info import describe

    trace = open_trace(path)
    facts = describe(trace, top_k)
    if as_json:
        print(json.dumps(facts))
    else:
        print("shape  ", _shape(trace.tokens, trace.layers, trace.experts, trace.top_m))
        print("logits ", "none (ids only)" if trace.ids_only else "fp16")
        print("valid  ", "yes" if facts["valid"] else "no")
        print("picks  ", facts["top_k"] or "not stated; give --top-k to see how unevenly experts are picked")
        if facts["skew"]:
            print(f"skew of the top {facts['top_k']}, over layers".ljust(40), "   least     mean     most")
            for name, label, style in (
                ("busiest_tenth_share", "picks of the busiest 10% of experts", "8.1%"),
                ("gini", "Gini coefficient", "8.3f"),
                ("unused_experts", "experts never picked", "8.1f"),
            ):
                values = [layer[name] for layer in facts["skew"]]
                print(f"  {label:38}", *(format(measure(values), style) for measure in (min, fmean, max)))
    if facts["fault"]:
        raise InputError(facts["fault"])
