"""Formats the last rounds of a failed scenario: the engine's requests on the left, the wire on the right."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from servecheck.conformance.client.judge import Round, WireEvent
from servecheck.conformance.process.adapter import shown
from servecheck.reference.findings import Message
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, FrameStatus, Op
from servecheck.spec.layout import name_of

_COLUMN, _MOST_LINES = 56, 24


def side_by_side(rounds: Iterable[Round]) -> Iterator[Message]:
    yield Message(f"{'The engine':{_COLUMN}} | The wire")
    for played in rounds:
        wire = (line for event in played.wire for line in _wire_lines(event))
        for left, right in zip_longest(_few(_engine_lines(played)), _few(wire), fillvalue=""):
            yield Message(f"{left[:_COLUMN]:{_COLUMN}} | {right}".rstrip())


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
    done = f" [{fault}]" if fault else ""
    if not reading:
        if fault or exchange.request is not None or exchange.faults:
            yield f"connection {exchange.connection}{done or ': something unreadable'}"
        return
    header = reading.header
    answer = f"invalid, breaks {reading.flaw.rule}" if reading.flaw else "no reply"
    answer = answer if reading.status is None else name_of(FrameStatus, reading.status)
    yield f"connection {exchange.connection}: {name_of(Op, header.op)} seq {header.seq} -> {answer}{done}"
    for index, entry in enumerate(reading.step.entries if reading.step else ()):
        line = f"  slot {entry.slot}: {name_of(EntryFlag, entry.req_flags)}, "
        line += _span(entry.first_pos + entry.n_rows if entry.n_rows else entry.anchor_pos, entry.n_rows)
        if reading.reply:
            result = reading.reply.entries[index]
            line += f" -> {name_of(EntryStatus, result.status)}, holds {result.window_rows}"
        yield line
