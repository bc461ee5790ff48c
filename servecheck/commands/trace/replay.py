"""`servecheck trace replay`."""

import contextlib
import gc
import resource
from typing import Annotated

import typer

from servecheck.commands.common import option
from servecheck.commands.reporting import HtmlReport, JsonReport, JunitReport, conclude
from servecheck.commands.trace.options import Folder, OneThreshold, bundle_files
from servecheck.conformance.settings import Settings
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted
from servecheck.terminal import progress, warn


def replay(
    folder: Folder,
    url: Annotated[str, option("URL", "The server: http://HOST:PORT. Its key comes from SERVECHECK_API_KEY.", "--url")],
    model: Annotated[str | None, option("NAME", "The model to ask for.  [default: the server's only one]")] = None,
    sampling_u_max: OneThreshold = None,
    speed: Annotated[float | None, option("X", "Send X times as fast as the trace.  [default: 1]")] = None,
    concurrency: Annotated[int | None, option("N", "Ignore the times, and keep N requests under way.")] = None,
    limit: Annotated[int | None, option("N", "Send only the first N requests.")] = None,
    timeout: Annotated[float, option("SECONDS", "How long one whole response may take.")] = 600.0,
    seed: Annotated[int, option("N", "Seeds the token ids of a bundle without text.")] = 0,
    vocab_size: Annotated[int | None, option("N", "Keep those ids below N.  [default: the server's, or 32000]")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="A broken SHOULD fails too.")] = False,
    json: JsonReport = None,
    junit: JunitReport = None,
    html: HtmlReport = None,
) -> None:
    """Send a bundle to an OpenAI-style server, judge every response, and measure hit rate and latency.

    Exit code: 0 the server kept every MUST, 1 it did not, 2 bad usage or nothing answers.
    """
    # The other subcommands can spare the HTTP client and numpy.
    from servecheck.reference.trace.replay.sending import ReplayOptions, send
    from servecheck.reference.trace.replay.workload import open_workload
    from servecheck.reports.sections.replay import replay_report

    if limit is not None and limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    options = ReplayOptions(
        model=model, speed=speed, concurrency=concurrency, timeout=timeout, seed=seed, vocab_size=vocab_size
    )
    check_outputs({Format.JSON: json, Format.HTML: html, Format.JUNIT: junit}, bundle_files(folder))
    with contextlib.suppress(ValueError, OSError):  # each request under way is an open file
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with open_workload(folder, sampling_u_max, limit, progress) as workload:
        if workload.empty_prompts:
            warn(f"left out {counted(workload.empty_prompts, 'request')} with an empty prompt")
        gc.freeze()  # or a collection that walks all the modules would hold requests up
        with progress("Replaying", len(workload.requests)) as advance:
            replayed = send(workload, url, options, advance)
        report, warnings = replay_report(str(folder), workload, replayed, options, Settings(strict=strict, seed=seed))
    for warning in warnings:
        warn(warning)
    conclude(report, json, html, junit)
