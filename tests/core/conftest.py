import pytest

from tests.core.lab import Lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Shared, so not to be edited."""
    return Lab(tmp_path_factory.mktemp("lab"))
