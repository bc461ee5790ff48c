"""`gate record` writes a whole bundle that passes, or none."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import pytest

from servecheck.reference.gate import check_bundle
from servecheck.reference.gate.record import readings, recording
from tests.mutants.replay.faulty import FAULTS, rewritten, stop_after, usage
from tests.mutants.replay.legal import LEGAL
from tests.mutants.replay.stand_in import StandIn
from tests.support import ROOT, SERVECHECK

PROMPT = "The tide tables for the harbour, in full.\n" * 12
STAND_IN = shlex.join([sys.executable, "-S", str(ROOT / "tests/mutants/replay/stand_in.py")]) + " --port {port}"
# One shows no hit, and the other needs --model.
UNRECORDABLE = ("no-cached-tokens", "no-list-of-models")


def warnings_in(text):
    """All but that of no speed-up, which comes and goes: the stand-in reads a cold prompt as fast as a cached one."""
    return [line for line in text.splitlines() if "gate.doubt.no-speedup" not in line]


@pytest.fixture(autouse=True)
def idle_host(monkeypatch):
    monkeypatch.setattr(readings.psutil, "cpu_percent", lambda seconds: 12.5)
    monkeypatch.setattr(readings.psutil, "sensors_battery", lambda: None, raising=False)
    monkeypatch.setattr(readings.psutil, "sensors_temperatures", dict, raising=False)


@pytest.fixture
def prompt(tmp_path):
    (tmp_path / "prompt.txt").write_text(PROMPT)
    return tmp_path / "prompt.txt"


@pytest.fixture
def record(cli, prompt, tmp_path):
    """From a stand-in, or with the arguments alone. A failure must leave nothing behind."""

    def run(server, *arguments):
        before, command = set(tmp_path.iterdir()), ("gate", "record", tmp_path / "run", "--prompt", prompt)
        if server:
            with server.running() as url:
                done = cli(*command, "--max-tokens", 4, "--url", url, *arguments)
        else:
            done = cli(*command, "--max-tokens", 4, *arguments)
        assert set(tmp_path.iterdir()) == before | ({tmp_path / "run"} if done.code == 0 else set())
        return done

    return run


def is_gone(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    return False


def test_each_sample_has_a_fresh_server_and_the_bundle_passes_wherever_it_lies(record, cli, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(b"weights")
    command = f"env A=1 {STAND_IN} --block 1 --caches-replies --seconds-a-prompt-token 0.0001"
    assert record(None, "--server-cmd", command, "--model-file", model).code == 0
    bundle = (tmp_path / "run").rename(tmp_path / "moved")
    pids = {(bundle / f"server-{number}.log").read_text().split()[1] for number in (1, 2, 3)}
    assert len(pids) == 3 and all(map(is_gone, pids))
    done = cli("gate", "check", bundle, sys.executable, "--strict")
    result = json.loads(done.out)
    assert (done.err, result["cold_start"]) == ("", "restart")
    assert result["cold"]["mean_first_visible_event_seconds"] > 0.0001 * len(PROMPT)
    assert result["prefix_extension"]["reused_prompt_tokens"] == result["prompt_tokens"] + 4
    by_profile = ["engine-config", "kernels", "kv-size", "server-log"]
    assert result["checks_not_made"] == [*by_profile, "context", "server-timings", "host-limits", "host-sensors"]


def test_with_a_url_each_prompt_is_new_and_the_bundle_says_so(record, cli, tmp_path):
    server = StandIn()
    assert record(server, "--samples", 4, "--max-busy", 20).code == 0
    first = (tmp_path / "run").rename(tmp_path / "first")
    assert record(server).code == 0
    prompts = [each["messages"][0]["content"] for each in server.requests]
    assert len(set(prompts)) == 7 and all(each.endswith(PROMPT) for each in prompts)
    result = check_bundle(first).result
    assert (result["cold_start"], result["repetitions"]) == ("new-prompt", 4)
    assert "fresh-server" in result["checks_not_made"] and "host-limits" not in result["checks_not_made"]
    compared = cli("gate", "compare", first, tmp_path / "run")
    assert (compared.code, warnings_in(compared.err)) == (0, [])


@pytest.mark.parametrize("name", [name for name in LEGAL if name not in UNRECORDABLE])
def test_a_legal_server_gives_a_bundle_that_passes(name, record, tmp_path):
    done = record(StandIn(**LEGAL[name]), "--samples", 2)
    assert done.code == 0
    assert ["in /metrics" in line for line in warnings_in(done.err)] == ([True] if name == "counts-in-metrics" else [])
    assert check_bundle(tmp_path / "run").passed


@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        (lambda answer: answer.serial == 6 and stop_after(3, ending="cut")(answer), "the extension failed: .*broken"),
        (stop_after(3, {"error": {"message": "out of memory"}}), 'the cold request failed: .*"out of memory"'),
        (usage(prompt_tokens_details=None), r"gives no cached tokens.*came after [\d.]+ ms cold"),
        (lambda answer: answer.claim(0), "Is its prefix cache on"),
        (FAULTS["counts-itself"].settings["quirk"], "gate.measurement.cached-tokens"),
        (FAULTS["silent"].settings["quirk"], "has no text"),
    ],
)
def test_a_faulty_server_gives_no_bundle(quirk, words, record):
    done = record(StandIn(quirk))
    assert done.code == 1 and re.search(words, done.err)


def test_a_sample_that_came_at_once_is_taken_again_and_a_buffering_proxy_refused(record, monkeypatch):
    monkeypatch.setattr(recording, "ATTEMPTS", 3)
    server = StandIn(rewritten(bytes))
    done = record(server, "--max-tokens", 16)
    assert (done.code, server.served) == (1, 6)
    assert "is taken again" in done.err and "does a proxy buffer" in done.err


def test_the_key_is_written_nowhere(record, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVECHECK_API_KEY", key := "sk-0123456789")
    assert key not in record(None, "--server-cmd", "sh -c 'echo {port} $SERVECHECK_API_KEY; exit 1'").err
    command = shlex.join(["sh", "-c", f"echo key $SERVECHECK_API_KEY; exec {STAND_IN}"])
    assert record(None, "--server-cmd", command, "--samples", 2).code == 0
    assert "key [withheld]" in (tmp_path / "run/server-1.log").read_text()
    assert not any(key in path.read_text() for path in (tmp_path / "run").iterdir())


def test_secrets_of_the_server_command_are_in_no_file(record, prompt, tmp_path):
    prompt.write_text(f"{PROMPT}Is hf_0123456789 a token?")
    script = f'echo "$HF_TOKEN" "$@"; exec {STAND_IN}'
    command = shlex.join(["env", "HF_TOKEN=hf_0123456789", "sh", "-c", script, "sh", "--api-key", "open-sesame"])
    assert record(None, "--server-cmd", command, "--samples", 2).code == 0
    assert (tmp_path / "run/server-1.log").read_text().startswith("*** --api-key ***")
    assert not any(re.search("hf_0123456789|open-sesame", path.read_text()) for path in (tmp_path / "run").iterdir())


@pytest.mark.parametrize(("file", "folder", "private"), [(0o600, 0o755, 1), (0o644, 0o700, 1), (0o644, 0o755, 0)])
def test_a_bundle_is_no_more_readable_than_its_prompt(file, folder, private, record, tmp_path):
    (prompt := tmp_path / "inputs/prompt.txt").parent.mkdir(folder)
    prompt.write_text(PROMPT)
    default_mode = prompt.stat().st_mode & 0o777
    prompt.chmod(file)
    assert record(StandIn(), "--samples", 2, "--prompt", prompt).code == 0
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "run").iterdir()} == {
        0o600 if private else default_mode
    }


def test_an_existing_folder_is_filled_and_never_replaced(cli, prompt, tmp_path, monkeypatch):
    (folder := tmp_path / "volume").mkdir(0o700)
    (folder / "lost+found").mkdir()
    before = folder.stat()
    monkeypatch.chdir(folder)
    with StandIn().running() as url:
        options = "--url", url, "--samples", 2, "--max-tokens", 4  # too few events to be taken for a buffered burst
        assert cli("gate", "record", ".", "--prompt", prompt, *options).code == 0
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert check_bundle(".").passed


def test_a_prompt_saved_on_windows_is_the_same_prompt(record, prompt):
    prompt.write_text(PROMPT, encoding="utf-8-sig", newline="\r\n")
    assert record(server := StandIn()).code == 0
    assert server.requests[0]["messages"][0]["content"].partition("\n")[2] == PROMPT


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({"key": "secret"}, (), "HTTP 401 .*put its key in SERVECHECK_API_KEY"),
        ({}, ("--model", "other"), "does not list the model 'other'"),
        ({"models": ()}, (), "lists no model; name it with --model"),
        ({"quirk": lambda answer: answer.refuse(400, "too long")}, (), 'HTTP 400 "too long"'),
        ({}, ("--max-busy", 10), "12.5% busy"),
        ({}, ("--samples", 1), "--samples must"),
        ({}, ("--model-file", "."), "got a directory"),
        ({}, ("--prompt", os.devnull), "the prompt is empty"),
        ({}, ("--server-cmd", STAND_IN), "either --server-cmd or --url"),
        (None, ("--server-cmd", "server"), "must have {port}"),
        (None, ("--server-cmd", "no-such-server {port}"), "cannot start no-such-server"),
        (
            None,
            ("--server-cmd", "sh -c 'echo no memory; exit 3' {port}"),
            r"ready \(exit code 3\)\n  stdout\| no memory",
        ),
        (None, ("--server-cmd", "sh -c 'sleep 60' {port}", "--startup-timeout", 0.1), "not ready .* within 0.1 s"),
    ],
)
def test_a_mistake_gets_one_message(settings, arguments, words, record):
    done = record(None if settings is None else StandIn(**settings), *arguments)
    assert (done.code, done.out, done.err.count("servecheck:")) == (2, "", 1)
    assert re.search(words, done.err)


def test_nothing_listens(record):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = record(None, "--url", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert done.code == 2 and "nothing answers" in done.err


def test_a_folder_with_files_is_left_alone(record, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes").touch()
    assert "not empty" in record(StandIn()).err
    assert (tmp_path / "run/notes").exists()


def test_ctrl_c_stops_the_server_and_leaves_no_bundle(prompt, tmp_path):
    server = shlex.join(["sh", "-c", f"echo $$ >new; mv new pid; exec {STAND_IN} --first-token-seconds 600"])
    command = [*SERVECHECK, "gate", "record", "run", "--prompt", prompt, "--server-cmd", server]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "pid").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (130, "servecheck: error: interrupted\n")
    assert is_gone((tmp_path / "pid").read_text())
    assert {path.name for path in tmp_path.iterdir()} == {"prompt.txt", "pid"}
