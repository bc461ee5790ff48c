"""Holding a document against a JSON Schema. jsonschema is slow to import, so that waits until one is."""

from functools import cache
from pathlib import Path
from typing import Any

from servecheck import spec
from servecheck.reference.files import read_json
from servecheck.reference.text import printable


def schema_fault(contract: str, name: str, document: Any) -> str | None:
    """Where and how a document breaks `spec/CONTRACT/schemas/NAME.schema.json`, if it does."""
    return validator_fault(_validator(contract, name), document)


def validator_fault(validator: Any, document: Any) -> str | None:
    from jsonschema.exceptions import best_match

    if fault := best_match(validator.iter_errors(document)):
        return f"at /{printable('/'.join(map(str, fault.absolute_path)), 200)}: {printable(fault.message, 300)}"
    return None


@cache
def _validator(contract: str, name: str) -> Any:
    from jsonschema import Draft202012Validator

    return Draft202012Validator(read_json(Path(spec.__file__).parent / contract / "schemas" / f"{name}.schema.json"))
