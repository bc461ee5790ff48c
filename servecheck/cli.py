"""Loads the one command that was asked for, runs it, and turns an error into one line and an exit code."""

import atexit
import gc
import io
import os
import signal
import sys
from importlib import import_module
from itertools import pairwise
from typing import Annotated

import typer
from typer.core import TyperCommand

from servecheck import __version__
from servecheck.commands.common import command_line
from servecheck.reference.errors import InputError, ServecheckError, UsageError
from servecheck.reference.secrets import remember_secrets
from servecheck.spec import SpecError
from servecheck.terminal import complain

COMMANDS = {
    "run": "Run the conformance suites against your implementation, or the reference.",
    "worker": "Serve the reference DSPK worker.",
    "server": "Serve the reference OpenAI-style server.",
    "tap": "Relay the traffic between a DSPK client and its worker, and check both.",
    "audit": "Check a recording of DSPK traffic against the rules.",
    "bench": "Check that a DSPK worker answers realistic traffic within the deadline.",
    "parity": "Compare a DSPK worker's drafts with those of a trusted worker or a recording.",
    "decode": "Print DSPK frames field by field.",
    "trace": "Prepare, import, export, verify, report on and replay exact prefix traces.",
    "cache": "Replay router traces through an expert cache.",
    "gate": "Record, check and compare benchmark gate bundles.",
    "spec": "List, show and export the rules and layouts.",
    "vectors": "Check, regenerate and export the golden vectors.",
}
INTERRUPTED = 130
_APPS = {"cache": "cache.app", "trace": "trace.app"}
"""The commands whose Typer `app` is not in `commands/NAME.py`, each with the module that holds it."""


def main(arguments: list[str] | None = None) -> int:
    if arguments is None and sys.argv[1:2] == ["run"]:
        _restart_without_python_settings()
    atexit.register(gc.freeze)  # Skips the garbage collection at exit, which takes a tenth of a short run.
    # Treat SIGTERM (a cancelled CI job) and SIGHUP (a closed terminal) like Ctrl-C, so that clean-up code runs.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # The caller has closed this stream.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115, PTH123
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except ServecheckError as error:
        complain(str(error))
        return error.exit_code
    except SpecError as error:
        complain(str(error))
        return InputError.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return UsageError.exit_code
    except MemoryError:
        complain("out of memory; free some, or give the command a smaller input")
        return UsageError.exit_code
    except KeyboardInterrupt:
        code = INTERRUPTED
    if code == INTERRUPTED:
        complain("interrupted")
    return code


def _restart_without_python_settings() -> None:
    """Restart without two variables: PYTHONOPTIMIZE strips the suites' asserts, and PYTHONWARNINGS can cause errors."""
    if sys.flags.optimize or "PYTHONWARNINGS" in os.environ:
        kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONOPTIMIZE", "PYTHONWARNINGS")}
        os.execve(sys.executable, [sys.executable, "-P", "-m", "servecheck", *sys.argv[1:]], kept)


def load_app(name: str) -> typer.Typer:
    app: typer.Typer = import_module(f"servecheck.commands.{_APPS.get(name, name)}").app
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"servecheck {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """The options that come before a command."""


def _dispatch(arguments: list[str]) -> int:
    _refuse_empty(arguments)
    remember_secrets(arguments)
    app = command_line("A specification-first conformance kit for LLM serving.")
    app.callback()(_root)
    root = typer.main.get_group(app)
    # Only the requested command is imported. The others are placeholders that give `--help` their summaries.
    root.commands = {name: TyperCommand(name, short_help=summary) for name, summary in COMMANDS.items()}
    if asked := next(filter(COMMANDS.get, arguments), None):
        root.commands[asked] = typer.main.get_command(load_app(asked))
    try:
        root(arguments, prog_name="servecheck")
    except SystemExit as stop:  # Typer always ends by raising this.
        # Typer exits with 1 on a broken pipe, but here 1 means that a rule is broken.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        return int(stop.code or 0)
    return 0


def _refuse_empty(arguments: list[str]) -> None:
    """Refuse an empty argument. It usually comes from an unset shell variable, and would be read as `.` or as "off"."""
    for before, word in pairwise(["servecheck", *arguments]):
        if word.startswith("--") and word.partition("=")[1:] == ("=", ""):
            before, word = word[:-1], ""
        # The gate spec lets `gate check DIR ""` mean that there is no binary to check.
        no_binary = arguments[:2] == ["gate", "check"] and not before.startswith("-")
        if not (word or no_binary or before in ("-k", "--served-model-name")):
            raise UsageError(f"the argument after {before} is empty")
