"""One client between the made-up engine and the misbehaving worker, from one `start` on."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NoReturn

from servecheck.conformance.cases import Violation
from servecheck.conformance.client.faulty_worker.catalogue import provoked
from servecheck.conformance.client.faulty_worker.server import ChaosServer, Link
from servecheck.conformance.client.faulty_worker.turn import Cue, Occasion
from servecheck.conformance.client.generated import Batch, Engine, Kind, alike
from servecheck.conformance.client.judge import Judge, Round, draft_findings
from servecheck.conformance.client.target import DEADLINE, ClientAdapter, Policy, Setup
from servecheck.conformance.client.transcript import side_by_side
from servecheck.conformance.client.worker import StockWorker
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import Address
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted

RECOVERS, HANG_UP = "dspk.client.recovers", "dspk.client.hang-up"
GRACE_SECONDS, GRACE_BYTES_A_SECOND = 0.15, 4e6
"""A round may be late by the first, and by the time that its rows take at the second to get through the adapter."""
RECOVERY_SECONDS, RECOVERY_ROUNDS = 1.0, 3
_LONGEST_PAUSE, _SHOWN_ROUNDS = 0.05, 5


class Broken(Exception):
    """Ends a scene with what was found in its last round."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self.findings = findings


class Stage:
    """The client is started by the first round, so a scene can set the worker up before that."""

    def __init__(self, adapter: ClientAdapter, setup: Setup, profile: Profile, policy: Policy, seed: int) -> None:
        self.setup, self.profile, self.policy, self.random = setup, profile, policy, random.Random(seed)
        self.engine = Engine(profile, setup.sampled, random.Random(seed + 1))
        self.worker = StockWorker(profile, sampled=setup.sampled)
        self.rounds: deque[Round] = deque(maxlen=_SHOWN_ROUNDS)
        self.drafts = 0
        self.ran_out_of_time = False
        """A round has come near its deadline, so the client may have missed a reply, or sent a STEP too late."""
        self._adapter, self._judge = adapter, Judge(self.engine)
        self._traffic: deque[tuple[Exchange, str]] = deque()
        self._overdue: list[Link] = []
        address, deadline = Address(setup.scheme, "127.0.0.1", 0), policy.deadline_ms / 1000
        self.server = ChaosServer(
            self.worker, address, lambda *crossed: self._traffic.append(crossed), deadline=deadline, seed=seed
        )

    def slots(self, count: int = 4) -> list[int]:
        """So many of the slots, in any order."""
        return self.random.sample(range(self.profile.max_slots), min(count, self.profile.max_slots))

    def play(self, batch: Batch) -> Round:
        """One round. Raises Broken if the client breaks a rule in it."""
        findings = self._judge_wire(self.rounds[-1]) if self.rounds else []
        played = Round(self.rounds[-1].number + 1 if self.rounds else 1, [self.engine.ask(*m) for m in batch.items()])
        self.rounds.append(played)
        try:
            if played.number == 1:
                self._adapter.start(self.server, self.profile, self.setup.sampled, self.policy)
            played.items, played.seconds = self._adapter.round(self.server, played.asks)
        except Violation as violation:
            self.server.give_up()
            self.fail(violation.finding, *self._judge_wire(played))
        self._overdue += self.server.give_up()
        self.drafts += len(played.drafted)
        if findings := [*findings, *self._judge_wire(played), *draft_findings(played), *self._lateness(played)]:
            self.fail(*findings)
        return played

    def linger(self, batch: Batch, rounds: int, pause: float = 0.002) -> Round:
        """So many rounds, each after a pause in which a short backoff can end. Returns the last."""
        for _ in range(rounds):
            self.server.serve(pause)
            self.play(batch)
        return self.rounds[-1]

    def until(
        self,
        is_met: Callable[[Round], object],
        batch: Batch,
        expected: str,
        *,
        rule: str = RECOVERS,
        idle: bool = False,
    ) -> None:
        """Play the batch again and again, for as long as a client may take to recover.

        With `idle` no round is played until the waits are over, so that none counts off a cooldown that is too long.
        """
        began, pause, late_rounds = time.monotonic(), 0.0, 0
        allowance = RECOVERY_SECONDS + self.policy.backoff_max_ms / 1000
        # To wait out the cooldown would hide a breaker that has opened too soon.
        rounds = RECOVERY_ROUNDS + self.policy.cooldown * (rule == RECOVERS)
        if idle:
            self.server.serve(allowance)
            pause = _LONGEST_PAUSE
        while late_rounds < rounds:
            troubled_at = self.server.troubled_at
            waited = time.monotonic() - max(began, troubled_at)
            if is_met(self.play(batch)):
                return
            troubled = self.server.troubled_at > troubled_at
            late_rounds = 0 if troubled or waited < allowance else late_rounds + 1
            self.server.serve(pause := 0.001 if troubled else min(1.5 * pause + 0.001, _LONGEST_PAUSE))
        self.fail(Finding(rule, expected, f"none in {counted(rounds, 'round')}, after {allowance:g} s of calm"))

    def insist(self, batch: Batch, *, exactly: bool = False) -> None:
        """Play the batch until each of its requests that wants a draft has got one.

        With `exactly`, each try has the same counts of rows, tokens and seeds, so that an easier one cannot do instead.
        """
        waiting = {slot for slot, move in batch.items() if move.draft}
        choices = self.engine.random.getstate() if exactly else None

        def served(played: Round) -> bool:
            if choices and not waiting <= played.drafted:
                self.engine.random.setstate(choices)
            waiting.difference_update(played.drafted)
            return not waiting

        self.until(served, batch, "a draft for each request that wants one")

    def warm_up(self, slots: Sequence[int]) -> None:
        """Full windows, and a client that is connected."""
        self.recover(self.play(alike(slots, Kind.NEW)))

    def recover(self, played: Round) -> None:
        """Go on from a round until the planned mischief is done, and its requests get drafts again."""
        slots = [ask.slot for ask in played.asks]
        if self.server.cue:
            self.until(lambda _: not self.server.cue, alike(slots), "another attempt to reach the worker")
        elif played.drafted and played.drafted >= {ask.slot for ask in played.asks if ask.draft}:
            slots = []
        if slots:
            self.insist(alike(slots))
        self._check_hang_ups()

    def strike(self, cues: Iterable[Cue], during: Batch, after: Batch) -> None:
        """Faults from the round `during` on, one a round, or in the connection after a cut; then the recovery."""
        planned = [each for cue in cues for each in provoked(cue._replace(tries=2 * len(during)))]
        self.server.plan(planned)
        self.play(during)
        if planned[-1].mischief.occasion is Occasion.STEP:
            for _ in planned[1:]:
                self.play(alike(list(during)))
            self.server.plan(())  # what has found no entry to fit
        self.recover(self.play(after))

    def fail(self, *findings: Finding) -> NoReturn:
        transcript = tuple(side_by_side(self.rounds))
        log = (Message("The adapter's stderr", (("text", self._adapter.log),)),) * bool(self._adapter.log)
        place = f"{self.setup.scheme}, {self.setup.mode}, W {self.profile.window}, round {self.rounds[-1].number}"
        raise Broken(
            [
                replace(each, where=f"{place}, {each.where}".rstrip(", "), exchange=(*transcript, *each.exchange, *log))
                for each in findings
            ]
        )

    def _judge_wire(self, played: Round) -> list[Finding]:
        findings = []
        while self._traffic:
            crossing, found = self._judge.crossing(*self._traffic.popleft())
            played.wire.append(crossing)
            findings += found
        return findings

    def _lateness(self, played: Round) -> list[Finding]:
        deadline, size = self.policy.deadline_ms / 1000, sum(len(ask.rows) for ask in played.asks)
        grace = GRACE_SECONDS + size * self.profile.row_bytes / GRACE_BYTES_A_SECOND
        self.ran_out_of_time |= played.seconds > deadline / 2
        if played.seconds <= deadline + grace:
            return []
        expected = f"an answer within {self.policy.deadline_ms} ms and a grace of {grace * 1000:.0f} ms"
        return [Finding(DEADLINE, expected, f"one after {played.seconds * 1000:.0f} ms")]

    def _check_hang_ups(self) -> None:
        give_up_at = time.monotonic() + RECOVERY_SECONDS
        while still_open := [link for link in self._overdue if link.open]:
            if time.monotonic() > give_up_at:
                expected = f"a close of connection {still_open[0].number}, whose STEP got no reply in time"
                self.fail(Finding(HANG_UP, expected, f"none within {RECOVERY_SECONDS:g} s of the next draft"))
            self.server.serve(0.005)
        self._overdue.clear()
