"""Functions that corrupt the fields of a response. Most return the `inject` function of a fault.

A sampled reply gets a correct CRC afterwards, so that a client can find the corruption only by checking that field.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from servecheck.conformance.client.faulty_worker.injection import DoesNotApply, Response
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import EntryResult, Missing, StepReply
from servecheck.reference.dspk.transport import OFL_HELLO
from servecheck.reference.pp3q import Trailer, trailer
from servecheck.reference.wire import Packer
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op, ReplyFlag
from servecheck.spec.pp3q.layouts import MASS, SUPPORT
from servecheck.vectors.dspk.forms import resealed

Injection: TypeAlias = Callable[[Response], object]
Change: TypeAlias = Any
"""A field's new value, or a function from its old value to the new."""


def flip(bit: int) -> Callable[[int], int]:
    return lambda value: value ^ 1 << bit


def plus(amount: int) -> Callable[[int], int]:
    return lambda value: value + amount


def _changed(record: Any, changes: dict[str, Change]) -> Any:
    return record._replace(**{k: new(getattr(record, k)) if callable(new) else new for k, new in changes.items()})


def _patched(data: bytes, packer: Packer[Any], offset: int, changes: dict[str, Change]) -> bytes:
    if len(data) < offset + packer.size:
        raise DoesNotApply
    return data[:offset] + packer.pack(_changed(packer.unpack(data, offset), changes)) + data[offset + packer.size :]


def replacing(change: Callable[[Response], bytes]) -> Injection:
    """Replace the reply, which is a frame or an ofl handshake's payload, with `change(response)`."""
    return lambda response: setattr(response, "reply", change(response))


def frame(**changes: Change) -> Injection:
    return replacing(lambda response: _patched(response.reply, codec.HEADER, 0, changes))


def envelope(**changes: Change) -> Injection:
    def inject(response: Response) -> None:
        response.envelope, response.missing = _changed(response.envelope, changes), Missing.REFUSED

    return inject


def handshake(**changes: Change) -> Injection:
    return replacing(lambda response: _patched(response.reply, OFL_HELLO, 0, changes))


def body(change: Callable[[Response, bytes], bytes]) -> Injection:
    """Replace the body of an OK reply, and give the frame's header the new length."""

    def inject(response: Response) -> None:
        header, old = codec.decode_frame(response.reply)
        if header.status != FrameStatus.OK:
            raise DoesNotApply
        response.reply = codec.encode_frame(header.op, header.seq, header.session, change(response, bytes(old)))

    return inject


def refusal(status: FrameStatus) -> Injection:
    """Refuse the request without applying it. Three refusals of a HELLO carry the worker's configuration."""

    def inject(response: Response) -> None:
        header, _ = codec.decode_frame(response.request)
        about = header.op == Op.HELLO and status <= FrameStatus.CONFIG_MISMATCH
        content = codec.encode_hello_reply(response.worker.about) if about else b""
        response.reply = codec.encode_frame(header.op, header.seq, header.session, content, status=status)

    return inject


def hello_reply(**changes: Change) -> Injection:
    return body(lambda response, old: _patched(old, codec.HELLO_REPLY, 0, changes))


def reply_header(**changes: Change) -> Injection:
    def change(response: Response, old: bytes) -> bytes:
        new = _patched(old, codec.REPLY_HEADER, 0, changes)
        return resealed(new) if response.worker.terms.sampled else new

    return body(change)


def trailer_header(**changes: Change) -> Injection:
    return body(lambda response, old: resealed(_patched(old, trailer.HEADER, codec.read_step_reply(old)[1], changes)))


def edit_reply(change: Callable[[Response, StepReply], StepReply | None]) -> Injection:
    """Decode a STEP reply and pass it to `change`, which either edits its arrays in place or returns a new reply."""

    def rewrite(response: Response, old: bytes) -> bytes:
        reply = codec.decode_step_reply(bytearray(old))
        return codec.encode_step_reply(change(response, reply) or reply)

    return body(rewrite)


class DraftPosition(NamedTuple):
    """One draft position of one entry."""

    response: Response
    reply: StepReply
    entry: int
    consumed: int
    position: int = 0

    @property
    def at(self) -> tuple[int, int]:
        return self.entry, self.position

    @property
    def vocab_size(self) -> int:
        return self.response.worker.terms.vocab_size

    @property
    def trailer(self) -> Trailer:
        if self.reply.trailer is None:
            raise DoesNotApply
        return self.reply.trailer

    @property
    def is_draw(self) -> bool:
        return bool(self.consumed and self.reply.trailer and self.reply.trailer.mask[self.entry])

    def set(self, name: str, value: float) -> None:
        if (block := getattr(self.reply, name)) is None:
            raise DoesNotApply
        block[self.at] = value

    def result(self, **changes: Change) -> None:
        results: list[EntryResult] = self.reply.entries  # type: ignore[assignment]
        results[self.entry] = _changed(results[self.entry], changes)

    def mask(self, change: Callable[[int], int]) -> None:
        self.trailer.mask[self.entry] = change(int(self.trailer.mask[self.entry]))

    def put_id(self, place: int, token: int) -> None:
        """Overwrite one of the 32 ids. The drafted token first moves to the middle id, so that it stays valid."""
        if self.is_draw:
            self.set_q(1)
        self.trailer.ids[self.at][place] = token

    def set_q(self, own: float, *others: float) -> None:
        """Draft the middle id, with probability `own`. The ids after it get the probabilities `others`."""
        q, middle = self.trailer.q[self.at], SUPPORT // 2
        q[:] = 0
        q[middle : middle + 1 + len(others)] = own, *others
        if self.consumed:
            self.set("draft_ids", self.trailer.ids[self.at][middle])

    def refuse(self, status: int) -> None:
        """Turn this entry's result into a valid error with this status, and empty its slot."""
        self.result(status=status, window_rows=0)
        arrays = self.reply.draft_ids, self.reply.confidence, self.reply.margin, *(self.reply.trailer or ())
        for values in arrays:
            if values is not None:
                values[self.entry] = 0
        self.response.worker.forget(self.response.step.entries[self.entry].slot)


def _entry_positions(response: Response, reply: StepReply) -> list[DraftPosition]:
    pairs = enumerate(zip(response.step.entries, reply.entries, strict=True))
    return [
        DraftPosition(response, reply, at, entry.consumed(result.status, reply.header.num_spec))
        for at, (entry, result) in pairs
    ]


def at_position(
    change: Callable[[DraftPosition], object],
    among: Callable[[DraftPosition], object] = lambda each: each.consumed,
) -> Injection:
    """Apply `change` to the planned draft position, in one of the entries for which `among` is true."""

    def rewrite(response: Response, reply: StepReply) -> None:
        chosen = response.choose([each for each in _entry_positions(response, reply) if among(each)])
        change(chosen._replace(position=response.position % (chosen.consumed or reply.header.num_spec)))

    return edit_reply(rewrite)


def at_unused_position(name: str, value: float) -> Injection:
    """Write a value at a draft position that must be zero, because it is not consumed."""

    def change(chosen: DraftPosition) -> None:
        unused = range(chosen.consumed, chosen.reply.header.num_spec)
        chosen._replace(position=unused[chosen.response.position % len(unused)]).set(name, value)

    return at_position(change, lambda each: each.consumed < each.reply.header.num_spec)


def every_entry(change: Callable[[DraftPosition], object]) -> Injection:
    def rewrite(response: Response, reply: StepReply) -> None:
        for each in _entry_positions(response, reply):
            change(each)

    return edit_reply(rewrite)


def entry_error(status: EntryStatus) -> Injection:
    return at_position(lambda chosen: chosen.refuse(status), lambda each: True)


def to_extremes(entry: DraftPosition) -> None:
    """Fill the entry with the lowest and the highest valid values, alternating by position."""
    for position in range(entry.consumed):
        chosen, high = entry._replace(position=position), position % 2
        chosen.set("draft_ids", high * (entry.vocab_size - 1))
        chosen.set("confidence", (1, 0, 1e-30, 1 - 1 / MASS)[position % 4])
        if entry.is_draw:
            ids, q = entry.trailer.ids[chosen.at], entry.trailer.q[chosen.at]
            ids[0], ids[-1], q[:] = 0, entry.vocab_size - 1, 0
            q[0], q[-1] = (1 - 1 / MASS, 1 / MASS) if high else (1, 0)


def _resized(reply: StepReply, entries: slice, positions: slice) -> StepReply:
    def cut(values: Any) -> Any:
        return None if values is None else values[entries, positions]

    old, tokens = reply.trailer, cut(reply.draft_ids)
    header = reply.header._replace(n_req=tokens.shape[0], num_spec=tokens.shape[1])
    new = old and Trailer(old.mask[entries], cut(old.ids), cut(old.q))
    return StepReply(header, reply.entries[entries], tokens, cut(reply.confidence), cut(reply.margin), new)


def without_last_entry(response: Response, reply: StepReply) -> StepReply:
    return _resized(reply, slice(-1), slice(None))


def without_last_position(response: Response, reply: StepReply) -> StepReply:
    return _resized(reply, slice(None), slice(-1))


def toggle_margins(response: Response, reply: StepReply) -> StepReply:
    header = _changed(reply.header, {"reply_flags": lambda flags: flags ^ ReplyFlag.HAS_MARGIN})
    return reply._replace(header=header, margin=np.zeros_like(reply.confidence) if reply.margin is None else None)


def toggle_trailer(response: Response, reply: StepReply) -> StepReply:
    header = _changed(reply.header, {"reply_flags": lambda flags: flags ^ ReplyFlag.SAMPLED})
    ids = np.zeros((*reply.draft_ids.shape, SUPPORT), np.int32)
    blank = Trailer(ids[:, 0, 0], ids, ids.astype(np.float32))
    return reply._replace(header=header, trailer=None if reply.trailer else blank)
