import pytest

from tests.core.lab import Lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """All tests share this copy of the package, so none may edit it."""
    return Lab(tmp_path_factory.mktemp("lab"))
