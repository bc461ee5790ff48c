"""Runs a checker on a bundle."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from servecheck.conformance.process.command import Command, Completed
from servecheck.vectors.gate.unpack import unpack_vector
from servecheck.vectors.store import Vector


@dataclass
class Checker:
    command: Command
    scratch: Path

    def run(self, vector: Vector) -> Completed:
        """Run the checker on a fresh copy of the vector's bundle, in a folder whose name hides the right verdict."""
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as root:
            return self.command.run(*unpack_vector(vector.input, Path(root)))
