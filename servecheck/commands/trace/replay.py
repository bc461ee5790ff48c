"""`servecheck trace replay`."""

import contextlib
import gc
import resource
from typing import Annotated

import typer

from servecheck.commands.common import option
from servecheck.commands.reporting import HtmlReport, JsonReport, JunitReport, conclude
from servecheck.commands.trace.options import Folder, OneThreshold, bundle_files
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.terminal import progress, warn


def replay(
    folder: Folder,
    url: Annotated[str, option("URL", "The server: http://HOST:PORT. Its key comes from SERVECHECK_API_KEY.", "--url")],
    model: Annotated[str | None, option("NAME", "The model to ask for.  [default: the server's only one]")] = None,
    sampling_u_max: OneThreshold = None,
    speed: Annotated[float | None, option("X", "Send X times as fast as the trace.  [default: 1]")] = None,
    concurrency: Annotated[int | None, option("N", "Ignore the trace's times, and keep N requests running.")] = None,
    limit: Annotated[int | None, option("N", "Send only the first N requests.")] = None,
    timeout: Annotated[float, option("SECONDS", "How long one whole response may take.")] = 600.0,
    seed: Annotated[int | None, option("N", "Seeds the token ids of a bundle without text.  [default: random]")] = None,
    vocab_size: Annotated[int | None, option("N", "Keep those ids below N.  [default: the server's, or 32000]")] = None,
    min_hit_rate: Annotated[float | None, option("SHARE", "Fail if the hit rate is below this, from 0 to 1.")] = None,
    max_ttft: Annotated[float | None, option("SECONDS", "Fail if the p99 time to the first token is longer.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="A broken SHOULD fails too.")] = False,
    json: JsonReport = None,
    junit: JunitReport = None,
    html: HtmlReport = None,
) -> None:
    """Send a bundle's requests to an OpenAI-style server, check every response, and measure hit rate and latency.

    Exit code: 0 the server kept every MUST rule, 1 it did not, 2 bad usage, nothing answers, or the figures are void
    because the server's cache was already warm or this client fell behind.
    """
    # These are imported here so that the other subcommands need not load the HTTP client and numpy.
    from servecheck.conformance.trace.replay.verdict import judge_replay
    from servecheck.reference.trace.replay.sending import ReplayOptions, send
    from servecheck.reference.trace.replay.workload import open_workload
    from servecheck.reports.sections.replay import describe_replay

    if limit is not None and limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    options = ReplayOptions(
        model=model,
        speed=speed,
        concurrency=concurrency,
        timeout=timeout,
        seed=seed,
        vocab_size=vocab_size,
        min_hit_rate=min_hit_rate,
        max_ttft=max_ttft,
    )
    check_outputs({Format.JSON: json, Format.HTML: html, Format.JUNIT: junit}, bundle_files(folder))
    with contextlib.suppress(ValueError, OSError):  # each running request needs a file descriptor
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with open_workload(folder, sampling_u_max, limit) as workload:
        gc.freeze()  # otherwise a garbage collection that scans every loaded module would delay requests
        with progress("Replaying", workload.size) as advance:
            replayed = send(workload, url, options, advance)
        report, rows = judge_replay(replayed, strict)
    describe_replay(report, rows, replayed, str(folder))
    if model and (doubt := replayed.server.model.doubt):
        warn(f"{doubt}, and may have answered with another")
    conclude(report, json, html, junit)
