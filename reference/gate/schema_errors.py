"""Turns the errors of the gate's JSON Schemas into findings. All checks within a single file come from the schemas."""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate
from operator import getitem
from typing import Any

from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.values import shown
from servecheck.reference.schemas import load_schema
from servecheck.reference.text import counted

_TYPE_WORDS = {
    "object": "an object",
    "array": "a list",
    "string": "a string",
    "boolean": "true or false",
    "null": "null",
    "number": "a number",
    "integer": "a whole number",
}
_KEYWORD_WORDS = {
    "minimum": "at least",
    "exclusiveMinimum": "more than",
    "maximum": "at most",
    "minLength": "at least",
    "maxLength": "at most",
    "pattern": "a match for",
}


def mismatches(schema_name: str, document: Field, *, first_only: bool) -> Iterator[tuple[str, Field, str]]:
    """The rule, the field and what was expected, for each value that breaks the schema.

    The rule is the nearest `x-rule` keyword above the part of the schema that was broken.
    """
    schema = load_schema("gate", schema_name)
    for error in schema.errors(document.value, first_only=first_only):
        *path, keyword = error.schema_path
        enclosing = list(accumulate(path, getitem, initial=schema.contents))
        rule = next(each["x-rule"] for each in reversed(enclosing) if "x-rule" in each)
        part, at = enclosing[-1], reduce(getitem, error.instance_path, document)
        if keyword == "required":
            for key in (key for key in part["required"] if key not in at.value):
                yield rule, at[key], _wanted(part.get("properties", {}).get(key, {}))
        elif keyword == "additionalProperties":
            yield from ((rule, at[key], "no such field") for key in at.value if key not in part["properties"])
        elif keyword in ("type", "const", "enum") or "description" in part:
            yield rule, at, _wanted(part)
        else:
            limit = counted(part[keyword], "character") if keyword in ("minLength", "maxLength") else part[keyword]
            yield rule, at, f"{_KEYWORD_WORDS.get(str(keyword), keyword)} {limit}"


def _wanted(schema: dict[str, Any]) -> str:
    """In words, the kind of value that a schema asks for."""
    if "const" in schema:
        return shown(schema["const"])
    if "enum" in schema:
        return "one of " + ", ".join(map(shown, schema["enum"]))
    kinds = (words for name, words in _TYPE_WORDS.items() if name in schema.get("type", ()))
    return schema.get("description") or " or ".join(kinds) or "a value"
