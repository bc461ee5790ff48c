"""The reference finds what plain jsonschema finds in the stored schemas, and survives any value in any field."""

import json

import jsonschema
import pytest
from referencing import Registry, Resource

from servecheck.reference.gate import check_bundle
from servecheck.reference.gate.bundle import Bundle
from servecheck.reference.gate.findings import MAX_FINDINGS_PER_FILE, FindingList
from servecheck.reference.gate.values import child_pointer
from servecheck.reference.profiles import builtin_profiles
from servecheck.vectors.gate.builder import compact
from servecheck.vectors.gate.schema5_builder import new_builder
from tests.gate.support import FINCH, VECTORS, make_bundle
from tests.support import ROOT

SCHEMAS = {path.name: json.loads(path.read_text()) for path in (ROOT / "spec/gate/schemas").glob("*.schema.json")}
REGISTRY = Registry().with_resources((name, Resource.from_contents(each)) for name, each in SCHEMAS.items())
GONE = object()
ODD_VALUES = (GONE, None, True, False, 0, -1, 1, 2.0, 0.5, 1e300, "", "x", "a" * 64, "a" * 64 + "\n", [], [1], {})
SAMPLES = [
    *(("gate-config", version, "gate-config.json", None) for version in (1, 2, 3, 4, 5)),
    *((f"{name}-gate5", 5, f"{name}-1.json", None) for name in ("measurement", "prefix-measurement")),
    ("host-reading-gate5", 5, "host-preflight-1.json", None),
    ("prefix-request", 5, "request-1.json", None),
    ("profile", 5, "profile.json", None),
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
    content = new_builder(schema=version).files[file]
    return json.loads(compact(content if index is None else content[index]))


def pointers(errors):
    for error in errors:
        pointer = "".join(child_pointer("", key) for key in error.absolute_path)
        if error.validator == "required":
            yield from (child_pointer(pointer, key) for key in error.validator_value if key not in error.instance)
        else:
            yield pointer


def faults_in(text, name):
    faults = FindingList()
    Bundle(FINCH.parent, faults).parsed(text, "file", name)
    return faults.found


@pytest.mark.parametrize(("name", "version", "file", "index"), SAMPLES)
def test_same_places_as_jsonschema(name, version, file, index):
    theirs, original = validator(name), sample(version, file, index)
    assert theirs.is_valid(original)
    for value in edited(original, ODD_VALUES):
        found = {each.pointer for each in faults_in(json.dumps(value), name)}
        assert found == set(pointers(theirs.iter_errors(value)))


@pytest.mark.parametrize(
    ("name", "text", "finding"),
    [
        ("gate-config", "[]", "gate.config.fields: file: expected an object, got []"),
        ("gate-config", '{"schema_version": 2}', "gate.config.host-policy: file /host_policy: expected an object"),
        ("gate-config", '{"context": 0.5}', "gate.config.fields: file /context: expected a whole number, got 0.5"),
        ("gate-config", '{"context": 0}', "/context: expected at least 1, got 0"),
        ("gate-config", '{"model": ""}', "/model: expected at least 1 character, got"),
        ("gate-config", '{"model_sha256": "AB"}', '/model_sha256: expected 64 lower-case hex digits, got "AB"'),
        ("prefix-measurement", '{"http_code": 500}', "gate.measurement.http-ok: file /http_code: expected 200"),
        ("prefix-measurement", "{}", "gate.measurement.fields: file /http_code: expected 200, got nothing"),
        ("stream-chunk", '{"choices": [{"finish_reason": 1e999}]}', '/choices/0/finish_reason: expected one of "stop"'),
        ("stream-chunk", '{"id": "\\ud800", "model": 1}', "/model: expected a string, got 1"),
        ("stream-chunk", '{"id": ' + "[" * 255 + "]" * 255 + "}", "/id: expected a string, got a list of 1 item"),
        ("summary", '{"mean_completion_seconds": 1e999}', "/mean_completion_seconds: expected a number"),
        ("prefix-request", '{"max_tokens": 1' + "0" * 400 + "}", "/max_tokens: expected at most 1.79"),
    ],
    ids=lambda value: value[:30],
)
def test_a_finding_names_rule_place_and_cause(name, text, finding):
    assert sum(finding in str(each) for each in faults_in(text, name)) == 1


def test_half_a_surrogate_pair_is_content_like_any_other():
    assert faults_in('{"choices": [{"delta": {"content": "\\ud83d"}}]}', "stream-chunk") == []


@pytest.mark.parametrize(("errors", "listed"), [(5000, MAX_FINDINGS_PER_FILE), (1_000_000, 1)])
def test_a_flood_of_errors_is_cut_short(errors, listed):
    assert len(faults_in(json.dumps({"choices": [1] * errors}), "stream-chunk")) == listed


@pytest.mark.slow
@pytest.mark.parametrize(("name", "version", "file", "index"), [each for each in SAMPLES if each[1] >= 4])
def test_any_value_in_any_field_gets_a_verdict(tmp_path, name, version, file, index):
    bundle, builder, theirs = make_bundle(tmp_path, schema=version), new_builder(schema=version), validator(name)
    for value in edited(sample(version, file, index), (*ODD_VALUES, 10**400, "\0\ud800")):
        if index is not None:
            builder.files[file][index] = f"data: {json.dumps(value)}" if file.endswith(".sse") else json.dumps(value)
        (bundle / file).write_text(json.dumps(value) if index is None else builder.text(file))
        checked = check_bundle(bundle)
        assert theirs.is_valid(value) if checked.passed else checked.faults


def test_results_and_profiles_follow_their_schemas():
    for vector in VECTORS["valid"] + VECTORS["doubtful"]:
        validator("result").validate(vector.expect["result"])
    for path in (*builtin_profiles("gate").values(), FINCH):
        validator("profile").validate(json.loads(path.read_text()))
