"""What `trace replay` sends, measures and says."""

import json
import re
import signal
import socket
import subprocess
import time
from itertools import combinations, pairwise, takewhile
from operator import eq
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import replay as benchmark
from servecheck.reference import trace
from servecheck.reference.openai.events import EventReader
from tests.mutants.replay.faulty import once, put, stop_after
from tests.mutants.replay.stand_in import StandIn
from tests.replay import traces
from tests.support import SERVECHECK, rules_with


def shared(one, other):
    return len(list(takewhile(bool, map(eq, one, other))))


def one_message(done):
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1), done
    return done.err


@pytest.mark.parametrize("kind", ["with_text", "without_text"])
def test_one_at_a_time_the_observed_hit_rate_is_the_predicted_one(kind, request, replay, tokenizer):
    bundle, server = request.getfixturevalue(kind), StandIn(tokenizer=tokenizer)
    report = replay(bundle, server, "--concurrency", 1).report
    predicted = trace.report(bundle).summary["prefix_hit_rate"]
    assert report["figures"]["observed_hit_rate"] == report["figures"]["predicted_hit_rate"] == predicted > 0.5
    assert all(row["cached_tokens"] == row["predicted_hit"] for row in report["tables"]["requests"])
    assert server.most_busy == 1


def test_synthetic_prompts_share_exactly_the_traces_blocks(replay, without_text):
    first, again, other = StandIn(), StandIn(), StandIn()
    for server, seed in (first, 0), (again, 0), (other, 1):
        replay(without_text, server, "--concurrency", 1, "--seed", seed, "--vocab-size", 500)
    assert first.requests[: traces.REQUESTS] == again.requests[: traces.REQUESTS] != other.requests[: traces.REQUESTS]
    sent = zip(traces.chats(first), (each["prompt"] for each in first.requests), strict=False)
    for (one, one_sent), (two, two_sent) in combinations(sent, 2):
        blocks = shared(one["hash_ids"], two["hash_ids"])
        assert shared(one_sent, two_sent) == min(16 * blocks, len(one_sent))
        assert max(one_sent) < 500


def test_requests_leave_at_the_traces_times_and_wait_for_no_connection(replay, tmp_path):
    rows = traces.plain_rows(*[([number], 16, 1) for number in range(150)], gap=0.004)
    server = StandIn()
    server.quirk = lambda answer: answer.parts.insert(0, 1.5 * (answer.serial < 150))
    report = replay(traces.imported(tmp_path, rows), server, "--speed", 2).report
    assert server.most_busy > 100
    for number, row in enumerate(report["tables"]["requests"]):
        assert row["sent_seconds"] - row["send_lag_seconds"] == pytest.approx(number * 0.002, abs=1e-5)
        assert row["send_lag_seconds"] >= 0


def test_an_empty_chunk_is_not_the_first_token(replay, without_text):
    server = StandIn(put(0, {"choices": [{"text": ""}]}), first_token_seconds=0.1)
    figures = replay(without_text, server, "--limit", 2).report["figures"]
    assert figures["requests"] == 2
    assert 0.1 <= figures["ttft_seconds"]["p50"] <= figures["latency_seconds"]["p50"]


def test_a_failed_request_is_not_sent_again(replay, without_text):
    server = StandIn(once(lambda answer: vars(answer).update(status=0, parts=[], ending="reset")))
    assert replay(without_text, server, "--concurrency", 1).report["figures"]["failed"] == 1
    assert sum("stream" in request for request in server.requests) == traces.REQUESTS


def test_a_client_that_falls_behind_blames_no_server_and_gives_no_times(replay, without_text, monkeypatch):
    monkeypatch.setattr("servecheck.conformance.trace.replay.measuring.MAX_LAG_SECONDS", 1e-9)
    done = replay(without_text, StandIn(), "--speed", 1e6)
    assert (done.code, done.report["figures"]["void"], rules_with(done.report, "failed")) == (2, ["behind"], set())
    assert "no fault of the server" in done.err and done.report["figures"]["ttft_seconds"]["p50"] is None


@pytest.mark.parametrize(
    ("settings", "limit", "code", "broken"),
    [
        ({}, ("--min-hit-rate", 0.5, "--max-ttft", 60), 0, set()),
        ({}, ("--min-hit-rate", 0.99), 1, {"trace.replay.min-hit-rate"}),
        ({"first_token_seconds": 0.002}, ("--max-ttft", 0.001), 1, {"trace.replay.max-ttft"}),
        ({"reports_hits_in": "nowhere"}, ("--min-hit-rate", 0.5), 2, set()),
    ],
)
def test_limits_for_ci(settings, limit, code, broken, replay, without_text):
    done = replay(without_text, StandIn(**settings), "--concurrency", 1, *limit)
    assert (done.code, rules_with(done.report, "failed")) == (code, broken)


def test_a_bos_fails_only_a_strict_run(replay, without_text):
    assert replay(without_text, StandIn(bos=True), "--concurrency", 4, "--strict").code == 1


def test_reports_hold_neither_prompt_nor_key_even_if_the_server_echoes_them(
    replay, with_text, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERVECHECK_API_KEY", key := "sk-0123456789abcdef")

    def echo(answer):
        said = f"<b>\x1b[2J {key} cannot read {answer.request['prompt']}"
        if answer.serial % 3 == 0:
            answer.refuse(400, said)
        elif answer.serial % 3 == 2:
            stop_after(2, {"error": said})(answer)

    html, junit = tmp_path / "page.html", tmp_path / "junit.xml"
    done = replay(with_text, StandIn(echo, tokenizer, key=key), "--html", html, "--junit", junit)
    assert done.code == 1
    for text in done.out, done.err, json.dumps(done.report), html.read_text(), junit.read_text():
        assert not any(secret in text for secret in ("swordfish", key, "\x1b"))
    assert "<b>" not in html.read_text().split("cannot read")[0][-60:]
    assert html.read_text().count("<svg") == 4
    assert all("cannot read" in each.text for each in ElementTree.parse(junit).iter("failure"))


def test_nothing_listens(replay_at, without_text):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = replay_at(without_text, f"127.0.0.1:{unheard.getsockname()[1]}")
    assert "nothing answers at http://127.0.0.1" in one_message(done)


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({"key": "secret"}, (), "HTTP 401 .*put its key in SERVECHECK_API_KEY"),
        ({}, ("--model", "other"), "does not list the model 'other' .it lists stand-in"),
        ({"models": ("a", "b")}, (), "choose one with --model: a, b"),
        ({}, ("--speed", 2, "--concurrency", 2), "not both"),
        ({}, ("--speed", "nan"), "--speed must"),
        ({}, ("--min-hit-rate", 60), "share from 0 to 1"),
        ({"context": 20}, (), "every request is longer than the server's context of 20"),
        ({}, ("--limit", 0), "--limit must"),
        ({}, ("--timeout", 0), "--timeout must"),
    ],
)
def test_a_mistake_gets_one_message(settings, arguments, words, replay, without_text):
    assert re.search(words, one_message(replay(without_text, StandIn(**settings), *arguments)))


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/completions"])
def test_the_url_as_users_paste_it(ending, replay_at, without_text):
    with StandIn().running() as url:
        assert replay_at(without_text, url + ending, "--limit", 1).code == 0


def test_ctrl_c_keeps_the_results_so_far(without_text, tmp_path):
    server, path = StandIn(once(stop_after(2, ending="hang"))), tmp_path / "report.json"
    with server.running() as url:
        command = [*SERVECHECK, "trace", "replay", without_text, "--url", url, "--concurrency", "1", "--json", path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            while server.served < 17 and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=60)
    report = json.loads(path.read_text())
    assert (process.returncode, err) == (130, "servecheck: error: interrupted\n")
    assert (report["verdict"], report["figures"]["requests"], report["figures"]["failed"]) == ("not-run", 16, 0)


@given(st.lists(st.sampled_from([b"data: \xc3\xa9", b"\r", b"\n", b":", b"event: error", b"data"])), st.data())
def test_events_do_not_depend_on_how_the_bytes_are_cut(pieces, data):
    def events(*parts):
        reader = EventReader()
        return [event for part in parts for event in reader.feed(part)] + list(reader.close())

    whole = b"".join(pieces)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(whole)))) | {0, len(whole)})
    assert events(*(whole[start:end] for start, end in pairwise(cuts))) == events(whole)


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    benchmark.main(["--scale", "0.01"])
    out = capsys.readouterr().out
    assert [out.count(word) for word in ("p99", "MiB", "us a token")] == [1, 4, 1]
