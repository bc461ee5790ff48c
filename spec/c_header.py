"""A C header, derived from the contracts' constants, enums and fixed layouts."""

import re
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum, IntFlag
from importlib import import_module

from servecheck import spec
from servecheck.spec.declarations import declarations
from servecheck.spec.layout import Field, Layout, fields, is_fixed

BINARY_CONTRACTS = ("dspk", "pp3q", "cache")

_OPENING = """\
/* Written by `servecheck spec export c`. For C11 or C++11 on a little-endian machine.
 * The structs are packed: copy bytes in and out with memcpy. `servecheck spec show CONTRACT` says how they
 * make up messages and files. */
#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "these layouts are little-endian"
#endif
"""
# C has no portable 16-bit float, so such a field is declared as its bits.
_FLOAT_TYPES = {"e": "uint16_t", "f": "float", "d": "double"}


def c_header(contracts: Iterable[str] = BINARY_CONTRACTS) -> str:
    """The header's text. Each name in it starts with its contract's name, as in `dspk_header` and `DSPK_OP_STEP`."""
    return "\n".join([_OPENING, *(line for contract in contracts for line in _contract(contract))])


def _contract(contract: str) -> Iterator[str]:
    guard = f"SERVECHECK_{contract.upper()}_H"
    yield f"#ifndef {guard}\n#define {guard}\n#pragma pack(push, 1)\n"
    yield f"#define {contract.upper()}_SPEC_VERSION {spec.version(contract)}"
    for module, name, _ in declarations(contract):
        if name.startswith("_"):
            continue
        value = getattr(import_module(module), name, None)
        c_name = f"{contract}_{re.sub('(?<=[a-z0-9])(?=[A-Z])', '_', name)}".lower()
        if isinstance(value, int | float | bytes | str | tuple):
            yield f"#define {c_name.upper()} {_literal(value)}"
        elif isinstance(value, type) and issubclass(value, IntFlag):
            # Macros, because an enumerator cannot hold bit 31.
            yield ""
            yield from (
                f"#define {c_name.upper()}_{label} 0x{bit.value:X}u" for label, bit in value.__members__.items()
            )
        elif isinstance(value, type) and issubclass(value, IntEnum):
            yield f"\nenum {c_name} {{"
            yield from (f"    {c_name.upper()}_{label} = {each.value}," for label, each in value.__members__.items())
            yield "};"
        elif is_fixed(value):
            yield from _struct(c_name, value)
    yield f"\n#pragma pack(pop)\n#endif /* {guard} */\n"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if isinstance(value, bytes | str):
        data = value.encode() if isinstance(value, str) else value
        return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\?' else f"\\{c:03o}" for c in data) + '"'
    if isinstance(value, int) and value > 0xFFFF:
        return f"0x{value:X}"
    text = str(int(value)) if isinstance(value, int) else repr(value)
    return f"({text})" if text.startswith("-") else text


def _struct(name: str, layout: Layout) -> Iterator[str]:
    yield f"\ntypedef struct {name} {{"
    for field in fields(layout):
        count = f"[{field.length}]" if field.length > 1 or field.code == "s" else ""
        always = "" if field.constant is None else f"Always {_literal(field.constant)}."
        note = f"{always} {field.doc}".strip().replace("*/", "* /").replace("/*", "/ *")
        yield f"    {_c_type(field)} {field.name}{count};" + (f" /* {note} */" if note else "")
    yield f"}} {name};"
    yield f'static_assert(sizeof({name}) == {layout.sizeof()}, "{name}");'
    for field in fields(layout):
        yield f'static_assert(offsetof({name}, {field.name}) == {field.offset}, "{name}.{field.name}");'


def _c_type(field: Field) -> str:
    if field.code == "s":
        return "uint8_t"
    bits = 8 * struct.calcsize("<" + field.code)
    return _FLOAT_TYPES.get(field.code) or f"{'u' if field.code.isupper() else ''}int{bits}_t"
