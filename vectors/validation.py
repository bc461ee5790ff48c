"""Holds golden files against their schemas and their rules."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from servecheck.reference.files import decode_text, parse_json, read_json
from servecheck.reference.schemas import validator_fault
from servecheck.vectors import store


def invalid_cases(files: Mapping[str, bytes], rules: Collection[str]) -> Iterator[str]:
    """A line for each fault in one version's files. `rules` are the ids that its cases may name."""
    schemas = {
        name.removeprefix("schemas/"): parse_json(decode_text(data, name), name)
        for name, data in files.items()
        if name.startswith("schemas/")
    }
    registry: Registry[Any] = Registry().with_resources(
        (name, DRAFT202012.create_resource(schema)) for name, schema in schemas.items()
    )
    envelope = Draft202012Validator(read_json(store.FILE_SCHEMA))
    for group, document in store.documents(files).items():
        if fault := _fault(envelope, document):
            yield f"{group}.json breaks {store.FILE_SCHEMA.name} {fault}"
        elif (name := f"{group}.schema.json") not in schemas:
            yield f"the group {group} has no schemas/{name}"
        else:
            yield from _invalid_in_group(document, Draft202012Validator(schemas[name], registry=registry), rules)


def _invalid_in_group(document: dict[str, Any], schema: Draft202012Validator, rules: Collection[str]) -> Iterator[str]:
    group, cases = document["group"], document["cases"]
    for name, count in Counter(case["id"] for case in cases).items():
        if count > 1:
            yield f"{count} cases have the id {group}/{name}"
    for case in cases:
        for rule in case["rules"]:
            if rule not in rules:
                yield f"case {group}/{case['id']} names the unknown rule {rule}"
        if fault := _fault(schema, {"input": case["input"], "expect": case["expect"]}):
            yield f"case {group}/{case['id']} breaks its schema {fault}"


def _fault(validator: Draft202012Validator, value: Any) -> str | None:
    try:
        return validator_fault(validator, value)
    except Unresolvable as error:
        return f"at the $ref {json.dumps(error.ref)}, which names no schema beside it"
