"""The bundles that version 1 of the gate was released with keep their verdicts and results."""

import json

import pytest

from servecheck.reference.gate import check_bundle
from servecheck.vectors import store
from servecheck.vectors.gate.unpack import GROUPS, unpack_vector
from tests.gate.support import VECTORS

CURRENT = {vector.id: vector for group in VECTORS.values() for vector in group}
RELEASED = [vector for group in GROUPS for vector in store.load("gate", group, 1)]


def released_base(name):
    return json.loads((store.golden_folder("gate", 1) / "assets" / f"{name}.json").read_bytes())


@pytest.mark.parametrize("name", sorted({vector.input["base"] for vector in RELEASED}))
def test_a_base_is_as_it_was_released(name):
    assert json.loads((store.golden_folder("gate") / "assets" / f"{name}.json").read_bytes()) == released_base(name)


def test_each_released_vector_is_a_current_one_or_keeps_its_verdict(tmp_path):
    for vector in RELEASED:
        if (current := CURRENT[vector.id]).input == vector.input:
            assert current.expect == vector.expect, vector.id
        else:
            arguments = unpack_vector(vector.input, tmp_path / vector.id, released_base(vector.input["base"]))
            assert check_bundle(*arguments).result == vector.expect.get("result"), vector.id
