"""Every mischief, by name, in groups; and a seeded schedule of them."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from servecheck.conformance.client.faulty_worker import forgery
from servecheck.conformance.client.faulty_worker.forgery import (
    Act,
    Spot,
    body,
    envelope,
    flip,
    frame,
    handshake,
    hello_reply,
    plus,
    reply_header,
    spare,
    spot,
    trailer_header,
    whole,
)
from servecheck.conformance.client.faulty_worker.turn import Cue, Ending, Mischief, Occasion, Turn
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import FATAL, Missing
from servecheck.spec.dspk.layouts import OFL_REFUSED, Capability, EntryStatus, FrameStatus, OflKind
from servecheck.spec.pp3q.layouts import MASS

CONNECTION, HANDSHAKE, HELLO, STEP = Occasion
U32_MAX, TICKET = (1 << 32) - 1, 1 / MASS
Group = dict[str, Mischief]


def _group(occasion: Occasion, acts: dict[str, Act], **traits: Any) -> Group:
    prefix = "" if occasion is STEP else f"{occasion}-"
    return {prefix + name: Mischief(prefix + name, occasion, act, **traits) for name, act in acts.items()}


def _named(status: FrameStatus | EntryStatus) -> str:
    return status.name.lower().replace("_", "-")


def _setting(**fields: Any) -> Act:
    return lambda turn: vars(turn).update(fields)


def _both(*acts: Act) -> Act:
    return lambda turn: [act(turn) for act in acts]


def _sending(part: Callable[[bytes], bytes], ending: Ending = Ending.NONE) -> Act:
    """Less than the answer."""
    return _setting(deliver=lambda wire: [(0.0, part(wire))], missing=Missing.LOST, ending=ending)


def _paced(share: float, pieces: Callable[[bytes], list[bytes]] = lambda wire: [wire]) -> Act:
    """A pause of this share of the deadline before each piece."""

    def act(turn: Turn) -> None:
        turn.deliver = lambda wire: [(share * turn.deadline, piece) for piece in pieces(wire)]

    return act


def _dribbled(count: int) -> Callable[[bytes], list[bytes]]:
    """The last `count` bytes go one by one."""
    return lambda wire: [wire[:-count], *(bytes([byte]) for byte in wire[-count:])]


def _in_pieces(turn: Turn) -> None:
    def deliver(wire: bytes) -> list[tuple[float, bytes]]:
        cuts = sorted({0, 1, 3, 20, len(wire) // 2, len(wire) - 1})
        return [(0.001, wire[start:end]) for start, end in zip(cuts, [*cuts[1:], len(wire)], strict=True)]

    turn.deliver = deliver


def _garbage(turn: Turn) -> None:
    turn.deliver, turn.missing = lambda wire: [(0.0, turn.random.randbytes(len(wire)))], Missing.REFUSED


def _replacing(change: Callable[[Turn], bytes]) -> Act:
    return lambda turn: setattr(turn, "reply", change(turn))


def _followed_by(strays: Callable[[bytes], bytes]) -> Act:
    return _setting(deliver=lambda wire: [(0.0, wire + strays(wire))], strays=True)


def _restart(turn: Turn) -> None:
    turn.worker.restart()


def _forget(keep: Callable[[int, int], int], *, everywhere: bool = False) -> Act:
    """`keep` gives the rows that stay, from W and the rows that the entry brings."""

    def act(turn: Turn) -> None:
        for entry in turn.step.entries if everywhere else [turn.aim(turn.step.entries)]:
            turn.worker.forget(entry.slot, max(0, keep(turn.worker.terms.window, entry.n_rows)))

    return act


def _forget_idle(turn: Turn) -> None:
    for slot in set(range(turn.worker.terms.limits.max_slots)) - {entry.slot for entry in turn.step.entries}:
        turn.worker.forget(slot)


def _last_byte_flipped(data: bytes) -> bytes:
    return data[:-1] + bytes([data[-1] ^ 1])


def _value(name: str, value: float) -> Act:
    return spot(lambda chosen: chosen.set(name, value))


def _any_entry(change: Callable[[Spot], object]) -> Act:
    return spot(change, lambda each: True)


def _draw(change: Callable[[Spot], object]) -> Act:
    return spot(change, lambda each: each.is_draw)


def _greedy(change: Callable[[Spot], object]) -> Act:
    return spot(change, lambda each: each.consumed and not each.is_draw)


def _undrafted(change: Callable[[Spot], object]) -> Act:
    return spot(change, lambda each: not each.consumed)


def _anchor(chosen: Spot) -> int:
    return chosen.turn.step.entries[chosen.entry].anchor_pos


def _ids_swapped(chosen: Spot) -> None:
    place = chosen.turn.random.choice((0, -2))
    low, high = (int(chosen.trailer.ids[chosen.at][at]) for at in (place, place + 1))
    chosen.put_id(place, high)
    chosen.put_id(place + 1, low)


def _token_unlisted(chosen: Spot) -> None:
    listed = set(chosen.trailer.ids[chosen.at].tolist())
    chosen.set(
        "draft_ids", chosen.turn.aim([token for token in range(min(64, chosen.vocab_size)) if token not in listed])
    )


def _as_greedy(chosen: Spot) -> None:
    chosen.trailer.mask[chosen.entry] = chosen.trailer.q[chosen.entry] = 0


def _as_draw(chosen: Spot) -> None:
    chosen.mask(flip(0))
    chosen.trailer.ids[chosen.entry] = range(chosen.trailer.ids.shape[-1])
    for position in range(chosen.consumed):
        chosen._replace(position=position).weigh(1)


_NOTHING = _sending(lambda wire: b"")
_CUTS = {
    "cut": _sending(lambda wire: b"", Ending.CLOSE),
    "reset": _sending(lambda wire: b"", Ending.RESET),
    "cut-in-prefix": _sending(lambda wire: wire[:2], Ending.CLOSE),
    "cut-before-last-byte": _sending(lambda wire: wire[:-1], Ending.CLOSE),
}
_STALLS = {"silence": _NOTHING, "dribble": _paced(0.3, _dribbled(40))}
_FRAME_FIELDS = {
    "magic": frame(magic=flip(24)),
    "version": frame(version=2),
    "op": frame(op=lambda op: op % 2 + 1),
    "seq": frame(seq=lambda seq: abs(seq - 1)),
    "session": frame(session=flip(0)),
    "body-len-short": frame(body_len=lambda length: abs(length - 1)),
    "status-unknown": frame(status=max(FrameStatus) + 1),
    "half-a-header": _replacing(lambda turn: turn.reply[: codec.HEADER.size // 2]),
}
_ENVELOPE_FIELDS = {
    "ofl-magic": envelope(magic=flip(0)),
    "ofl-version": envelope(version=2),
    "ofl-kind": envelope(kind=OflKind.REQUEST),
}
_RESPONSE_FIELDS = {
    "ofl-op": envelope(op=lambda op: op % 2 + 1),
    "ofl-req-id": envelope(req_id=flip(0)),
    "ofl-generation": envelope(generation=flip(0)),
    "ofl-error-with-payload": envelope(status=-5),
}
_OFL_ERROR = _both(envelope(status=-5), _setting(reply=b""))
_HUGE = _setting(length=U32_MAX, missing=Missing.REFUSED)
_PASSING = [status for status in FrameStatus if status and status not in FATAL]
_ERRORS = EntryStatus.STALE_GENERATION, EntryStatus.BAD_ENTRY, EntryStatus.INTERNAL

HARMLESS = (
    _group(STEP, {"in-pieces": _in_pieces, "extremes": forgery.every_entry(forgery.to_extremes)}, harmless=True)
    | _group(STEP, {"long-times": reply_header(worker_us=U32_MAX, recv_to_send_us=U32_MAX)}, harmless=True)
    | _group(STEP, {"slow": _paced(0.2)}, harmless=True, stalls=True)
    | _group(HELLO, {"in-pieces": _in_pieces, "full-name": hello_reply(worker_name=b"w" * 40)}, harmless=True)
    | _group(HANDSHAKE, {"in-pieces": _in_pieces}, needs="ofl", harmless=True)
)
STALLS = _group(
    STEP,
    _STALLS
    | {
        "unheard": _both(_setting(reply=b""), _NOTHING),
        "late": _paced(1.5),
        "late-start": _both(_paced(0.8, lambda wire: [wire[:-8]]), _setting(missing=Missing.LOST)),
        "dribble-from-start": _paced(0.3, lambda wire: _dribbled(len(wire))(wire)),
    },
    stalls=True,
)
SLUGGISH = {
    name: mischief
    for occasion in (HANDSHAKE, HELLO, STEP)
    for name, mischief in _group(
        occasion, {"sluggish": _paced(0.7)}, stalls=True, needs="ofl" * (occasion is HANDSHAKE)
    ).items()
} | _group(STEP, {"sluggish-refusal": _both(forgery.refusal(FrameStatus.INTERNAL), _paced(0.7))}, stalls=True)
DEAF = _group(HELLO, {"then-deaf": _setting(ending=Ending.DEAF)}, stalls=True)
LOSSES = _group(
    STEP,
    _CUTS
    | {
        "close-after-reply": _setting(ending=Ending.CLOSE),
        "restart": _both(_restart, _CUTS["reset"]),
        "restart-slowly": _both(_restart, _sending(lambda wire: b"", Ending.DOWN)),
        "evicted": _restart,
        "forget": _forget(lambda window, rows: 0),
        "forget-one-row": _forget(lambda window, rows: window - rows - 1),
        "forget-all": _forget(lambda window, rows: 0, everywhere=True),
        "forget-idle": _forget_idle,
    },
)
REFUSALS = (
    _group(STEP, {_named(status): forgery.refusal(status) for status in _PASSING})
    | _group(STEP, {"internal-with-drafts": frame(status=FrameStatus.INTERNAL)})
    | _group(STEP, {"ofl-error": _OFL_ERROR}, needs="ofl")
    | _group(STEP, {f"entry-{_named(status)}": forgery.entry_error(status) for status in _ERRORS})
    | _group(STEP, {"entries-internal": forgery.every_entry(lambda each: each.undraft(EntryStatus.INTERNAL))})
    | _group(STEP, {"drafts-internal": forgery.every_entry(lambda s: s.consumed and s.undraft(EntryStatus.INTERNAL))})
)
INVALID = (
    _group(STEP, _ENVELOPE_FIELDS | _RESPONSE_FIELDS, needs="ofl")
    | _group(
        STEP,
        {
            "ofl-req-id-high": envelope(req_id=flip(32)),
            "ofl-generation-high": envelope(generation=flip(32)),
        },
        needs="ofl",
    )
    | _group(
        STEP,
        _FRAME_FIELDS
        | {
            "seq-ahead": frame(seq=flip(32)),
            "session-high": frame(session=flip(31)),
            "body-len-4gb": frame(body_len=U32_MAX),
            "status-negative": frame(status=-1),
            "empty-frame": _replacing(lambda turn: turn.reply[:0]),
            "empty-body": body(lambda turn, old: b""),
            "body-short": body(lambda turn, old: old[:-4]),
            "body-long": body(lambda turn, old: old + bytes(4)),
            "body-garbage": body(lambda turn, old: turn.random.randbytes(len(old))),
            "step-id": reply_header(step_id=flip(0)),
            "step-id-high": reply_header(step_id=flip(32)),
            "n-req": reply_header(n_req=0xFFFF),
            "num-spec": reply_header(num_spec=plus(1)),
            "entry-missing": whole(forgery.without_last_entry),
            "position-missing": whole(forgery.without_last_position),
            "margin-flag": reply_header(reply_flags=flip(0)),
            "sampled-flag": reply_header(reply_flags=flip(1)),
            "margin-section": whole(forgery.toggle_margins),
            "trailer-section": whole(forgery.toggle_trailer),
            "generation": _any_entry(lambda s: s.result(generation=flip(s.turn.random.choice((0, 31))))),
            "entry-status-unknown": _any_entry(lambda s: s.undraft(s.turn.random.choice((max(EntryStatus) + 1, 256)))),
            "error-with-draft": spot(lambda s: s.result(status=EntryStatus.BAD_ENTRY, window_rows=0)),
            "rows-above-window": _any_entry(
                lambda s: s.result(window_rows=min(s.turn.worker.terms.window + 1, 0xFFFF))
            ),
            "rows-above-anchor": spot(
                lambda s: s.result(window_rows=_anchor(s) + 1), lambda s: _anchor(s) < s.turn.worker.terms.window
            ),
            "token-at-vocab": spot(lambda s: s.set("draft_ids", s.vocab_size), lambda s: s.consumed and not s.is_draw),
            "token-huge": _greedy(lambda s: s.set("draft_ids", (1 << 31) - 1)),
            "token-negative": _greedy(lambda s: s.set("draft_ids", -1)),
            "confidence-above-1": _value("confidence", 1 + 2 * TICKET),
            "confidence-negative": _value("confidence", -TICKET),
            "confidence-infinite": _value("confidence", math.inf),
            "confidence-nan": _value("confidence", math.nan),
            "margin-negative": _value("margin", -TICKET),
            "margin-infinite": _value("margin", math.inf),
            "margin-nan": _value("margin", math.nan),
            "unconsumed-token": spare("draft_ids", 1),
            "unconsumed-confidence": spare("confidence", 0.5),
            "unconsumed-margin": spare("margin", 0.5),
        },
    )
    | _group(
        STEP,
        {
            "trailer-magic": trailer_header(magic=b"PP3R"),
            "trailer-semantic": trailer_header(semantic=2),
            "trailer-n": trailer_header(n=plus(1)),
            "trailer-depth": trailer_header(depth=lambda depth: 9 - depth),
            "trailer-crc": body(lambda turn, old: _last_byte_flipped(old)),
            "trailer-crc-zero": body(lambda turn, old: old[:-4] + bytes(4)),
            "mask-2": spot(lambda s: s.mask(lambda mask: 2)),
            "mask-2-undrafted": _undrafted(lambda s: s.mask(lambda mask: 2)),
            "mask-cleared": _draw(_as_greedy),
            "mask-set": _greedy(_as_draw),
            "id-at-vocab": _draw(lambda s: s.put_id(-1, s.vocab_size)),
            "id-negative": _draw(lambda s: s.put_id(0, -1)),
            "id-unused": spot(lambda s: s.put_id(-1, s.vocab_size), lambda s: not s.is_draw),
            "ids-swapped": _draw(_ids_swapped),
            "ids-repeated": _draw(lambda s: s.put_id(-1, s.trailer.ids[s.at][-2])),
            "q-in-greedy": _greedy(lambda s: s.weigh(TICKET)),
            "q-in-undrafted": _undrafted(lambda s: s.weigh(TICKET)),
            "q-not-dyadic": _draw(lambda s: s.weigh(0.5, 0.5 - TICKET / 2, TICKET / 2)),
            "q-negative": _draw(lambda s: s.weigh(0.75, 0.5, -0.25)),
            "q-nan": _draw(lambda s: s.weigh(1, math.nan)),
            "q-infinite": _draw(lambda s: s.weigh(1, math.inf)),
            "q-sum-low": _draw(lambda s: s.weigh(0.5, 0.5 - TICKET)),
            "q-sum-high": _draw(lambda s: s.weigh(0.5, 0.5, TICKET)),
            "q-of-token-zero": _draw(lambda s: s.weigh(0, 1)),
            "token-unlisted": _draw(_token_unlisted),
        },
        needs="sampled",
    )
)
NOISE = _group(
    STEP,
    {
        "4gb": _HUGE,
        "2gb": _setting(length=1 << 31, missing=Missing.REFUSED),
        "garbage": _garbage,
        "stray-bytes": _followed_by(lambda wire: b"\xff" * 3),
        "reply-twice": _followed_by(lambda wire: wire),
    },
    stalls=True,
)
DOUBTFUL = _group(
    STEP,
    {
        "reserved-frame-flag": frame(flags=1 << 31),
        "reserved-reply-bits": reply_header(reserved=1, reply_flags=flip(7)),
    },
) | _group(STEP, {"undrafted-mask": _undrafted(lambda s: s.mask(lambda mask: 1))}, needs="sampled")
"""A client may use these replies or refuse them."""
FAILED_OPENINGS = (
    _group(CONNECTION, {"cut": _setting(ending=Ending.CLOSE), "reset": _setting(ending=Ending.RESET)})
    | _group(
        HANDSHAKE,
        _ENVELOPE_FIELDS
        | {
            "cut": _CUTS["cut"],
            "refused": handshake(status=OFL_REFUSED, text=b"not now"),
            "short": _replacing(lambda turn: turn.reply[:-8]),
            "max-req": handshake(max_req=lambda asked: asked // 2),
            "max-resp": handshake(max_resp=lambda asked: asked // 2),
            "max-inflight": handshake(max_inflight=0),
        },
        needs="ofl",
    )
    | _group(HELLO, _FRAME_FIELDS | {name: _CUTS[name] for name in ("cut", "cut-before-last-byte")})
    | _group(HELLO, {_named(status): forgery.refusal(status) for status in _PASSING})
    | _group(HELLO, {"internal-with-body": frame(status=FrameStatus.INTERNAL)})
    | _group(HELLO, _RESPONSE_FIELDS | {"ofl-error": _OFL_ERROR}, needs="ofl")
)
STALLED_OPENINGS = _group(HANDSHAKE, _STALLS | {"4gb": _HUGE}, needs="ofl", stalls=True) | _group(
    HELLO, _STALLS | {"4gb": _HUGE}, stalls=True
)
STRANGERS = _group(
    HELLO,
    {
        "other-window": hello_reply(window=plus(1)),
        "smaller-window": hello_reply(window=plus(-1)),
        "other-num-spec": hello_reply(num_spec=lambda depth: 9 - depth if depth in (4, 5) else depth + 1),
        "other-drafter": hello_reply(drafter_identity=_last_byte_flipped),
        "other-markov": hello_reply(markov_identity=_last_byte_flipped),
        "short": body(lambda turn, old: old[:64]),
        "no-slots": hello_reply(max_slots=0),
        "no-rows": hello_reply(max_rows_per_step=0),
        "other-proto": hello_reply(proto=2),
        "no-capability": hello_reply(capabilities=Capability.HAS_MARGIN),
    },
    final=True,
)
"""An OK from a worker that is not the one that the client is configured for."""
FATALITIES = {
    name: mischief
    for occasion in (HELLO, STEP)
    for name, mischief in _group(occasion, {_named(s): forgery.refusal(s) for s in FATAL}, final=True).items()
}
MISCHIEFS: Group = {
    name: mischief
    for group in (
        *(HARMLESS, STALLS, SLUGGISH, DEAF, LOSSES, REFUSALS, INVALID, NOISE, DOUBTFUL),
        *(FAILED_OPENINGS, STALLED_OPENINGS, STRANGERS, FATALITIES),
    )
    for name, mischief in group.items()
}


def named(*names: str) -> Group:
    return {name: MISCHIEFS[name] for name in names}


def provoked(cue: Cue, calm: int = 0) -> list[Cue]:
    """The cue after `calm` STEPs, with a cut before it if it needs a new connection."""
    if cue.mischief.occasion is STEP:
        return [cue._replace(skip=cue.skip + calm)]
    return [Cue(MISCHIEFS["cut"], calm), cue]


def schedule(seed: int, scheme: str, *, sampled: bool, every: int, fatal: bool = False) -> Iterator[Cue]:
    """Each mischief once, about `every` STEPs apart, and then again in another order, without end.

    Those after which a client may stop for good are left out. With `fatal`, one of them ends each pass.
    """
    rng = random.Random(seed)
    fitting = [mischief for mischief in MISCHIEFS.values() if mischief.fits(scheme, sampled)]
    passing, final = ([mischief for mischief in fitting if mischief.final is wanted] for wanted in (False, True))
    while True:
        for mischief in rng.sample(passing, len(passing)) + rng.sample(final, fatal):
            cue = Cue(mischief, 0, rng.randrange(-1, 4), rng.randrange(-1, 4), tries=every)
            yield from provoked(cue, rng.randint(every // 2, every + every // 2))
