"""Ways to change the fields of an answer. Each function makes the `act` of a mischief."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from servecheck.conformance.client.faulty_worker.turn import Turn, Unfit
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import EntryResult, Missing, StepReply
from servecheck.reference.dspk.transport import OFL_HELLO
from servecheck.reference.pp3q import Trailer, trailer
from servecheck.reference.wire import Packer
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op, ReplyFlag
from servecheck.spec.pp3q.layouts import MASS, SUPPORT

Act: TypeAlias = Callable[[Turn], object]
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
        raise Unfit
    return data[:offset] + packer.pack(_changed(packer.unpack(data, offset), changes)) + data[offset + packer.size :]


def _sealed(body: bytes) -> bytes:
    """With a right CRC, so that the field itself has to be checked."""
    covered = body[: -trailer.CRC_BYTES]
    return covered + zlib.crc32(covered).to_bytes(trailer.CRC_BYTES, "little")


def frame(**changes: Change) -> Act:
    def act(turn: Turn) -> None:
        turn.reply = _patched(turn.reply, codec.HEADER, 0, changes)

    return act


def envelope(**changes: Change) -> Act:
    def act(turn: Turn) -> None:
        turn.envelope, turn.missing = _changed(turn.envelope, changes), Missing.REFUSED

    return act


def handshake(**changes: Change) -> Act:
    def act(turn: Turn) -> None:
        turn.reply = _patched(turn.reply, OFL_HELLO, 0, changes)

    return act


def body(change: Callable[[Turn, bytes], bytes]) -> Act:
    """Another body for an OK, under a header that fits it."""

    def act(turn: Turn) -> None:
        header, old = codec.decode_frame(turn.reply)
        if header.status != FrameStatus.OK:
            raise Unfit
        turn.reply = codec.encode_frame(header.op, header.seq, header.session, change(turn, bytes(old)))

    return act


def refusal(status: FrameStatus) -> Act:
    """The request is not applied. The three refusals of a HELLO that have a body get the worker's."""

    def act(turn: Turn) -> None:
        header, _ = codec.decode_frame(turn.request)
        about = header.op == Op.HELLO and status <= FrameStatus.CONFIG_MISMATCH
        content = codec.encode_hello_reply(turn.worker.about) if about else b""
        turn.reply = codec.encode_frame(header.op, header.seq, header.session, content, status=status)

    return act


def hello_reply(**changes: Change) -> Act:
    return body(lambda turn, old: _patched(old, codec.HELLO_REPLY, 0, changes))


def reply_header(**changes: Change) -> Act:
    def change(turn: Turn, old: bytes) -> bytes:
        new = _patched(old, codec.REPLY_HEADER, 0, changes)
        return _sealed(new) if turn.worker.terms.sampled else new

    return body(change)


def trailer_header(**changes: Change) -> Act:
    return body(lambda turn, old: _sealed(_patched(old, trailer.HEADER, codec.read_step_reply(old)[1], changes)))


def whole(change: Callable[[Turn, StepReply], StepReply | None]) -> Act:
    """`change` gets a STEP reply whose arrays can be written to. It returns another one, or changes that one."""

    def rewrite(turn: Turn, old: bytes) -> bytes:
        reply = codec.decode_step_reply(bytearray(old))
        return codec.encode_step_reply(change(turn, reply) or reply)

    return body(rewrite)


class Spot(NamedTuple):
    """One draft position of one entry."""

    turn: Turn
    reply: StepReply
    entry: int
    consumed: int
    position: int = 0

    @property
    def at(self) -> tuple[int, int]:
        return self.entry, self.position

    @property
    def vocab_size(self) -> int:
        return self.turn.worker.terms.vocab_size

    @property
    def trailer(self) -> Trailer:
        if self.reply.trailer is None:
            raise Unfit
        return self.reply.trailer

    @property
    def is_draw(self) -> bool:
        return bool(self.consumed and self.reply.trailer and self.reply.trailer.mask[self.entry])

    def set(self, name: str, value: float) -> None:
        if (block := getattr(self.reply, name)) is None:
            raise Unfit
        block[self.at] = value

    def result(self, **changes: Change) -> None:
        results: list[EntryResult] = self.reply.entries  # type: ignore[assignment]
        results[self.entry] = _changed(results[self.entry], changes)

    def mask(self, change: Callable[[int], int]) -> None:
        self.trailer.mask[self.entry] = change(int(self.trailer.mask[self.entry]))

    def put_id(self, place: int, token: int) -> None:
        """The draw is moved out of the way first, so that nothing else is wrong."""
        if self.is_draw:
            self.weigh(1)
        self.trailer.ids[self.at][place] = token

    def weigh(self, own: float, *others: float) -> None:
        """Draft the middle id with a q of `own`. `others` go to the ids after it."""
        q, middle = self.trailer.q[self.at], SUPPORT // 2
        q[:] = 0
        q[middle : middle + 1 + len(others)] = own, *others
        if self.consumed:
            self.set("draft_ids", self.trailer.ids[self.at][middle])

    def undraft(self, status: int) -> None:
        """A valid refusal of the entry."""
        self.result(status=status, window_rows=0)
        arrays = self.reply.draft_ids, self.reply.confidence, self.reply.margin, *(self.reply.trailer or ())
        for values in arrays:
            if values is not None:
                values[self.entry] = 0
        self.turn.worker.forget(self.turn.step.entries[self.entry].slot)


def _spots(turn: Turn, reply: StepReply) -> list[Spot]:
    pairs = enumerate(zip(turn.step.entries, reply.entries, strict=True))
    return [
        Spot(turn, reply, at, entry.consumed(result.status, reply.header.num_spec)) for at, (entry, result) in pairs
    ]


def spot(change: Callable[[Spot], object], among: Callable[[Spot], object] = lambda spot: spot.consumed) -> Act:
    """Changes the position that the cue aims at, in one of the entries for which `among` holds."""

    def rewrite(turn: Turn, reply: StepReply) -> None:
        chosen = turn.aim([each for each in _spots(turn, reply) if among(each)])
        change(chosen._replace(position=turn.position % (chosen.consumed or reply.header.num_spec)))

    return whole(rewrite)


def spare(name: str, value: float) -> Act:
    """A value at a position that is not consumed."""

    def change(chosen: Spot) -> None:
        unused = range(chosen.consumed, chosen.reply.header.num_spec)
        chosen._replace(position=unused[chosen.turn.position % len(unused)]).set(name, value)

    return spot(change, lambda each: each.consumed < each.reply.header.num_spec)


def every_entry(change: Callable[[Spot], object]) -> Act:
    def rewrite(turn: Turn, reply: StepReply) -> None:
        for each in _spots(turn, reply):
            change(each)

    return whole(rewrite)


def entry_error(status: EntryStatus) -> Act:
    return spot(lambda chosen: chosen.undraft(status), lambda each: True)


def to_extremes(entry: Spot) -> None:
    """The lowest and the highest values that are valid, in turns."""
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


def without_last_entry(turn: Turn, reply: StepReply) -> StepReply:
    return _resized(reply, slice(-1), slice(None))


def without_last_position(turn: Turn, reply: StepReply) -> StepReply:
    return _resized(reply, slice(None), slice(-1))


def toggle_margins(turn: Turn, reply: StepReply) -> StepReply:
    header = _changed(reply.header, {"reply_flags": lambda flags: flags ^ ReplyFlag.HAS_MARGIN})
    return reply._replace(header=header, margin=np.zeros_like(reply.confidence) if reply.margin is None else None)


def toggle_trailer(turn: Turn, reply: StepReply) -> StepReply:
    header = _changed(reply.header, {"reply_flags": lambda flags: flags ^ ReplyFlag.SAMPLED})
    ids = np.zeros((*reply.draft_ids.shape, SUPPORT), np.int32)
    blank = Trailer(ids[:, 0, 0], ids, ids.astype(np.float32))
    return reply._replace(header=header, trailer=None if reply.trailer else blank)
