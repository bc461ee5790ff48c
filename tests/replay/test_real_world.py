"""`trace replay` gives every figure that it can on servers that refuse, ignore or report things as real ones do."""

import random

import pytest

from servecheck.reference.openai import caching
from tests.mutants.replay.faulty import drop, miscount, usage
from tests.mutants.replay.stand_in import StandIn
from tests.replay import traces
from tests.support import rules_with

ONE_BY_ONE = "--concurrency", 1
OPTIONAL_FIELDS = "ignore_eos", "min_tokens", "cache_salt"


def stops_early(answer):
    drop(1)(answer)
    miscount("completion_tokens", -1)(answer)


@pytest.mark.parametrize("pace", [ONE_BY_ONE, ("--speed", 1)])
@pytest.mark.parametrize("kind", ["with_text", "without_text"])
def test_like_transformers_it_refuses_fields_and_ids_and_sends_no_done(kind, pace, request, replay, tokenizer):
    server = StandIn(drop(-1), tokenizer, refuses=(*OPTIONAL_FIELDS, "ids"), reports_hits_in="nowhere")
    done = replay(request.getfixturevalue(kind), server, *pace)
    figures = done.report["figures"]
    assert (done.code, rules_with(done.report, "failed")) == (1, {"trace.replay.done"})
    assert figures["requests"] == figures["timed"] == figures["timed_and_failed"] == traces.REQUESTS
    assert figures["ttft_seconds"]["p50"] > 0 and figures["repeated_prompt"]["cold_seconds"] > 0
    assert "refuses ignore_eos, min_tokens" in done.out and "vLLM" not in done.out


def test_like_ollama_it_wraps_prompts_and_ends_replies_early(replay, with_text, tokenizer):
    def quirk(answer):
        miscount("prompt_tokens", 20)(answer)
        stops_early(answer)

    done = replay(with_text, StandIn(quirk, tokenizer, reports_hits_in="nowhere"), *ONE_BY_ONE)
    assert rules_with(done.report, "failed") == {"trace.replay.prompt-tokens", "trace.replay.completion-tokens"}
    assert done.report["figures"]["timed"] == traces.REQUESTS and "ended 24 of its replies early" in done.out


@pytest.mark.parametrize("refused", ["completions", "ids"])
def test_chat_or_words_keep_the_traces_sharing(refused, replay, without_text):
    done = replay(without_text, StandIn(refuses=(refused,)), *ONE_BY_ONE, "--strict")
    figures = done.report["figures"]
    assert (done.code, figures["request_form"]["chat"]) == (0, refused == "completions")
    assert figures["observed_hit_rate"] == pytest.approx(figures["predicted_hit_rate"], abs=0.05)
    assert rules_with(done.report, "undecided") == {"trace.replay.prompt-tokens", "trace.replay.no-bos"}


def test_a_chat_server_that_cuts_prompts_short_fails(replay, without_text):
    server = StandIn(usage(prompt_tokens=8), refuses=("completions",))
    assert "trace.replay.prompt-tokens" in rules_with(replay(without_text, server, *ONE_BY_ONE).report, "failed")


@pytest.mark.parametrize("evidence", ["usage", "metrics"])
@pytest.mark.parametrize("block", [1, 48, 64])
def test_the_prediction_uses_the_servers_block_size(block, evidence, replay, without_text):
    done = replay(without_text, StandIn(block=block, reports_hits_in=evidence), *ONE_BY_ONE)
    figures = done.report["figures"]
    assert figures["block_size"] == block and figures["observed_hit_rate"] == figures["predicted_hit_rate"]
    assert figures["observed_hit_rate_source"] == ("usage" if evidence == "usage" else "vllm:prefix_cache_hits_total")


def test_counts_that_are_all_even_by_chance_do_not_double_the_block_size(replay, without_text, monkeypatch):
    def words(count, _=None):
        """The stand-in has a token for each byte, and only the third and fourth words from the end have odd sizes."""
        start = "".join(random.choices("abcdefgh", k=5))
        return " ".join([start, *["xyz"] * (count - 5), "xy", "xy", "xyz", "xyz"])

    monkeypatch.setattr(caching, "random_words", words)
    assert replay(without_text, StandIn(block=1), *ONE_BY_ONE).report["figures"]["block_size"] == 1


@pytest.mark.parametrize("evidence", ["usage", "metrics"])
def test_a_cache_that_is_off_fails_a_strict_run(evidence, replay, without_text):
    done = replay(without_text, StandIn(caches=False, reports_hits_in=evidence), *ONE_BY_ONE, "--strict")
    assert (done.code, rules_with(done.report, "warned")) == (1, {"trace.replay.cache-hits"})


def test_prompts_that_share_less_than_a_block_say_nothing_about_the_cache(replay, tmp_path):
    rows = traces.plain_rows(*[([0, 1, number], 48, 1) for number in range(2, 12)])
    done = replay(traces.imported(tmp_path, rows), StandIn(block=128), *ONE_BY_ONE, "--strict")
    assert (done.code, rules_with(done.report, "undecided")) == (0, {"trace.replay.cache-hits"})


def test_requests_beyond_the_context_are_left_out_and_counted(replay, tmp_path):
    rows = traces.plain_rows(([1], 16, 4), ([2, 3], 32, 5), ([4, 5], 32, 4))
    done = replay(traces.imported(tmp_path, rows), StandIn(context=36), *ONE_BY_ONE)
    assert [row["csv_line"] for row in done.report["tables"]["requests"]] == [2, 4]
    assert (done.code, done.report["figures"]["too_long"]) == (0, 1) and "1 left out as longer" in done.out


def test_false_counts_enter_no_hit_rate(replay, without_text):
    done = replay(without_text, StandIn(lambda answer: answer.claim(10_000)), *ONE_BY_ONE)
    assert (done.code, done.report["figures"]["observed_hit_rate"]) == (1, None)
