from collections.abc import Iterator

import pytest

from servecheck.conformance.cases import Case
from servecheck.conformance.client.director import Director, Theatre
from servecheck.conformance.client.target import ClientAdapter
from servecheck.conformance.process.command import Command
from servecheck.conformance.settings import Settings


@pytest.fixture(scope="session")
def client_theatre(servecheck_settings: Settings) -> Iterator[Theatre]:
    theatre = Theatre(ClientAdapter(Command.for_suite(servecheck_settings, "client")))
    yield theatre
    theatre.close()


@pytest.fixture
def director(client_theatre: Theatre, servecheck_case: Case, servecheck_settings: Settings) -> Director:
    return Director(client_theatre, servecheck_case, servecheck_settings.effort)
