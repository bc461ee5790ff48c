"""Checking a stream of exchanges, from a capture or a tap, against the client's rules, the worker's, or both."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum

from servecheck.conformance.dspk.judge.client import REMEMBERED_CONNECTIONS, ClientJudge
from servecheck.conformance.dspk.judge.ofl import is_wrong_op
from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.conformance.dspk.live.pairing import ONE_REPLY, header_of
from servecheck.conformance.dspk.live.rows import FINITE_ROWS, NONZERO_ROWS, RowJudge
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted
from servecheck.spec.dspk.layouts import FrameStatus, Op
from servecheck.spec.rules import find_rule, rules_of

KEPT_FINDINGS = 6
_TRANSPORT_RULES = "dspk.tcp.framing", "dspk.ofl.response"
"""A client cannot read a reply that breaks one of these rules, so it must treat the request as failed."""
OVER_RDMA = "RDMA traffic never crosses the socket and cannot be judged; give the client an o1tcp:// URL instead"


class Side(StrEnum):
    WORKER = "worker"
    CLIENT = "client"
    BOTH = "both"

    def covers(self, side: str) -> bool:
        return side in (Side.WORKER, Side.CLIENT) and self in (side, Side.BOTH)


class TrafficAudit:
    """Judges exchanges one by one. To bound its memory, it keeps each rule's first findings and counts the rest."""

    def __init__(self, side: Side = Side.BOTH) -> None:
        self.side = side
        self.exchanges = self.rdma_connections = 0
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        self.counts: Counter[str] = Counter()
        self.row_judge = RowJudge()
        self._unanswered = 0
        self._client, self._worker = ClientJudge(), WorkerJudge()
        self._exercised: set[str] = set()
        self._saw_session, self._only_pings = False, True
        self._skipped_replies: dict[int, Finding] = {}
        """By connection: the finding to report if a request after an unanswered one gets a reply."""

    @property
    def exercised(self) -> set[str]:
        """The rules that the traffic could have broken. It says nothing about the others."""
        return self._exercised.union(self._client.exercised, self._worker.exercised, self.counts)

    @property
    def why_inconclusive(self) -> str:
        """The reason why this traffic cannot justify a pass, or an empty string if it can."""
        if self.rdma_connections:
            return f"{counted(self.rdma_connections, 'connection')} used RDMA. {OVER_RDMA}"
        if not self.exchanges:
            return "there is no request to judge"
        if self.side.covers(Side.WORKER) and not (self._saw_session or self._only_pings):
            return "no HELLO was accepted, so the worker cannot be judged; record from the start of a connection"
        return ""

    def add(self, exchange: Exchange, line: int | None = None) -> list[Finding]:
        """Judge the next exchange, and return the rules that it breaks. `line` is its line number in a capture."""
        place = f"line {line}, connection {exchange.connection}" if line else f"connection {exchange.connection}"
        findings = []
        for finding in self._judge(exchange):
            if self.side.covers(find_rule(finding.rule).side):
                findings.append(replace(finding, where=", ".join(filter(None, (place, finding.where)))))
                self.counts[finding.rule] += 1
                if len(kept := self.findings[finding.rule]) < KEPT_FINDINGS:
                    kept.append(replace(findings[-1], exchange=finding.exchange or _decoded(exchange)))
        return findings

    def report(self, source: str, *, strict: bool = False, exercised: Iterable[str] = ()) -> Report:
        """A report with one case for each rule. `exercised` adds the transport rules that the caller has checked."""
        target, tested = f"{source}, {counted(self.exchanges, 'request')}", self.exercised.union(exercised)
        rules = [rule for name in ("dspk", "pp3q") for rule in rules_of(name).values() if self.side.covers(rule.side)]
        cases = [self._case(rule.id, rule.id in tested) for rule in rules]
        errors = [f"{source}: {self.why_inconclusive}"] if self.why_inconclusive else []
        # Findings show decoded frames, which hold the token ids of real requests.
        return Report(Settings(strict=strict), cases, targets={"dspk": target}, errors=errors, private=True)

    def _case(self, rule: str, is_tested: bool) -> CaseResult:
        case = CaseResult(rule, (rule,), Status.PASSED)
        if count := self.counts[rule]:
            first, *others = self.findings[rule]
            if rule in self.row_judge.bad:
                first, others = self.row_judge.with_total(first), []
            elif count > KEPT_FINDINGS:
                first = replace(first, where=f"{first.where}; the first of {count}")
            case.findings = (first, *others)
        elif rule == ONE_REPLY and self._unanswered:
            case.outcome, case.reason = Status.UNDECIDED, f"no reply was seen to {counted(self._unanswered, 'request')}"
        elif not is_tested:
            case.outcome, case.reason = Status.NOT_APPLICABLE, "nothing in the traffic exercised this rule"
        return case

    def _judge(self, exchange: Exchange) -> Iterator[Finding]:
        yield from exchange.faults
        self.rdma_connections += exchange.rdma
        self._allow_for_missed_traffic(exchange)
        connection, request, reply = exchange.connection, exchange.request, exchange.reply
        if request is None:
            return
        header = header_of(request)
        self._only_pings &= header is not None and header.op == Op.PING
        self.exchanges += 1
        if self.side.covers(Side.CLIENT):
            is_garbled = any(fault.rule in _TRANSPORT_RULES and not is_wrong_op(fault) for fault in exchange.faults)
            usable, missing = (None, Missing.REFUSED) if is_garbled else (reply, exchange.missing)
            yield from self._client.observe(connection, request, usable, pipelined=exchange.pipelined, missing=missing)
            if header and header.op == Op.STEP:
                step, faults = codec.read_step(memoryview(request)[codec.HEADER.size :])
                if step and not faults and step.header.n_rows:
                    self._exercised |= {FINITE_ROWS, NONZERO_ROWS}
                    yield from self.row_judge.observe(step)
        if self.side.covers(Side.WORKER):
            if reply is None:
                self._note_unanswered(exchange, is_readable=header is not None)
            elif skipped := self._skipped_replies.pop(connection, None):
                yield skipped
            yield from self._worker.observe(connection, request, reply)
            self._saw_session |= self._worker.terms is not None

    def _allow_for_missed_traffic(self, exchange: Exchange) -> None:
        """If requests may have gone unseen, forget the state that they could have changed."""
        is_gap = exchange.request is None and (exchange.missing is Missing.UNSEEN or exchange.rdma)
        reply = header_of(exchange.reply) if self.rdma_connections else None
        if is_gap or exchange.restart or (reply and reply.status == FrameStatus.NO_SESSION):
            self._exercised, self._worker = self.exercised, WorkerJudge()
        if is_gap:
            self._client.doubt()
        if exchange.restart:  # judge what follows on its own, as the restarted tap did
            self._client, self._skipped_replies = ClientJudge(), {}

    def _note_unanswered(self, exchange: Exchange, *, is_readable: bool) -> None:
        """The network may have lost the reply. It is the worker's fault only if it answers a later request instead."""
        self._unanswered += is_readable
        if exchange.missing is Missing.LOST and exchange.connection not in self._skipped_replies:
            rule, shown = ONE_REPLY if is_readable else "dspk.frame.unreadable-answer", _decoded(exchange)
            expected = f"a reply to {shown[0].title[2:] if is_readable else 'the unreadable frame'} first"
            finding = Finding(rule, expected, "a reply to a later request", exchange=shown)
            self._skipped_replies[exchange.connection] = finding
            if len(self._skipped_replies) > REMEMBERED_CONNECTIONS:
                del self._skipped_replies[next(iter(self._skipped_replies))]


def _decoded(exchange: Exchange) -> tuple[Message, ...]:
    frames = (exchange.request, False), (exchange.reply, True)
    return tuple(describe(frame, reply=is_reply) for frame, is_reply in frames if frame is not None)
