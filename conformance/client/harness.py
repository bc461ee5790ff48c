"""Connects one client to the simulated engine and to the faulty worker, and judges each round."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import Violation
from servecheck.conformance.client.canned_worker import CannedWorker
from servecheck.conformance.client.faulty_worker.catalogue import with_reconnect
from servecheck.conformance.client.faulty_worker.injection import PlannedFault, Trigger
from servecheck.conformance.client.faulty_worker.server import ChaosServer, ClientConnection
from servecheck.conformance.client.generated import RequestPlan, RoundPlan, RowPattern, SimulatedEngine, same_for
from servecheck.conformance.client.judge import Round, RoundJudge, draft_findings
from servecheck.conformance.client.target import DEADLINE, ClientAdapter, ClientSettings, Setup
from servecheck.conformance.client.transcript import Transcript
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import Address
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted

RECOVERS, HANG_UP = "dspk.client.recovers", "dspk.client.hang-up"
GRACE_SECONDS, GRACE_BYTES_A_SECOND = 0.15, 4e6
"""A round may exceed its deadline by 0.15 s, plus the time that its rows take to cross the adapter at 4 MB/s."""
RECOVERY_SECONDS, RECOVERY_ROUNDS = 1.0, 3
"""The time and the rounds that `dspk.client.recovers` allows on top of the backoff and the cooldown."""
_LONGEST_PAUSE, _SHOWN_ROUNDS = 0.05, 5


class ScenarioFailed(Exception):
    """Ends a scenario with the findings of its last round."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self.findings = findings


class ScenarioConfig(NamedTuple):
    """Everything that one run of a scenario depends on, so that the run can be repeated."""

    setup: Setup
    profile: Profile
    settings: ClientSettings
    seed: int


class Harness:
    """One run of a scenario. The first round starts the client, so a scenario can configure the worker before that."""

    def __init__(self, adapter: ClientAdapter, config: ScenarioConfig) -> None:
        setup, profile, settings, seed = config
        self.setup, self.profile, self.settings, self.random = setup, profile, settings, random.Random(seed)
        self.engine = SimulatedEngine(profile, setup.sampled, random.Random(seed + 1))
        self.worker = CannedWorker(profile, sampled=setup.sampled)
        self.rounds: deque[Round] = deque(maxlen=_SHOWN_ROUNDS)
        self.drafts = 0
        self.refused_grant = False
        """True if the scenario ended because the client will not work with fewer rows a STEP than it asked for."""
        self.ran_out_of_time = False
        """True once a round took over half its deadline. A busy machine may then have made the client miss a reply."""
        self._adapter, self._judge = adapter, RoundJudge(self.engine)
        self._traffic: deque[tuple[Exchange, str]] = deque()
        self._transcript = Transcript()
        self._overdue: list[ClientConnection] = []
        address, deadline = Address(setup.scheme, "127.0.0.1", 0), settings.deadline_ms / 1000
        self.server = ChaosServer(
            self.worker, address, lambda *e: self._traffic.append(e), deadline=deadline, seed=seed
        )

    def slots(self, count: int = 4) -> list[int]:
        """Choose `count` slots at random."""
        return self.random.sample(range(self.profile.max_slots), min(count, self.profile.max_slots))

    def mixed(self, slots: Sequence[int]) -> dict[int, RequestPlan]:
        """A round with a random row pattern in each slot. About half of the requests simply grow."""
        rng, patterns = self.random, [*RowPattern, *[RowPattern.GROW] * (len(RowPattern) - 2)]
        return {slot: RequestPlan(rng.choice(patterns), rng.random() < 0.8, rng.random() < 0.3) for slot in slots}

    def play(self, batch: RoundPlan) -> Round:
        """Play one round. Raises ScenarioFailed if the client breaks a rule in it."""
        findings = self._judge_wire(self.rounds[-1]) if self.rounds else []
        played = Round(self.rounds[-1].number + 1 if self.rounds else 1, [self.engine.ask(*m) for m in batch.items()])
        self.rounds.append(played)
        try:
            if played.number == 1:
                self._adapter.start(self.server, self.profile, self.setup.sampled, self.settings)
            played.items, played.seconds = self._adapter.round(self.server, played.asks)
        except Violation as violation:
            self.server.end_round()
            self.fail(violation.finding, *self._judge_wire(played))
        self._overdue += self.server.end_round()
        self.drafts += len(played.drafted)
        if findings := [*findings, *self._judge_wire(played), *draft_findings(played), *self._lateness(played)]:
            self.fail(*findings)
        return played

    def run_rounds(self, batch: RoundPlan, rounds: int, pause: float = 0.002) -> Round:
        """Play the round several times, each after a pause in which a short backoff can end. Return the last."""
        for _ in range(rounds):
            self.server.serve(pause)
            self.play(batch)
        return self.rounds[-1]

    def until(
        self,
        is_met: Callable[[Round], object],
        batch: RoundPlan,
        expected: str,
        *,
        rule: str = RECOVERS,
        idle: bool = False,
    ) -> None:
        """Repeat the round until `is_met(round)` is true. Fail under `rule` if it takes longer than a recovery may.

        With `idle`, the backoff is waited out before the first round. A cooldown is counted in rounds, so playing
        rounds during that wait would hide a cooldown that is too long.
        """
        began, pause, late_rounds = time.monotonic(), 0.0, 0
        recovery_seconds = RECOVERY_SECONDS + self.settings.backoff_max_ms / 1000
        # The breaker's own cases allow no rounds for a cooldown, which would hide a breaker that opened too soon.
        rounds = RECOVERY_ROUNDS + (self.settings.cooldown if rule == RECOVERS else 0)
        if idle:
            self.server.serve(recovery_seconds)
            pause = _LONGEST_PAUSE
        while late_rounds < rounds:
            last_fault_at = self.server.last_fault_at
            waited = time.monotonic() - max(began, self.server.healthy_since)
            if is_met(self.play(batch)):
                return
            had_fault = self.server.last_fault_at > last_fault_at
            late_rounds = 0 if had_fault or waited < recovery_seconds else late_rounds + 1
            self.server.serve(pause := 0.001 if had_fault else min(1.5 * pause + 0.001, _LONGEST_PAUSE))
        self._end_if_grant_is_refused()
        actual = f"none in {counted(rounds, 'round')}, although the worker had been healthy for {recovery_seconds:g} s"
        self.fail(Finding(rule, expected, actual))

    def expect_drafts(self, batch: RoundPlan, *, exactly: bool = False) -> None:
        """Repeat the round until each request that wants a draft has received one.

        With `exactly`, each repeat has the same row counts, tokens and seeds, so the client cannot pass on easier ones.
        """
        waiting = {slot for slot, move in batch.items() if move.draft}
        random_state = self.engine.random.getstate() if exactly else None

        def served(played: Round) -> bool:
            if random_state and not waiting <= played.drafted:
                self.engine.random.setstate(random_state)
            waiting.difference_update(played.drafted)
            return not waiting

        self.until(served, batch, "a draft for each request that wants one")

    def warm_up(self, slots: Sequence[int]) -> None:
        """Get the client connected, with a full window in each of these slots."""
        self.recover(self.play(same_for(slots, RowPattern.NEW)))

    def recover(self, played: Round) -> None:
        """Continue after this round until all planned faults have been injected and its requests get drafts again."""
        slots = [ask.slot for ask in played.asks]
        if self.server.planned:
            self.until(lambda _: not self.server.planned, same_for(slots), "another attempt to reach the worker")
        elif played.drafted and played.drafted >= {ask.slot for ask in played.asks if ask.draft}:
            slots = []
        if slots:
            self.expect_drafts(same_for(slots))
        self._check_hang_ups()

    def inject_and_recover(self, faults: Iterable[PlannedFault], during: RoundPlan, after: RoundPlan) -> None:
        """Inject the faults from the round `during` on. Then play the round `after`, and expect a recovery.

        STEP faults come one a round. For a fault in the handshake or HELLO, the connection is cut first.
        """
        planned = [each for fault in faults for each in with_reconnect(fault._replace(tries=2 * len(during)))]
        self.server.plan(planned)
        self.play(during)
        if planned[-1].fault.trigger is Trigger.STEP:
            for _ in planned[1:]:
                self.play(same_for(list(during)))
            self.server.plan(())  # drop the faults that applied to none of those STEPs
        self.recover(self.play(after))

    def fail(self, *findings: Finding) -> NoReturn:
        transcript = tuple(self._transcript.messages(self.rounds))
        stderr = ["The client's last lines on stderr:", *(f"  {line}" for line in self._adapter.stderr)]
        log = [Message(line) for line in stderr] if self._adapter.stderr else []
        place = f"{self.setup.scheme}, {self.setup.mode}, W {self.profile.window}, round {self.rounds[-1].number}"
        raise ScenarioFailed(
            [
                replace(each, where=f"{place}, {each.where}".rstrip(", "), exchange=(*transcript, *each.exchange, *log))
                for each in findings
            ]
        )

    def _end_if_grant_is_refused(self) -> None:
        """End the scenario without a finding if the client sends nothing under a smaller grant, as the spec allows.

        A round with a short prompt tells such a client from one that accepted the grant but cannot split its rows.
        """
        if not self._judge.has_unused_smaller_grant:
            return
        failed_rounds = self.rounds.copy()
        self.run_rounds(same_for([0], RowPattern.SHORT), RECOVERY_ROUNDS)
        if self._judge.has_unused_smaller_grant:
            self.refused_grant = True
            raise ScenarioFailed(())
        self.rounds = failed_rounds  # the failure should show the rounds that got no draft

    def _judge_wire(self, played: Round) -> list[Finding]:
        findings = []
        while self._traffic:
            event, found = self._judge.event(*self._traffic.popleft())
            played.wire.append(event)
            self._transcript.note(event, played.number)
            findings += found
        return findings

    def _lateness(self, played: Round) -> list[Finding]:
        deadline, size = self.settings.deadline_ms / 1000, sum(len(ask.rows) for ask in played.asks)
        grace = GRACE_SECONDS + size * self.profile.row_bytes / GRACE_BYTES_A_SECOND
        self.ran_out_of_time |= played.seconds > deadline / 2
        if played.seconds <= deadline + grace:
            return []
        expected = f"an answer within {self.settings.deadline_ms} ms and a grace of {grace * 1000:.0f} ms"
        return [Finding(DEADLINE, expected, f"one after {played.seconds * 1000:.0f} ms")]

    def _check_hang_ups(self) -> None:
        give_up_at = time.monotonic() + RECOVERY_SECONDS
        while still_open := [client for client in self._overdue if client.open]:
            if time.monotonic() > give_up_at:
                expected = f"a close of connection {still_open[0].number}, whose STEP got no reply in time"
                self.fail(Finding(HANG_UP, expected, f"none within {RECOVERY_SECONDS:g} s of the next draft"))
            self.server.serve(0.005)
        self._overdue.clear()
