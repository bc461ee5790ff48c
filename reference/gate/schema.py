"""Words the errors of the spec's JSON Schemas, which are the only source of the checks on one file, as findings."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.values import child_pointer, shown
from servecheck.reference.text import counted

if TYPE_CHECKING:
    from jsonschema import ValidationError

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


def mismatches(schema: Any, error: "ValidationError", file: str, line: int | None) -> Iterator[tuple[str, Field, str]]:
    """Rule, place and expectation for each value that an error is about. The rule is the nearest `x-rule` above."""
    *path, keyword = error.absolute_schema_path
    above = list(accumulate(path, lambda each, key: each[key], initial=schema))
    rule = next(each["x-rule"] for each in reversed(above) if "x-rule" in each)
    part, demand = above[-1], above[-1][keyword]
    at = Field(file, error.instance, line)
    at.pointer = "".join(child_pointer("", key) for key in error.absolute_path)
    if keyword == "required":
        for key in (key for key in demand if key not in at.value):
            yield rule, at[key], _wanted(part.get("properties", {}).get(key, {}))
    elif keyword == "additionalProperties":
        for key in (key for key in at.value if key not in part["properties"]):
            yield rule, at[key], "no such field"
    elif keyword in ("type", "const", "enum") or "description" in part:
        yield rule, at, _wanted(part)
    else:
        demand = counted(demand, "character") if keyword in ("minLength", "maxLength") else demand
        yield rule, at, f"{_KEYWORD_WORDS.get(str(keyword), keyword)} {demand}"


def _wanted(schema: dict[str, Any]) -> str:
    """In words, the kind of value that a schema asks for."""
    if "const" in schema:
        return shown(schema["const"])
    if "enum" in schema:
        return "one of " + ", ".join(map(shown, schema["enum"]))
    kinds = (words for name, words in _TYPE_WORDS.items() if name in schema.get("type", ()))
    return schema.get("description") or " or ".join(kinds) or "a value"
