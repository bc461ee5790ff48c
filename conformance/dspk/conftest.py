"""The suite's fixtures. Import them into your own conftest.py to write cases of your own."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from servecheck.conformance.cases import CannotRun, Case, Violation, not_applicable
from servecheck.conformance.dspk.diagnosis import explain_failure
from servecheck.conformance.dspk.drafts import DRAFT_RULES
from servecheck.conformance.dspk.driver.discovery import Discovery, WorkerFacts, refused_hello
from servecheck.conformance.dspk.driver.link import Link, with_log
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.root_cause import find_root_cause
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.process.command import Command
from servecheck.conformance.process.service import Startup, progress_on_stderr
from servecheck.conformance.recorder import CASE
from servecheck.conformance.settings import STARTUP_SECONDS, Settings
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.pp3q.layouts import DEPTHS

__all__ = ["dspk_workers", "ofl_session", "sampled_session", "session", "tcp_session"]
BASIC_RULES = (
    *(f"dspk.hello.{name}" for name in ("accept", "reply", "length", "version", "identity", "config", "refusal-body")),
    "dspk.frame.echo",
    "dspk.window.append",
    "dspk.tcp.any-split",
    "dspk.ofl.any-split",
    *(f"dspk.window.{name}" for name in ("replace", "gap", "rollback", "slide", "bad-rollback", "partial")),
    "dspk.step.accept",
    *(f"dspk.generation.{name}" for name in ("stale", "new-gen", "newer")),
    "dspk.entry.isolated",
    "dspk.session.any-higher-seq",
)
"""The rules that the set-up of other cases depends on. Each comes after those that its own cases depend on."""
SECTIONS = "hello window session entries step frames ofl tcp reply drafts sampled generated".split()  # noqa: SIM905
"""The test files, without their `test_` prefix, in the order in which they run. Any other file runs after them."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Run the cases of the basic rules first, so that the first failure is usually the root cause."""

    def rank(item: pytest.Item) -> tuple[int, int]:
        rule_id, section = item.stash[CASE].rules[0], item.path.stem.removeprefix("test_")
        is_basic = rule_id in BASIC_RULES and section != "generated"
        by_file = SECTIONS.index(section) if section in SECTIONS else len(SECTIONS)
        return BASIC_RULES.index(rule_id) if is_basic else len(BASIC_RULES), by_file

    places = [at for at, item in enumerate(items) if CASE in item.stash and item.path.parent == Path(__file__).parent]
    for at, item in zip(places, sorted((items[at] for at in places), key=rank), strict=True):
        items[at] = item


class Workers:
    """Gives cases their sessions on the user's worker or, if none is named, on reference workers that it starts."""

    def __init__(self, settings: Settings, stack: contextlib.ExitStack, say: Callable[[str], None]) -> None:
        self._startup = Startup(settings.startup_timeout or (STARTUP_SECONDS if settings.worker_cmd else 0), say)
        self._settings, self._stack, self._profile = settings, stack, load_profile(settings.profile)
        self._targets: dict[tuple[str, bool], WorkerTarget] = {}
        self._facts: dict[WorkerTarget, WorkerFacts] = {}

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
        if self._profile.test_double and all(each.startswith(DRAFT_RULES) for each in case.rules):
            not_applicable("the profile says that the worker is a test double")
        opened = Session(target, self._facts[target], case)

        def conclude() -> None:
            try:
                opened.conclude()
                find_root_cause(opened)
                explain_failure(opened)
                case.findings = [with_log(each, opened.worker_log) for each in case.findings]
            finally:
                opened.disconnect()

        case.conclude = conclude
        opened.open()
        return opened

    def _target(self, scheme: str, sampled: bool) -> WorkerTarget:
        key = (scheme, sampled) if self._settings.target("dspk") is None else ("", False)
        if key not in self._targets:
            settings, address = self._settings, self._address(scheme, sampled)
            command = None if settings.worker_cmd is None else Command.for_suite(settings, "dspk", ())
            target = WorkerTarget(address, command, settings.timeout, self._startup, refused_hello(self._profile))
            self._targets[key] = self._stack.enter_context(contextlib.closing(target))
        return self._targets[key]

    def _address(self, scheme: str, sampled: bool) -> Address | None:
        if self._settings.worker is not None:
            return Address.parse(self._settings.worker)
        if self._settings.worker_cmd is not None:
            return None
        worker = Worker(self._profile, sampled=sampled and self._profile.num_spec in DEPTHS)
        return self._stack.enter_context(serving(worker, f"{scheme}://127.0.0.1:0"))

    def _discover(self, target: WorkerTarget, case: Case) -> WorkerFacts:
        link = Link(target, case)
        try:
            return Discovery(link, self._profile).facts()
        except Violation as violation:
            target.gone = "no session can be opened on this worker, so the run ends here"
            finding = replace(violation.finding, exchange=tuple(link.evidence()))
            if link.lost and (ending := target.ending()):
                finding = with_log(replace(finding, actual=finding.actual + ending), target.log())
            raise Violation(finding) from None
        finally:
            link.disconnect()


@pytest.fixture(scope="session")
def dspk_workers(servecheck_settings: Settings, pytestconfig: pytest.Config) -> Iterator[Workers]:
    """The fixture behind `session`. It starts the configured worker at first use, and stops it at the end."""
    with contextlib.ExitStack() as stack:
        yield Workers(servecheck_settings, stack, progress_on_stderr(pytestconfig))


@pytest.fixture
def session(dspk_workers: Workers, servecheck_case: Case) -> Session:
    """A fixture that gives the case a new, open Session. Raises CannotRun if the worker cannot be reached."""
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
