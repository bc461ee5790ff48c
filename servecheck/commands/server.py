"""`servecheck server`."""

import asyncio
import contextlib
import os
from functools import partial
from typing import Annotated, Any

import typer

from servecheck.commands.common import command_line, option
from servecheck.reference.server.options import Options

app = command_line()


def _count(description: str, least: int, most: int) -> Any:
    return typer.Option(metavar="N", min=least, max=most, help=description)


@app.command()
def server(
    host: Annotated[str, option("ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _count("The port to listen on; 0 takes a free one.", 0, 65535)] = 0,
    model: Annotated[str, option("NAME", "The base model's name.", "--model")] = Options.model,
    adapters: Annotated[int, _count("Further models that share the engine.", 0, 64)] = Options.adapters,
    context: Annotated[int, _count("The most tokens in a prompt and its reply.", 2, 1 << 16)] = Options.context,
    block_size: Annotated[int, _count("Tokens in a block of the KV cache.", 1, 1024)] = Options.block_size,
    pool_tokens: Annotated[int, _count("Tokens in the whole KV cache.", 2, 1 << 20)] = Options.pool_tokens,
    chunk: Annotated[int, _count("The most prompt tokens in one step.", 1, 4096)] = Options.chunk,
    speculate: Annotated[int, _count("Draft tokens for each sequence in one step.", 0, 16)] = Options.speculate,
    seed: Annotated[int, _count("Chooses the model's weights.", 0, 1 << 32)] = Options.seed,
) -> None:
    """Serve the reference OpenAI-style server until Ctrl-C. Its URL is the first line of output.

    Its model is a small transformer with random weights, so the text means nothing. The engine has a paged prefix
    cache, continuous batching, chunked prefill, preemption and lossless speculation.
    """
    options = Options(model, adapters, context, block_size, pool_tokens, chunk, speculate, seed)
    # The matrices are too small to gain from threads. numpy reads this setting when it is first imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from servecheck.reference.server.app import serve

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(options, host, port, partial(print, flush=True)))
