"""The checker under test."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servecheck.conformance.command import Command, Completed
from servecheck.reference.gate import check_bundle
from servecheck.vectors.gate.unpack import unpack_vector


@dataclass
class Checker:
    command: Command
    scratch: Path
    env: Mapping[str, str]

    def run(self, packed: dict[str, Any]) -> Completed:
        """Run it on a fresh copy of a vector's `input`."""
        with self._unpacked(packed) as arguments:
            return self.command.run(*arguments, env=self.env)

    def call_reference(self, packed: dict[str, Any]) -> Completed:
        """The reference's verdict and findings, from this process."""
        with self._unpacked(packed) as arguments:
            audit = check_bundle(arguments[0], arguments[1] if arguments[1:] else None)
        argv = (*self.command.argv, *map(str, arguments))
        return Completed(argv, 0 if audit.passed else 1, "", "\n".join(map(str, audit.faults)))

    @contextlib.contextmanager
    def _unpacked(self, packed: dict[str, Any]) -> Iterator[list[Path]]:
        # The folder's name must not give the verdict away.
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as root:
            yield unpack_vector(packed, Path(root))
