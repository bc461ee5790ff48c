"""Running a simulator on an input."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from servecheck.conformance.command import Command, Completed
from servecheck.vectors.cache.traces import expanded
from servecheck.vectors.store import Vector, golden_folder

MAX_HANGS = 4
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
    done: Completed | None
    """None if the simulator had hung too often to be tried again."""


@dataclass
class Simulator:
    command: Command
    folder: Path
    _hangs: list[Completed] = field(default_factory=list)

    def run(self, trial: Trial) -> Run:
        if len(self._hangs) >= MAX_HANGS:
            return Run(trial.input, trial.expect, None)
        timeout = self.command.timeout * (1 + len(trial.trace or b"") // BYTES_PER_TIMEOUT)
        done = self.command.run(*trial.write(self.folder), timeout=timeout)
        if done.stopped:
            self._hangs.append(done)
        return Run(trial.input, trial.expect, done)
