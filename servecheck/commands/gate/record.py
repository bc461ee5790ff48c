"""`servecheck gate record`."""

from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import file_option, option
from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable
from servecheck.terminal import progress, warn


def record(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder for the bundle.")],
    prompt: Annotated[Path, file_option("--prompt", "A long text, sent first with nothing cached.")],
    server_cmd: Annotated[str | None, option("CMD", "Start this server on {port} for each sample.")] = None,
    url: Annotated[str | None, option("URL", "Use this running server instead.", "--url")] = None,
    model: Annotated[str | None, option("NAME", "The model to ask for.  [default: the server's only one]")] = None,
    model_file: Annotated[Path | None, file_option("--model-file", "The model file, to record its SHA-256.")] = None,
    extension: Annotated[
        str, option("TEXT", "The message added in the second request.")
    ] = "Now say that in one sentence.",
    max_tokens: Annotated[int, option("N", "The token limit of each response.")] = 16,
    samples: Annotated[int, option("N", "How many times to send both requests.")] = 3,
    max_busy: Annotated[float | None, option("PERCENT", "Stop if this host is busier before a sample.")] = None,
    timeout: Annotated[float, option("SECONDS", "How long one whole response may take.")] = 600.0,
    startup_timeout: Annotated[float, option("SECONDS", "How long the server may take to start.")] = 600.0,
) -> None:
    """Time a long prompt on an OpenAI-style server, first uncached and then cached, and save the evidence as a bundle.

    Exit code: 0 the bundle is written, 1 the responses would not pass the gate, 2 bad usage or nothing answers.
    """
    # These are imported here so that `gate check` need not load the HTTP client.
    from servecheck.conformance.process.server import ServerCommand
    from servecheck.reference.gate.record import recording

    if (server_cmd is None) == (url is None):
        raise UsageError("give either --server-cmd or --url")
    command = ServerCommand(server_cmd, startup_timeout) if server_cmd else None
    options = recording.RecordOptions(
        prompt=prompt,
        model=model,
        model_file=model_file,
        extension=extension,
        max_tokens=max_tokens,
        samples=samples,
        max_busy=max_busy,
        timeout=timeout,
    )
    checked = recording.record(directory, command.running if command else str(url), options, warn, progress)
    for finding in checked.faults:
        warn(printable(str(finding)))
    result = checked.result or {}
    cold, prefix = (1000 * result[phase]["mean_first_visible_event_seconds"] for phase in ("cold", "prefix_extension"))
    times = f"the first token came after {cold:.1f} ms cold, and {prefix:.1f} ms with the prefix cached"
    print(f"{printable(str(directory))}: {samples} samples of {result['prompt_tokens']} prompt tokens; {times}")
