"""What the DSPK and PP3Q codecs share: their exception, and fast packing of the fixed layouts."""

import reprlib
import struct
from collections.abc import Callable
from itertools import repeat
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from servecheck.reference.errors import InputError
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import FrameStatus
from servecheck.spec.layout import Layout, fields, struct_of

Buffer: TypeAlias = bytes | bytearray | memoryview
R = TypeVar("R", bound=tuple[Any, ...])
_new = tuple.__new__


class CodecError(InputError):
    """The only exception that the DSPK and PP3Q codecs raise for a bad message.

    `field` is the field at fault, `expected` and `actual` describe its value, and `rule` is the rule that it breaks.
    `status` is what a worker answers to a request with this fault.
    """

    def __init__(
        self, rule: str, field: str, expected: object, actual: object, status: FrameStatus = FrameStatus.MALFORMED
    ) -> None:
        super().__init__(rule, field, str(expected), str(actual), status)
        self.rule, self.field, self.expected, self.actual, self.status = rule, field, str(expected), str(actual), status

    def __str__(self) -> str:
        return f"{self.field}: expected {self.expected}, got {self.actual}"

    def finding(self) -> Finding:
        return Finding(self.rule, f"{self.field.rpartition('.')[2]} {self.expected}", self.actual, field=self.field)


def pinned(data: Buffer) -> Any:
    """Wrap a buffer so that it cannot be resized while arrays view it. `numpy.ndarray` alone does not prevent that."""
    return data if type(data) is bytes else np.frombuffer(data, np.uint8)


def array_bytes(field: str, values: Any, dtype: np.dtype[Any]) -> bytes:
    """Encode the values as `dtype`. Floats are rounded. Raises CodecError if an integer does not fit."""
    try:
        given = np.asarray(values)
        if given.dtype == dtype:
            return given.tobytes()
        with np.errstate(all="ignore"):
            converted = given.astype(dtype)
        if dtype.kind == "f" or np.array_equal(converted, given):
            return converted.tobytes()
    except (ValueError, TypeError, OverflowError):
        pass
    raise CodecError("dspk.codec.encode", field, f"an array of {dtype.name} values", reprlib.repr(values))


class Packer(Generic[R]):
    """Converts between a fixed layout's bytes and a named tuple with the same fields.

    It checks only that each value fits its field, so it can also build messages that are wrong on purpose.
    """

    def __init__(self, layout: Layout, record: type[R]) -> None:
        self.layout, self.record, self.struct = layout, record, struct_of(layout)
        self.size = self.struct.size
        self.fields = fields(layout)
        self._arrays = [(at, f.length) for at, f in enumerate(self.fields) if f.code != "s" and f.length > 1]
        self._only_numbers = all(field.code != "s" and field.length == 1 for field in self.fields)
        self._records = repeat(record)
        self.values: Callable[[Buffer], tuple[Any, ...]] = self.unpack if self._arrays else self.struct.unpack_from
        """The fastest function that reads the fields' values. It may return a plain tuple."""

    def unpack(self, data: Buffer, offset: int = 0) -> R:
        """Read one record at `offset`. The caller must have checked that `size` bytes are there."""
        values = self.struct.unpack_from(data, offset)
        for at, length in self._arrays:
            values = (*values[:at], values[at : at + length], *values[at + length :])
        return _new(self.record, values)

    def unpack_all(self, data: Buffer) -> list[R]:
        """Read all the consecutive records in `data`."""
        if self._arrays:
            return [self.unpack(data, at) for at in range(0, len(data), self.size)]
        return [*map(_new, self._records, self.struct.iter_unpack(data))]

    def pack(self, record: R) -> bytes:
        if self._only_numbers:
            try:
                return self.struct.pack(*record)
            except struct.error:
                pass  # pack the fields one by one below, to find the one that does not fit
        parts = []
        for field, value in zip(self.fields, record, strict=True):
            try:
                if field.code == "s" and len(value) > field.length:  # struct would cut it silently
                    raise struct.error
                parts.append(struct.pack("<" + field.format, *(value if isinstance(value, tuple | list) else [value])))
            except (struct.error, TypeError):
                expected = f"a value that fits {field.size} bytes"
                raise CodecError("dspk.codec.encode", field.name, expected, repr(value)) from None
        return b"".join(parts)
