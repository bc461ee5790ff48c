"""One run of `servecheck parity`: how many drafts it collects, and the verdict on them."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.compared_drafts import DraftPool, require_same_shape
from servecheck.conformance.dspk.deployment.differences import Differences
from servecheck.conformance.dspk.deployment.draft_dump import DraftDump
from servecheck.conformance.dspk.deployment.episodes import Episodes
from servecheck.conformance.dspk.deployment.evidence import MIN_DRAFTS, PARITY, Evidence
from servecheck.conformance.dspk.deployment.replay import CaptureReplay
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.driver.link import is_must
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.messages import Hello
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.progress import Progress
from servecheck.reference.text import counted

DRAFTS_FROM_WORKER, DRAFTS_FROM_FILE = 900, 5000
CHECKPOINTS = 1 / 4, 1, 2, 4
"""When to evaluate the drafts from two workers, as multiples of the number asked for. The run stops at the first
checkpoint if the workers differ in all parts of the traffic, and at a later one unless the result is still unclear."""
_MAX_SKIPPED, _MAX_SKIPPED_OF_CAPTURE = 0.01, 0.5
"""The share of drafts that may be impossible to compare. A capture has more, after each reply that was lost."""


class ParityRun:
    def __init__(self, settings: Settings, progress: Progress, warn: Callable[[str], None]) -> None:
        self.pool = DraftPool()
        self.evidence: Evidence | None = None
        """The evaluation of the pool, or None if it has no draft."""
        self._worker, self._profile = TimedConnection(settings), load_profile(settings.profile)
        self._progress, self._warn = progress, warn

    def run(self, trusted: str | Path, drafts: int | None, *, is_capture: bool = False) -> Report:
        """Compare with the worker at a URL, a dump or a capture. A run that ends early reports what it has."""
        report = Report(self._worker.settings, targets={"trusted": str(trusted)}, private=isinstance(trusted, Path))
        with self._worker.reporting(report):
            if isinstance(trusted, Path):
                compare = self._compare_with_capture if is_capture else self._compare_with_dump
                compare(trusted, drafts or DRAFTS_FROM_FILE)
            else:
                other = TimedConnection(replace(self._worker.settings, worker=trusted), "trusted worker")
                with contextlib.closing(other):
                    self._compare_with_worker(other, drafts or DRAFTS_FROM_WORKER)
        report.cases.append(case := CaseResult(PARITY, (PARITY,)))
        evidence = self._evaluate()
        if evidence and evidence.differs:
            case.outcome, case.findings = Status.PASSED, (evidence.finding(),)
        elif evidence and not (report.errors or report.interrupted):
            if len(self.pool.compared) < MIN_DRAFTS and not evidence.is_identical:
                case.reason = f"it takes at least {MIN_DRAFTS} drafts to tell rounding from a fault"
            elif evidence.is_unclear:
                case.reason = "the differences suggest more than rounding, but do not prove it"
            case.outcome = Status.UNDECIDED if case.reason else Status.PASSED
            if case.reason:
                report.errors.append(f"{case.reason}; compare more drafts")
        return report

    def _evaluate(self) -> Evidence | None:
        evaluated = len(self.evidence.differences.compared) if self.evidence else 0
        if len(self.pool.compared) > evaluated:
            self.evidence = Evidence(Differences(list(self.pool.compared), self._profile, self._worker.session.window))
        return self.evidence

    def _compare_with_worker(self, trusted: TimedConnection, drafts: int) -> None:
        worker, hello = self._worker, trusted.discover(self._profile).facts.hello
        require_same_shape(worker.discover(self._profile, trusted.name).facts.hello, hello, "the trusted worker")
        self._warn_of_other_identities(hello)
        if worker.reaches_same_worker(trusted):
            raise CannotRun(f"{worker.address} and {trusted.address} lead to one worker, which agrees with itself")
        episodes = Episodes(worker, trusted)
        for multiple in CHECKPOINTS:
            with self._progress("comparing drafts", max(multiple, 1) * drafts) as advance:
                advance(self.pool.requested)
                while (before := self.pool.requested) < math.ceil(multiple * drafts):
                    episodes.run_one(self.pool)
                    advance(self.pool.requested - before)
            evidence = self._evaluate()
            if not evidence or (evidence.differs_everywhere if multiple < 1 else not evidence.is_unclear):
                break
        self._require_enough_compared(_MAX_SKIPPED)
        if broken := next(filter(is_must, trusted.audit.counts), None):
            raise CannotRun(f"{trusted.name} itself breaks {broken}: {trusted.audit.findings[broken][0]}")

    def _compare_with_capture(self, path: Path, drafts: int) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file; a capture is read more than once, so it cannot be a pipe")
        try:
            replay = CaptureReplay(path, drafts)
            self._worker.discover(replay.profile(self._profile), str(path))
            self._warn_of_other_identities(replay.hello)
            with self._progress(f"replaying {path}", 2 * path.stat().st_size) as advance:
                replay.run(self._worker, self.pool, advance)
        except InputError as error:  # its exit code is 1, which here would mean that the worker differs
            raise CannotRun(str(error)) from None
        if replay.stopped_at:
            self._warn(f"{path} was compared up to line {replay.stopped_at}; raise --drafts to compare more")
        self._require_enough_compared(_MAX_SKIPPED_OF_CAPTURE)

    def _compare_with_dump(self, path: Path, drafts: int) -> None:
        dump = DraftDump(path)
        self._worker.discover(self._profile)
        with self._progress(f"comparing with {path}", min(drafts, dump.drafts)) as advance:
            dump.run(self._worker, self.pool, drafts, advance)
        if dump.drafts > drafts:
            self._warn(f"only {drafts} of the {dump.drafts} drafts in {path} were compared; raise --drafts for more")
        self._require_enough_compared(_MAX_SKIPPED)

    def _warn_of_other_identities(self, trusted: Hello) -> None:
        own = self._worker.session.facts.hello
        if (own.drafter_identity, own.markov_identity) != (trusted.drafter_identity, trusted.markov_identity):
            self._warn("the two drafters state different identities; comparing their drafts anyway")

    def _require_enough_compared(self, max_skipped_share: float) -> None:
        if not self.pool.requested:
            raise CannotRun("there is no draft to compare")
        if self.pool.skipped > max_skipped_share * self.pool.requested:
            raise CannotRun(
                f"{self.pool.skipped} of {counted(self.pool.requested, 'draft')} could not be compared: "
                "one side gave none, or its window had another size"
            )
