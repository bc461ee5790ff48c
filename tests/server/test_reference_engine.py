"""The reference server's engine, stepped by hand without HTTP."""

import asyncio
import json
import random
from collections import Counter

import numpy as np
import pytest

from servecheck.reference.server import tokenizer
from servecheck.reference.server.engine import Engine
from servecheck.reference.server.options import Options
from servecheck.reference.server.requests import parse
from servecheck.reference.server.sampling import Sampler
from servecheck.reference.server.text import ReplyText


def words(count, seed=0):
    return "".join(f" {word}" for word in random.Random(seed).choices(tokenizer.WORDS, k=count))


def request(options, **body):
    fields = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 0, **body}
    return parse(json.dumps(fields).encode(), False, options)


def answers(engine, *bodies):
    """Runs the requests together. Gives each one's sequence and logprobs."""
    queues = [asyncio.Queue() for _ in bodies]
    sequences = [engine.submit(request(engine.options, **body), q)[0] for body, q in zip(bodies, queues, strict=True)]
    while engine.running or engine.waiting:
        engine.step()
    logprobs = [[token.logprob for _ in range(q.qsize()) for token in q.get_nowait().tokens] for q in queues]
    return list(zip(sequences, logprobs, strict=True))


def assert_plain(answer, prompt):
    [(plain, logprobs)] = answers(Engine(Options(speculate=0)), {"prompt": prompt, "max_tokens": len(answer[1])})
    assert answer[0].tokens == plain.tokens
    assert answer[1] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("block_size", [1, 16])
def test_hits_chunks_and_drafts_leave_the_answer_alone(block_size):
    engine, prompt = Engine(Options(block_size=block_size, chunk=7)), words(40) + words(9, seed=2)
    answers(engine, {"prompt": words(40) + words(9, seed=1)})
    [answer] = answers(engine, {"prompt": prompt})
    assert answer[0].cached == 40 // block_size * block_size
    assert_plain(answer, prompt)


def test_preempted_sequences_end_as_they_do_alone_and_return_their_blocks():
    engine, prompts = Engine(Options(context=128, pool_tokens=128)), [words(20, seed) for seed in range(6)]
    for answer, prompt in zip(
        answers(engine, *({"prompt": p, "max_tokens": 50} for p in prompts)), prompts, strict=True
    ):
        assert_plain(answer, prompt)
    assert engine.counters["preemptions"]
    assert engine.counters["accepted_tokens"]
    assert len(engine.pool.free) == engine.options.blocks


def test_a_prefix_is_shared_only_within_a_salt_and_a_model_and_until_it_is_evicted():
    engine = Engine(Options(context=128, pool_tokens=128))

    def cached(**fields):
        return answers(engine, {"prompt": words(17), "max_tokens": 1, **fields})[0][0].cached

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 16, 0, 16]
    assert cached(model="reference-adapter-1") == 0
    answers(engine, {"prompt": words(127, seed=1), "max_tokens": 1})
    assert cached() == 0


def test_echo_scores_a_token_as_it_was_scored_when_generated():
    engine = Engine(Options(chunk=8))
    [(first, logprobs)] = answers(engine, {"prompt": words(20), "temperature": 1, "seed": 1})
    [(again, _)] = answers(engine, {"prompt": first.tokens, "echo": True, "max_tokens": 1})
    assert [each.logprob for each in again.prompt_scores[20:]] == pytest.approx(logprobs, abs=1e-3)


def test_verified_drafts_follow_the_target_distribution():
    sampler = Sampler(request(Options(), prompt="a", temperature=1, seed=0), 0)
    target, drafter = np.log([[0.6, 0.3, 0.1]] * 2), np.log([0.1, 0.2, 0.7])
    counts = Counter(next(sampler.verify([sampler.draft(drafter, 0)], target, 0)) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_text_holds_back_a_possible_stop_and_half_a_character():
    reply, pieces = ReplyText(["bé!"]), []
    for byte in "abébé!".encode():
        stopped = reply.add(byte, may_stop=True)
        pieces.append(reply.take(finished=stopped))
    assert pieces == ["a", "", "", "", "bé", "", "", ""]
    assert stopped
