"""Runs a preparer on one trial."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from servecheck.conformance.process.command import Command, Completed
from servecheck.conformance.settings import Settings
from servecheck.vectors.store import Vector, golden_folder

TIMEOUT_FACTOR = 6
"""Importing transformers alone takes seconds, and far longer with torch or on a busy machine."""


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
    """What `--trace` gets, if not the trace's path."""
    earlier: "list[Run]" = field(default_factory=list)
    """The trial's other starts."""
    done: Completed = field(init=False)

    @property
    def expect(self) -> dict[str, Any]:
        return self.vector.expect

    def start(self, shell: str = "", *shell_arguments: str | Path) -> None:
        """Run to the end. `shell` is a script for sh that starts the preparer as "$@"; its argument is "$0"."""
        command = self.command
        if shell and shutil.which(command.argv[0]):  # a missing command must say so itself
            command = replace(command, argv=("sh", "-c", shell, *map(str, shell_arguments or ["sh"]), *command.argv))
        paths = "--trace", self.trace_argument or self.trace, "--model", self.model, "--output-root", self.root
        self.done = command.run(*paths, *self.arguments, env=self.env)


@dataclass(frozen=True, eq=False)
class Trial:
    id: str
    vector: Vector | Callable[[Settings], Vector]
    perform: Callable[[Run], None] = Run.start
    """Sets the scene, and starts the run."""


class Bench:
    def __init__(self, command: Command, scratch: Path, settings: Settings) -> None:
        self._command, self._scratch, self._settings = command, scratch, settings

    def run(self, trial: Trial) -> Run:
        vector = trial.vector if isinstance(trial.vector, Vector) else trial.vector(self._settings)
        folder = Path(tempfile.mkdtemp(prefix="run", dir=self._scratch))
        paths = folder / "trace.jsonl", folder / "tokenizer", folder / "bundle"
        run = Run(vector, self._command, folder, *paths, list(vector.input["arguments"]))
        run.trace.write_bytes(vector.input["trace"].encode())
        run.model.mkdir()
        for asset in (golden_folder("trace") / "assets" / "tokenizer").iterdir():
            shutil.copyfile(asset, run.model / asset.name)
        trial.perform(run)
        return run
