"""Checks that golden files match their schemas, and name only rules that exist."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError

from servecheck.reference.files import decode_text, parse_json, read_json
from servecheck.reference.text import printable
from servecheck.vectors import store


def invalid_cases(files: Mapping[str, bytes], rules: Collection[str]) -> Iterator[str]:
    """A line for each fault in one version's files. `rules` are the ids that its cases may name."""
    schemas = {
        name.removeprefix("schemas/"): parse_json(decode_text(data, name), name)
        for name, data in files.items()
        if name.startswith("schemas/")
    }
    envelope = Draft202012Validator(read_json(store.FILE_SCHEMA))
    for group, document in store.documents(files).items():
        if fault := _fault(envelope, document):
            yield f"{group}.json breaks {store.FILE_SCHEMA.name} {fault}"
        elif (name := f"{group}.schema.json") not in schemas:
            yield f"the group {group} has no schemas/{name}"
        else:
            try:
                schema = Draft202012Validator(schemas[name], retriever=lambda uri: schemas[uri.rpartition("/")[2]])
            except ValidationError as error:
                yield f"schemas/{name} is not a usable schema: {printable(error.message, 300)}"
            else:
                yield from _invalid_in_group(document, schema, rules)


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
    for error in validator.iter_errors(value):
        return f"at /{printable('/'.join(map(str, error.instance_path)), 200)}: {printable(error.message, 300)}"
    return None
