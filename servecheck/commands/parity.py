"""`servecheck parity`."""

from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.traffic import ProfileName, Seed, Timeout, WorkerUrl
from servecheck.conformance.dspk.deployment.parity import DRAFTS_FROM_FILE, DRAFTS_FROM_WORKER, ParityRun
from servecheck.conformance.settings import Settings
from servecheck.reference.errors import UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reports.sections.parity import add_agreement
from servecheck.terminal import progress, warn

app = command_line()
_TRUSTED_HELP = "A worker that is known to be right, or an .npz dump of a trusted drafter's inputs and drafts."
_DRAFTS_HELP = f"How many drafts to compare. Default: {DRAFTS_FROM_WORKER}, or the first {DRAFTS_FROM_FILE} of a file."


@app.command()
def parity(
    worker: WorkerUrl,
    trusted: Annotated[str | None, typer.Option(metavar="URL|FILE", help=_TRUSTED_HELP)] = None,
    capture: Annotated[Path | None, file_option("--capture", "A capture of a trusted worker, from `tap`.")] = None,
    profile: ProfileName = None,
    drafts: Annotated[int | None, typer.Option(metavar="N", min=1, help=_DRAFTS_HELP)] = None,
    timeout: Timeout = 10,
    seed: Seed = 0,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Compare a DSPK worker's drafts with trusted ones, and tell rounding differences from a fault.

    This ends the session of any engine that is using either worker. Exit code: 0 they agree up to rounding, 1 they
    differ by more or a rule is broken, 2 bad usage or they could not be compared.
    """
    if (trusted is None) == (capture is None):
        raise UsageError("give either --trusted URL or --capture FILE; --trusted also takes an .npz file")
    run = ParityRun(Settings(worker=worker, profile=profile, timeout=timeout, seed=seed), progress, warn)
    check_outputs({Format.JSON: json, Format.HTML: html}, [profile, capture, trusted])
    is_dump = trusted and "://" not in trusted and (Path(trusted).exists() or trusted.lower().endswith(".npz"))
    source = Path(str(trusted)) if is_dump else str(trusted)
    report = run.run(capture or source, drafts, is_capture=capture is not None)
    if run.evidence:
        add_agreement(report, run.evidence, run.pool.skipped)
    conclude(report, json, html)
