"""What `bench` and `parity` share: their options, and a report that starts from the judged exchanges."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from servecheck.commands.traffic import audit_report
from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.timed_connection import Line
from servecheck.conformance.results import Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.errors import UsageError

WorkerUrl = Annotated[str, typer.Option("--worker", metavar="URL", help="The worker's tcp://, ofl:// or o1tcp:// URL.")]
ProfileName = Annotated[str | None, typer.Option("--profile", metavar="NAME|FILE", help="The shape of its model.")]
Timeout = Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="How long to wait for one answer.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Seeds the traffic.")]


def new_report(settings: Settings) -> Report:
    if problem := settings.problem():
        raise UsageError(problem)
    return Report(settings)


@contextlib.contextmanager
def judging(line: Line, report: Report) -> Iterator[None]:
    """However the block ends, the report gets the rules that the worker has kept and broken so far."""
    try:
        yield
    except CannotRun as error:
        report.errors.append(str(error))
    except KeyboardInterrupt:
        report.interrupted = True
    finally:
        line.close()
    judged = audit_report(line.audit, str(line.address), strict=False)
    report.targets |= judged.targets
    report.cases += [case for case in judged.cases if case.status is not Status.NOT_APPLICABLE]
