"""Where an adapter's answer differs from what the rules require, and nowhere else."""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from servecheck.reference.text import printable
from servecheck.spec.dspk import layouts
from servecheck.spec.layout import fields
from servecheck.vectors.dspk.forms import DEFINED_BITS, Form, build, padding_offset, parse

_F32 = struct.Struct("<f")
_FLOATS = "confidence", "margin", "q"
_HEX = "body", "rows", "drafter_identity", "markov_identity"
_ROWS_OFFSET = next(field for field in fields(layouts.STEP_HEADER) if field.name == "rows_offset")


class Difference(NamedTuple):
    path: str
    expected: str
    actual: str


def shown(value: object) -> str:
    if isinstance(value, str):
        return printable(value, 200) or '""'
    try:
        return "nothing" if value is None else printable(json.dumps(value), 200)
    except RecursionError:
        return "deeply nested JSON"


def differences(expected: Any, actual: Any, path: str = "", name: str = "") -> Iterator[Difference]:
    """Between a form and a decoder's answer, which may have more keys, and may leave out those that are empty."""
    if name == "stats":
        if not _same_json(expected, actual):
            yield Difference(path, shown(expected), shown(actual))
    elif isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from differences(value, actual.get(key), f"{path}.{key}" if path else key, key)
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield Difference(path, f"of {len(expected)} items", f"{len(actual)} items")
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from differences(*pair, f"{path}[{index}]", name)
    elif name in _HEX and isinstance(actual, str):
        if actual.lower() != expected:
            yield _first_byte_apart(path, expected, actual.lower())
    elif not _same_value(expected, actual, name):
        yield Difference(path or "fields", shown(expected), shown(actual))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _same_json(expected: Any, actual: Any) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(_same_json(expected[key], actual[key]) for key in expected)
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_same_json, expected, actual))
    return bool(expected == actual) and _is_number(expected) == _is_number(actual)


def _same_value(expected: Any, actual: Any, name: str) -> bool:
    if expected is None or expected == []:
        return actual is None or actual == []
    if isinstance(expected, str):  # a 64-bit number may also come as a JSON integer, if it is exact
        return expected == actual or (type(actual) is int and str(actual) == expected)
    if not _is_number(expected):
        return False
    if not math.isfinite(expected):  # JSON has no way to say it
        return True
    if not _is_number(actual):
        return False
    if name in _FLOATS:  # 0.1 is a fair way to print the f32 nearest to it
        try:
            return bool(_F32.unpack(_F32.pack(actual))[0] == expected)
        except (OverflowError, struct.error):
            return False
    if name in DEFINED_BITS and isinstance(actual, int):  # undefined bits may be dropped
        return actual in (expected, expected & DEFINED_BITS[name])
    return bool(expected == actual)


def _first_byte_apart(path: str, expected: str, actual: str) -> Difference:
    low, high = 0, min(len(expected), len(actual))
    while low < high:  # halving, since the rows of a full batch are too long for a loop
        middle = (low + high) // 2
        low, high = (middle + 1, high) if expected[low : middle + 1] == actual[low : middle + 1] else (low, middle)
    at = low - low % 2
    wanted, got = (text[at : at + 16] or "the end" for text in (expected, actual))
    return Difference(path, f"{wanted} at byte {at // 2} of {len(expected) // 2}", f"{got} (of {len(actual) // 2})")


def encoding_difference(message: str, form: Form, data: bytes) -> Difference | None:
    """An encoder is free in its spelling of JSON, and in its choice of a valid rows_offset."""
    offset = None
    if message.endswith("step"):
        chosen = int.from_bytes(data[_ROWS_OFFSET.offset :][: _ROWS_OFFSET.size], "little")
        if padding_offset(form) <= chosen <= len(data) and chosen % layouts.ROWS_ALIGNMENT == 0:
            offset = chosen
    expected = build(message, form, rows_offset=offset)
    if data == expected:
        return None
    understood = parse(message, data)
    in_values = understood and next(differences(form, understood), None)
    if message == "stats" and understood:
        return in_values or None
    return in_values or _first_byte_apart("bytes", expected.hex(), data.hex())
