"""The record of what a case has sent, and its short form for a report: one line for each request and each reply."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from servecheck.conformance.dspk.judge.reply import has_reserved_bits, read_reply
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import APPLIED, Entry, SampleMeta, Step
from servecheck.reference.findings import Message
from servecheck.reference.text import counted
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag, EntryStatus, FrameStatus, Op, StepFlag
from servecheck.spec.layout import name_of

MAX_ENTRIES_SHOWN = MAX_EXCHANGES_SHOWN = 4


@dataclass(frozen=True, eq=False, repr=False)
class LoggedExchange:
    """One request and its reply, linked to the exchange before it. A large STEP's rows are not kept."""

    request: Buffer
    reply: bytes | None
    connection: int
    previous: "LoggedExchange | None"

    def latest(self, count: int) -> list["LoggedExchange"]:
        """Up to `count` exchanges that end with this one, oldest first."""
        found = [self]
        while len(found) < count and found[-1].previous:
            found.append(found[-1].previous)
        return found[::-1]


def valid_step(frame: Buffer) -> Step | None:
    """The STEP in a frame, or None if the frame is another request or is malformed."""
    with contextlib.suppress(CodecError):
        header, body = codec.decode_frame(frame)
        return codec.decode_step(body) if header.op == Op.STEP else None
    return None


def in_short(request: Buffer, reply: bytes | None, drafted_slot: int | None = None) -> list[Message]:
    """An exchange for a report. An accepted HELLO or ordinary STEP takes two lines; anything else shows every field.

    The draft of `drafted_slot` is given too.
    """
    sent = describe(request, reply=False)
    got = Message("< no reply") if reply is None else describe(reply, reply=True)
    accepted, step = got.title.endswith(" OK"), valid_step(request)
    if step and not has_reserved_bits(codec.decode_frame(request)[0], step) and (accepted or reply is None):
        sent = Message(f"{sent.title}{_options(step)}: {_listed(_entries(step))}")
        with contextlib.suppress(CodecError):
            got = Message(f"{got.title}: {_listed(_results(step, reply, drafted_slot))}") if reply else got
    elif accepted and sent.title.startswith("> HELLO"):
        return [Message(sent.title), Message(got.title)]
    return [sent, got]


def _options(step: Step) -> str:
    margin = ", WANT_MARGIN" if step.header.step_flags & StepFlag.WANT_MARGIN else ""
    return margin + (f", {len(step.padding)} bytes of padding" if len(step.padding) >= ROWS_ALIGNMENT else "")


def _listed(parts: Iterator[str]) -> str:
    every = list(parts)
    more = [f"and {len(every) - MAX_ENTRIES_SHOWN} more"] if len(every) > MAX_ENTRIES_SHOWN else []
    return " | ".join(every[:MAX_ENTRIES_SHOWN] + more)


def _entries(step: Step) -> Iterator[str]:
    for index, entry in enumerate(step.entries):
        yield _entry(entry, step.metas[index] if step.metas else None)


def _entry(entry: Entry, meta: SampleMeta | None) -> str:
    rows = f"{counted(entry.n_rows, 'row')} at {entry.first_pos}" if entry.n_rows else "no rows"
    parts = [f"slot {entry.slot}", f"generation {entry.generation}", rows, f"anchor_pos {entry.anchor_pos}"]
    parts += [
        f"anchor_token {entry.anchor_token}",
        name_of(EntryFlag, entry.req_flags) if entry.req_flags else "no flags",
    ]
    parts += [f"{name} {getattr(entry, name)}" for name in ("n_out", "k_window") if getattr(entry, name)]
    return ", ".join(parts + ([f"mask {meta.mask}"] if meta else []))


def _results(step: Step, raw: bytes, drafted_slot: int | None) -> Iterator[str]:
    reply = codec.decode_step_reply(read_reply(raw)[1])
    for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=False)):
        text = f"slot {entry.slot} {name_of(EntryStatus, result.status)}"
        if result.status in APPLIED or result.window_rows:
            text += f" with {counted(result.window_rows, 'row')}"
        if entry.slot == drafted_slot:
            confidence = [round(value, 6) for value in reply.confidence[index].tolist()]
            text += f", >>> draft_ids {reply.draft_ids[index].tolist()}, confidence {confidence} <<<"
        yield text


def status_of(reply: bytes | None) -> int | None:
    """The status in a reply's header, or None if there is no readable reply."""
    return codec.HEADER.unpack(reply).status if reply and len(reply) >= codec.HEADER.size else None


def session_lines(last: LoggedExchange | None, drafted_slot: int | None = None) -> list[Message]:
    """The last exchanges of the session that `last` belongs to. The final reply shows the draft of `drafted_slot`."""
    if last is None:
        return []
    log, session = [last], codec.HEADER.unpack(last.request).session
    while (earlier := log[-1].previous) and opened_session(earlier) in (None, session):
        log.append(earlier)
    while not opened_session(log[-1]) and len(log) > 1:  # these came before the session's HELLO
        log.pop()
    before = log[1:-1][::-1]
    hidden = max(0, len(before) + 1 - MAX_EXCHANGES_SHOWN)
    lines = [Message(f"({counted(hidden, 'earlier request')} not shown)")] if hidden else []
    lines += [line for each in before[hidden:] for line in in_short(each.request, each.reply)]
    return lines + in_short(last.request, last.reply, drafted_slot)


def opened_session(exchange: LoggedExchange) -> int | None:
    """The session id, if the exchange is an accepted HELLO."""
    header = codec.HEADER.unpack(exchange.request) if status_of(exchange.reply) == FrameStatus.OK else None
    return header.session if header and header.op == Op.HELLO else None
