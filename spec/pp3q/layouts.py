"""The PP3Q trailer, and the inputs of the keyed draw. Everything is little-endian."""

import zlib

from construct import Array, Check, Checksum, Const, Default, Float32l, Int32sl, Int32ul, Int64sl, Struct, Tell, this

TRAILER_MAGIC = b"PP3Q"
SEMANTIC = 1
SUPPORT = 32
MASS = 1 << 24
TEMPERATURE = 0.7
DEPTHS = (4, 5)

KEY_PERSON = b"PP3-draft-v1"
KEY_BYTES = 8
COUNTER_TAG = 0x50503301

SAMPLE_META = Struct(
    "seed" / Int64sl * "Goes into the key of the draw.",
    "mask" / Int32ul * "1 to sample this entry, 0 to draft it greedily.",
    "reserved" / Default(Int32ul, 0),
)

TRAILER_HEADER = Struct(
    "magic" / Const(TRAILER_MAGIC),
    "semantic" / Const(SEMANTIC, Int32ul) * "How logits become q.",
    "n" / Int32ul * "The reply's `n_req`.",
    "depth" / Int32ul * "The reply's `num_spec`.",
)

DRAW_KEY = Struct(
    "session" / Int32ul * "The frame's session.",
    "slot" / Int32ul * "The entry's slot.",
    "generation" / Int32ul * "The entry's generation.",
    "seed" / Int64sl * "The meta's seed.",
)

# Only as the last part of a STEP reply: its shape and its CRC depend on what comes before it.
TRAILER = Struct(
    "header" / TRAILER_HEADER,
    Check(lambda ctx: (ctx.header.n, ctx.header.depth) == (ctx._.header.n_req, ctx._.header.num_spec)),
    "mask" / Array(this.header.n, Int32sl),
    "ids" / Array(this.header.n, Array(this.header.depth, Array(SUPPORT, Int32sl))),
    "q" / Array(this.header.n, Array(this.header.depth, Array(SUPPORT, Float32l))),
    "covered" / Tell,
    "crc" / Checksum(Int32ul, zlib.crc32, lambda ctx: ctx._io.getvalue()[: ctx.covered]),
)
