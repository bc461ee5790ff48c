"""STEP bodies with one defect each.

Where the defect allows, the first entry would replace the window of slot 0. That shows if a refused STEP is applied.
"""

from collections.abc import Callable

from servecheck.conformance.cases import not_applicable
from servecheck.conformance.dspk.entries import GENERATION, U32_MAX, destructive_entry, entry
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.codec import ENTRY, STEP_HEADER, encode_step, make_step
from servecheck.reference.dspk.messages import SampleMeta, Step
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT

MakeBody = Callable[[Session], bytes]


def over_capacity(session: Session) -> Step:
    """A STEP with one row more than the worker's limit, spread evenly over as many entries as it takes."""
    rows = session.terms.limits.max_rows + 1
    if rows > session.frame_rows:
        not_applicable("the worker's limit of rows does not fit into a frame")
    share, rest = divmod(rows - 1, session.batch)
    counts = [share + (slot >= session.batch - rest) + (slot == session.batch - 1) for slot in range(session.batch)]
    return session.build(*(entry(slot=slot, generation=GENERATION + 1, rows=n) for slot, n in enumerate(counts)))


def with_metas(session: Session, step: Step, *, sampled: bool) -> Step:
    """The same STEP as a sampled or a greedy one, regardless of the session's mode."""
    metas = [SampleMeta()] * len(step.entries) if sampled else []
    return make_step(step.header.step_id, step.entries, step.rows, step.header.row_bytes, metas=metas)


def _no_entry(session: Session) -> bytes:
    return encode_step(session.build(step_flags=session.build(destructive_entry()).header.step_flags))


def _row_bytes(change: Callable[[int], int], *, rows: int = 1, resize: bool = True) -> MakeBody:
    def make(session: Session) -> bytes:
        step = session.build(entry(generation=GENERATION + 1, rows=rows, anchor_pos=1))
        size = change(step.header.row_bytes)
        data = bytes(step.rows).ljust(size * rows, b"\0")[: size * rows] if resize else step.rows
        return encode_step(step._replace(header=step.header._replace(row_bytes=size), rows=data))

    return make


def _unaligned(extra: int) -> MakeBody:
    return lambda session: encode_step(session.build(destructive_entry(), extra_padding=extra))


def _offset_inside(entries: int, offset: int) -> MakeBody:
    """A STEP whose rows_offset points into its own entries. The length of its body fits that offset."""

    def make(session: Session) -> bytes:
        session.needs(slots=entries)
        step = session.build(*map(destructive_entry, range(entries)), rows_offset=offset)
        return encode_step(step)[: offset + len(step.rows)]

    return make


def _resized(change: Callable[[Session], int], rows: int = 1) -> MakeBody:
    def make(session: Session) -> bytes:
        body = encode_step(session.build(entry(generation=GENERATION + 1, rows=rows, anchor_pos=1)))
        size = len(body) + change(session)
        return body.ljust(size, b"\0")[:size]

    return make


def _cut_to(size: int) -> MakeBody:
    return lambda session: encode_step(session.build(destructive_entry()))[:size]


def _row_counts(*counts: int, sent: int) -> MakeBody:
    def make(session: Session) -> bytes:
        session.needs(slots=len(counts), step_rows=sent)
        step = session.build(*(entry(slot=slot, rows=0 if slot else sent) for slot in range(len(counts))))
        entries = [
            destructive_entry(slot).wire._replace(n_rows=count, anchor_pos=count) for slot, count in enumerate(counts)
        ]
        return encode_step(step._replace(entries=entries))

    return make


def _slots(pick: Callable[[Session], list[int]], *, rows: int = 1) -> MakeBody:
    def make(session: Session) -> bytes:
        first, *others = slots = pick(session)
        session.needs(slots=len(slots))
        if max(slots) > 255 or (max(slots) == 255 == session.slots - 1):
            not_applicable("every slot number is in range")
        newer = GENERATION + 1
        rest = (entry(slot=slot, generation=newer, rows=rows, anchor_pos=1, draft=bool(rows)) for slot in others)
        return encode_step(session.build(destructive_entry(first), *rest))

    return make


MALFORMED_STEPS: dict[str, tuple[str, MakeBody]] = {
    "no-entry": ("dspk.step.no-entry", _no_entry),
    "rows-smaller": ("dspk.step.row-bytes", _row_bytes(lambda size: size - 2)),
    "rows-larger": ("dspk.step.row-bytes", _row_bytes(lambda size: size + 2)),
    "row-bytes-0": ("dspk.step.row-bytes", _row_bytes(lambda size: 0)),
    "row-bytes-misstated": ("dspk.step.row-bytes", _row_bytes(lambda size: size + (1 << 16), resize=False)),
    "row-bytes-without-rows": ("dspk.step.row-bytes", _row_bytes(lambda size: size + 2, rows=0)),
    "offset-plus-1": ("dspk.step.offset", _unaligned(1)),
    "offset-plus-8": ("dspk.step.offset", _unaligned(8)),
    "offset-plus-32": ("dspk.step.offset", _unaligned(ROWS_ALIGNMENT // 2)),
    "offset-0": ("dspk.step.offset", _offset_inside(1, 0)),
    "offset-in-entries": ("dspk.step.offset", _offset_inside(2, ROWS_ALIGNMENT)),
    "offset-in-last-entry": ("dspk.step.offset", _offset_inside(4, 2 * ROWS_ALIGNMENT)),
    "offset-past-the-end": (
        "dspk.step.length",
        lambda s: encode_step(s.build(destructive_entry(), rows_offset=U32_MAX - 63)),
    ),
    "byte-short": ("dspk.step.length", _resized(lambda s: -1)),
    "byte-long": ("dspk.step.length", _resized(lambda s: 1)),
    "row-short": ("dspk.step.length", _resized(lambda s: -s.terms.limits.row_bytes)),
    "row-long": ("dspk.step.length", _resized(lambda s: s.terms.limits.row_bytes)),
    "long-without-rows": ("dspk.step.length", _resized(lambda s: ROWS_ALIGNMENT, rows=0)),
    "empty-body": ("dspk.step.length", _cut_to(0)),
    "cut-in-header": ("dspk.step.length", _cut_to(STEP_HEADER.size - 1)),
    "header-only": ("dspk.step.length", _cut_to(STEP_HEADER.size)),
    "cut-in-entry": ("dspk.step.length", _cut_to(STEP_HEADER.size + ENTRY.size - 1)),
    "sum-low": ("dspk.step.row-sum", _row_counts(1, sent=2)),
    "sum-high": ("dspk.step.row-sum", _row_counts(2, sent=1)),
    "sum-high-in-second": ("dspk.step.row-sum", _row_counts(1, 1, sent=1)),
    "sum-above-16-bits": ("dspk.step.row-sum", _row_counts((1 << 16) + 1, sent=1)),
    "sum-wraps": ("dspk.step.row-sum", _row_counts(2, U32_MAX, sent=1)),
    "slot-twice": ("dspk.step.repeated-slot", _slots(lambda s: [0, 0])),
    "slot-twice-apart": ("dspk.step.repeated-slot", _slots(lambda s: [0, 1, 0])),
    "last-slot-twice": ("dspk.step.repeated-slot", _slots(lambda s: [0, s.slots - 1, s.slots - 1])),
    "slot-twice-without-rows": ("dspk.step.repeated-slot", _slots(lambda s: [0, 0], rows=0)),
    "slot-at-limit": ("dspk.step.slot-range", _slots(lambda s: [s.slots])),
    "slot-255": ("dspk.step.slot-range", _slots(lambda s: [255])),
    "second-slot-out-of-range": ("dspk.step.slot-range", _slots(lambda s: [0, s.slots + 1])),
    "middle-slot-out-of-range": ("dspk.step.slot-range", _slots(lambda s: [0, s.slots + 2, 1])),
}
