"""Formats the last rounds of a failed scenario: the engine's requests on the left, the wire on the right."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from servecheck.conformance.client.faulty_worker.catalogue import FAULTS
from servecheck.conformance.client.judge import Round, WireEvent
from servecheck.conformance.process.adapter import shown
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.findings import Message
from servecheck.reference.text import counted
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, Op
from servecheck.spec.layout import name_of

_COLUMN, _MOST_LINES = 56, 24


class Transcript:
    """Besides the last rounds, it shows two earlier events that often explain a failure: the last HELLO and fault."""

    def __init__(self) -> None:
        self._hello: tuple[int, WireEvent] | None = None
        self._fault: tuple[int, str] | None = None

    def note(self, event: WireEvent, round_number: int) -> None:
        if event.reading and event.reading.header.op == Op.HELLO:
            self._hello = round_number, event
        if event.fault:
            self._fault = round_number, event.fault

    def messages(self, rounds: Sequence[Round]) -> Iterator[Message]:
        yield Message(_hello_summary(*self._hello) if self._hello else "The worker has received no HELLO.")
        if self._fault and self._fault[0] < rounds[0].number:
            number, name = self._fault
            yield Message(f"The last injected fault was [{name}] in round {number}: {_in_words(name)}.")
        yield Message(f"{'The engine':{_COLUMN}} | The wire")
        for played in rounds:
            wire = _few(line for event in played.wire for line in _wire_lines(event)) or ["no whole request arrived"]
            for left, right in zip_longest(_few(_engine_lines(played)), wire, fillvalue=""):
                yield Message(f"{left[:_COLUMN]:{_COLUMN}} | {right}".rstrip())


def _in_words(fault: str) -> str:
    return f"the worker {FAULTS[fault].description}"


def _hello_summary(round_number: int, event: WireEvent) -> str:
    start, body = f"The last HELLO, in round {round_number},", (event.exchange.request or b"")[codec.HEADER.size :]
    if len(body) != codec.HELLO.size:
        return f"{start} was malformed."
    hello, terms = codec.decode_hello(body), event.reading and event.reading.terms
    asked = f"{start} asked for {counted(hello.max_slots, 'slot')} and {hello.max_rows_per_step} rows a STEP"
    if terms and event.reading and event.reading.status == FrameStatus.OK:
        return f"{asked}, and was granted {terms.limits.max_slots} and {terms.limits.max_rows}."
    return f"{asked}, and got {_outcome(event)}."


def _outcome(event: WireEvent) -> str:
    if event.reading and event.reading.status is not None:
        return name_of(FrameStatus, event.reading.status)
    if event.reading and event.reading.flaw:
        return f"a reply that breaks {event.reading.flaw.rule}"
    return "a transport error" if event.exchange.missing is Missing.REFUSED else "no whole reply in time"


def _few(lines: Iterable[str]) -> list[str]:
    listed = list(lines)
    return listed if len(listed) <= _MOST_LINES else ["...", *listed[-_MOST_LINES:]]


def _span(end: int, count: int) -> str:
    return f"rows {end - count}-{end - 1}" if count else f"no rows, anchor {end}"


def _engine_lines(played: Round) -> Iterator[str]:
    yield f"round {played.number}, " + (f"answered in {played.seconds * 1000:.0f} ms" if played.items else "unanswered")
    for ask in played.asks:
        want = "wants a draw" if ask.seed is not None else "wants a draft" if ask.draft else "wants none"
        yield f"  slot {ask.slot}: {ask.request}, {_span(ask.anchor_pos, len(ask.rows))}, {want}"
    for ask, item in zip(played.asks, played.items, strict=False):
        if item is not None or ask.draft:
            yield f"  slot {ask.slot} got {'no draft' if item is None else shown(item.get('tokens'))}"


def _wire_lines(event: WireEvent) -> Iterator[str]:
    exchange, fault, reading = event
    tag = f" [{fault}]" if fault else ""
    if reading:
        request = f"{name_of(Op, reading.header.op)} seq {reading.header.seq}"
        yield f"connection {exchange.connection}: {request} -> {_outcome(event)}{tag}"
    elif fault or exchange.request is not None or exchange.faults:
        yield f"connection {exchange.connection}{tag or ': an unreadable request'}"
    if fault:
        yield f"  injected: {_in_words(fault)}"
    if not reading:
        return
    for index, entry in enumerate(reading.step.entries if reading.step else ()):
        line = f"  slot {entry.slot}: {name_of(EntryFlag, entry.req_flags)}, "
        line += _span(entry.first_pos + entry.n_rows if entry.n_rows else entry.anchor_pos, entry.n_rows)
        if reading.reply:
            result = reading.reply.entries[index]
            line += f" -> {name_of(EntryStatus, result.status)}, holds {result.window_rows}"
        yield line
