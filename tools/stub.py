"""Writes `reference/wire/records.pyi`, which tells type checkers what `records.py` derives from the layouts."""

from pathlib import Path

from servecheck.reference.wire import records

STUB = Path(records.__file__).with_suffix(".pyi")
_TYPES = {int: "int", float: "float", bytes: "bytes"}


def stub_text():
    lines = ["# Written by `tox -e regenerate` from the layouts. Do not edit.", "from typing import NamedTuple"]
    for name, record in vars(records).items():
        if hasattr(record, "_field_defaults"):
            lines += ["", f"class {name}(NamedTuple):"]
            lines += [f"    {field}: {_type_of(value)} = ..." for field, value in record._field_defaults.items()]
    return "\n".join(lines) + "\n"


def _type_of(value):
    if isinstance(value, tuple):
        return f"tuple[{_type_of(value[0])}, ...]"
    return next(name for kind, name in _TYPES.items() if isinstance(value, kind))
