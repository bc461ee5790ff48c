"""Runs the preparer under test. A *trial* is a trace together with the circumstances in which the preparer gets it."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from servecheck.conformance.process.command import Command, Completed
from servecheck.conformance.settings import Settings
from servecheck.reference.files import read_files, write_files
from servecheck.vectors.store import Vector, golden_folder

TIMEOUT_FACTOR = 6
"""A run may take this many times --timeout, because importing transformers alone takes seconds."""


@dataclass
class Run:
    """One start of the preparer, in a folder of its own."""

    vector: Vector
    command: Command
    folder: Path
    trace: Path
    model: Path
    root: Path
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)
    trace_argument: str = ""
    """The value of `--trace`, if it is not the trace's path."""
    earlier: "list[Run]" = field(default_factory=list)
    """The runs that came before this one in the same trial."""
    done: Completed = field(init=False)

    @property
    def expect(self) -> dict[str, Any]:
        return self.vector.expect

    def start(self, shell: str = "", *shell_arguments: str | Path) -> None:
        """Run the preparer to its end. `shell` is a wrapper script: "$@" is the preparer, "$0" its own argument."""
        command = self.command
        if shell and shutil.which(command.argv[0]):  # sh would hide that the command does not exist
            command = replace(command, argv=("sh", "-c", shell, *map(str, shell_arguments or ["sh"]), *command.argv))
        paths = "--trace", self.trace_argument or self.trace, "--model", self.model, "--output-root", self.root
        self.done = command.run(*paths, *self.arguments, env=self.env)


@dataclass(frozen=True, eq=False)
class PreparerTrial:
    id: str
    vector: Vector | Callable[[Settings], Vector]
    perform: Callable[[Run], None] = Run.start
    """Sets up the files and the environment, and starts the run."""


def run_trial(command: Command, scratch: Path, settings: Settings, trial: PreparerTrial) -> Run:
    """Write the trial's trace and the test tokenizer into a new folder, and run the preparer there."""
    vector = trial.vector if isinstance(trial.vector, Vector) else trial.vector(settings)
    folder = Path(tempfile.mkdtemp(prefix="run", dir=scratch))
    paths = folder / "trace.jsonl", folder / "tokenizer", folder / "bundle"
    run = Run(vector, command, folder, *paths, list(vector.input["arguments"]))
    run.trace.write_bytes(vector.input["trace"].encode())
    write_files(run.model, read_files(golden_folder("trace") / "assets" / "tokenizer"))
    trial.perform(run)
    return run
