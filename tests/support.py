"""What the tests of every contract share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SERVECHECK = [sys.executable, "-P", "-m", "servecheck"]


def servecheck(*arguments, env=None, timeout=600, **options):
    """Run the command as a user would. No outcome may be a traceback."""
    done = subprocess.run(
        [*SERVECHECK, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **options,
    )
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return done


def run_suite(tmp_path, *arguments, **options):
    """`servecheck run`: its exit code and its JSON report."""
    path = tmp_path / "report.json"
    done = servecheck("run", *arguments, "--json", path, **options)
    assert path.exists(), done.stderr
    return done.returncode, json.loads(path.read_text())


def rules_with(report, status):
    return {rule["id"] for rule in report["rules"] if rule["status"] == status}


def respecting_permissions():
    """Words to put before a command so that file modes bind it, as they do not bind root."""
    if os.geteuid() != 0:
        return []
    if not shutil.which("setpriv"):
        pytest.skip("root ignores file modes, and there is no setpriv")
    return ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
