"""A server that is not there, refuses, dies or hangs gives a clear message or a fair verdict."""

import json
import shlex
import socket
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from servecheck import runner
from servecheck.conformance.settings import Settings
from tests.mutants.replay.stand_in import StandIn
from tests.mutants.server.variant import command
from tests.server.in_process import reference_server
from tests.support import run_suite

FIRST_CASES = "whole_response or streamed_response or long_stream"


def run(keyword=FIRST_CASES, **settings):
    return runner.run(["server"], Settings(**settings), keyword=keyword)


def statuses(report):
    return {case.id.removeprefix("server:"): case.status for case in report.cases}


def test_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        report = run(server=(address := f"127.0.0.1:{unused.getsockname()[1]}"))
    assert (report.exit_code, report.errors) == (2, [f"nothing answers at http://{address}: connection refused"])


@pytest.mark.parametrize(
    ("server", "settings", "words"),
    [
        (StandIn(key="secret"), {}, "put its key in SERVECHECK_API_KEY"),
        (StandIn(), {"model": "other"}, "name the model with --model"),
        (StandIn(lambda answer: answer.refuse(429, "quota")), {"timeout": 0.2}, 'keeps answering HTTP 429 "quota"'),
        (StandIn(lambda answer: answer.refuse(500, "broken")), {}, 'refuses the simplest request: HTTP 500 "broken"'),
        (StandIn(lambda answer: setattr(answer, "ending", "hang")), {"timeout": 0.2}, "does not answer the simplest"),
        (StandIn(), {"server_cmd": "true {port}"}, "not both"),
    ],
)
def test_a_server_that_cannot_be_tested_breaks_no_rule(server, settings, words, monkeypatch):
    monkeypatch.delenv("SERVECHECK_API_KEY", raising=False)
    with server.running() as url:
        report = run(server=url, **settings)
    assert report.exit_code == 2
    assert words in report.errors[0]


def test_a_command_that_ends_at_once():
    report = run(server_cmd="sh -c 'echo no model for {port}; exit 3'")
    assert report.exit_code == 2
    assert "ended before it was ready (exit code 3)" in report.errors[0]
    assert "no model for" in report.errors[0]


@pytest.mark.parametrize(
    ("name", "words"), [("dies-in-a-chat-stream", "out of memory"), ("hangs-in-a-chat-stream", "--timeout allows more")]
)
def test_a_server_that_dies_or_hangs_fails_with_the_results_so_far(name, words):
    report = run(server_cmd=command(name), timeout=1)
    assert report.exit_code == 1
    assert statuses(report) == {
        "whole_response[completions]": "passed",
        "whole_response[chat]": "passed",
        "streamed_response[completions]": "passed",
        "streamed_response[chat]": "failed",
        "long_stream[completions]": "not-run",
        "long_stream[chat]": "not-run",
    }
    assert "the server no longer answers" in report.errors[0]
    assert words in str([case.findings for case in report.cases])


def test_a_hang_names_the_cancel_before_it():
    report = runner.run(
        ["server"], Settings(server_cmd=command("hangs-after-a-cancel"), timeout=1), keyword="beside_a_cancelled"
    )
    assert "right after B was cancelled" in str([case.findings for case in report.cases])


def test_one_late_answer_is_no_fault_of_the_server():
    delays = [3]

    def stall_once(body, chat):
        if chat and body.get("stream") and delays:
            time.sleep(delays.pop())

    with reference_server(stall_once) as (url, _):
        report = run("streamed_response or long_stream", server=url, timeout=1.5)
    assert report.exit_code == 0
    assert [case for case, status in statuses(report).items() if status != "passed"] == ["streamed_response[chat]"]


def test_a_busy_server_is_asked_again():
    report = run("each_small_limit", server_cmd=command("busy-now-and-then"), effort=3)
    assert report.exit_code == 0
    assert report.figures["server_use"]["retries"] > 0


@pytest.mark.parametrize("name", ["context-of-512", "text-only-small-unstated-context"])
def test_a_small_context_is_enough(name):
    report = run("context or cached_count or large_limit", server_cmd=command(name))
    assert (report.exit_code, report.undecided_musts) == (0, 0)


def test_a_failure_shows_both_answers_and_commands_that_repeat_it(tmp_path):
    html, junit = tmp_path / "report.html", tmp_path / "junit.xml"
    arguments = "-k", "held-at-the-limit-chat", "--html", html, "--junit", junit
    code, report = run_suite(tmp_path, "server", "--server-cmd", command("held-text-lost-at-the-limit"), *arguments)
    assert code == 1
    shown = next(ElementTree.parse(junit).iter("failure")).text
    assert all(part in shown for part in ("Request A", "Answer A", "Request B", "Answer B", "<<HERE>>"))
    assert "<<HERE>>" not in html.read_text() and "&lt;&lt;HERE&gt;&gt;" in html.read_text()
    baseline, stopped = (shlex.split(line, comments=True) for line in shown.splitlines() if "$ curl" in line)
    assert json.loads(stopped[-1]).keys() - json.loads(baseline[-1]).keys() == {"stop"}
    assert report["figures"]["server_use"]["requests"] > 20


def test_plain_pytest_runs_the_suite_and_a_second_run_has_new_prompts(tmp_path):
    prompts = []
    for _ in range(2):
        with reference_server() as (url, bodies):
            words = "--pyargs", "servecheck.conformance.server", f"--servecheck-server={url}", "-k", "whole_response"
            done = subprocess.run(
                [sys.executable, "-m", "pytest", *words], cwd=tmp_path, capture_output=True, text=True
            )
        assert "2 passed" in done.stdout, done.stdout
        prompts.append({body["prompt"] for body in bodies if "prompt" in body})
    assert prompts[0] and not prompts[0] & prompts[1]


def test_a_server_without_logprobs_is_judged_by_its_tokens():
    report = run("the_same_prompt_again[completions]", server_cmd=command("ids-without-logprobs"))
    assert set(statuses(report).values()) == {"passed"}


def test_tokens_that_a_stream_holds_back_and_never_lists_are_no_fault():
    server = command("events-without-text-lose-their-logprobs")
    assert run("neighbours_with_other_settings[completions]", server_cmd=server, effort=3).exit_code == 0
