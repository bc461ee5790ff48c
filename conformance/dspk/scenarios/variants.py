"""Named variants of one case."""

from collections.abc import Mapping
from typing import Any

import pytest

from servecheck.conformance.cases import rule


def each(names: str, variants: Mapping[str, Any]) -> pytest.MarkDecorator:
    """Makes a case of each value. Its key goes into the case id."""
    return pytest.mark.parametrize(names, list(variants.values()), ids=list(variants))


def each_with_rule(name: str, variants: Mapping[str, tuple[str, Any]]) -> pytest.MarkDecorator:
    """Like `each`, for variants that each have a rule of their own."""
    cases = [pytest.param(value, id=key, marks=rule(rule_id)) for key, (rule_id, value) in variants.items()]
    return pytest.mark.parametrize(name, cases)
