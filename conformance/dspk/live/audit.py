"""Judging a stream of exchanges, from a capture or a tap, on one side or both."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

from servecheck.conformance.dspk.judge.client import REMEMBERED_CONNECTIONS, ClientJudge
from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.codec import decode_frame
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.findings import Finding, Message
from servecheck.reference.text import counted
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op
from servecheck.spec.rules import Rule, find_rule, rules_of

KEPT_FINDINGS = 6
ONE_REPLY = "dspk.frame.one-reply"
_ENVELOPE_RULES = "dspk.tcp.framing", "dspk.ofl.response"
"""A client takes a reply that breaks one of these for no reply."""
OVER_RDMA = "RDMA traffic never crosses the socket and cannot be judged; give the client an o1tcp:// URL instead"


class Side(StrEnum):
    WORKER = "worker"
    CLIENT = "client"
    BOTH = "both"

    def covers(self, side: str) -> bool:
        return side in (Side.WORKER, Side.CLIENT) and self in (side, Side.BOTH)


class Audit:
    """Its memory does not grow with the traffic: of each rule's findings it keeps a few, and counts the rest."""

    def __init__(self, side: Side = Side.BOTH) -> None:
        self.side = side
        self.exchanges = 0
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        self.counts: Counter[str] = Counter()
        self.unanswered = 0
        """Requests that were due a reply, and for which none was seen."""
        self.rdma_connections = 0
        self._client, self._worker = ClientJudge(), WorkerJudge()
        self._exercised: set[str] = set()
        self._saw_session, self._only_pings = False, True
        self._debts: dict[int, Finding] = {}

    @property
    def rules(self) -> list[Rule]:
        """The rules of the sides that are judged."""
        return [rule for name in ("dspk", "pp3q") for rule in rules_of(name).values() if self.side.covers(rule.side)]

    @property
    def exercised(self) -> set[str]:
        return self._exercised.union(self._client.exercised, self._worker.exercised, self.counts)

    @property
    def shortfall(self) -> str:
        """Why the traffic is too little for a pass, if it is."""
        if self.rdma_connections:
            return f"{counted(self.rdma_connections, 'connection')} used RDMA. {OVER_RDMA}"
        if not self.exchanges:
            return "there is no request to judge"
        if self.side.covers(Side.WORKER) and not (self._saw_session or self._only_pings):
            return "no HELLO was accepted, so the worker cannot be judged; record from the start of a connection"
        return ""

    def add(self, exchange: Exchange, line: int | None = None) -> list[Finding]:
        """Judge the next exchange. `line` is its place in a capture."""
        place = f"{f'line {line}, ' if line else ''}connection {exchange.connection}"
        findings = []
        for finding in self._judge(exchange):
            if self.side.covers(find_rule(finding.rule).side):
                findings.append(replace(finding, where=", ".join(filter(None, (place, finding.where)))))
                self.counts[finding.rule] += 1
                if len(kept := self.findings[finding.rule]) < KEPT_FINDINGS:
                    kept.append(replace(findings[-1], exchange=finding.exchange or _shown(exchange)))
        return findings

    def _judge(self, exchange: Exchange) -> Iterator[Finding]:
        yield from exchange.faults
        connection, request, reply = exchange.connection, exchange.request, exchange.reply
        self.rdma_connections += exchange.rdma
        unseen = request is None and (exchange.missing is Missing.UNSEEN or exchange.rdma)
        if exchange.restart:  # judge what follows on its own, as the restarted tap did
            self._exercised |= self._client.exercised
            self._client, self._debts = ClientJudge(), {}
        # In each of these cases the worker's state may have changed in traffic that we did not see.
        if unseen or exchange.restart or (self.rdma_connections and _is_evicted(reply)):
            self._exercised |= self._worker.exercised
            self._worker = WorkerJudge()
        if unseen:
            self._client.doubt()
        if request is None:
            return
        self._only_pings = self._only_pings and _readable(request) and decode_frame(request)[0].op == Op.PING
        self.exchanges += 1
        if self.side.covers(Side.CLIENT):
            spoilt = any(fault.rule in _ENVELOPE_RULES for fault in exchange.faults)
            usable, missing = (None, Missing.REFUSED) if spoilt else (reply, exchange.missing)
            yield from self._client.observe(connection, request, usable, pipelined=exchange.pipelined, missing=missing)
        if self.side.covers(Side.WORKER):
            yield from self._owed_reply(exchange, request)
            yield from self._worker.observe(connection, request, reply)
            self._saw_session |= self._worker.terms is not None

    def _owed_reply(self, exchange: Exchange, request: Buffer) -> Iterator[Finding]:
        """A request without a reply is the worker's fault once a later one on its connection has been answered."""
        if exchange.reply is not None:
            if debt := self._debts.pop(exchange.connection, None):
                yield debt
            return
        readable = _readable(request)
        self.unanswered += readable
        if exchange.missing is Missing.LOST and exchange.connection not in self._debts:
            rule, shown = ONE_REPLY if readable else "dspk.frame.unreadable-answer", _shown(exchange)
            expected = f"a reply to {shown[0].title[2:] if readable else 'the unreadable frame'} first"
            self._debts[exchange.connection] = Finding(rule, expected, "one to a later request", exchange=shown)
            if len(self._debts) > REMEMBERED_CONNECTIONS:
                del self._debts[next(iter(self._debts))]


def _readable(frame: Buffer) -> bool:
    try:
        decode_frame(frame)
    except CodecError:
        return False
    return True


def _is_evicted(reply: Buffer | None) -> bool:
    return reply is not None and _readable(reply) and decode_frame(reply)[0].status == FrameStatus.NO_SESSION


def _shown(exchange: Exchange) -> tuple[Message, ...]:
    frames = (exchange.request, False), (exchange.reply, True)
    return tuple(describe(frame, reply=is_reply) for frame, is_reply in frames if frame is not None)
