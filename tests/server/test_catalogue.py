"""The catalogue of faulty and legal servers stays applicable. `tox -e faulty-servers` runs the suite against it."""

import pytest

from tests.mutants.server.faulty import FAULTS, SHOULD_VIOLATIONS
from tests.mutants.server.legal import LEGAL
from tests.mutants.server.variant import NOISES, sources

VARIANTS = FAULTS | SHOULD_VIOLATIONS | LEGAL


def test_no_name_is_used_twice():
    assert len(VARIANTS) == len(FAULTS) + len(SHOULD_VIOLATIONS) + len(LEGAL)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_edits_apply_together_with_noise(name):
    for path, source in sources(VARIANTS[name].edits + NOISES["racy"]).values():
        compile(source, path, "exec")
