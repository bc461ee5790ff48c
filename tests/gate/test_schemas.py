"""The reference applies the schemas as jsonschema does, and survives any value in any field."""

import json

import jsonschema
import pytest
from referencing import Registry, Resource

from servecheck.reference.gate import check_bundle, schema
from servecheck.reference.gate.values import child_pointer
from servecheck.reference.profiles import builtin_profiles
from servecheck.vectors.gate.draft import Draft, compact
from tests.gate.support import FINCH, VECTORS, make_bundle

SCHEMAS = {path.name: json.loads(path.read_text()) for path in schema.FOLDER.glob("*.schema.json")}
REGISTRY = Registry().with_resources((name, Resource.from_contents(each)) for name, each in SCHEMAS.items())
GONE = object()
ODD_VALUES = (GONE, None, True, False, 0, -1, 1, 2.0, 0.5, 1e300, "", "x", "a" * 64, "a" * 64 + "\n", [], [1], {})
KNOWN_KEYWORDS = {
    *("$schema", "$ref", "$defs", "title", "description", "x-rule", "allOf", "if", "then", "else", "type", "const"),
    *("enum", "required", "properties", "items", "minLength", "maxLength", "pattern", "minimum"),
    *("exclusiveMinimum", "maximum"),
}
SAMPLES = [
    *(("gate-config", version, "gate-config.json", None) for version in (1, 2, 3, 4)),
    *((f"host-preflight-gate{version}", version, "host-preflight-1.json", None) for version in (2, 3, 4)),
    *((name, 4, f"{name}.json", None) for name in ("print-config", "summary", "prefix-summary")),
    *((name, 4, f"{name}-1.json", None) for name in ("measurement", "prefix-measurement", "prefix-request")),
    ("host-monitor-row", 4, "host-monitor-1.ndjson", 0),
    *(("stream-chunk", 4, "stream-1.sse", index) for index in (1, 5, 6)),
]


def validator(name):
    return jsonschema.Draft202012Validator(SCHEMAS[f"{name}.schema.json"], registry=REGISTRY)


def edited(value, odd_values):
    """The value with each of its parts in turn replaced or removed. A summary's samples have their own files."""
    yield from (odd for odd in odd_values if odd is not GONE)
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: each for other, each in value.items() if other != key}
            deeper = edited(None if key in ("samples", "prefix_extension") else part, odd_values)
            yield from ({**value, key: new} for new in deeper)
    elif isinstance(value, list) and value:
        yield from ([*value[:-1], new] for new in edited(value[-1], odd_values))


def sample(version, file, index):
    content = Draft(version).files[file]
    return json.loads(compact(content if index is None else content[index]))


def pointers(errors):
    for error in errors:
        pointer = "".join(child_pointer("", key) for key in error.absolute_path)
        if error.validator == "required":
            yield from (child_pointer(pointer, key) for key in error.validator_value if key not in error.instance)
        else:
            yield pointer


@pytest.mark.parametrize(("name", "version", "file", "index"), SAMPLES)
def test_same_places_as_jsonschema(name, version, file, index):
    ours, theirs, original = schema.load(f"{name}.schema.json"), validator(name), sample(version, file, index)
    assert theirs.is_valid(original)
    for value in edited(original, ODD_VALUES):
        assert {each.pointer for each in schema.mismatches(ours, value)} == set(pointers(theirs.iter_errors(value)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "version", "file", "index"), [each for each in SAMPLES if each[1] == 4])
def test_any_value_in_any_field_gets_a_verdict(tmp_path, name, version, file, index):
    bundle, draft, theirs = make_bundle(tmp_path), Draft(), validator(name)
    for value in edited(sample(version, file, index), (*ODD_VALUES, 10**400, "\0\ud800")):
        if index is not None:
            draft.files[file][index] = f"data: {json.dumps(value)}" if file.endswith(".sse") else json.dumps(value)
        (bundle / file).write_text(json.dumps(value) if index is None else draft.text(file))
        audit = check_bundle(bundle)
        assert theirs.is_valid(value) if audit.passed else audit.faults


def keywords(node):
    yield from node
    for key, part in node.items():
        if key in ("properties", "$defs", "allOf"):
            for each in part.values() if isinstance(part, dict) else part:
                yield from keywords(each)
        elif key in ("if", "then", "else", "items"):
            yield from keywords(part)


@pytest.mark.parametrize("name", sorted({"values", *(each[0] for each in SAMPLES)}))
def test_a_schema_uses_no_keyword_that_the_reference_would_ignore(name):
    assert set(keywords(SCHEMAS[f"{name}.schema.json"])) <= KNOWN_KEYWORDS


def test_results_and_profiles_follow_their_schemas():
    for vector in VECTORS["valid"] + VECTORS["doubtful"]:
        validator("result").validate(vector.expect["result"])
    for path in (*builtin_profiles("gate").values(), FINCH):
        validator("profile").validate(json.loads(path.read_text()))
