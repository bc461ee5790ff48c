"""Tests for whether an edited conversation still shows the same failure. There is one for each kind of failure.

They take far fewer trials than a verdict does, since a mistake here can only make an explanation less accurate.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import pytest

from servecheck.conformance.cases import Violation
from servecheck.conformance.dspk.diagnosis.conversation import Conversation, span
from servecheck.conformance.dspk.drafts import history as histories
from servecheck.conformance.dspk.drafts.comparison import excess, two_conversations
from servecheck.conformance.dspk.drafts.distance import DraftField, in_words, widest
from servecheck.conformance.dspk.drafts.history import EVERY_ROW, UNCHANGED, DataChange, DraftKey, HistoryRun
from servecheck.conformance.dspk.drafts.noise import Pair, noise_of
from servecheck.conformance.dspk.drafts.paired_runs import PairedRuns
from servecheck.conformance.dspk.driver.link import is_must
from servecheck.conformance.dspk.driver.transcript import LoggedExchange, session_lines
from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.conformance.dspk.session import Session, WorkerDraft
from servecheck.conformance.evidence.conditions import Search, StopSearchError
from servecheck.reference.dspk.describe import describe
from servecheck.reference.findings import Finding, Message

MAX_RESTARTS = 25
MAX_ROWS_PROBED = 128
ROUTE_TRIALS = 4
"""For a worker that rounds, a difference must show with all but one of this many sets of random rows."""


class Symptom(ABC):
    """One kind of failure. `session` is used for the trials, and for nothing else."""

    needs_margins = False
    """Whether the test would lose sensitivity without margins and full-length drafts."""

    def __init__(self, session: Session) -> None:
        self.session, self._restarts = session, 0

    def shows_in(self, conversation: Conversation) -> bool:
        session = self.session
        session.judge, session.judge_findings = WorkerJudge(), {}
        shown = False
        # A different failure, or a request beyond the worker's limits, does not count as this failure.
        with contextlib.suppress(Violation, pytest.skip.Exception):
            shown = self._test(conversation)
        if session.lost:
            session.lost = None
            session.disconnect()
            self._restarts += bool(session.target.recover())
            if session.target.gone or session.target.timeouts or self._restarts > MAX_RESTARTS:
                raise StopSearchError
        return shown

    @abstractmethod
    def _test(self, conversation: Conversation) -> bool: ...

    @abstractmethod
    def restate(self, finding: Finding, conversation: Conversation) -> Finding:
        """The finding as it applies to this conversation, which must be the last one that showed the failure."""


def _mask(conversation: Conversation) -> int:
    return conversation.entries()[conversation.target_key].mask


class WrongReply(Symptom):
    """The reply breaks a rule, or there is no reply."""

    def __init__(self, session: Session, original: Finding, is_status: bool) -> None:
        super().__init__(session)
        self._original, self._is_status, self._datasets = original, is_status, itertools.count()
        self._seen: tuple[Finding, LoggedExchange] | None = None

    def _test(self, conversation: Conversation) -> bool:
        run = HistoryRun(self.session, next(self._datasets), UNCHANGED, 0)
        self.session.restart()
        self.session.judge_decides = True
        with contextlib.suppress(Violation):
            conversation.send(run)
        steps = len({index for index, _ in conversation.entries()})
        for finding, exchange in self.session.judge_findings.values():
            in_target = finding.where.endswith(f", slot {conversation.slot}") or ", slot " not in finding.where
            if exchange is self.session.latest and run.steps == steps and in_target and self._is_same(finding):
                self._seen = finding, exchange
                return True
        return False

    def _is_same(self, finding: Finding) -> bool:
        """The rule that the judge names for a wrong status depends on the requests before it, so it may change."""
        original = self._original
        same_field = finding.field.rpartition(".")[2] == original.field.rpartition(".")[2]
        return same_field and (finding.rule == original.rule or (self._is_status and is_must(finding.rule)))

    def restate(self, finding: Finding, conversation: Conversation) -> Finding:
        assert self._seen
        seen, exchange = self._seen
        lines = session_lines(exchange)
        if exchange.reply is not None:  # show the fields of the wrong entry, or else those of the headers
            reply, part = describe(exchange.reply, reply=True), seen.field.rpartition(".")[0]
            fields = (field for field in reply.fields if field[0].rpartition(".")[0] == part)
            lines[-1] = replace(reply, fields=tuple(fields))
        evidence = Message("The shortest conversation that fails, in a new session:"), *lines
        return replace(seen, exchange=evidence)


class _DraftSymptom(Symptom):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.noise = noise_of(session)
        self.needs_margins = not self.noise.is_exact

    def _runs(self, conversation: Conversation) -> tuple[PairedRuns, DraftKey]:
        runs = PairedRuns(self.session, conversation.send, _mask(conversation), own_sessions=True)
        key = runs.first.steps, conversation.slot
        if key not in runs.first.drafts:
            pytest.skip("the target is not drafted")
        return runs, key

    def _moves(self, runs: PairedRuns, key: DraftKey, change: DataChange) -> bool:
        return bool(runs.effects(0, change).get(key)) if self.noise.is_exact else not runs.unaffected(change, [key])


class UnreadRow(_DraftSymptom):
    """The row at the conversation's `position` has no effect on the draft."""

    def _test(self, conversation: Conversation) -> bool:
        runs, key = self._runs(conversation)
        window, age = runs.first.window_of(key), conversation.target.anchor_pos - 1 - (conversation.position or 0)
        if not 0 <= age < len(window) or self._moves(runs, key, DataChange((window[-1 - age],))):
            return False
        self._draft, self._age = runs.first.drafts[key], age
        return True

    def find_in(self, conversation: Conversation) -> Conversation | None:
        """Look for a row that has no effect on the draft, first at the edges of entries and of the ring buffer.

        Returns the conversation with that row's position, or None.
        """
        end, window = conversation.target.anchor_pos, self.session.window
        edges = [end - end % window, end - end % window - 1]
        for start, stop in (span(each.wire) for each in conversation.entries().values()):
            edges += start, stop - 1
        every = range(end - 1, end - 1 - min(window, MAX_ROWS_PROBED), -1) if self.noise.is_exact else ()
        positions = (at for at in dict.fromkeys((*edges, *every)) if max(0, end - window) <= at < end)
        return next(filter(self.shows_in, (conversation._replace(position=at) for at in positions)), None)

    def restate(self, finding: Finding, conversation: Conversation) -> Finding:
        rows = len(self._draft.window)
        place = f", row {rows - self._age} of the {rows} in its window," if rows > 1 else ""
        expected = (
            f"the row at position {conversation.position}{place} to affect the draft for slot {conversation.slot}"
        )
        heading = Message(f"The shortest conversation in which replacing row {conversation.position} changes nothing:")
        evidence = heading, *session_lines(self._draft.exchange, conversation.slot)
        return Finding(finding.rule, expected, "no effect", exchange=evidence)


class DeadDataRead(_DraftSymptom):
    """The draft changes with data outside its window."""

    def _test(self, conversation: Conversation) -> bool:
        runs, key = self._runs(conversation)
        dead_rows = sorted(set(runs.first.sent.values()).difference(runs.first.window_of(key)))
        if not self._moves(runs, key, DataChange(set(dead_rows), dead=True)):
            return False
        self._seen = runs, key, dead_rows
        return True

    def restate(self, finding: Finding, conversation: Conversation) -> Finding:
        runs, key, dead_rows = self._seen
        with Search(dead_rows, lambda rows: self._moves(runs, key, DataChange(set(rows)))) as search:
            by_rows = bool(dead_rows) and search.fails(dead_rows)
            if by_rows:
                search.drop_parts(list, lambda _, kept: kept or None)
        change, what = DataChange(dead=True), "the generation, or the anchor token of another entry"
        if by_rows:
            rows = [(at, e.wire, n) for (at, _), e in conversation.entries().items() for n in range(e.wire.n_rows)]
            request, wire, offset = rows[search.failing[0]]
            what = f"the row at position {wire.first_pos + offset} of slot {wire.slot} in request {request + 1}"
            what += f" (with {len(search.failing) - 1} more)" if len(search.failing) > 1 else ""
            change = DataChange(set(search.failing))
        pair = runs.pairs(0, change)[key]
        expected = f"the draft for slot {conversation.slot} not to depend on {what}, which is not in its window"
        evidence = two_conversations(pair, f"which differs only in {what}")
        return Finding(finding.rule, expected, _difference(pair), exchange=evidence)


class RouteMatters(_DraftSymptom):
    """The draft differs from the one that the same rows give when a single entry sends them all.

    That entry goes to `slot`, or to the same slot if `slot` is None.
    """

    slot: int | None = None

    def _test(self, conversation: Conversation) -> bool:
        trials, misses = (1, 0) if self.noise.is_exact else (ROUTE_TRIALS, 1)
        change = UNCHANGED if self.noise.is_hash else DataChange(EVERY_ROW, self.noise.amplified)
        for dataset in range(trials):
            run = histories.run_history(self.session, conversation.send, dataset, change, _mask(conversation))
            if (draft := run.drafts.get((run.steps, conversation.slot))) is None:
                return False
            pair = draft, self._in_one_piece(draft, conversation, dataset)
            if excess(self.noise, pair).keys() - (set() if self.noise.is_exact else {DraftField.TOKENS}):
                differing = pair
            elif (misses := misses - 1) < 0:
                return False
        self._pair = differing
        return True

    def _in_one_piece(self, draft: WorkerDraft, conversation: Conversation, dataset: int) -> WorkerDraft:
        session, wire, slot = self.session, draft.entry, conversation.slot if self.slot is None else self.slot
        planned = conversation.entries()[conversation.target_key]
        kept: dict[str, Any] = {"anchor_token": wire.anchor_token, "mask": planned.mask, "seed": planned.seed}
        if planned.mask:  # everything that the draws are keyed by
            kept |= {"generation": wire.generation, "step_id": conversation.last.step_id}

        def history(s: HistoryRun) -> None:
            session.load(
                draft.window, wire.anchor_pos - len(draft.window), slot=slot, margin=session.has_margin, **kept
            )

        histories.run_history(session, history, dataset, mask=planned.mask)
        return session.drafts[slot]

    def restate(self, finding: Finding, conversation: Conversation) -> Finding:
        second = "which sends the same window in one piece" + ("" if self.slot is None else f" to slot {self.slot}")
        expected = f"the same draft for slot {conversation.slot} in both conversations below"
        advice = finding.actual.partition(". ")[2]
        actual = f"{_difference(self._pair)}. {advice}" if advice else _difference(self._pair)
        return Finding(finding.rule, expected, actual, exchange=two_conversations(self._pair, second))


def _difference(pair: Pair) -> str:
    return f"a difference of {in_words(widest(*pair))}"
