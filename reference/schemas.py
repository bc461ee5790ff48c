"""Validates a JSON document against one of the spec's JSON Schemas, with jsonschema-rs."""

import json
import sys
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from servecheck import spec
from servecheck.reference.text import printable

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

_QUICK_BOUND = 2**63 - 1


class Schema:
    """The schema `spec/CONTRACT/schemas/NAME.schema.json`. In `contents`, each `$ref` is replaced by its target."""

    def __init__(self, contract: str, name: str) -> None:
        import jsonschema_rs

        folder = Path(spec.__file__).parent / contract / "schemas"

        def read(uri: str) -> Any:
            return json.loads((folder / uri.rpartition("/")[2]).read_bytes())

        whole = json.dumps(jsonschema_rs.dereference(read(f"{name}.schema.json"), retriever=read))
        # JSON parsers disagree about numbers beyond the range of a double, so none is allowed.
        self.contents = json.loads(whole, object_hook=partial(_with_number_range, sys.float_info.max))
        # Comparing a number with a bound beyond 64 bits takes 20 times as long, so a narrower range is tried first.
        # What passes that also passes the full range, as long as no number type stands under `not`, `oneOf` or `if`.
        narrower = json.loads(whole, object_hook=partial(_with_number_range, _QUICK_BOUND))
        self._quick_validator = jsonschema_rs.Draft202012Validator(narrower)
        # With a mask, an error's message does not quote the value, which could be private or huge.
        self._validator = jsonschema_rs.Draft202012Validator(self.contents, mask="the value")
        self._error_type = jsonschema_rs.ValidationError

    def errors(self, document: Any, *, first_only: bool = False) -> list["ValidationError"]:
        """The document's errors. Finding all takes time for each one, so use `first_only` for a large document."""
        try:
            if self._quick_validator.is_valid(document):
                return []
            if not first_only:
                return list(self._validator.iter_errors(document))
            self._validator.validate(document)
        except self._error_type as error:
            return [error]
        except UnicodeEncodeError:  # JSON can spell half a surrogate pair, but a Rust string cannot hold one
            encodable = json.dumps(document, ensure_ascii=False).encode(errors="replace")
            return self.errors(json.loads(encodable), first_only=first_only)
        return []


load_schema = cache(Schema)


def _with_number_range(bound: float, part: dict[str, Any]) -> dict[str, Any]:
    """Give a part of a schema that describes a number these bounds, unless it has its own."""
    is_number = any(name in part.get("type", ()) for name in ("number", "integer"))
    return {"minimum": -bound, "maximum": bound} | part if is_number else part


def schema_fault(contract: str, name: str, document: Any) -> str | None:
    """Where and how the document first breaks the schema, or None if it is valid. The text quotes no value."""
    for error in load_schema(contract, name).errors(document, first_only=True):
        place, message = "/".join(map(str, error.instance_path)), error.message.replace('"', "'")
        return f"at /{printable(place, 200)}: {printable(message, 300)}"
    return None
