"""The suite against real llama.cpp and Ollama. Each has its real faults as known failures, and must show no other."""

import shlex
from pathlib import Path

import pytest

from servecheck.conformance.known import KnownFailures
from tests.replay import llama
from tests.support import rules_with, run_suite

pytestmark = pytest.mark.llama
CONTEXT = 1024


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    llama.write_model(folder / "tiny.gguf", llama.write_tokenizer(folder), llama.sensitive_weights)
    return folder / "tiny.gguf"


def require_exactly_the_known_failures(tmp_path, engine, *target):
    known = Path(__file__).parent / "known_failures" / f"{engine}.txt"
    code, report = run_suite(tmp_path, "server", *target, "--known-failures", known, timeout=3600)
    assert (rules_with(report, "failed"), rules_with(report, "known")) == (set(), set(KnownFailures.read(known).places))
    assert code == 0


def test_llama_cpp(model, tmp_path):
    words = [
        llama.pinned_program("llama-server"),
        "-m",
        str(model),
        "--host",
        "127.0.0.1",
        "-t",
        "1",
        "-c",
        str(CONTEXT),
    ]
    require_exactly_the_known_failures(tmp_path, "llama.cpp", "--server-cmd", shlex.join(words) + " --port {port}")


def test_ollama(model, tmp_path):
    with llama.ollama_serving(model, tmp_path, CONTEXT) as url:
        require_exactly_the_known_failures(tmp_path, "ollama", "--server", url)
