"""`servecheck parity`."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.agreement import add_agreement
from servecheck.commands.common import command_line, file_option
from servecheck.commands.figures import print_table
from servecheck.commands.fitness import ProfileName, Seed, Timeout, WorkerUrl, judging, new_report
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.parity import FEWEST_DRAFTS, PARITY, Parity
from servecheck.conformance.dspk.deployment.replay import MOST_DRAFTS, Replay
from servecheck.conformance.dspk.deployment.rounding import Differences
from servecheck.conformance.dspk.deployment.timed_connection import Line
from servecheck.conformance.dspk.deployment.trials import Trial, Trials
from servecheck.conformance.dspk.driver.link import is_must
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.messages import Hello
from servecheck.reference.dspk.profile import Profile, load_profile
from servecheck.reference.dspk.transport import Address
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted
from servecheck.terminal import progress, warn

app = command_line()
DRAFTS = 900
LOOKS = 1 / 4, 1, 2, 4
"""Multiples of the drafts. It stops at the first if they differ everywhere, and at a later one unless it is open."""
_MOST_SKIPPED, _MOST_SKIPPED_OF_A_CAPTURE = 0.01, 0.5


@dataclass
class _Comparison:
    """What has been gathered, however the run ends."""

    line: Line
    profile: Profile
    trials: list[Trial]
    skipped: int = 0
    parity: Parity | None = None

    def judge(self) -> Parity | None:
        if self.trials and not (self.parity and len(self.parity.differences.trials) == len(self.trials)):
            self.parity = Parity(Differences(list(self.trials), self.profile, self.line.session.window))
        return self.parity


@app.command()
def parity(
    worker: WorkerUrl,
    trusted: Annotated[str | None, typer.Option(metavar="URL", help="A worker that is known to be right.")] = None,
    capture: Annotated[Path | None, file_option("--capture", "A recording of one, as `tap` writes it.")] = None,
    profile: ProfileName = None,
    drafts: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help=f"How many to compare. Default: {DRAFTS}, or the first {MOST_DRAFTS} of a capture."
        ),
    ] = None,
    timeout: Timeout = 10,
    seed: Seed = 0,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Compare a DSPK worker's drafts with a trusted worker's, or with a capture's, and tell rounding from a fault.

    It evicts the engines of both workers. Exit code: 0 they agree up to rounding, 1 they differ by more or a rule is
    broken, 2 bad usage or they could not be compared.
    """
    if (trusted is None) == (capture is None):
        raise UsageError("give either --trusted URL or --capture FILE")
    report = new_report(Settings(worker=worker, profile=profile, timeout=timeout, seed=seed))
    comparison = _Comparison(Line(Address.parse(worker), timeout, seed), load_profile(profile), [])
    check_outputs({Format.JSON: json, Format.HTML: html}, [profile, capture])
    with judging(comparison.line, report):
        if capture:
            report.targets["trusted"] = str(capture)
            _with_capture(comparison, capture, drafts or MOST_DRAFTS)
        else:
            other = Line(Address.parse(trusted or ""), timeout, seed, "trusted worker")
            report.targets["trusted"] = str(other.address)
            with _trusting(other):
                _with_worker(comparison, other, drafts or DRAFTS, seed)
    report.targets = dict(sorted(report.targets.items()))
    _add_verdict(report, comparison)
    conclude(report, json, html)


@contextlib.contextmanager
def _trusting(line: Line) -> Iterator[None]:
    with contextlib.closing(line):
        yield
    if broken := next(filter(is_must, line.audit.counts), None):
        raise CannotRun(f"{line.name} itself breaks {broken}: {line.audit.findings[broken][0]}")


def _with_worker(comparison: _Comparison, trusted: Line, drafts: int, seed: int) -> None:
    worker = comparison.line
    trusted.discover(comparison.profile)
    worker.discover(comparison.profile, trusted.name)
    _warn_of_identities(worker, trusted.session.facts.hello)
    if worker.reaches_same_worker(trusted):
        raise CannotRun(f"{worker.address} and {trusted.address} lead to one worker, which always agrees with itself")
    gathering = Trials(worker, trusted, seed)
    comparison.trials = gathering.trials
    try:
        for times in LOOKS:
            with progress("comparing drafts", max(times, 1) * drafts) as advance:
                advance(len(gathering.trials))
                gathering.gather(math.ceil(times * drafts), advance)
            judged = comparison.judge()
            if not judged or (judged.differs_everywhere if times < 1 else not judged.is_open):
                break
    finally:
        comparison.skipped = gathering.skipped
    _require_most(comparison, _MOST_SKIPPED)


def _with_capture(comparison: _Comparison, path: Path, drafts: int) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file; a capture is read more than once, so it cannot be a pipe")
    try:
        replay = Replay(path, drafts)
        comparison.line.discover(replay.profile(comparison.profile), str(path))
        _warn_of_identities(comparison.line, replay.hello)
        try:
            with progress(f"replaying {path}", 2 * path.stat().st_size) as advance:
                replay.run(comparison.line, advance)
        finally:
            comparison.trials, comparison.skipped = replay.trials(), replay.skipped
    except InputError as error:  # exit code 1 would say that the worker differs
        raise CannotRun(str(error)) from None
    if replay.stopped_at:
        warn(f"{path} was compared up to line {replay.stopped_at}; --drafts allows more")
    _require_most(comparison, _MOST_SKIPPED_OF_A_CAPTURE)


def _warn_of_identities(worker: Line, trusted: Hello) -> None:
    own = worker.session.facts.hello
    if (own.drafter_identity, own.markov_identity) != (trusted.drafter_identity, trusted.markov_identity):
        warn("the two state different identities; their drafts are compared all the same")


def _require_most(comparison: _Comparison, most_skipped: float) -> None:
    asked = len(comparison.trials) + comparison.skipped
    if not asked:
        raise CannotRun("there is no draft to compare")
    if comparison.skipped > most_skipped * asked:
        raise CannotRun(
            f"{comparison.skipped} of {counted(asked, 'draft')} could not be compared: "
            "one side gave none, or its window had another size"
        )


def _add_verdict(report: Report, comparison: _Comparison) -> None:
    case = CaseResult(PARITY, (PARITY,))
    report.cases.append(case)
    if not (judged := comparison.judge()):
        return
    if judged.differs:
        case.outcome, case.findings = Status.PASSED, (judged.finding(),)
    elif report.errors or report.interrupted:
        pass
    elif len(comparison.trials) < FEWEST_DRAFTS and not judged.is_identical:
        case.outcome = Status.UNDECIDED
        case.reason = f"it takes {FEWEST_DRAFTS} drafts to tell rounding from a fault, and there are too few"
        report.errors.append(case.reason)
    elif judged.is_open:
        case.outcome, case.reason = Status.UNDECIDED, "the differences hint at more than rounding, but do not prove it"
        report.errors.append(f"{case.reason}; compare more drafts")
    else:
        case.outcome = Status.PASSED
    add_agreement(report, judged, comparison.skipped)
    for table in report.tables[:2]:
        print_table(table)
