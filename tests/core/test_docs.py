"""The manual's commands and Python examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from servecheck.conformance.process.command import Command
from tests.support import ROOT

PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def commands(page):
    """Each `$ ` line of a console block, with the lines that a backslash joins to it."""
    blocks = re.findall(r"^ *```console\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [each for block in blocks for each in re.findall(r"^ *\$ ((?:.*\\\n)*.*)", block, re.MULTILINE)]


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if commands(page)])
def test_commands_run(name, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    # One shell for the page, so that variables and background jobs carry over.
    script = "".join(
        f'{line}\ncode=$?; [ $code = 0 ] || {{ echo "command {number} gave $code" >&2; exit 1; }}\n'
        for number, line in enumerate(commands(PAGES[name]), 1)
    )
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    done = Command(("bash", "-c", f'cd "$1"\n{script}', "bash"), timeout=600).run(tmp_path, env=env)
    assert done.exit_code == 0, done.stdout[-2000:] + done.stderr[-2000:]


def python_blocks(page):
    """The Python examples. An indented block, which stands in a list of steps, is an edit to a file and cannot run."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if python_blocks(page)])
def test_python_examples_run(name, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "\n".join(python_blocks(PAGES[name]))
    if "\ndef test_" in script:
        script += "\nimport pytest\nif __name__ == '__main__':\n    raise SystemExit(pytest.main([__file__]))\n"
    (tmp_path / "examples_of_the_page.py").write_text(script)
    command, env = [sys.executable, "examples_of_the_page.py"], os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
