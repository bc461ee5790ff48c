"""The client suite as a user runs it, on good clients, bad clients and bad adapters."""

import os
import re
import shlex
import sys

import pytest

from tests.mutants.client import faulty, legal, score, variant
from tests.support import ROOT, rules_with, run_suite, servecheck

ALL_CLIENTS = faulty.FAULTS | faulty.SHOULD_VIOLATIONS | legal.LEGAL
BAD_ADAPTER = """
import json, os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
with open(sys.argv[1], "a") as pids:
    print(os.getpid(), child.pid, file=pids)
for line in sys.stdin:
    message = json.loads(line)
    answer = {"id": message["id"], "ok": {"describe": ["tcp", "greedy"], "start": True}.get(message["op"])}
    if message["op"] == sys.argv[2]:
        exec(sys.argv[3])
    print(json.dumps(answer), flush=True)
"""


def is_alive(pid):
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def run_bad_adapter(tmp_path, op, statement):
    pids = tmp_path / "pids"
    command = shlex.join([sys.executable, "-c", BAD_ADAPTER, str(pids), op, statement])
    outcome = run_suite(
        tmp_path, "client", "--client-cmd", command, "--timeout", 2, "-k", "first_drafts or client:rows["
    )
    assert not any(is_alive(int(pid)) for pid in pids.read_text().split())
    return outcome


def test_every_variant_still_fits_the_source():
    for name, each in ALL_CLIENTS.items():
        for _, source in variant.sources(each.edits).values():
            assert compile(source, name, "exec")


@pytest.mark.parametrize(
    ("op", "statement", "rule", "words"),
    [
        ("round", "time.sleep(600)", "deadline", "a hang"),
        ("round", "print('oops', file=sys.stderr); os.abort()", "survives", "SIGABRT"),
        ("round", "print('connected!')", "survives", "connected!"),
        ("round", "answer['ok'] = []", "survives", "[]"),
        ("round", "answer['ok'] = [{'tokens': [[1], 'x']}]", "true-draft", '"x"'),
        pytest.param("start", "time.sleep(600)", "survives", "a hang", marks=pytest.mark.slow),
        pytest.param("start", "answer['ok'] = 'yes'", "survives", "yes", marks=pytest.mark.slow),
        pytest.param("round", "answer['crashed'] = 'KeyError'", "survives", "KeyError", marks=pytest.mark.slow),
    ],
)
def test_a_bad_adapter_gets_a_finding_and_leaves_no_process(tmp_path, op, statement, rule, words):
    code, report = run_bad_adapter(tmp_path, op, statement)
    (finding,) = report["cases"][0]["findings"]
    assert (code, finding["rule"], report["errors"]) == (1, f"dspk.client.{rule}", [])
    assert words in finding["actual"]


def test_an_adapter_without_a_mode_cannot_run(tmp_path):
    code, report = run_bad_adapter(tmp_path, "describe", "answer['ok'] = ['tcp']")
    assert code == 2
    assert "greedy and sampled" in report["errors"][0]


def test_the_example_passes_what_it_declares(tmp_path):
    command = shlex.join([sys.executable, str(ROOT / "examples/client/adapter.py")])
    code, report = run_suite(
        tmp_path, "--client-cmd", command, "--strict", "-k", "token or draws or client:stall[late]"
    )
    assert code == 0
    assert "pp3q.client.seed" in rules_with(report, "not-applicable")
    assert {"dspk.client.invalid-reply", "dspk.client.deadline"} <= rules_with(report, "passed")


def test_a_failure_shows_rounds_beside_the_wire_and_can_be_known(tmp_path):
    arguments = "run", "--client-cmd", variant.command("any-token"), "-k", "client:invalid_reply[token-huge]"
    done = servecheck(*arguments, "--write-known-failures", tmp_path / "known")
    assert done.returncode == 1
    assert "FAILED  dspk.client.invalid-reply" in done.stdout
    assert any(
        "round " in line and "| connection 1: STEP" in line and "[token-huge]" in line
        for line in done.stdout.split("\n")
    )
    assert "injected: the worker drafted the token 2^31 - 1" in done.stdout
    assert servecheck(*arguments, "--known-failures", tmp_path / "known").returncode == 0


def test_a_client_that_stops_shows_the_hello_the_fault_and_its_stderr(tmp_path):
    done = servecheck("run", "--client-cmd", variant.command("stops-after-capacity"), "-k", "client:refusal[capacity]")
    assert done.returncode == 1
    assert re.search(
        r"The last HELLO, in round \d+, asked for (\d) slots and (\d+) rows .* granted \1 and \2", done.stdout
    )
    assert re.search(r"\[capacity\] in round \d+: the worker refused the request with CAPACITY", done.stdout)
    assert re.search(r"last lines on stderr:\s+giving up: the worker answered STEP with CAPACITY", done.stdout)


def test_a_client_may_refuse_a_smaller_grant(tmp_path):
    command = variant.command("stops-at-a-smaller-grant")
    code, report = run_suite(tmp_path, "--client-cmd", command, "--strict", "-k", "draws_and_greedy or row_budget")
    assert code == 0
    assert [case["status"] for case in report["cases"]] == ["passed"] + ["not-applicable"] * 12


@pytest.mark.parametrize("case", ["invalid_reply[ofl-op]", "invalid_reply[margin-section]"])
def test_a_client_need_not_check_what_cannot_harm_its_drafts(tmp_path, case):
    command = variant.command("ignores-the-ofl-op")
    code, report = run_suite(tmp_path, "--client-cmd", command, "--strict", "-k", f"client:{case}")
    assert (code, report["cases"][0]["status"]) == (0, "passed")


@pytest.mark.slow
def test_the_state_machine_shrinks_a_failure(tmp_path):
    _, report = run_suite(tmp_path, "--client-cmd", variant.command("rebuild-shifted"), "-k", "random_rounds")
    (finding,) = report["cases"][0]["findings"]
    assert finding["rule"] == "dspk.client.window"
    assert int(finding["where"].partition("round ")[2].partition(",")[0]) <= 3


@pytest.mark.parametrize("name", ["gap-closed", "seed-zero-is-none", "no-breaker", "ok-with-a-short-window"])
def test_a_faulty_client_is_caught_by_its_rule(name):
    assert score.wrong_verdict(name) == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["like-the-deployed-client", "tries-again-within-the-round", "pauses-now-and-then"])
def test_a_legal_client_passes(name):
    assert score.wrong_verdict(name) == ""
