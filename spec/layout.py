"""Building blocks for the `construct` layouts, and what is derived from a layout: offsets, formats and defaults.

A layout is *fixed* if it is a `Struct` of named little-endian numbers, `Bytes` and arrays of numbers, each of which
may be wrapped in `Const`, `Default`, `Named` or `AutoFill`.
"""

import struct
from collections.abc import Callable
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple, TypeAlias

import construct

Layout: TypeAlias = Any  # construct ships no type information
Names: TypeAlias = type[IntEnum] | type[IntFlag]


def name_of(names: Names, value: int) -> str:
    """The name of an enum value or of a set of flags: `OK`, `NEW_GEN|NEED_DRAFT`. Undefined parts stay numbers."""
    if not issubclass(names, IntFlag):
        return next((member.name for member in names if member == value), str(int(value)))
    parts = [str(member.name) for member in names if value & member.value]
    if undefined := value & ~sum(names):
        parts.append(hex(undefined))
    return "|".join(parts) or "0"


class NamedInt(int):
    """A parsed op, status or set of flags. It compares and computes as its number, and prints as its `name`."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Named(construct.Adapter):  # type: ignore[misc]
    """An integer field whose values have names. It parses to a `NamedInt`, and builds from a number or a name."""

    def __init__(self, subcon: Layout, names: Names) -> None:
        super().__init__(subcon)
        self.names = names

    def _decode(self, number: int, context: Any, path: str) -> NamedInt:
        value = NamedInt(number)
        value.name = name_of(self.names, number)
        return value

    def _build(self, value: int | str, stream: Any, context: Any, path: str) -> Any:
        if isinstance(value, str):
            labels = set(value.split("|") if issubclass(self.names, IntFlag) else [value])
            if not labels <= self.names.__members__.keys():
                raise construct.MappingError(f"{value!r} is not among {', '.join(self.names.__members__)}", path)
            value = sum(self.names[label] for label in labels)
        return self.subcon._build(value, stream, context, path)  # returns the number, which later fields may test


class AutoFill(construct.Adapter):  # type: ignore[misc]
    """A layout whose input is passed through `complete` before it is built, to fill in counts, lengths or padding."""

    def __init__(self, subcon: Layout, complete: Callable[[Any], Any]) -> None:
        super().__init__(subcon)
        self._decode = lambda value, context, path: value
        self._encode = lambda value, context, path: complete(value)


def padded_text(size: int) -> Layout:
    """A text field of `size` bytes. Shorter bytes are padded with NUL when it is built."""
    return AutoFill(construct.Bytes(size), lambda text: text.ljust(size, b"\0"))


class Field(NamedTuple):
    name: str
    offset: int
    code: str
    """The `struct` format character of one element; `s` for bytes."""
    length: int
    """The number of elements."""
    constant: int | bytes | None
    """The only valid value, if there is one."""
    default: Any
    doc: str
    names: Names | None = None
    """The enum that names the field's values, if there is one."""

    @property
    def format(self) -> str:
        return self.code if self.length == 1 else f"{self.length}{self.code}"

    @property
    def size(self) -> int:
        return struct.calcsize("<" + self.format)

    @property
    def blank(self) -> Any:
        """The value to use if none is given: the default, or else zero. Bytes are returned without their padding."""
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
    if isinstance(member, construct.Renamed | construct.Const | construct.Default | Named | AutoFill):
        return _is_plain(member.subcon)
    return isinstance(member, construct.FormatField | construct.Bytes) and isinstance(member.length, int)


def fields(layout: Layout) -> list[Field]:
    """The fields of a fixed layout, in order. Raises ValueError for a number that is not little-endian."""
    found: list[Field] = []
    for member in layout.subcons:
        inner, constant, default, length, names = member, None, None, 1, None
        while not isinstance(inner, construct.FormatField | construct.Bytes):
            if isinstance(inner, construct.Const):
                constant = default = inner.value
            elif isinstance(inner, construct.Default):
                default = inner.value
            elif isinstance(inner, construct.Array):
                length = inner.count
            elif isinstance(inner, Named):
                names = inner.names
            inner = inner.subcon
        if isinstance(inner, construct.FormatField) and inner.length > 1 and inner.fmtstr[0] != "<":
            raise ValueError(f"{member.name} is not little-endian")
        code, length = ("s", inner.length) if isinstance(inner, construct.Bytes) else (inner.fmtstr[1:], length)
        offset = found[-1].offset + found[-1].size if found else 0
        found.append(Field(member.name, offset, code, length, constant, default, member.docs, names))
    return found


def struct_of(layout: Layout) -> struct.Struct:
    """A compiled `struct` format for the layout, which is much faster than `construct`. Arrays are flattened."""
    return struct.Struct("<" + "".join(field.format for field in fields(layout)))


def type_name(field: Field) -> str:
    """The field's type as the specs write it: `u32`, `i64`, `f32`, `u32[4]`, `bytes[32]`."""
    if field.code == "s":
        return f"bytes[{field.length}]"
    kind = "f" if field.code in "efd" else "u" if field.code.isupper() else "i"
    name = f"{kind}{8 * struct.calcsize('<' + field.code)}"
    return name if field.length == 1 else f"{name}[{field.length}]"
