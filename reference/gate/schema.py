"""Applies the spec's JSON Schemas, which are the only source of the checks on one file.

It knows just the keywords that they use: importing jsonschema would take longer than all the rest of a check.
The tests hold the two to the same answers.
"""

import json
import math
import operator
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.gate.values import MISSING, child_pointer, same, shown
from servecheck.reference.text import counted
from servecheck.spec import gate

Schema = dict[str, Any]
FOLDER = Path(gate.__file__).parent / "schemas"


class Mismatch(NamedTuple):
    rule: str
    pointer: str
    expected: str
    value: Any


_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    type(None): "null",
    int: "number",
    float: "number",
}
_TYPE_WORDS = {
    "object": "an object",
    "array": "a list",
    "string": "a string",
    "boolean": "true or false",
    "null": "null",
    "number": "a number",
    "integer": "a whole number",
}
_BOUNDS = {
    "minimum": ("at least", operator.ge),
    "exclusiveMinimum": ("more than", operator.gt),
    "maximum": ("at most", operator.le),
}


@cache
def load(reference: str) -> Schema:
    """The schema that a `$ref` names: a file, or `file#/pointer`."""
    file, _, pointer = reference.partition("#")
    schema: Schema = load(file) if pointer else json.loads((FOLDER / file).read_bytes())
    for key in pointer.split("/")[1:]:
        schema = schema[key]
    return schema


def mismatches(schema: Schema, value: Any, pointer: str = "", rule: str = "") -> Iterator[Mismatch]:
    """Each place where the value breaks the schema, under the nearest `x-rule` above it."""
    rule = schema.get("x-rule", rule)
    if expected := _unmet(schema, value):
        yield Mismatch(rule, pointer, schema.get("description", expected), value)
        return
    parts = [load(schema["$ref"])] if "$ref" in schema else []
    parts += schema.get("allOf", ())
    if "if" in schema:
        parts.append(schema.get("else" if any(mismatches(schema["if"], value)) else "then", {}))
    for part in parts:
        yield from mismatches(part, value, pointer, rule)
    if isinstance(value, dict):
        properties = schema.get("properties", {})
        for key in schema.get("required", ()):
            if key not in value:
                yield Mismatch(rule, child_pointer(pointer, key), _wanted(properties.get(key, {})), MISSING)
        for key, part in properties.items():
            if key in value:
                yield from mismatches(part, value[key], f"{pointer}/{key}", rule)
    elif isinstance(value, list) and "items" in schema:
        for index, item in enumerate(value):
            yield from mismatches(schema["items"], item, f"{pointer}/{index}", rule)


def _has_type(value: Any, names: str | list[str]) -> bool:
    name = _TYPE_NAMES[type(value)]
    if name == "number":
        # Beyond a double, as 1e999 is, readers disagree on what a number is.
        return abs(value) <= sys.float_info.max and (name in names or ("integer" in names and value == int(value)))
    return name in names  # no type's name is part of another's, so one name serves as well as a list


def _wanted(schema: Schema) -> str:
    """In words, the kind of value that a schema asks for."""
    if "const" in schema:
        return shown(schema["const"])
    if "enum" in schema:
        return "one of " + ", ".join(map(shown, schema["enum"]))
    if "$ref" in schema:
        return _wanted(load(schema["$ref"]))
    kinds = (words for name, words in _TYPE_WORDS.items() if name in schema.get("type", ()))
    return schema.get("description") or " or ".join(kinds) or "a value"


def _unmet(schema: Schema, value: Any) -> str:
    """In words, the first demand on the value itself that it does not meet."""
    if (
        ("type" in schema and not _has_type(value, schema["type"]))
        or ("const" in schema and not same(value, schema["const"]))
        or ("enum" in schema and not any(same(value, each) for each in schema["enum"]))
    ):
        return _wanted(schema)
    if isinstance(value, str):
        if len(value) < schema.get("minLength", 0):
            return f"at least {counted(schema['minLength'], 'character')}"
        if len(value) > schema.get("maxLength", math.inf):
            return f"at most {counted(schema['maxLength'], 'character')}"
        if "pattern" in schema and not re.search(schema["pattern"], value):
            return f"a match for {schema['pattern']}"
    elif type(value) in (int, float):
        for keyword, (words, holds) in _BOUNDS.items():
            if keyword in schema and not holds(value, schema[keyword]):
                return f"{words} {schema[keyword]}"
    return ""
