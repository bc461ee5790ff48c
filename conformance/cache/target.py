"""Runs the simulator under test, or its planner, on one input."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servecheck.conformance.process.command import MAX_OUTPUT, Command, Completed
from servecheck.vectors.cache.traces import expanded
from servecheck.vectors.store import Vector, golden_folder

BYTES_PER_TIMEOUT = 1 << 20
"""A run gets one extra timeout per this many bytes of trace, so that a slow simulator does not count as hung."""


@dataclass(frozen=True)
class CacheInput:
    """A vector's `input` and `expect`, with the bytes of its trace."""

    trace: bytes | None
    input: dict[str, Any]
    expect: dict[str, Any]

    @classmethod
    def of(cls, vector: Vector) -> "CacheInput":
        name = vector.input["trace"]
        asset = (golden_folder("cache") / "assets" / name).read_bytes() if name else None
        return cls(asset and expanded(asset, vector.input.get("repeat")), vector.input, vector.expect)

    def write(self, parent: Path) -> list[str]:
        """Write the input's files into a new folder, and return the simulator's arguments."""
        folder = Path(tempfile.mkdtemp(prefix="case", dir=parent))
        trace, keep = folder / "trace.q4rt", folder / "keep.txt"
        if self.trace is not None:
            trace.write_bytes(self.trace)
        if self.input.get("keep") is not None:
            keep.write_bytes(self.input["keep"].encode())
        files = str(trace), str(keep) if "keep" in self.input else "NONE"
        return [*files, *self.input["arguments"], *self.input.get("options", ())]


@dataclass(frozen=True)
class CacheRun:
    input: dict[str, Any]
    expect: dict[str, Any]
    done: Completed
    written: bytes | None = None
    """The content of the JSON file that a planner wrote, if it wrote one."""


@dataclass
class Simulator:
    command: Command
    folder: Path

    def run(self, trial: CacheInput) -> CacheRun:
        timeout = self.command.timeout * (1 + len(trial.trace or b"") // BYTES_PER_TIMEOUT)
        return CacheRun(trial.input, trial.expect, self.command.run(*trial.write(self.folder), timeout=timeout))

    def run_each(self, trials: Iterable[CacheInput]) -> list[CacheRun]:
        """Run the inputs in turn. Stop at the first that hangs, since the case has then failed."""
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
        """The simulator's planner. It has its own `Command`, so hangs on the word `plan` do not stop other cases."""
        argv = simulator.command.argv
        stem = argv[:-1] if argv[1:][-1:] == ("replay",) else argv
        return cls(Command((*stem, "plan"), simulator.command.timeout), simulator.folder)

    def run(self, trial: CacheInput) -> CacheRun:
        folder = Path(tempfile.mkdtemp(prefix="plan", dir=self.folder))
        trace, output, written = folder / trial.input["trace"], folder / "plan.json", None
        trace.write_bytes(trial.trace or b"")
        done = self.command.run(trace, *trial.input["arguments"], "--json", output)
        if output.is_file():
            with output.open("rb") as stream:
                written = stream.read(MAX_OUTPUT)
        return CacheRun(trial.input, trial.expect, done, written)
