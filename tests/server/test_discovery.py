"""Discovery tells a field that is honoured from one that is ignored or refused, and the client keeps its limits."""

import contextlib

import pytest

from servecheck.reference.openai.blocking import BlockingClient
from servecheck.reference.openai.caching import CacheDiscovery
from servecheck.reference.openai.discovery import Discovery, Support
from servecheck.reference.openai.request import Request
from servecheck.reference.openai.tokens import Token, read_tokens
from servecheck.reference.server.requests import Refusal
from servecheck.reference.server.responses import Response
from tests.mutants.replay.stand_in import StandIn
from tests.server.in_process import reference_server

FIELDS = {"choices": "n", "token_ids": "return_token_ids", "prompt_scores": "echo", "top_k": "top_k"}
FIELDS |= {"ignore_eos": "ignore_eos", "min_tokens": "min_tokens", "salt": "cache_salt"}


@contextlib.contextmanager
def discovering(*edit, **options):
    with reference_server(*edit, **options) as (url, bodies):
        yield Discovery(BlockingClient(url, "reference", 60)), bodies


def ignoring(body, chat):
    for name in [*FIELDS.values(), "logprobs"]:
        body.pop(name, None)


def refusing(body, chat):
    if body.keys() & {*FIELDS.values(), "logprobs"}:
        raise Refusal("unknown field", status=422)


@pytest.mark.parametrize(
    ("edit", "support", "logprobs"),
    [(lambda *_: None, Support.HONOURED, 20), (ignoring, Support.IGNORED, None), (refusing, Support.REFUSED, None)],
)
def test_each_feature_is_probed_by_its_effect(edit, support, logprobs):
    with discovering(edit) as (server, _):
        endpoint = server.completions
        endpoint.natural_endings(1, seconds=60)  # so that a slow machine does not leave ignore_eos unknown
        found = {name: getattr(CacheDiscovery(server) if name == "salt" else endpoint, name) for name in FIELDS}
        assert found == dict.fromkeys(FIELDS, support)
        assert endpoint.logprobs == logprobs
        assert ("top_k" in endpoint.neutral_sampling) == (support is not Support.REFUSED)


def test_probes_are_lazy_and_remembered():
    with discovering() as (server, bodies):
        assert (server.context, server.adapters, CacheDiscovery(server).counter().tokens) == (
            2048,
            ["reference-adapter-1"],
            0,
        )
        assert not bodies
        assert server.preferred.id_prompts and server.preferred.id_prompts
        assert len(bodies) == 2


def test_chat_only_with_the_newer_limit():
    def edit(body, chat):
        if not chat or "max_tokens" in body:
            raise Refusal("use max_completion_tokens" if chat else "no such path", status=400 if chat else 404)

    with discovering(edit) as (server, _):
        assert (server.preferred.name, server.preferred.limit_field) == ("chat", "max_completion_tokens")


@pytest.mark.parametrize("source", ["usage", "counter"])
@pytest.mark.parametrize("block", [1, 16, 128])
def test_the_block_size(block, source, monkeypatch):
    if source == "counter":
        usage = Response._usage
        monkeypatch.setattr(Response, "_usage", lambda self: usage(self) | {"prompt_tokens_details": None})
    with discovering(block_size=block) as (server, _):
        assert CacheDiscovery(server).block_size == block


def test_the_metrics_of_vllm(monkeypatch):
    metrics = """# TYPE vllm:prefix_cache_hits_total counter
vllm:prefix_cache_hits_total{engine="0",model_name="m"} 1.5e3
vllm:prefix_cache_hits_total{engine="1",model_name="m"} 36.0
vllm:prefix_cache_hits_total{engine="0",model_name="other"} 7.0
vllm:cache_config_info{_block_size_resolved="True",block_size="64",mamba_block_size="8"} 1.0
"""
    monkeypatch.setattr(BlockingClient, "get", lambda self, path: metrics)
    cache = CacheDiscovery(Discovery(BlockingClient("127.0.0.1:1", "m", 1)))
    assert (cache.counter(), cache.block_size) == (("vllm:prefix_cache_hits_total", 1536), 64)


@pytest.mark.parametrize("truncates", [False, True])
def test_an_unstated_context_is_measured(truncates):
    def edit(body, chat):
        body["prompt"] = " ".join(body["prompt"].split()[-500:]) if truncates else body["prompt"]

    with discovering(edit, context=512) as (server, _):
        server.context = None
        assert server.completions.room(300) in range(280, 301)
        assert server.completions.room(2000) in range(430, 513)


def test_at_most_16_requests_at_once_and_cancels():
    with (server := StandIn(seconds_a_token=0.02)).running() as url:
        client, request = BlockingClient(url, "stand-in", 60), Request("hello", stream=True, max_tokens=5)
        assert all(answer.text == " it i" for answer in client.send_all([request] * 40))
        assert 8 < server.most_busy <= 16
        first, second, third = client.send_all(
            [
                request.but(max_tokens=5000, cancel_after_events=3),
                request.but(wait_for=0),
                request.but(max_tokens=5000, cancel_after_seconds=0.05),
            ]
        )
    assert (first.cancelled, first.text, second.ok, third.cancelled) == (True, " it", True, True)
    assert second.sent > first.first_token
    assert (client.used.requests, client.used.completion_tokens) == (43, 205)


def test_both_shapes_of_logprobs_give_the_same_tokens():
    labels = [" a", "bytes:\\xe6"]
    legacy = {"tokens": labels, "token_logprobs": [-1, -2.5], "top_logprobs": [{" b": -3, " a": -1}, None]}
    top = [{"token": " b", "logprob": -3}, {"token": " a", "logprob": -1}, {"token": " a", "logprob": -9}]
    content = [{"token": " a", "logprob": -1, "top_logprobs": top}, {"token": "?", "bytes": [0xE6], "logprob": -2.5}]
    tokens = [Token(" a", -1, {" a": -1, " b": -3}), Token("bytes:\\xe6", -2.5, {})]
    assert read_tokens(legacy) == read_tokens({"content": content}) == tokens
    assert list(read_tokens(legacy)[0].top) == [" a", " b"]
    assert read_tokens({"content": [7, {"bytes": [999], "logprob": "x"}]}) == [Token("", None, {})]
