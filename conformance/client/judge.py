"""Checks the rows that a client sends against the engine's, and the drafts that it returns against the worker's.

The rules that can be judged from the wire alone are left to `ClientJudge`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from servecheck.conformance.client.generated import RoundRequest, SimulatedEngine
from servecheck.conformance.dspk.judge.client import ClientJudge
from servecheck.conformance.dspk.judge.reading import INVALID_REPLY, Reading, rule_against_using
from servecheck.conformance.process.adapter import shown
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import APPLIED, NEED_DRAFT, Entry, Missing, SampleMeta, Step, Terms
from servecheck.reference.dspk.worker.slot import Slot
from servecheck.reference.findings import Finding
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op

WINDOW, SEED = "dspk.client.window", "pp3q.client.seed"
TRUE_DRAFT = "dspk.client.true-draft"
_PARTS = "tokens", "confidence", "ids", "q"


class WireEvent(NamedTuple):
    """One exchange on the wire, with the name of the fault that was injected into it, if any."""

    exchange: Exchange
    fault: str
    reading: Reading | None


@dataclass
class Round:
    number: int
    asks: list[RoundRequest]
    wire: list[WireEvent] = field(default_factory=list)
    items: list[dict[str, Any] | None] = field(default_factory=list)
    """The adapter's answer: a draft or None for each request."""
    seconds: float = 0.0

    @property
    def steps(self) -> list[Reading]:
        return [each.reading for each in self.wire if each.reading and each.reading.step]

    @property
    def drafted(self) -> set[int]:
        return {ask.slot for ask, item in zip(self.asks, self.items, strict=False) if item is not None}


class RoundJudge:
    def __init__(self, engine: SimulatedEngine) -> None:
        self._engine, self._wire = engine, ClientJudge(sees_engine=True)
        self._session = 0
        self._smaller_grant = 0
        """The rows a STEP that the last accepted HELLO got, if they are fewer than it asked for, and otherwise 0."""
        self._used_grants: set[int] = set()
        self._slots: dict[int, Slot] = defaultdict(Slot)
        """The rows that the client may assume the worker holds. Lost rows stay until a reply has shown the loss."""

    @property
    def has_unused_smaller_grant(self) -> bool:
        """Whether the last HELLO got fewer rows than it asked for, and no STEP was ever sent under that limit."""
        return bool(self._smaller_grant) and self._smaller_grant not in self._used_grants

    def event(self, exchange: Exchange, fault: str) -> tuple[WireEvent, list[Finding]]:
        findings, reading = list(exchange.faults), None
        if (request := exchange.request) is not None:
            options: dict[str, Any] = {"pipelined": exchange.pipelined, "missing": exchange.missing}
            findings += self._wire.observe(exchange.connection, request, exchange.reply, **options)
            reading = self._wire.last
            for error in self._request(reading, request[codec.HEADER.size :]) if reading else ():
                evidence = describe(request, reply=False)
                findings.append(replace(error.finding(), where=evidence.title[2:], exchange=(evidence,)))
        return WireEvent(exchange, fault, reading), findings

    def _request(self, reading: Reading, body: Any) -> Iterator[CodecError]:
        header = reading.header
        if header.op in (Op.HELLO, Op.STEP) and header.session != self._session:
            self._session = header.session
            self._slots.clear()
        if header.op == Op.HELLO and reading.status == FrameStatus.OK and reading.terms:
            granted = reading.terms.limits.max_rows
            self._smaller_grant = granted if granted < codec.decode_hello(body).max_rows_per_step else 0
        elif header.op == Op.STEP:
            self._used_grants.add(self._smaller_grant)
        if header.op == Op.RESET and reading.status == FrameStatus.OK:
            mask = codec.decode_reset(body)
            for number in [number for number in self._slots if mask >> number & 1]:
                del self._slots[number]
        elif reading.step and reading.terms:
            yield from self._step(reading, reading.step, reading.terms)

    def _step(self, reading: Reading, step: Step, terms: Terms) -> Iterator[CodecError]:
        for index, (entry, rows) in enumerate(zip(step.entries, step.rows_by_entry(), strict=True)):
            slot, part = self._slots[entry.slot], f"entries[{index}]."
            if slot.apply(entry, rows, terms, lambda row, position: bytes(row)) not in APPLIED:
                slot.rows = []
            if entry.req_flags & NEED_DRAFT:
                yield from self._window_faults(entry, slot, part)
            if index < len(step.metas) and (ask := self._engine.asks.get(entry.slot)):
                yield from _seed_faults(entry, step.metas[index], ask, part)
            result = reading.reply.entries[index] if reading.reply else None
            if result is None or result.status not in APPLIED:
                del self._slots[entry.slot]
            elif result.status == EntryStatus.PARTIAL_WINDOW:
                del slot.rows[: max(0, len(slot.rows) - result.window_rows)]

    def _window_faults(self, entry: Entry, slot: Slot, part: str) -> Iterator[CodecError]:
        if not (ask := self._engine.asks.get(entry.slot)):
            yield CodecError(WINDOW, f"{part}slot", "to be one of the engine's requests", entry.slot)
            return
        for name in ("anchor_pos", "anchor_token"):
            if getattr(entry, name) != getattr(ask, name):
                yield CodecError(WINDOW, part + name, getattr(ask, name), getattr(entry, name))
                return
        request, lo = self._engine.requests[entry.slot], entry.anchor_pos - len(slot.rows)
        for position, row in enumerate(slot.rows, lo):
            if request.rows.get(position) != row:
                home = next((at for at, true in request.rows.items() if true == row), None)
                actual = "a row that is not one of its current rows" if home is None else f"its row of position {home}"
                expected = f"to leave the worker with {ask.request}'s row of position {position} at that position"
                yield CodecError(WINDOW, f"{part}first_pos", expected, actual)
                return
        if lo > request.lo:
            held = f"only those from {lo} on" if slot.rows else "none"
            yield CodecError(WINDOW, f"{part}n_rows", f"to give the worker rows {request.lo}-{request.end - 1}", held)


def _seed_faults(entry: Entry, meta: SampleMeta, ask: RoundRequest, part: str) -> Iterator[CodecError]:
    draws = ask.seed is not None
    if meta.mask != draws and (meta.mask or entry.req_flags & NEED_DRAFT):
        yield CodecError(SEED, f"{part}mask", f"{draws:d}, as the engine gave {'a' if draws else 'no'} seed", meta.mask)
    elif meta.mask and meta.seed != ask.seed:
        yield CodecError(SEED, f"{part}seed", ask.seed, meta.seed)


def draft_findings(played: Round) -> Iterator[Finding]:
    """Check that each draft given to the engine came in a valid reply of this round, for that request."""
    for ask, item in zip(played.asks, played.items, strict=True):
        if item is None:
            continue
        differences = [_difference(item, draft) for draft in _true_drafts(played, ask.slot)]
        if ask.draft and None in differences:
            continue
        where, actual = f"slot {ask.slot}", f"the tokens {shown(item.get('tokens'))}"
        if not ask.draft:
            yield Finding(TRUE_DRAFT, "null, as the engine wanted no draft", actual, where)
        elif differences and (difference := differences[-1]):
            yield Finding(TRUE_DRAFT, *difference, where)
        else:
            yield replace(_without_a_draft(played, ask.slot), actual=actual, where=where)


def _without_a_draft(played: Round, slot: int) -> Finding:
    for exchange, fault, reading in played.wire:
        if reading and reading.step and any(entry.slot == slot for entry in reading.step.entries):
            if flaw := reading.flaw:
                expected = f"null, as the reply breaks {flaw.rule}"
                evidence = (describe(exchange.reply or b"", reply=True),)
                return Finding(rule_against_using(flaw), expected, "", "", flaw.field, evidence)
            if exchange.missing is Missing.REFUSED:
                return Finding(INVALID_REPLY, f"null, as the transport's framing was invalid ({fault})", "")
    return Finding(TRUE_DRAFT, "null, as no reply of this round brought a draft for it", "")


def _true_drafts(played: Round, slot: int) -> Iterator[dict[str, Any]]:
    for reading in played.steps:
        if reading.step and (reply := reading.reply):
            for index, (entry, result) in enumerate(zip(reading.step.entries, reply.entries, strict=True)):
                if entry.slot == slot and (count := entry.consumed(result.status, reply.header.num_spec)):
                    draft = {"tokens": reply.draft_ids[index, :count], "confidence": reply.confidence[index, :count]}
                    if reply.trailer and reply.trailer.mask[index]:
                        draft |= {"ids": reply.trailer.ids[index], "q": reply.trailer.q[index]}
                    yield draft


def _difference(item: dict[str, Any], draft: dict[str, Any]) -> tuple[str, str] | None:
    """The expected and the actual value of the first part that differs, or None if the drafts are equal."""
    for name in _PARTS:
        got, true = item.get(name), draft.get(name)
        if true is None and got is not None:
            return f"no {name}, as the draft was not sampled", shown(got)
        if true is not None and not _same(got, true):
            if true.ndim > 1 and isinstance(got, list) and len(got) == len(true):
                at = next(at for at, row in enumerate(true) if not _same(got[at], row))
                name, got, true = f"{name}[{at}]", got[at], true[at]
            return f"{name} {shown(true.tolist())}", shown(got)
    return None


def _same(got: object, true: Any) -> bool:
    """Compare JSON values with an array. Floats are equal if they round to the same float32."""
    if got == true.tolist():
        return True
    try:
        values = np.array(got)
    except ValueError:
        return False
    with np.errstate(over="ignore"):
        return values.dtype.kind == true.dtype.kind == "f" and np.array_equal(values.astype(np.float32), true)
