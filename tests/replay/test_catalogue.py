"""`trace replay` fails every faulty server under the rule that it breaks, and passes every legal one."""

import pytest

from servecheck.vectors.store import load
from tests.mutants.replay.faulty import FAULTS
from tests.mutants.replay.legal import LEGAL
from tests.mutants.replay.stand_in import StandIn
from tests.replay import traces
from tests.support import rules_with
from tests.trace.samples import TOKENIZER

CACHE_FAULTS = [name for name, fault in FAULTS.items() if fault.rule.endswith("cached-tokens")]


@pytest.mark.parametrize("name", FAULTS)
def test_faulty_server_fails(name, replay, without_text):
    rule, settings = FAULTS[name]
    timeout = 1 if rule.endswith("in-time") else 60
    done = replay(without_text, StandIn(first_token_seconds=0.01, **settings), "--concurrency", 4, "--timeout", timeout)
    assert (done.code, rules_with(done.report, "failed")) == (1, {rule})
    failed = [row for row in done.report["tables"]["requests"] if rule.rpartition(".")[2] in row["broken_rules"]]
    assert done.report["figures"]["failed"] == len(failed) > 0
    if name in ("busy-once", "stalls", "half-a-chunk", "error-chunk-then-whole", "early-done", "cut", "no-finish"):
        assert {row["latency_seconds"] for row in failed} == {None}
    assert 0 <= (done.report["figures"]["observed_hit_rate"] or 0) < 1


@pytest.mark.parametrize("name", CACHE_FAULTS)
def test_false_hits_are_caught_in_text_too(name, replay, with_text, tokenizer):
    server = StandIn(tokenizer=tokenizer, first_token_seconds=0.01, **FAULTS[name].settings)
    done = replay(with_text, server, "--concurrency", 2 if "overlap" in name else 1)
    assert (done.code, rules_with(done.report, "failed")) == (1, {"trace.replay.cached-tokens"})


@pytest.mark.parametrize("excess", [0, 1])
def test_a_turn_that_leaves_the_reply_out_is_held_to_the_token(excess, replay, tokenizer, tmp_path):
    server = StandIn(lambda answer: answer.claim(answer.cached and answer.cached + excess), tokenizer, block=1)
    (first,) = traces.chats(server, 1)
    length = len(server.encode(prompt := f"{first['prompt']}\nmore"))
    ids = [*first["hash_ids"][: first["input_length"] // 16], *range(100, 200)][: -(-length // 16)]
    second = first | {"chat_id": 1, "prompt": prompt, "input_length": length, "hash_ids": ids}
    assert replay(traces.prepared(tmp_path, [first, second], TOKENIZER), server, "--concurrency", 1).code == excess


@pytest.mark.parametrize("name", LEGAL)
def test_legal_server_passes(name, replay, with_text, without_text, tokenizer):
    for bundle, concurrency in (without_text, 4), *[(with_text, 1), (with_text, 8)] * ("quirk" not in LEGAL[name]):
        done = replay(bundle, StandIn(tokenizer=tokenizer, **LEGAL[name]), "--concurrency", concurrency)
        assert (done.code, done.report["figures"]["requests"]) == (0, traces.REQUESTS), done.out
        assert rules_with(done.report, "warned") == ({"trace.replay.no-bos"} if name == "bos" else set())


@pytest.mark.parametrize("vector", load("trace", "replays"), ids=lambda vector: vector.id)
def test_vector(vector, replay, tmp_path):
    exchanges = vector.input["exchanges"]

    def scripted(answer):
        if answer.serial > len(exchanges):  # a probe after the replay
            return
        exchange = exchanges[answer.serial - 1]
        answer.status, answer.content_type = exchange["status"], exchange["content_type"]
        answer.parts, answer.ending = [exchange["body"].encode()], "tidy" if exchange["ends"] else "hang"

    rows = traces.plain_rows(*[(each["blocks"], each["input_length"], each["output_length"]) for each in exchanges])
    timeout = 60 if all(each["ends"] for each in exchanges) else 0.5
    done = replay(traces.imported(tmp_path, rows), StandIn(scripted), "--concurrency", 1, "--timeout", timeout)
    broken = [[f"trace.replay.{n}" for n in row["broken_rules"].split()] for row in done.report["tables"]["requests"]]
    assert broken == vector.expect["broken"]
