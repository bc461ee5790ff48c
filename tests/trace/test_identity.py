import hashlib
import json
import struct
import tempfile
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servecheck.native.traces.blocks import hash_blocks, join_digests, join_range
from servecheck.reference.schemas import schema_fault
from servecheck.reference.trace import block_identities
from servecheck.reference.trace.store import identity, numbering
from servecheck.reference.trace.store.bundle import packed_ids
from servecheck.reference.trace.store.checks import COLLISIONS, ContractChecks
from servecheck.reference.trace.store.identity import pack_tokens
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


@pytest.mark.parametrize("block_size", [1, 24, 25, 26, 27, 28, 59, 60, 300])
def test_identities_agree_with_hashlib_around_the_chunk_size_of_blake2b(block_size):
    tokens = [Random(block_size).randrange(2**32) >> at % 32 for at in range(3 * block_size + 1)]
    assert block_identities(tokens, block_size) == plain_preparer.identities(tokens, block_size)


@given(st.binary(max_size=140), st.binary(min_size=1, max_size=300))
def test_the_c_hash_is_blake2b(parent, data):
    assert hash_blocks(parent, b"", data, len(data))[0] == hashlib.blake2b(parent + data, digest_size=16).digest()


@given(st.lists(st.integers(0, 128).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits - 1))), st.integers(0, 18))
def test_ids_are_printed_as_python_prints_them(numbers, power):
    assert join_digests(packed_ids(numbers)) == "|".join(map(str, numbers))
    start = max(10**power - 13, 0)
    assert join_range(start, start + len(numbers)) == "|".join(map(str, range(start, start + len(numbers))))


@given(st.lists(st.lists(st.integers(0, 2), max_size=9), max_size=20), st.sampled_from([0, 100, 10**6]))
def test_blocks_are_numbered_by_their_whole_prefix(prompts, buffer_bytes):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryFile() as file:
        patch.setattr(numbering, "_BUFFER_BYTES", buffer_bytes)
        numbers, expected = numbering.BlockNumbers(file), {}
        for prompt in prompts:
            actual = [number for run in numbers.number(packed_ids(prompt)) for number in run]
            assert actual == [expected.setdefault((*prompt[: at + 1],), len(expected)) for at in range(len(prompt))]


def test_a_collision_is_counted_and_its_line_named(monkeypatch):
    def blind_to_7(parent, head, data, size):
        blinded = data.replace(struct.pack("<I", 7), struct.pack("<I", 8))
        return hash_blocks(parent, head, blinded, size)[0], hash_blocks(parent, head, data, size)[1]

    monkeypatch.setattr(identity, "hash_blocks", blind_to_7)
    hasher = identity.BlockHasher(2)
    for line, tokens in ((3, [1, 8]), (4, [1, 8]), (5, []), (6, [1, 7, 5]), (9, [1, 7]), (11, [2, 7])):
        hasher.of_tokens(pack_tokens(tokens), line)
    contract = ContractChecks().conclude(hasher.collisions.result())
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
