"""The entry point: loads only the command that was asked for, and turns errors into one line and an exit code."""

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
    "tap": "Stand between a DSPK client and its worker, and judge both.",
    "audit": "Judge a capture of DSPK traffic.",
    "bench": "Time a DSPK worker under an engine's traffic, against the deadline.",
    "parity": "Compare a DSPK worker's drafts with a trusted worker's, or a capture's.",
    "decode": "Print DSPK frames field by field.",
    "trace": "Prepare, import, export, verify, report on and replay exact prefix traces.",
    "cache": "Replay router traces through an expert cache.",
    "gate": "Record, check and compare benchmark gate bundles.",
    "spec": "List, show and export the rules and layouts.",
    "vectors": "Check, regenerate and export the golden vectors.",
}
INTERRUPTED = 130
_APPS = {"cache": "cache.app", "trace": "trace.app"}
"""The module in `commands` that holds a command's typer `app`, where it has another name than the command."""


def main(arguments: list[str] | None = None) -> int:
    if arguments is None and sys.argv[1:2] == ["run"]:
        _restart_without_python_settings()
    atexit.register(gc.freeze)  # or Python spends a tenth of a short run on collecting its modules
    # A CI job's cancellation, or a closed terminal, must clean up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed by the caller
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
    """One would remove the suites' checks and the other turn a warning into a crash, here and in what we start."""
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
    # The help needs only the summaries of the commands that were not asked for.
    root.commands = {name: TyperCommand(name, short_help=summary) for name, summary in COMMANDS.items()}
    if asked := next(filter(COMMANDS.get, arguments), None):
        root.commands[asked] = typer.main.get_command(load_app(asked))
    try:
        root(arguments, prog_name="servecheck")
    except SystemExit as stop:  # how typer always ends
        if isinstance(stop.__context__, BrokenPipeError):  # its exit code for that is 1, which here is a verdict
            raise stop.__context__ from None
        return int(stop.code or 0)
    return 0


def _refuse_empty(arguments: list[str]) -> None:
    """An unset variable in a script must not stand for the working folder, or switch an option off."""
    for before, word in pairwise(["servecheck", *arguments]):
        if word.startswith("--") and word.partition("=")[1:] == ("=", ""):
            before, word = word[:-1], ""
        # The shell checker takes an empty BINARY for none, and its result says so.
        no_binary = arguments[:2] == ["gate", "check"] and not before.startswith("-")
        if not (word or no_binary or before in ("-k", "--served-model-name")):
            raise UsageError(f"the argument after {before} is empty")
