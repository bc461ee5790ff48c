"""The golden vectors, as cases of the codec's own rules.

A vector also names the worker's rule that its bytes break. This suite tests no worker, so it drops that rule.
"""

from collections.abc import Callable
from dataclasses import replace

import pytest

from servecheck.conformance.cases import each_vector
from servecheck.vectors.store import Vector, load


def each(group: str, wanted: Callable[[Vector], object], *rules: str) -> pytest.MarkDecorator:
    vectors = (vector for contract in ("dspk", "pp3q") for vector in load(contract, group))
    return each_vector(replace(vector, rules=rules) for vector in vectors if wanted(vector))


def expecting(result: str) -> Callable[[Vector], bool]:
    return lambda vector: bool(vector.expect["result"] == result)


def about(vector: Vector) -> str:
    return f"likely cause: {vector.catches.removesuffix('.')}"
