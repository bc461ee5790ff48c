"""The checker under test."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.command import Command, Completed
from servecheck.vectors.gate.unpack import unpack_vector

MAX_HANGS = 5


@dataclass
class Checker:
    command: Command
    scratch: Path
    env: Mapping[str, str]
    _hangs: list[Completed] = field(default_factory=list)

    def run(self, packed: dict[str, Any]) -> Completed:
        """Run it on a fresh copy of a vector's `input`, in a folder whose name gives nothing away."""
        if len(self._hangs) >= MAX_HANGS:
            raise CannotRun(f"the gate checker hung on {MAX_HANGS} bundles, so the others were not tried")
        root = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            done = self.command.run(*unpack_vector(packed, root), env=self.env)
        finally:
            shutil.rmtree(root, ignore_errors=True)
        if done.stopped:
            self._hangs.append(done)
        return done
