"""Each replay starts cold. If it cannot, the figures are void and the server is not blamed."""

import pytest

from tests.mutants.replay.faulty import FAULTS
from tests.mutants.replay.stand_in import StandIn
from tests.replay import traces
from tests.support import rules_with

ONE_BY_ONE = "--concurrency", 1


def test_a_second_replay_gets_new_token_ids(replay, without_text):
    server = StandIn()
    first, second = (replay(without_text, server, *ONE_BY_ONE) for _ in range(2))
    assert (first.code, second.code) == (0, 0) and first.report["seed"] != second.report["seed"]
    assert second.report["figures"]["observed_hit_rate"] == first.report["figures"]["observed_hit_rate"]


def test_a_second_replay_of_text_gets_a_new_salt(replay, with_text, tokenizer):
    server = StandIn(tokenizer=tokenizer, honours_salt=True)
    first, second = (replay(with_text, server, *ONE_BY_ONE) for _ in range(2))
    assert (first.code, second.code) == (0, 0)
    assert second.report["figures"]["observed_hit_rate"] == first.report["figures"]["observed_hit_rate"]


@pytest.mark.parametrize("kind", ["with_text", "without_text"])
@pytest.mark.parametrize("evidence", ["usage", "metrics", "nowhere"])
def test_a_warm_server_voids_the_figures(kind, evidence, request, replay, tokenizer):
    server = StandIn(
        tokenizer=tokenizer, reports_hits_in=evidence, seconds_a_prompt_token=0.002 * (evidence == "nowhere")
    )
    cold, warm = (
        replay(request.getfixturevalue(kind), server, *ONE_BY_ONE, "--seed", 1, "--limit", 4) for _ in range(2)
    )
    assert (cold.code, warm.code, rules_with(warm.report, "failed")) == (0, 2, set())
    figures = warm.report["figures"]
    assert (figures["void"], figures["observed_hit_rate"], figures["ttft_seconds"]["p50"]) == (["warm"], None, None)
    assert ("Restart the server" if kind == "with_text" else "Leave out --seed") in warm.err


def test_a_server_that_kept_only_part_of_the_last_replay_is_warm_too(replay, with_text, tokenizer):
    server = StandIn(tokenizer=tokenizer)
    server.cache.update(list(server.keys(server.encode(list(traces.chats(server))[-1]["prompt"])))[:-2])
    assert replay(with_text, server, *ONE_BY_ONE).code == 2


def test_requests_that_overlap_cannot_all_have_got_their_hit_from_each_other(replay, tmp_path):
    bundle = traces.imported(tmp_path, traces.plain_rows(*[([0, 1, 2], 48, 1)] * 4))
    server = StandIn(first_token_seconds=0.5)
    cold, warm = (replay(bundle, server, "--concurrency", 4, "--seed", 1) for _ in range(2))
    assert (cold.code, warm.code, warm.report["figures"]["void"]) == (0, 2, ["warm"])
    assert "every request found at least 32 tokens cached" in warm.err


@pytest.mark.parametrize("name", ["counts-itself", "a-block-too-many", "more-than-the-prompt", "hit-at-the-start"])
def test_a_seed_excuses_no_false_count(name, replay, without_text):
    done = replay(without_text, StandIn(**FAULTS[name].settings), *ONE_BY_ONE, "--seed", 1)
    assert (done.code, rules_with(done.report, "failed")) == (1, {"trace.replay.cached-tokens"})


def test_no_earlier_run_explains_a_hit_under_a_new_salt_that_works(replay, with_text, tokenizer):
    server = StandIn(lambda answer: answer.serial == 1 and answer.claim(16), tokenizer, honours_salt=True)
    assert replay(with_text, server, *ONE_BY_ONE).code == 1


def test_the_servers_own_warm_up_prompt_may_be_cached(replay, with_text, tokenizer):
    server = StandIn(tokenizer=tokenizer, block=1, honours_salt=False)
    server.cache.update(server.keys(server.encode(next(traces.chats(server))["prompt"])[:5]))
    done = replay(with_text, server, *ONE_BY_ONE, "--strict")
    assert (done.code, done.report["tables"]["requests"][0]["cached_tokens"]) == (0, 5)
