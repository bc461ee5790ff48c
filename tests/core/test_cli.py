"""Every command has the same help and the same errors, and loads no other command."""

import os
import signal
import subprocess
import sys

import pytest

from servecheck import cli
from tests.support import ROOT, SERVECHECK
from tools.released import released_surface

LEAVES = [name for name in released_surface() if name.startswith("servecheck ")]
GROUPS = sorted({name.rpartition(" ")[0] for name in LEAVES})
REPLAY = ["cache", "replay", "examples/cache/small.q4rt", "NONE", "20", "lru"]
CHECK = ["gate", "check", "examples/gate/finch-run", "--profile", "examples/gate/finch.json"]


@pytest.fixture
def call(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *words: (cli.main(list(words)), *capsys.readouterr())


@pytest.mark.parametrize("name", GROUPS + LEAVES)
def test_help_and_an_unknown_option(call, name):
    words = name.split()[1:]
    code, out, err = call(*words, "-h")
    assert (code, out, err) == call(*words, "--help") == (0, out, "")
    assert out.startswith(f"Usage: {name} [OPTIONS]")
    code, out, err = call(*words, "--nonesuch")
    assert (code, out) == (2, "")
    assert err.startswith(f"Usage: {name} [OPTIONS]")
    assert "Error: No such option: --nonesuch" in err


@pytest.mark.parametrize("name", GROUPS)
def test_a_missing_or_unknown_subcommand(call, name):
    words = name.split()[1:]
    assert call(*words) == (2, "", call(*words, "--help")[1])
    code, out, err = call(*words, "nonesuch")
    assert (code, out, "Error: No such command 'nonesuch'" in err) == (2, "", True)


@pytest.mark.parametrize("words", ["-0.5 -1", "-.5 0", "-1e-3 0", "--warmup=64 -1 --top-k 10 -2", "-- -1 -1"])
def test_a_negative_argument_is_no_option(call, words):
    assert call(*REPLAY, *words.split()) == call(*REPLAY, "0", "0") == (0, "6.198864 0.690057\n", "")


@pytest.mark.parametrize("words", [[*REPLAY, "0", "0"], CHECK], ids=["replay", "check"])
def test_a_closed_pipe_is_no_verdict(words):
    reader, writer = os.pipe()
    os.close(reader)
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    done = subprocess.run([*SERVECHECK, *words], stdout=writer, stderr=subprocess.PIPE, cwd=ROOT, env=env)
    os.close(writer)
    assert (done.returncode, b"Traceback" in done.stderr) == (128 + signal.SIGPIPE, False)


def test_the_help_loads_no_command():
    script = "import sys, servecheck.cli as cli; cli.main(['-h']); print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True).stderr.split()
    assert [name for name in loaded if name.startswith("servecheck.commands.")] == ["servecheck.commands.common"]
