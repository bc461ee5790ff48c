"""PP3Q: the trailer of a sampled STEP reply, dyadic-24 proposals, and the keyed draw."""

from servecheck.reference.pp3q.draw import draw_key, draw_ticket, pick
from servecheck.reference.pp3q.proposal import dyadic24
from servecheck.reference.pp3q.trailer import Trailer, append_trailer, decode_trailer, trailer_faults, validate_trailer
from servecheck.reference.wire import CodecError

__all__ = [
    "CodecError",
    "Trailer",
    "append_trailer",
    "decode_trailer",
    "draw_key",
    "draw_ticket",
    "dyadic24",
    "pick",
    "trailer_faults",
    "validate_trailer",
]
