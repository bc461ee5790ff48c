from collections.abc import Iterator

import pytest

from servecheck.conformance.cases import Case
from servecheck.conformance.codec.judge import Examiner
from servecheck.conformance.codec.target import Adapter
from servecheck.conformance.process.command import Command
from servecheck.conformance.settings import Settings

_ROUNDS = 25


@pytest.fixture(scope="session")
def codec_adapter(servecheck_settings: Settings) -> Iterator[Adapter]:
    adapter = Adapter(Command.for_suite(servecheck_settings, "codec"))
    yield adapter
    adapter.close()


@pytest.fixture
def codec(codec_adapter: Adapter, servecheck_case: Case) -> Examiner:
    return Examiner(codec_adapter, servecheck_case)


@pytest.fixture
def codec_rounds(servecheck_settings: Settings) -> range:
    """One number for each input that a generated case makes."""
    return range(1, _ROUNDS * servecheck_settings.effort + 1)
