from collections.abc import Iterator

import pytest

from servecheck.conformance.cases import Case
from servecheck.conformance.client.runner import AdapterSession, ScenarioRunner
from servecheck.conformance.client.target import ClientAdapter
from servecheck.conformance.process.command import Command
from servecheck.conformance.settings import Settings


@pytest.fixture(scope="session")
def client_adapter(servecheck_settings: Settings) -> Iterator[AdapterSession]:
    session = AdapterSession(ClientAdapter(Command.for_suite(servecheck_settings, "client")))
    yield session
    session.close()


@pytest.fixture
def runner(client_adapter: AdapterSession, servecheck_case: Case, servecheck_settings: Settings) -> ScenarioRunner:
    return ScenarioRunner(client_adapter, servecheck_case, servecheck_settings.effort)
