"""Both commands against a real llama-server."""

import json
import shlex
from types import SimpleNamespace

import pytest

from servecheck.conformance.process.server import ServerCommand
from tests.mutants.replay.stand_in import StandIn
from tests.replay import llama, traces
from tests.support import rules_with

pytestmark = pytest.mark.llama


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = llama.write_tokenizer(folder)
    llama.write_model(model := folder / "tiny.gguf", tokenizer)
    (prompt := folder / "prompt.txt").write_text("The checker reads each file of the bundle. " * 40)
    command = f"{shlex.join([llama.server_program(), '-m', str(model)])} --host 127.0.0.1 --port {{port}} -t 1 -c 4096"
    return SimpleNamespace(folder=folder, tokenizer=tokenizer, model=model, prompt=prompt, command=command)


@pytest.fixture
def url(real):
    with ServerCommand(real.command, 120).running(bytearray()) as url:
        yield url


@pytest.mark.parametrize("pace", [("--concurrency", 1), ("--speed", 1)])
@pytest.mark.parametrize("kind", ["prepared", "imported"])
def test_a_trace_replays(kind, pace, real, url, replay_at, tmp_path):
    rows = traces.chats(StandIn(tokenizer=real.tokenizer))
    bundle = traces.prepared(tmp_path, rows, real.folder) if kind == "prepared" else traces.imported(tmp_path, rows)
    done = replay_at(bundle, url, *pace, "--strict")
    assert (done.code, done.report["figures"]["requests"]) == (0, traces.REQUESTS), done.out
    assert done.report["figures"]["observed_hit_rate"] > 0.1
    again = replay_at(bundle, url, *pace)  # llama.cpp ignores cache_salt, so only token ids are cold again
    assert (again.code, rules_with(again.report, "failed")) == (2 if kind == "prepared" else 0, set())


def recorded(cli, real, bundle, *server):
    done = cli(
        "gate", "record", bundle, "--prompt", real.prompt, "--model-file", real.model, "--max-tokens", 6, *server
    )
    assert done.code == 0, done.err
    return json.loads(cli("gate", "check", bundle).out)


def test_a_recorded_bundle_passes_and_its_forgery_does_not(cli, real, tmp_path):
    result = recorded(cli, real, bundle := tmp_path / "run", "--server-cmd", real.command)
    assert result["prefix_extension"]["reused_prompt_tokens"] >= result["prompt_tokens"] > 300
    assert not {"server-timings", "context", "model-digest"} & set(result["checks_not_made"])
    (bundle / "stream-2.sse").write_bytes((bundle / "stream-1.sse").read_bytes())
    assert "gate.stream.own-response" in cli("gate", "check", bundle).err


def test_a_bundle_from_a_running_server_passes(cli, real, url, tmp_path):
    assert recorded(cli, real, tmp_path / "run", "--url", url)["cold_start"] == "new-prompt"


def test_a_server_that_dies_while_loading(cli, real, tmp_path):
    command = real.command.replace("tiny.gguf", "prompt.txt")
    done = cli("gate", "record", tmp_path / "run", "--prompt", real.prompt, "--server-cmd", command)
    assert (done.code, done.err.count("servecheck: error")) == (2, 1)
    assert "ended before it was ready" in done.err and "failed to load model" in done.err
