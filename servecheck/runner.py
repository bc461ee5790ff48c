"""Runs the suites with pytest, isolated from the user's pytest configuration and plugins."""

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import pytest

from servecheck import conformance
from servecheck.conformance.recorder import RECORDER, RESULT
from servecheck.conformance.results import CaseResult, Report
from servecheck.conformance.settings import SUITES, Settings, flag
from servecheck.conformance.suites import BY_NAME
from servecheck.reference.errors import UsageError
from servecheck.reference.files import naming_full_disk

_HOME = Path(conformance.__file__).parent
_TEST_VARIABLES = ("PYTEST_", "HYPOTHESIS_")


class Observer:
    """Is told of a run's progress. `sys.stdout` and `sys.stderr` are redirected during the run, so save them first."""

    def started(self, report: Report) -> None:
        """Called once the cases are selected."""

    def finished(self, case: CaseResult) -> None:
        """Called after each case."""


def run(
    suites: Sequence[str] = (),
    settings: Settings | None = None,
    *,
    keyword: str = "",
    exit_first: bool = False,
    list_only: bool = False,
    observer: Observer | None = None,
) -> Report:
    """Run the named suites in this process. By default those with a target run, or else all against the reference."""
    settings = settings or Settings()
    if sys.flags.optimize and not list_only:
        raise UsageError("the suites cannot run under python -O, which removes their checks")
    chosen = _chosen_suites(suites, settings)
    selection = {f"-k={keyword}": keyword, "-x": exit_first, "--collect-only": list_only}
    arguments = [
        *("-c", str(_HOME / "pytest.ini"), f"--rootdir={_HOME}", f"--confcutdir={_HOME}"),
        *("-p", "servecheck.conformance.plugin", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
        *("-p", "no:unraisableexception"),  # it only warns, and ends each run with five full garbage collections
        *("--capture=no", "--tb=no", "--color=no", "-Wignore", "--import-mode=importlib"),
        *_setting_options(settings),
        *(word for word, wanted in selection.items() if wanted),
        *("--pyargs", *(f"servecheck.conformance.{suite}" for suite in chosen)),
    ]
    pytest_output = io.StringIO()
    with (
        _isolation() as (scratch, restore_environment),
        naming_full_disk(scratch),
        contextlib.redirect_stdout(pytest_output),
        contextlib.redirect_stderr(pytest_output),
    ):
        plugin = _ObserverPlugin(observer or Observer(), restore_environment)
        code = pytest.main([f"--basetemp={scratch / 'cases'}", *arguments], plugins=[plugin])
    if code == pytest.ExitCode.NO_TESTS_COLLECTED and keyword:
        raise UsageError(f"no case matches -k {keyword!r}")
    pytest_failed = code in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)
    if plugin.report is None or not plugin.report.cases or pytest_failed:
        if plugin.interrupted:
            raise KeyboardInterrupt
        message = pytest_output.getvalue().rpartition("ERROR: ")[2].strip()[-2000:]
        raise UsageError("; ".join(plugin.collection_errors) or message or "the suites have no cases")
    plugin.report.errors += plugin.collection_errors
    plugin.report.interrupted = plugin.interrupted
    return plugin.report


def _chosen_suites(suites: Sequence[str], settings: Settings) -> list[str]:
    if problem := settings.problem():
        raise UsageError(problem)
    named, targeted = [suite.lower() for suite in suites], settings.targeted_suites
    for suite in named:
        if suite not in SUITES:
            raise UsageError(f"no suite {suite!r}; the suites are {', '.join(SUITES)}")
        if targeted and suite not in targeted:
            option = " or ".join(flag(target.setting) for target in BY_NAME[suite].targets)
            raise UsageError(f"the {suite} suite has no target: give {option}, or leave the suite out")
    return [suite for suite in SUITES if suite in (named or targeted or SUITES)]


def _setting_options(settings: Settings) -> Iterator[str]:
    for name, value in asdict(settings).items():
        if value is not None and value is not False:
            yield f"--servecheck-{name.replace('_', '-')}" + ("" if value is True else f"={value}")


@contextlib.contextmanager
def _isolation() -> Iterator[tuple[Path, Callable[[], None]]]:
    """Hide the PYTEST_* and HYPOTHESIS_* variables, and take the working folder off the import path.

    Yields a scratch folder and a function that restores the variables. The working folder stays on the path if pytest
    or the standard library is installed there.
    """
    saved, wrote_bytecode, import_path = dict(os.environ), sys.dont_write_bytecode, sys.path[:]
    excluded = {Path.cwd()} - {Path(pytest.__file__).resolve().parents[1], Path(os.__file__).resolve().parent}

    def restore_environment() -> None:
        os.environ.clear()
        os.environ.update(saved)

    for name in saved:
        if name.startswith(_TEST_VARIABLES):
            del os.environ[name]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.dont_write_bytecode = True
    sys.path[:] = [entry for entry in import_path if Path(entry).resolve() not in excluded]
    try:
        with tempfile.TemporaryDirectory(prefix="servecheck-", ignore_cleanup_errors=True) as scratch:
            yield Path(scratch), restore_environment
    finally:
        restore_environment()
        sys.dont_write_bytecode, sys.path[:] = wrote_bytecode, import_path


class _ObserverPlugin:
    """The pytest plugin that hands the results to the observer."""

    def __init__(self, observer: Observer, restore_environment: Callable[[], None]) -> None:
        self.report: Report | None = None
        self.interrupted = False
        self.collection_errors: list[str] = []
        self._observer, self._restore_environment = observer, restore_environment

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        # Given no path, pytest would load the conftest.py of the working folder, and of each test* folder in it.
        early_config.known_args_namespace.file_or_dir = [str(_HOME)]

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # pytest has read its settings by now, so the commands under test can have the user's whole environment.
        self._restore_environment()
        self.report = session.config.stash[RECORDER].report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.collection_errors.append(f"cannot load {report.nodeid}: {report.longreprtext.strip()[-600:]}")

    def pytest_collection_finish(self) -> None:
        if self.report and self.report.cases:
            self._observer.started(self.report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        outcome = yield
        self._observer.finished(item.stash[RESULT])
        return outcome

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest also stops a run by raising a subclass of KeyboardInterrupt, which is not the user's Ctrl-C.
        self.interrupted = excinfo.type is KeyboardInterrupt
