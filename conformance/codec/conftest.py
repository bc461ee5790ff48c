from collections.abc import Iterator

import pytest

from servecheck.conformance.cases import Case
from servecheck.conformance.codec.judge import CodecChecker
from servecheck.conformance.codec.target import declared_jobs
from servecheck.conformance.process.adapter import Adapter
from servecheck.conformance.process.command import Command
from servecheck.conformance.settings import Settings

_ROUNDS = 25


@pytest.fixture(scope="session")
def codec_adapter(servecheck_settings: Settings) -> Iterator[Adapter]:
    adapter = Adapter(Command.for_suite(servecheck_settings, "codec"), declared_jobs)
    yield adapter
    adapter.close()


@pytest.fixture
def codec(codec_adapter: Adapter, servecheck_case: Case) -> CodecChecker:
    return CodecChecker(codec_adapter, servecheck_case)


@pytest.fixture
def codec_rounds(servecheck_settings: Settings) -> range:
    """The numbers 1 to N, where N is how many random inputs a generated case tries."""
    return range(1, _ROUNDS * servecheck_settings.effort + 1)
