"""What is derived from a fixed-size `construct` layout: offsets, `struct` formats and blank values.

A fixed layout is a `Struct` of named little-endian numbers, `Bytes`, arrays of numbers, `Const` and `Default`.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import construct

Layout: TypeAlias = Any  # construct ships no type information


class Field(NamedTuple):
    name: str
    offset: int
    code: str
    """The `struct` code of one element; `s` for bytes."""
    length: int
    """The number of elements."""
    constant: int | bytes | None
    """The only valid value, if there is one."""
    default: Any
    doc: str

    @property
    def format(self) -> str:
        return self.code if self.length == 1 else f"{self.length}{self.code}"

    @property
    def size(self) -> int:
        return struct.calcsize("<" + self.format)

    @property
    def blank(self) -> Any:
        """The value where none is given: the default, or else zero. Bytes come without their padding."""
        if self.code == "s":
            return (self.default or b"").rstrip(b"\0")
        zero = 0.0 if self.code in "efd" else 0
        return self.default or zero if self.length == 1 else tuple(self.default or [zero] * self.length)


def is_fixed(layout: object) -> bool:
    """Whether this is a layout that `fields` can describe."""
    return isinstance(layout, construct.Struct) and all(member.name and _is_plain(member) for member in layout.subcons)


def _is_plain(member: Layout) -> bool:
    if isinstance(member, construct.Array):
        return isinstance(member.count, int) and isinstance(member.subcon, construct.FormatField)
    if isinstance(member, construct.Renamed | construct.Const | construct.Default):
        return _is_plain(member.subcon)
    return isinstance(member, construct.FormatField | construct.Bytes) and isinstance(member.length, int)


def fields(layout: Layout) -> list[Field]:
    return list(_walk(layout))


def _walk(layout: Layout) -> Iterator[Field]:
    offset = 0
    for member in layout.subcons:
        inner, constant, default, length = member, None, None, 1
        while not isinstance(inner, construct.FormatField | construct.Bytes):
            if isinstance(inner, construct.Const):
                constant = default = inner.value
            elif isinstance(inner, construct.Default):
                default = inner.value
            elif isinstance(inner, construct.Array):
                length = inner.count
            inner = inner.subcon
        if isinstance(inner, construct.FormatField) and inner.length > 1 and inner.fmtstr[0] != "<":
            raise ValueError(f"{member.name} is not little-endian")
        code, length = ("s", inner.length) if isinstance(inner, construct.Bytes) else (inner.fmtstr[1:], length)
        field = Field(member.name, offset, code, length, constant, default, member.docs)
        yield field
        offset += field.size


def struct_of(layout: Layout) -> struct.Struct:
    """The fast path for a layout. An array takes one value per element."""
    return struct.Struct("<" + "".join(field.format for field in fields(layout)))


def type_name(field: Field) -> str:
    """The type as the prose writes it: `u32`, `i64`, `f32`, `u32[4]`, `bytes[32]`."""
    if field.code == "s":
        return f"bytes[{field.length}]"
    kind = "f" if field.code in "efd" else "u" if field.code.isupper() else "i"
    name = f"{kind}{8 * struct.calcsize('<' + field.code)}"
    return name if field.length == 1 else f"{name}[{field.length}]"
