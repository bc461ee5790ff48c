from enum import IntFlag

from construct import Bytes, Check, Int16ul, Int32ul, Struct, this

LIMIT = 100


class Capability(IntFlag):
    FAST = 1


HEADER = Struct("kind" / Int16ul * "What follows.", "length" / Int32ul)
MESSAGE = Struct("header" / HEADER, Check(lambda ctx: ctx.header.length < LIMIT), "body" / Bytes(this.header.length))
