"""The suite's fixtures. Import them into your own conftest.py to write cases of your own."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import pytest

from servecheck.conformance.cases import CannotRun, Case, Violation, not_applicable
from servecheck.conformance.command import Command
from servecheck.conformance.dspk.controls import blame_a_leak
from servecheck.conformance.dspk.discovery import Discovery, Facts
from servecheck.conformance.dspk.link import Link
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.dspk.target import WorkerTarget
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.pp3q.layouts import DEPTHS

__all__ = ["dspk_workers", "ofl_session", "sampled_session", "session", "tcp_session"]


class Workers:
    """The user's one worker. With no target, a reference worker for each mode and transport that a case asks for."""

    def __init__(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        self._settings, self._stack, self._profile = settings, stack, load_profile(settings.profile)
        self._targets: dict[tuple[str, bool], WorkerTarget] = {}
        self._facts: dict[WorkerTarget, Facts] = {}

    def session(self, case: Case, scheme: str = "", *, sampled: bool = False) -> Session:
        target = self._target(scheme or "tcp", sampled)
        if target.gone:
            raise CannotRun(target.gone)
        if target not in self._facts:
            self._facts[target] = self._discover(target, case)
        if scheme and scheme != target.address.scheme:
            not_applicable(f"the worker is not on {scheme}://")
        if sampled and not self._facts[target].terms.sampled:
            not_applicable("the worker is in greedy mode")
        opened = Session(target, self._facts[target], case)

        def conclude() -> None:
            opened.conclude()
            blame_a_leak(opened)

        case.conclude = conclude
        opened.open()
        return opened

    def _target(self, scheme: str, sampled: bool) -> WorkerTarget:
        key = (scheme, sampled) if self._settings.target("dspk") is None else ("", False)
        if key not in self._targets:
            target = WorkerTarget(self._source(scheme, sampled), self._settings.timeout)
            self._targets[key] = self._stack.enter_context(contextlib.closing(target))
        return self._targets[key]

    def _source(self, scheme: str, sampled: bool) -> Address | Command:
        if self._settings.worker is not None:
            return Address.parse(self._settings.worker)
        if self._settings.worker_cmd is not None:
            return Command.for_suite(self._settings, "dspk", ())
        worker = Worker(self._profile, sampled=sampled and self._profile.num_spec in DEPTHS)
        return self._stack.enter_context(serving(worker, f"{scheme}://127.0.0.1:0"))

    def _discover(self, target: WorkerTarget, case: Case) -> Facts:
        link = Link(target, case)
        try:
            return Discovery(link, self._profile).facts()
        except Violation as violation:
            target.gone = "no session can be opened on this worker, so the run ends here"
            raise Violation(replace(violation.finding, exchange=tuple(link.evidence()))) from None
        finally:
            link.disconnect()


@pytest.fixture(scope="session")
def dspk_workers(servecheck_settings: Settings) -> Iterator[Workers]:
    with contextlib.ExitStack() as stack:
        yield Workers(servecheck_settings, stack)


@pytest.fixture
def session(dspk_workers: Workers, servecheck_case: Case) -> Session:
    return dspk_workers.session(servecheck_case)


@pytest.fixture
def sampled_session(dspk_workers: Workers, servecheck_case: Case) -> Session:
    return dspk_workers.session(servecheck_case, sampled=True)


@pytest.fixture
def tcp_session(dspk_workers: Workers, servecheck_case: Case) -> Session:
    return dspk_workers.session(servecheck_case, "tcp")


@pytest.fixture
def ofl_session(dspk_workers: Workers, servecheck_case: Case) -> Session:
    return dspk_workers.session(servecheck_case, "ofl")
