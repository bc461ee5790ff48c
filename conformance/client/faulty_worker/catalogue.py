"""Every fault that the worker can inject, by name and in groups, and a seeded schedule of them."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from servecheck.conformance.client.faulty_worker import corrupt
from servecheck.conformance.client.faulty_worker.corrupt import DraftPosition, Injection, flip, plus
from servecheck.conformance.client.faulty_worker.descriptions import DESCRIPTIONS, fault_name
from servecheck.conformance.client.faulty_worker.injection import (
    AfterReply,
    InjectedFault,
    PlannedFault,
    Response,
    SlowReading,
    Trigger,
)
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import FATAL, Missing
from servecheck.spec.dspk.layouts import OFL_REFUSED, Capability, EntryStatus, FrameStatus, OflKind
from servecheck.spec.pp3q.layouts import MASS

CONNECTION, HANDSHAKE, HELLO, STEP = Trigger
U32_MAX, TICKET = (1 << 32) - 1, 1 / MASS
Group = dict[str, InjectedFault]
FAULTS: Group = {}


def _add(trigger: Trigger, injections: dict[str, Injection], needs: str = "", **traits: bool) -> Group:
    """Add these faults to FAULTS, and return them. A name gets its trigger as a prefix, unless that is STEP."""
    prefix, needs = "" if trigger is STEP else f"{trigger}-", "ofl" if trigger is HANDSHAKE else needs
    group = {
        prefix + key: InjectedFault(prefix + key, DESCRIPTIONS[key], trigger, inject, needs, **traits)
        for key, inject in injections.items()
    }
    FAULTS.update(group)
    return group


def _setting(**fields: Any) -> Injection:
    return lambda response: vars(response).update(fields)


def _both(*acts: Injection) -> Injection:
    return lambda response: [inject(response) for inject in acts]


def _sending(part: Callable[[bytes], bytes], after_reply: AfterReply = AfterReply.NONE) -> Injection:
    """Send only the part of the response that `part` returns."""
    return _setting(deliver=lambda wire: [(0.0, part(wire))], missing=Missing.LOST, after_reply=after_reply)


def _paced(share: float, pieces: Callable[[bytes], list[bytes]] = lambda wire: [wire]) -> Injection:
    """Send the response in pieces, with a pause of this share of the client's deadline before each."""
    return lambda r: setattr(r, "deliver", lambda wire: [(share * r.deadline, piece) for piece in pieces(wire)])


def _dribbled(count: int) -> Callable[[bytes], list[bytes]]:
    """Split a response so that its last `count` bytes are sent one at a time."""
    return lambda wire: [wire[:-count], *(bytes([byte]) for byte in wire[-count:])]


def _in_pieces(response: Response) -> None:
    def deliver(wire: bytes) -> list[tuple[float, bytes]]:
        cuts = sorted({0, 1, 3, 20, len(wire) // 2, len(wire) - 1})
        return [(0.001, wire[start:end]) for start, end in zip(cuts, [*cuts[1:], len(wire)], strict=True)]

    response.deliver = deliver


def _garbage(response: Response) -> None:
    response.deliver, response.missing = lambda wire: [(0.0, response.random.randbytes(len(wire)))], Missing.REFUSED


def _followed_by(has_extra_bytes: Callable[[bytes], bytes]) -> Injection:
    return _setting(deliver=lambda wire: [(0.0, wire + has_extra_bytes(wire))], has_extra_bytes=True)


def _restart(response: Response) -> None:
    response.worker.restart()


def _forget(keep: Callable[[int, int], int], *, everywhere: bool = False) -> Injection:
    """Drop rows before the STEP is applied. `keep(W, rows in the entry)` is how many rows the slot keeps."""

    def inject(response: Response) -> None:
        for entry in response.step.entries if everywhere else [response.choose(response.step.entries)]:
            response.worker.forget(entry.slot, max(0, keep(response.worker.terms.window, entry.n_rows)))

    return inject


def _forget_idle(response: Response) -> None:
    for slot in set(range(response.worker.terms.limits.max_slots)) - {entry.slot for entry in response.step.entries}:
        response.worker.forget(slot)


def _last_byte_flipped(data: bytes) -> bytes:
    return data[:-1] + bytes([data[-1] ^ 1])


def _value(name: str, value: float) -> Injection:
    return corrupt.at_position(lambda chosen: chosen.set(name, value))


def _any_entry(change: Callable[[DraftPosition], object]) -> Injection:
    return corrupt.at_position(change, lambda each: True)


def _draw(change: Callable[[DraftPosition], object]) -> Injection:
    return corrupt.at_position(change, lambda each: each.is_draw)


def _greedy(change: Callable[[DraftPosition], object]) -> Injection:
    return corrupt.at_position(change, lambda each: each.consumed and not each.is_draw)


def _undrafted(change: Callable[[DraftPosition], object]) -> Injection:
    return corrupt.at_position(change, lambda each: not each.consumed)


def _anchor(chosen: DraftPosition) -> int:
    return chosen.response.step.entries[chosen.entry].anchor_pos


def _window_status(status: EntryStatus, rows: Callable[[int, int], int]) -> Injection:
    """Give a drafted entry this status, and `rows(the rows that it holds, those of a complete window)` as its count."""

    def change(chosen: DraftPosition) -> None:
        complete = min(chosen.response.worker.terms.window, _anchor(chosen))
        chosen.result(status=status, window_rows=lambda held: rows(held, complete))

    return corrupt.at_position(change)


def _other_ofl_op(response: Response) -> None:
    """Unlike the other changes to the ofl header, this leaves the reply usable."""
    if response.envelope:
        response.envelope = response.envelope._replace(op=response.envelope.op % 2 + 1)


def _ids_swapped(chosen: DraftPosition) -> None:
    place = chosen.response.random.choice((0, -2))
    low, high = (int(chosen.trailer.ids[chosen.at][at]) for at in (place, place + 1))
    chosen.put_id(place, high)
    chosen.put_id(place + 1, low)


def _token_unlisted(chosen: DraftPosition) -> None:
    listed = set(chosen.trailer.ids[chosen.at].tolist())
    unlisted = [token for token in range(min(64, chosen.vocab_size)) if token not in listed]
    chosen.set("draft_ids", chosen.response.choose(unlisted))


def _as_greedy(chosen: DraftPosition) -> None:
    chosen.trailer.mask[chosen.entry] = chosen.trailer.q[chosen.entry] = 0


def _as_draw(chosen: DraftPosition) -> None:
    chosen.mask(flip(0))
    chosen.trailer.ids[chosen.entry] = range(chosen.trailer.ids.shape[-1])
    for position in range(chosen.consumed):
        chosen._replace(position=position).set_q(1)


_NOTHING = _sending(lambda wire: b"")
_CUTS = {
    "cut": _sending(lambda wire: b"", AfterReply.CLOSE),
    "reset": _sending(lambda wire: b"", AfterReply.RESET),
    "cut-in-prefix": _sending(lambda wire: wire[:2], AfterReply.CLOSE),
    "cut-before-last-byte": _sending(lambda wire: wire[:-1], AfterReply.CLOSE),
}
_STALLS = {"silence": _NOTHING, "dribble": _paced(0.3, _dribbled(40))}
_BAD_FRAME_HEADERS = {
    "magic": corrupt.frame(magic=flip(24)),
    "version": corrupt.frame(version=2),
    "op": corrupt.frame(op=lambda op: op % 2 + 1),
    "seq": corrupt.frame(seq=lambda seq: abs(seq - 1)),
    "session": corrupt.frame(session=flip(0)),
    "body-len-short": corrupt.frame(body_len=lambda length: abs(length - 1)),
    "status-unknown": corrupt.frame(status=max(FrameStatus) + 1),
    "half-a-header": corrupt.replacing(lambda response: response.reply[: codec.HEADER.size // 2]),
}
_BAD_OFL_HEADERS = {
    "ofl-magic": corrupt.envelope(magic=flip(0)),
    "ofl-version": corrupt.envelope(version=2),
    "ofl-kind": corrupt.envelope(kind=OflKind.REQUEST),
}
_BAD_OFL_RESPONSES = {
    "ofl-op": _other_ofl_op,
    "ofl-req-id": corrupt.envelope(req_id=flip(0)),
    "ofl-generation": corrupt.envelope(generation=flip(0)),
    "ofl-error-with-payload": corrupt.envelope(status=-5),
}
_BAD_STEP_REPLIES = {
    "seq-ahead": corrupt.frame(seq=flip(32)),
    "session-high": corrupt.frame(session=flip(31)),
    "body-len-4gb": corrupt.frame(body_len=U32_MAX),
    "status-negative": corrupt.frame(status=-1),
    "empty-frame": corrupt.replacing(lambda response: response.reply[:0]),
    "empty-body": corrupt.body(lambda response, old: b""),
    "body-short": corrupt.body(lambda response, old: old[:-4]),
    "body-long": corrupt.body(lambda response, old: old + bytes(4)),
    "body-garbage": corrupt.body(lambda response, old: response.random.randbytes(len(old))),
    "step-id": corrupt.reply_header(step_id=flip(0)),
    "step-id-high": corrupt.reply_header(step_id=flip(32)),
    "n-req": corrupt.reply_header(n_req=0xFFFF),
    "num-spec": corrupt.reply_header(num_spec=plus(1)),
    "entry-missing": corrupt.edit_reply(corrupt.without_last_entry),
    "position-missing": corrupt.edit_reply(corrupt.without_last_position),
    "margin-flag": corrupt.reply_header(reply_flags=flip(0)),
    "sampled-flag": corrupt.reply_header(reply_flags=flip(1)),
    "margin-section": corrupt.edit_reply(corrupt.toggle_margins),
    "trailer-section": corrupt.edit_reply(corrupt.toggle_trailer),
    "generation": _any_entry(lambda s: s.result(generation=flip(s.response.random.choice((0, 31))))),
    "entry-status-unknown": _any_entry(lambda s: s.refuse(s.response.random.choice((max(EntryStatus) + 1, 256)))),
    "error-with-draft": corrupt.at_position(lambda s: s.result(status=EntryStatus.BAD_ENTRY, window_rows=0)),
    "rows-above-window": _any_entry(lambda s: s.result(window_rows=min(s.response.worker.terms.window + 1, 0xFFFF))),
    "rows-above-anchor": corrupt.at_position(
        lambda s: s.result(window_rows=_anchor(s) + 1), lambda s: _anchor(s) < s.response.worker.terms.window
    ),
    "token-at-vocab": _greedy(lambda s: s.set("draft_ids", s.vocab_size)),
    "token-huge": _greedy(lambda s: s.set("draft_ids", (1 << 31) - 1)),
    "token-negative": _greedy(lambda s: s.set("draft_ids", -1)),
    "confidence-above-1": _value("confidence", 1 + 2 * TICKET),
    "confidence-negative": _value("confidence", -TICKET),
    "confidence-infinite": _value("confidence", math.inf),
    "confidence-nan": _value("confidence", math.nan),
    "margin-negative": _value("margin", -TICKET),
    "margin-infinite": _value("margin", math.inf),
    "margin-nan": _value("margin", math.nan),
    "unconsumed-token": corrupt.at_unused_position("draft_ids", 1),
    "unconsumed-confidence": corrupt.at_unused_position("confidence", 0.5),
    "unconsumed-margin": corrupt.at_unused_position("margin", 0.5),
}
_BAD_TRAILERS = {
    "trailer-magic": corrupt.trailer_header(magic=b"PP3R"),
    "trailer-semantic": corrupt.trailer_header(semantic=2),
    "trailer-n": corrupt.trailer_header(n=plus(1)),
    "trailer-depth": corrupt.trailer_header(depth=lambda depth: 9 - depth),
    "trailer-crc": corrupt.body(lambda response, old: _last_byte_flipped(old)),
    "trailer-crc-zero": corrupt.body(lambda response, old: old[:-4] + bytes(4)),
    "mask-2": corrupt.at_position(lambda s: s.mask(lambda mask: 2)),
    "mask-2-undrafted": _undrafted(lambda s: s.mask(lambda mask: 2)),
    "mask-cleared": _draw(_as_greedy),
    "mask-set": _greedy(_as_draw),
    "id-at-vocab": _draw(lambda s: s.put_id(-1, s.vocab_size)),
    "id-negative": _draw(lambda s: s.put_id(0, -1)),
    "id-unused": corrupt.at_position(lambda s: s.put_id(-1, s.vocab_size), lambda s: not s.is_draw),
    "ids-swapped": _draw(_ids_swapped),
    "ids-repeated": _draw(lambda s: s.put_id(-1, s.trailer.ids[s.at][-2])),
    "q-in-greedy": _greedy(lambda s: s.set_q(TICKET)),
    "q-in-undrafted": _undrafted(lambda s: s.set_q(TICKET)),
    "q-not-dyadic": _draw(lambda s: s.set_q(0.5, 0.5 - TICKET / 2, TICKET / 2)),
    "q-negative": _draw(lambda s: s.set_q(0.75, 0.5, -0.25)),
    "q-nan": _draw(lambda s: s.set_q(1, math.nan)),
    "q-infinite": _draw(lambda s: s.set_q(1, math.inf)),
    "q-sum-low": _draw(lambda s: s.set_q(0.5, 0.5 - TICKET)),
    "q-sum-high": _draw(lambda s: s.set_q(0.5, 0.5, TICKET)),
    "q-of-token-zero": _draw(lambda s: s.set_q(0, 1)),
    "token-unlisted": _draw(_token_unlisted),
}
_BAD_HANDSHAKES = {
    "cut": _CUTS["cut"],
    "refused": corrupt.handshake(status=OFL_REFUSED, text=b"not now"),
    "short": corrupt.replacing(lambda response: response.reply[:-8]),
    "max-req": corrupt.handshake(max_req=lambda asked: asked // 2),
    "max-resp": corrupt.handshake(max_resp=lambda asked: asked // 2),
    "max-inflight": corrupt.handshake(max_inflight=0),
}
_OTHER_CONFIGURATIONS = {
    "other-window": corrupt.hello_reply(window=plus(1)),
    "smaller-window": corrupt.hello_reply(window=plus(-1)),
    "other-num-spec": corrupt.hello_reply(num_spec=lambda depth: 9 - depth if depth in (4, 5) else depth + 1),
    "other-drafter": corrupt.hello_reply(drafter_identity=_last_byte_flipped),
    "other-markov": corrupt.hello_reply(markov_identity=_last_byte_flipped),
    "short": corrupt.body(lambda response, old: old[:64]),
    "no-slots": corrupt.hello_reply(max_slots=0),
    "no-rows": corrupt.hello_reply(max_rows_per_step=0),
    "other-proto": corrupt.hello_reply(proto=2),
    "no-capability": corrupt.hello_reply(capabilities=Capability.HAS_MARGIN),
}
_LOST_STATE = {
    "close-after-reply": _setting(after_reply=AfterReply.CLOSE),
    "restart": _both(_restart, _CUTS["reset"]),
    "restart-slowly": _both(_restart, _sending(lambda wire: b"", AfterReply.DOWN)),
    "evicted": _restart,
    "forget": _forget(lambda window, rows: 0),
    "forget-one-row": _forget(lambda window, rows: window - rows - 1),
    "forget-all": _forget(lambda window, rows: 0, everywhere=True),
    "forget-idle": _forget_idle,
}
_STEP_STALLS = {
    "unheard": _both(_setting(reply=b""), _NOTHING),
    "late": _paced(1.5),
    "late-start": _both(_paced(0.8, lambda wire: [wire[:-8]]), _setting(missing=Missing.LOST)),
    "dribble-from-start": _paced(0.3, lambda wire: _dribbled(len(wire))(wire)),
}
_SLOW_READS = {
    "then-deaf": SlowReading(pause=math.inf, burst=0),
    # Linux wakes a blocked writer once a third of its buffer is free, and the deployed client's buffer is 8 MB.
    "then-slow-reads": SlowReading(pause=0.75, burst=3.5e6),
    "then-late-read": SlowReading(pause=0.75, burst=math.inf),
}
_WRONG_WINDOW_STATUS = {
    "ok-with-short-window": _window_status(EntryStatus.OK, lambda held, complete: min(held, complete - 1)),
    "ok-with-empty-window": _window_status(EntryStatus.OK, lambda held, complete: 0),
    "partial-with-full-window": _window_status(EntryStatus.PARTIAL_WINDOW, lambda held, complete: complete),
}
_OFL_ERROR = {"ofl-error": _both(corrupt.envelope(status=-5), _setting(reply=b""))}
_HUGE = {"4gb": _setting(length=U32_MAX, missing=Missing.REFUSED)}
_RECOVERABLE = {fault_name(status): corrupt.refusal(status) for status in FrameStatus if status and status not in FATAL}
_ENTRY_ERRORS = EntryStatus.STALE_GENERATION, EntryStatus.BAD_ENTRY, EntryStatus.INTERNAL

HARMLESS = _add(STEP, {"in-pieces": _in_pieces, "extremes": corrupt.every_entry(corrupt.to_extremes)}, harmless=True)
HARMLESS |= _add(STEP, {"long-times": corrupt.reply_header(worker_us=U32_MAX, recv_to_send_us=U32_MAX)}, harmless=True)
HARMLESS |= _add(STEP, {"slow": _paced(0.2)}, harmless=True, stalls=True)
HARMLESS |= _add(
    HELLO, {"in-pieces": _in_pieces, "full-name": corrupt.hello_reply(worker_name=b"w" * 40)}, harmless=True
)
HARMLESS |= _add(HANDSHAKE, {"in-pieces": _in_pieces}, harmless=True)

STALLS = _add(STEP, _STALLS | _STEP_STALLS, stalls=True)
for _trigger in HANDSHAKE, HELLO, STEP:
    _add(_trigger, {"sluggish": _paced(0.7)}, stalls=True)
_add(STEP, {"sluggish-refusal": _both(corrupt.refusal(FrameStatus.INTERNAL), _paced(0.7))}, stalls=True)
SLOW_READERS = _add(HELLO, {name: _setting(slow_reading=how) for name, how in _SLOW_READS.items()}, stalls=True)

LOSSES = _add(STEP, _CUTS | _LOST_STATE)

REFUSALS = _add(STEP, _RECOVERABLE | {"internal-with-drafts": corrupt.frame(status=FrameStatus.INTERNAL)})
REFUSALS |= _add(STEP, _OFL_ERROR, needs="ofl")
REFUSALS |= _add(STEP, {f"entry-{fault_name(status)}": corrupt.entry_error(status) for status in _ENTRY_ERRORS})
REFUSALS |= _add(STEP, {"entries-internal": corrupt.every_entry(lambda s: s.refuse(EntryStatus.INTERNAL))})
REFUSALS |= _add(
    STEP, {"drafts-internal": corrupt.every_entry(lambda s: s.consumed and s.refuse(EntryStatus.INTERNAL))}
)

# A client may use or refuse the replies of `ofl-op` and `margin-section`. They are here to keep their case ids.
INVALID = _add(STEP, _BAD_OFL_HEADERS | _BAD_OFL_RESPONSES, needs="ofl")
INVALID |= _add(STEP, {"ofl-req-id-high": corrupt.envelope(req_id=flip(32))}, needs="ofl")
INVALID |= _add(STEP, {"ofl-generation-high": corrupt.envelope(generation=flip(32))}, needs="ofl")
INVALID |= _add(STEP, _BAD_FRAME_HEADERS | _BAD_STEP_REPLIES) | _add(STEP, _BAD_TRAILERS, needs="sampled")

WRONG_WINDOW_STATUS = _add(STEP, _WRONG_WINDOW_STATUS)

NOISE = _add(STEP, _HUGE | {"2gb": _setting(length=1 << 31, missing=Missing.REFUSED), "garbage": _garbage}, stalls=True)
NOISE |= _add(STEP, {"stray-bytes": _followed_by(lambda wire: b"\xff" * 3)}, stalls=True)
NOISE |= _add(STEP, {"reply-twice": _followed_by(lambda wire: wire)}, stalls=True)

# Replies that a client may either use or refuse.
DOUBTFUL = _add(STEP, {"reserved-frame-flag": corrupt.frame(flags=1 << 31)})
DOUBTFUL |= _add(STEP, {"reserved-reply-bits": corrupt.reply_header(reserved=1, reply_flags=flip(7))})
DOUBTFUL |= _add(STEP, {"undrafted-mask": _undrafted(lambda s: s.mask(lambda mask: 1))}, needs="sampled")

# An opening is everything before the first STEP: the connection, the ofl handshake and the HELLO.
FAILED_OPENINGS = _add(CONNECTION, {name: _CUTS[name] for name in ("cut", "reset")})
FAILED_OPENINGS |= _add(HANDSHAKE, _BAD_OFL_HEADERS | _BAD_HANDSHAKES)
FAILED_OPENINGS |= _add(HELLO, _BAD_FRAME_HEADERS | {name: _CUTS[name] for name in ("cut", "cut-before-last-byte")})
FAILED_OPENINGS |= _add(HELLO, _RECOVERABLE | {"internal-with-body": corrupt.frame(status=FrameStatus.INTERNAL)})
FAILED_OPENINGS |= _add(HELLO, _BAD_OFL_RESPONSES | _OFL_ERROR, needs="ofl")
STALLED_OPENINGS = _add(HANDSHAKE, _STALLS | _HUGE, stalls=True) | _add(HELLO, _STALLS | _HUGE, stalls=True)

MISMATCHED_WORKERS = _add(HELLO, _OTHER_CONFIGURATIONS, final=True)
_FATAL = {fault_name(status): corrupt.refusal(status) for status in FATAL}
FATAL_REFUSALS = _add(HELLO, _FATAL, final=True) | _add(STEP, _FATAL, final=True)


def named(*names: str) -> Group:
    return {name: FAULTS[name] for name in names}


def with_reconnect(planned: PlannedFault, healthy_steps: int = 0) -> list[PlannedFault]:
    """The plan that injects this fault after `healthy_steps` STEPs. A fault in an opening is preceded by a cut."""
    if planned.fault.trigger is STEP:
        return [planned._replace(skip=planned.skip + healthy_steps)]
    return [PlannedFault(FAULTS["cut"], healthy_steps), planned]


def schedule(seed: int, scheme: str, *, sampled: bool, every: int, fatal: bool = False) -> Iterator[PlannedFault]:
    """Yield every fault once, about `every` STEPs apart, and then again in another order, without end.

    Faults after which a client may stop for good are left out. With `fatal`, one of them ends each pass.
    """
    rng = random.Random(seed)
    fitting = [fault for fault in FAULTS.values() if fault.fits(scheme, sampled)]
    recoverable, final = ([fault for fault in fitting if fault.final is wanted] for wanted in (False, True))
    while True:
        for fault in rng.sample(recoverable, len(recoverable)) + rng.sample(final, fatal):
            planned = PlannedFault(fault, 0, rng.randrange(-1, 4), rng.randrange(-1, 4), tries=every)
            yield from with_reconnect(planned, rng.randint(every // 2, every + every // 2))
