"""The pytest plugin: options and fixtures. It does not affect tests that have no `rule` mark."""

from dataclasses import fields
from pathlib import Path

import pytest

from servecheck.conformance.cases import MARKER, Case
from servecheck.conformance.known import KnownFailures
from servecheck.conformance.recorder import CASE, RECORDER, Recorder
from servecheck.conformance.settings import Settings
from servecheck.reference.errors import UsageError


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("servecheck", "servecheck conformance suites")
    for setting in fields(Settings):
        flag = f"--servecheck-{setting.name.replace('_', '-')}"
        if setting.metadata["type"] is bool:
            group.addoption(flag, action="store_true", help=setting.metadata["help"])
        else:
            group.addoption(flag, default=setting.default, **setting.metadata)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}(*ids): the servecheck rules that a case tests")
    settings = Settings(**{each.name: config.getoption(f"servecheck_{each.name}") for each in fields(Settings)})
    if problem := settings.problem():
        raise pytest.UsageError(problem)
    if getattr(config.option, "numprocesses", 0) and (settings.worker or settings.known_failures):
        raise pytest.UsageError(
            "add -n 0: cases that run in parallel would disconnect each other from the worker, "
            "and no process would see enough cases to check the known-failures file"
        )
    try:
        known = KnownFailures.read(Path(settings.known_failures)) if settings.known_failures else KnownFailures()
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    except OSError as error:
        raise pytest.UsageError(f"{error.filename}: {error.strerror}") from None
    config.stash[RECORDER] = Recorder(settings, known)
    config.pluginmanager.register(config.stash[RECORDER], "servecheck-recorder")


@pytest.fixture(scope="session")
def servecheck_settings(pytestconfig: pytest.Config) -> Settings:
    return pytestconfig.stash[RECORDER].report.settings


@pytest.fixture
def servecheck_case(request: pytest.FixtureRequest) -> Case:
    if CASE not in request.node.stash:
        pytest.fail(
            'a test that uses servecheck\'s fixtures needs a mark such as @rule("dspk.window.gap")', pytrace=False
        )
    case: Case = request.node.stash[CASE]
    return case
