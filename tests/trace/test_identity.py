import hashlib
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servecheck.reference.schemas import schema_fault
from servecheck.reference.trace import block_identities
from servecheck.reference.trace.store import identity
from servecheck.reference.trace.store.checks import COLLISIONS, ContractChecks
from servecheck.reference.trace.store.identity import Chain, pack_tokens
from servecheck.reference.trace.store.records import Request
from servecheck.spec.prose import prose_path
from servecheck.vectors.store import load
from tests.mutants.trace import plain_preparer
from tests.trace.samples import vector


@pytest.mark.parametrize("case", load("trace", "identities"), ids=lambda case: case.id)
def test_vectors_agree_with_two_implementations(case):
    expected = list(map(int, case.expect["identities"]))
    assert block_identities(case.input["tokens"], case.input["block_size"]) == expected
    assert plain_preparer.identities(case.input["tokens"], case.input["block_size"]) == expected


def test_the_spec_shows_the_true_worked_values():
    for value in block_identities([1, 2, 65536], 2):
        assert f"`{value:032x}` | {value} |" in prose_path("trace").read_text()


@given(st.lists(st.lists(st.sampled_from([0, 1, 70000]), max_size=14), max_size=12), st.sampled_from([1, 1500, 10**6]))
def test_the_size_of_the_cache_changes_no_identity(prompts, budget):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "_MEMO_BYTES", budget)
        chain = Chain(4, 2)
    expected = [plain_preparer.identities(tokens, 2) for tokens in prompts]
    for tokens, identities in zip(prompts, expected, strict=True):
        spans = chain.spans(pack_tokens(tokens), 1)
        assert "|".join(span.decimal for span in spans) == "|".join(map(str, identities))
    assert chain.collisions.result() == (len({each for row in expected for each in row}), [])


def test_a_collision_is_counted_and_its_line_named():
    def blind_to_7(data):
        return hashlib.md5(data.replace(struct.pack("<I", 7), struct.pack("<I", 8))).digest()

    chain = Chain(2, 2, hash_of=blind_to_7)
    for line, tokens in ((3, [1, 8]), (4, [1, 8]), (5, []), (6, [1, 7, 5]), (9, [1, 7]), (11, [2, 7])):
        chain.spans(pack_tokens(tokens), line)
    contract = ContractChecks().conclude(chain.collisions.result())
    assert contract["failures"][COLLISIONS] == 1
    assert contract["failure_lines"] == {COLLISIONS: [6]}
    assert contract["unique_runtime_identities"] == 3


@given(st.floats(allow_nan=False, allow_infinity=False), st.text(), st.lists(st.integers(0, 2**128 - 1), max_size=3))
def test_lines_are_spelled_as_json_spells_them(arrival, text, identities):
    request = Request(1, arrival, 2, 3, -4, "|".join(map(str, identities)))
    line = request.private_line(text, text).decode()
    assert line == plain_preparer.compact(json.loads(line))
    assert json.loads(line)["body"]["prompt"] == text
    assert request.vector_line().decode() == plain_preparer.compact([1, arrival, 2, 3, -4, identities])


def test_the_schemas_describe_the_vectors():
    case = vector("defaults")
    rows = [json.loads(line) for line in case.input["trace"].split("\n") if line]
    requests = [json.loads(row["request"]) for row in case.expect["eligible"]]
    assert {schema_fault("trace", "row", row) for row in rows} | {
        schema_fault("trace", "request", each) for each in requests
    } == {None}
    assert "sampling_u" in schema_fault("trace", "row", rows[0] | {"sampling_u": 7})
    assert "body" in schema_fault("trace", "request", requests[0] | {"body": {}})
