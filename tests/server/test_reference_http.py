"""`servecheck server`, over HTTP."""

import json
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from servecheck.cli import main

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([sys.executable, "-m", "servecheck", "server"], stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.terminate()
    assert process.returncode == 0


def send(url, body=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(url, data) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_it_listens_on_loopback_and_lists_its_models_and_counters(url):
    assert url.startswith("http://127.0.0.1:")
    assert [model["parent"] for model in json.loads(send(url + "/v1/models")[1])["data"]] == [None, "reference"]
    assert "\nservecheck:cached_tokens_total " in send(url + "/metrics")[1]


def test_a_stream_has_the_whole_answer_with_its_split_characters(url):
    body = {"messages": [{"role": "user", "content": "Go."}], "seed": 1, "max_tokens": 300, "ignore_eos": True}
    whole = json.loads(send(url + CHAT, body | {"logprobs": True})[1])
    *events, done = send(url + CHAT, body | {"stream": True})[1].removesuffix("\n\n").split("\n\n")
    text = "".join(json.loads(event.removeprefix("data: "))["choices"][0]["delta"]["content"] for event in events)
    assert (text, done) == (whole["choices"][0]["message"]["content"], "data: [DONE]")
    assert any(entry["token"].startswith("bytes:") for entry in whole["choices"][0]["logprobs"]["content"])
    assert "\ufffd" not in text
    assert whole["usage"]["completion_tokens"] == 300


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (COMPLETIONS, b"{", 400, "not JSON"),
        (COMPLETIONS, b"\xff", 400, "not JSON"),
        pytest.param(COMPLETIONS, b"[" * 100_000, 400, "not JSON", id="deep"),
        pytest.param(COMPLETIONS, b" " * ((1 << 20) + 1), 413, "body size", id="large"),
        (COMPLETIONS, [], 400, "JSON object"),
        (COMPLETIONS, {}, 400, "prompt must be"),
        (COMPLETIONS, {"prompt": [10**6]}, 400, "token ids from 0"),
        (COMPLETIONS, {"prompt": "\ud800"}, 400, "surrogate"),
        (COMPLETIONS, {"prompt": [1] * 2048}, 400, "maximum context length is 2048"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 2048}, 400, "maximum context length is 2048"),
        (COMPLETIONS, {"prompt": "a", "temperature": float("nan")}, 400, "temperature must be"),
        (COMPLETIONS, {"prompt": "a", "n": True}, 400, "n must be an integer"),
        (COMPLETIONS, {"prompt": "a", "stop": [""]}, 400, "none of them empty"),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, "the models are reference"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages[0]"),
        (CHAT, {"messages": []}, 400, "at least one message"),
        (CHAT, None, 405, "Method Not Allowed"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(url, path, body, status, words):
    got, text = send(url + path, body)
    assert got == status
    assert words in json.loads(text)["error"]["message"]


def test_a_busy_port_and_a_pool_that_is_too_small_are_usage_errors(url, capsys):
    assert main(["server", "--port", url.rpartition(":")[2]]) == 2
    assert main(["server", "--pool-tokens", "64"]) == 2
    errors = capsys.readouterr().err
    assert "cannot listen on 127.0.0.1" in errors
    assert "does not fit into a pool" in errors
