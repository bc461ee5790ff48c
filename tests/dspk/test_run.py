"""`servecheck run dspk` as its users meet it: verdicts, messages, and workers that hang or die."""

import json
import shlex
import socket
import subprocess
import threading

import pytest

from tests.mutants.dspk import variant
from tests.mutants.dspk.faulty import FAULTS
from tests.mutants.dspk.legal import LEGAL
from tests.mutants.dspk.should_violations import SHOULD_VIOLATIONS
from tests.support import SERVECHECK, rules_with, run_suite, servecheck

TINY_WORKER = shlex.join([*SERVECHECK, "worker", "--profile", "tiny"])


def against(name, *arguments):
    return "dspk", "--profile", "tiny", "--worker-cmd", variant.command(name), *arguments


@pytest.fixture
def started():
    """Starts a variant that servecheck cannot restart, and gives its URL."""
    processes = []

    def start(name):
        processes.append(subprocess.Popen(shlex.split(variant.command(name)), stdout=subprocess.PIPE, text=True))
        return processes[-1].stdout.readline().strip()

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def one_line(done):
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("servecheck: waited "))
    return line


def test_every_variant_still_fits_the_reference():
    for each in (FAULTS | SHOULD_VIOLATIONS | LEGAL).values():
        for module, (_, source) in variant.sources(each.edits).items():
            compile(source, module, "exec")


def test_failure_names_rule_place_exchange_and_command():
    done = servecheck("run", *against("new-gen-revives", "-k", "dspk.generation.stale-beats-new-gen"))
    assert done.returncode == 1
    assert done.stdout[done.stdout.index("FAILED  ") :].splitlines()[:3] == [
        "FAILED  dspk.generation.stale-beats-new-gen (MUST)",
        "  An entry whose generation is older than its slot's is refused, even with NEW_GEN.",
        "  expected STALE_GENERATION, got PARTIAL_WINDOW with 1 row "
        "(STEP seq 3, slot 0; only for an entry that has a stale generation and has NEW_GEN)",
    ]
    assert ">>> status=PARTIAL_WINDOW <<<" in done.stdout
    repeat = next(line for line in done.stdout.splitlines() if line.startswith("  repeat: "))
    again = servecheck(*shlex.split(repeat)[2:])
    assert again.returncode == 1
    assert "Cases    1 failed" in again.stdout


def test_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert one_line(servecheck("run", "--worker", url)).endswith(f"cannot connect to {url}: connection refused")


def test_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        done = servecheck("run", "--worker", f"tcp://127.0.0.1:{mute.getsockname()[1]}", "--timeout", "0.3")
    assert "is it a DSPK worker, or on ofl://?" in one_line(done)


def test_server_that_speaks_something_else(tmp_path):
    def answer():
        connection, _ = other.accept()
        with connection:
            connection.recv(1000)
            connection.sendall(b"HTTP/1.1 400 \x1b[2J\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as other:
        threading.Thread(target=answer, daemon=True).start()
        code, report = run_suite(tmp_path, "--worker", f"tcp://127.0.0.1:{other.getsockname()[1]}")
    assert (code, rules_with(report, "failed"), rules_with(report, "passed")) == (1, {"dspk.tcp.framing"}, set())


def test_worker_command_that_does_not_exist():
    assert "cannot start no-such-worker" in one_line(servecheck("run", "--worker-cmd", "no-such-worker"))


def test_profile_of_another_model():
    line = one_line(servecheck("run", "--worker-cmd", TINY_WORKER))
    assert "profile deepseek-v41 does not fit" in line
    assert "hidden 5120" in line
    assert "--profile" in line


def test_profile_that_cannot_be_read(tmp_path):
    assert one_line(servecheck("run", "dspk", "--profile", tmp_path)).endswith(f"profile {tmp_path}: Is a directory")


def test_profile_with_a_longer_model(tmp_path):
    shape = {"hidden": 4, "tap_layer_ids": [37, 38, 39], "noise_token_id": 128799, "vocab_size": 129280}
    (tmp_path / "long.json").write_text(json.dumps(shape | {"max_model_len": 1 << 20}))
    done = servecheck("run", "--worker-cmd", TINY_WORKER, "--profile", tmp_path / "long.json")
    assert "the worker's max_model_len is 327680" in one_line(done)


@pytest.mark.parametrize("name", ["dies-on-garbage", "wedges-on-a-ping-body"])
def test_lost_worker_ends_the_run_or_is_restarted(tmp_path, started, name):
    selection = "-k", "dspk.frame.survives or dspk.frame.unknown-op or dspk.ping", "--timeout", "3"
    code, report = run_suite(tmp_path, "--profile", "tiny", "--worker", started(name), *selection)
    assert code == 1
    assert rules_with(report, "passed") == {"dspk.ping.ok", "dspk.ping.changes-nothing"}
    assert "dspk.frame.survives" in rules_with(report, "failed")
    assert rules_with(report, "not-run") == {"dspk.frame.unknown-op"}

    code, report = run_suite(tmp_path, *against(name, *selection))
    assert code == 1
    assert [case["status"] for case in report["cases"]].count("failed") == 1
    assert "dspk.frame.unknown-op" in rules_with(report, "passed")


def test_reply_of_4_gb_fails_its_cases_alone(tmp_path):
    code, report = run_suite(tmp_path, *against("announces-4-gb", "-k", "dspk.stats.json or dspk.reset.length"))
    assert code == 1
    assert "dspk.tcp.framing" in rules_with(report, "failed")
    assert "dspk.reset.length" in rules_with(report, "passed")


def test_broken_should_fails_only_under_strict(tmp_path):
    arguments = against("takes-session-0", "-k", "dspk.hello.zero-session")
    assert [run_suite(tmp_path, *arguments, *strict)[0] for strict in ((), ("--strict",))] == [0, 1]


def test_worker_that_ignores_its_rows_fails_unless_its_profile_calls_it_a_test_double(tmp_path):
    arguments = against("constant", "-k", "live_rows_count[one-row] or dspk.ping.ok")
    code, report = run_suite(tmp_path, *arguments)
    assert (code, rules_with(report, "failed")) == (1, {"dspk.draft.live-data"})
    assert '"test_double": true' in report["cases"][-1]["findings"][0]["actual"]
    code, report = run_suite(tmp_path, *arguments, "--strict", "--profile", variant.TEST_DOUBLE_PROFILE)
    assert (code, rules_with(report, "not-applicable")) == (0, {"dspk.draft.live-data"})


def test_random_conversation_is_shrunk_and_leaves_no_file(tmp_path):
    folder = tmp_path / "cwd"
    folder.mkdir()
    code, report = run_suite(tmp_path, *against("new-gen-ignored", "-k", "random_conversations"), cwd=folder)
    (finding,) = report["cases"][0]["findings"]
    assert (code, finding["rule"]) == (1, "dspk.generation.new-gen")
    assert len(finding["exchange"]) <= 10
    assert list(folder.iterdir()) == []


def test_same_seed_sends_the_same_bytes(tmp_path):
    def exchange(seed):
        _, report = run_suite(tmp_path, *against("sees-padding", "-k", "effect[padding]", "--seed", seed))
        return report["cases"][0]["findings"]

    assert exchange(4) == exchange(4) != exchange(5)
