"""`servecheck run` imports nothing from the user's folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mutants.dspk.variant import command

TRIPWIRE = "open({mark!r}, 'a').write(__file__ + '\\n')\n"
FILES = {
    "conftest.py": "pytest_plugins = ['plugin']\nimport not_installed",
    "tests/conftest.py": "def pytest_collection_modifyitems(items): del items[1:]",
    "testing/conftest.py": "",
    "servecheck.conformance.dspk/conftest.py": "",
    **dict.fromkeys(("plugin.py", "hypothesis.py", "sortedcontainers.py", "pdb.py", "readline.py"), ""),
}
LOADED_EARLY = dict.fromkeys(("numpy.py", "pytest.py", "typer.py", "random.py"), "")
SCRIPT = str(Path(sys.executable).with_name("servecheck"))


@pytest.mark.parametrize(
    ("start", "more_files", "env"),
    [
        ([SCRIPT], LOADED_EARLY | {"servecheck/__init__.py": "", "servecheck/conformance/dspk/conftest.py": ""}, {}),
        ([sys.executable, "-m", "servecheck"], LOADED_EARLY, {}),
        ([SCRIPT], LOADED_EARLY, {"PYTHONPATH": "."}),
    ],
)
def test_nothing_in_the_users_folder_is_imported(tmp_path, start, more_files, env):
    mark = tmp_path / "imported"
    mark.write_text("")
    for name, text in (FILES | more_files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(TRIPWIRE.format(mark=str(mark)) + text)
    (tmp_path / "worker.sh").write_text(f"unset PYTHONPATH; exec {command('ofl-grants-nothing')}")
    arguments = "run", "dspk", "--profile", "tiny", "--worker-cmd", "sh worker.sh", "-k", "ofl_grants or ofl_echo"
    done = subprocess.run([*start, *arguments], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert mark.read_text() == ""
    assert done.returncode == 1, done.stderr
    assert "3 passed, 1 failed" in done.stdout


def test_pythonpath_reaches_a_users_command_and_not_the_reference(tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('the wrong random.py')")
    env = os.environ | {"PYTHONPATH": "."}

    def run(*arguments):
        return subprocess.run([SCRIPT, "run", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert run("dspk", "-k", "dspk.hello.length").returncode == 0
    theirs = run("--gate-cmd", f"{sys.executable} -c 'import random'", "-k", "gate.accept", "-x")
    assert "the wrong random.py" in theirs.stdout
