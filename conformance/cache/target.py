"""Runs a simulator, or its planner, on an input."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servecheck.conformance.process.command import MAX_OUTPUT, Command, Completed
from servecheck.vectors.cache.traces import expanded
from servecheck.vectors.store import Vector, golden_folder

BYTES_PER_TIMEOUT = 1 << 20
"""A trace gets the timeout once more for each such part, so that a slow simulator is not taken for a hung one."""


@dataclass(frozen=True)
class Trial:
    """A vector's `input` and `expect`, with the bytes of its trace."""

    trace: bytes | None
    input: dict[str, Any]
    expect: dict[str, Any]

    @classmethod
    def of(cls, vector: Vector) -> "Trial":
        name = vector.input["trace"]
        asset = (golden_folder("cache") / "assets" / name).read_bytes() if name else None
        return cls(asset and expanded(asset, vector.input.get("repeat")), vector.input, vector.expect)

    def write(self, parent: Path) -> list[str]:
        """Put its files in a new folder, and return the simulator's arguments."""
        folder = Path(tempfile.mkdtemp(prefix="case", dir=parent))
        trace, keep = folder / "trace.q4rt", folder / "keep.txt"
        if self.trace is not None:
            trace.write_bytes(self.trace)
        if self.input.get("keep") is not None:
            keep.write_bytes(self.input["keep"].encode())
        files = str(trace), str(keep) if "keep" in self.input else "NONE"
        return [*files, *self.input["arguments"], *self.input.get("options", ())]


@dataclass(frozen=True)
class Run:
    input: dict[str, Any]
    expect: dict[str, Any]
    done: Completed
    written: bytes | None = None
    """A planner's JSON file."""


@dataclass
class Simulator:
    command: Command
    folder: Path

    def run(self, trial: Trial) -> Run:
        timeout = self.command.timeout * (1 + len(trial.trace or b"") // BYTES_PER_TIMEOUT)
        return Run(trial.input, trial.expect, self.command.run(*trial.write(self.folder), timeout=timeout))

    def run_each(self, trials: Iterable[Trial]) -> list[Run]:
        """Up to the first hang, which is that case's finding."""
        runs = []
        for trial in trials:
            runs.append(self.run(trial))
            if runs[-1].done.stopped:
                break
        return runs


@dataclass
class Planner:
    command: Command
    folder: Path

    @classmethod
    def beside(cls, simulator: Simulator) -> "Planner":
        """With a command of its own, so that a simulator which hangs on the word `plan` loses no other case."""
        argv = simulator.command.argv
        stem = argv[:-1] if argv[1:][-1:] == ("replay",) else argv
        return cls(Command((*stem, "plan"), simulator.command.timeout), simulator.folder)

    def run(self, trial: Trial) -> Run:
        folder = Path(tempfile.mkdtemp(prefix="plan", dir=self.folder))
        trace, output, written = folder / trial.input["trace"], folder / "plan.json", None
        trace.write_bytes(trial.trace or b"")
        done = self.command.run(trace, *trial.input["arguments"], "--json", output)
        if output.is_file():
            with output.open("rb") as stream:
                written = stream.read(MAX_OUTPUT)
        return Run(trial.input, trial.expect, done, written)
