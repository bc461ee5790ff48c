"""One of servecheck's own commands, run hundreds of times without starting Python for each run."""

import contextlib
import json
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from servecheck.conformance.process.command import Command, Completed, stop
from servecheck.conformance.settings import Settings


@dataclass(frozen=True)
class ForkedCommand(Command):
    """Sends each run to a long-lived helper process (`servecheck/resident.py`), one for each thread, that forks it."""

    residents: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict, compare=False, repr=False)
    _helper_failed: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)

    def run(
        self, *arguments: str | Path, timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Completed:
        if not (env or self._helper_failed.is_set()):
            given = list(map(str, arguments))
            with contextlib.suppress(BrokenPipeError, json.JSONDecodeError):
                done = Completed((*self.argv, *given), *json.loads(self._ask(given, timeout or self.timeout)))
                if done.exit_code != -signal.SIGALRM:
                    return done
            # The run hung or the helper died. From now on use an ordinary process, which reports such failures.
            self._helper_failed.set()
        return super().run(*arguments, timeout=timeout, env=env)

    def _ask(self, arguments: list[str], timeout: float) -> bytes:
        if (thread := threading.get_ident()) not in self.residents:
            python, words = self.argv[:3], self.argv[4:]  # argv is `python -P -m servecheck WORD...`.
            resident = Command((*python, "servecheck.resident", *words), timeout)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self.residents[thread] = resident.start(env=self.environment, **pipes)
        process = self.residents[thread]
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps([arguments, timeout]).encode() + b"\n")
        process.stdin.flush()
        return process.stdout.readline()


@contextlib.contextmanager
def suite_command(settings: Settings, suite: str) -> Iterator[Command]:
    """The user's command for a suite; if there is none, the suite's own `servecheck` command, forked for each run."""
    command = Command.for_suite(settings, suite)
    forked = ForkedCommand(command.argv, command.timeout, command.environment)
    try:
        yield forked if settings.target(suite) is None else command
    finally:
        for process in forked.residents.values():
            stop(process)
