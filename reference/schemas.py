"""Holding a document against one of the spec's JSON Schemas.

jsonschema-rs says whether a document is valid, in a microsecond or two. Where it is not, jsonschema says why: that one
is slow, also to import, but it gives its errors one at a time and takes any value, as untrusted files need.
"""

import json
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from servecheck import spec
from servecheck.reference.text import printable

if TYPE_CHECKING:
    from jsonschema import ValidationError


class Schema:
    """`spec/CONTRACT/schemas/NAME.schema.json`, with each `$ref` replaced by what it names in that folder."""

    def __init__(self, contract: str, name: str) -> None:
        import jsonschema_rs

        folder = Path(spec.__file__).parent / contract / "schemas"

        def read(uri: str) -> Any:
            return json.loads((folder / uri.rpartition("/")[2]).read_bytes())

        whole = jsonschema_rs.dereference(read(f"{name}.schema.json"), retriever=read)
        self.contents = json.loads(json.dumps(whole), object_hook=_adjusted)
        self._is_valid = jsonschema_rs.Draft202012Validator(self.contents).is_valid

    def errors(self, document: Any) -> Iterable["ValidationError"]:
        try:
            if self._is_valid(document):
                return ()
        except ValueError:  # a lone surrogate, which no Rust string can hold
            pass
        from jsonschema import Draft202012Validator

        return Draft202012Validator(self.contents).iter_errors(document)


load_schema = cache(Schema)


def _adjusted(part: dict[str, Any]) -> dict[str, Any]:
    if any(name in part.get("type", ()) for name in ("number", "integer")):
        # Beyond a double, as 1e999 is, readers disagree on what a number is.
        part = {"minimum": -sys.float_info.max, "maximum": sys.float_info.max} | part
    # Errors come in the order of the keywords, and these two say the most.
    return {keyword: part[keyword] for keyword in ("type", "required") if keyword in part} | part


def schema_fault(contract: str, name: str, document: Any) -> str | None:
    """Where and how a document breaks a schema, if it does."""
    errors = load_schema(contract, name).errors(document)
    return _best_fault(errors) if errors else None


def validator_fault(validator: Any, document: Any) -> str | None:
    return _best_fault(validator.iter_errors(document))


def _best_fault(errors: Iterable["ValidationError"]) -> str | None:
    from jsonschema.exceptions import best_match

    if fault := best_match(errors):
        return f"at /{printable('/'.join(map(str, fault.absolute_path)), 200)}: {printable(fault.message, 300)}"
    return None
