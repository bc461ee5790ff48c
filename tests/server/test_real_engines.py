"""The suite against real llama.cpp and Ollama. Each has its real faults as known failures, and must show no other."""

import shlex
from pathlib import Path

import pytest

from tests.replay import llama
from tests.support import rules_with, run_suite

pytestmark = pytest.mark.llama
CONTEXT = 1024


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    llama.write_model(folder / "tiny.gguf", llama.write_tokenizer(folder), llama.sensitive_weights)
    return folder / "tiny.gguf"


def known_failures_shown(tmp_path, engine, *target):
    """No other rule may fail. Some of the known faults show only with some prompts."""
    known = Path(__file__).parent / "known_failures" / f"{engine}.txt"
    code, report = run_suite(tmp_path, "server", *target, "--known-failures", known, timeout=3600)
    assert (code, rules_with(report, "failed")) == (0, set())
    return rules_with(report, "known")


def test_llama_cpp(model, tmp_path):
    program = shlex.join([llama.pinned_program("llama-server"), "-m", str(model)])
    command = f"{program} --host 127.0.0.1 -t 1 -c {CONTEXT} --port {{port}}"
    assert "server.stop.nothing-lost" in known_failures_shown(tmp_path, "llama.cpp", "--server-cmd", command)


def test_ollama(model, tmp_path):
    with llama.ollama_serving(model, tmp_path, CONTEXT) as url:
        shown = known_failures_shown(tmp_path, "ollama", "--server", url)
    assert shown >= {"server.limit.prompt", "server.limit.max-completion-tokens"}
