"""Copies of the package that a test may edit."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT, SERVECHECK, servecheck

TOY = Path(__file__).parent / "toy"


class Copy:
    """A copy of the package, and commands that run from it."""

    def __init__(self, folder, ignore=None):
        self.package = folder / "servecheck"
        self.env = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
        shutil.copytree(ROOT / "servecheck", self.package, ignore=ignore)

    def __call__(self, *arguments, env=None, **options):
        return servecheck(*arguments, env={**self.env, **(env or {})}, **options)

    def start(self, *arguments, before=(), env=None, **options):
        return subprocess.Popen(
            [*before, *SERVECHECK, *map(str, arguments)],
            env={**os.environ, **self.env, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def edit(self, name, old, new):
        text = (self.package / name).read_text()
        assert old in text
        (self.package / name).write_text(text.replace(old, new, 1))


class Lab(Copy):
    """A copy with only the code that all suites share, and a small toy contract in the place of `gate`."""

    def __init__(self, folder):
        super().__init__(folder, _unshared)
        for part in ("spec", "vectors", "conformance"):
            shutil.rmtree(self.package / part / "gate", ignore_errors=True)
            shutil.copytree(TOY / part, self.package / part / "gate", ignore=shutil.ignore_patterns("__pycache__"))
        (self.package / "conformance/gate/suite.py").rename(self.package / "conformance/gate/test_toy.py")
        self.edit("conformance/suites.py", '"servecheck", "gate", "check"', '"servecheck", "--version"')

    def run(self, cases, *arguments, env=None, **options):
        return self("run", "gate", *arguments, env={"TOY_CASES": cases, **(env or {})}, **options)

    def report(self, folder, cases, *arguments, **options):
        done = self.run(cases, *arguments, "--json", folder / "report.json", **options)
        return done, json.loads((folder / "report.json").read_text())


def _unshared(folder, names):
    """The names that `copytree` leaves out: every contract's reference, vectors and suite, and the C core."""
    owner = Path(folder).name
    if owner in ("reference", "vectors", "conformance"):
        return [name for name in names if (Path(folder) / name).is_dir() and name not in ("__pycache__", "process")]
    return ["native"]
