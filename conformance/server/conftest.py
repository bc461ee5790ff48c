"""The suite's fixtures. Import them into your own conftest.py to write cases of your own."""

from collections.abc import Iterator

import pytest

from servecheck.conformance.cases import Case
from servecheck.conformance.process.service import progress_on_stderr
from servecheck.conformance.recorder import CASE
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.target import ServerTarget, open_target
from servecheck.conformance.settings import Settings

__all__ = ["server", "server_target"]
SECTIONS = ("stream", "stop", "limit", "usage", "decode", "cache", "batch", "sampling", "generated")
"""The order of the test files. Basic rules are tested first, so the first failure is usually the root cause."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    ranks = {f"{__package__}.test_{section}": rank for rank, section in enumerate(SECTIONS)}
    ranked = {
        place: ranks[item.function.__module__]
        for place, item in enumerate(items)
        if CASE in item.stash and isinstance(item, pytest.Function) and item.function.__module__ in ranks
    }
    in_order = [items[place] for place in sorted(ranked, key=ranked.__getitem__)]
    for place, item in zip(ranked, in_order, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def server_target(servecheck_settings: Settings, pytestconfig: pytest.Config) -> Iterator[ServerTarget]:
    """The one server of the run."""
    with open_target(servecheck_settings, progress_on_stderr(pytestconfig)) as target:
        yield target


@pytest.fixture
def server(server_target: ServerTarget, servecheck_case: Case) -> ServerSession:
    """The server under test, for a case that is marked with `@rule`."""
    servecheck_case.conclude = lambda: servecheck_case.figures.update(server_target.figures())
    return ServerSession(server_target, servecheck_case)
