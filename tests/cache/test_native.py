"""The C core, compared with the simulator in plain Python, and its checks on its arguments."""

import os
import subprocess
import sys
import sysconfig
from array import array
from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from servecheck.reference.cache import (
    Options,
    Policy,
    Record,
    miss_curve,
    model,
    parse_trace,
    planner,
    replay,
    simulator,
)
from servecheck.reference.cache.importing import picks_of
from servecheck.reference.cache.pools import Setting
from servecheck.reference.errors import InputError, UsageError
from servecheck.vectors.cache.traces import expanded, random_tokens, trace_bytes
from tests.cache import differential
from tests.support import ROOT


@pytest.fixture(params=[0, 256, 512])
def _engine(request, monkeypatch):
    if request.param > simulator.core.SIMD_BITS:
        pytest.skip("this processor cannot run it")
    monkeypatch.setattr(simulator.core, "SIMD_BITS", request.param)


@pytest.mark.parametrize("batch", range(4))
def test_engines_and_curves_agree_with_the_model(batch):
    results = [differential.check(seed, damaged=False) for seed in range(60 * batch, 60 * batch + 60)]
    assert sum(result.misses > 0 for result in results) > 20


def test_pools_agree_with_the_model():
    outcomes = [differential.check_pools(seed) for seed in range(300)]
    assert sum(0 < each.total.hits < each.total.lookups for each in outcomes) > 150


def test_damaged_traces_get_the_same_error_as_from_the_model():
    refusals = [each for seed in range(200) if isinstance(each := differential.check(seed, damaged=True), str)]
    for cause in "out of range", "twice", "logit", "header":
        assert any(cause in refusal for refusal in refusals)


@pytest.mark.usefixtures("_engine")
def test_distinct_ids_are_never_reported_as_repeated():
    ids = [Random(token).sample(range(512), 64) for token in range(2000)]
    trace = parse_trace(trace_bytes([[Record(each, [0] * 64)] for each in ids], 512))
    assert replay(trace, Options(512)).tokens == 2000 - 64


@pytest.mark.usefixtures("_engine")
@pytest.mark.parametrize("top_m", [2, 8, 15, 16, 17, 31, 32, 33, 49, 64, 65])
def test_every_repeated_pair_is_found(top_m):
    names = Random(top_m).sample(range(512), top_m)
    for first, second in combinations(range(top_m), 2):
        ids = [*names[:second], names[first], *names[second + 1 :]]
        with pytest.raises(InputError, match="appears twice"):
            replay(parse_trace(trace_bytes([[Record(ids, [0] * top_m)]], 512)), Options(1, top_k=1, warmup=0))


@pytest.mark.usefixtures("_engine")
@pytest.mark.parametrize("top_m", [2, 8, 9, 10, 16, 17, 18, 64])
def test_a_bad_value_is_found_at_every_rank(top_m):
    for rank in range(top_m):
        ids, logits = list(range(top_m)), [-float(each) for each in range(top_m)]
        bad_logits = [float("nan"), float("inf"), float("-inf"), *[logits[rank - 1] + 0.5] * (rank > 0)]
        records = [Record(ids, [*logits[:rank], bad, *logits[rank + 1 :]]) for bad in bad_logits]
        records += [Record([*ids[:rank], bad, *ids[rank + 1 :]], logits) for bad in (99, 0x8000, 0xFFFF)]
        for record in records:
            with pytest.raises(InputError, match=r"token 0, layer 0: .*rank"):
                replay(parse_trace(trace_bytes([[record]], 99)), Options(1, bonus=1, top_k=1, warmup=0))


@pytest.mark.parametrize("policy", Policy)
def test_the_most_experts_on_a_trace_too_long_for_exact_keys(policy):
    random = Random(policy.value)
    names = [*range(65515, 65535), *range(10)]
    tokens = [[Record([names[e] for e in ids], logits)] for ((ids, logits),) in random_tokens(random, 1, 30, 17, 200)]
    trace = parse_trace(expanded(trace_bytes(tokens, 65535, tokens=0), [[0, 200, 170]]))
    options = Options(6, policy, top_k=3)
    expected = model.replay_layer(trace.layer(0), range(65535), options)
    assert replay(trace, options).layers == replay(trace, options, simd=False).layers == (expected,)
    assert miss_curve(trace, options, capacities=[6])[0].layers == (expected,)


def test_a_curve_covers_every_capacity_and_refuses_lambda():
    trace, options = parse_trace(trace_bytes(random_tokens(Random(0), 2, 20, 12, 99), 20)), Options(10, Policy.EMA)
    assert miss_curve(trace, options) == [replay(trace, replace(options, capacity=each)) for each in range(10, 21)]
    with pytest.raises(UsageError, match="only at lambda 0"):
        miss_curve(trace, replace(options, bonus=0.5))


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 71},
        {"end_layer": 2},
        {"top_k": 13},
        {"capacity": 9},
        {"policy": 6},
        {"bonus": 1.0},
        {"counts": array("Q")},
        {"keep": array("H", [20] * 20)},
        {"keep": array("H", [0])},
        {"stop": bytearray()},
    ],
    ids=str,
)
def test_the_binding_refuses_a_job_that_does_not_fit(change, monkeypatch):
    run = simulator.core.run
    monkeypatch.setattr(simulator.core, "run", lambda **job: run(**job | change))
    with pytest.raises(ValueError, match="do not agree"):
        replay(parse_trace(trace_bytes(random_tokens(Random(0), 1, 20, 12, 70), 20)), Options(12))


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 71},
        {"top_k": 25},
        {"stride": 0},
        {"policy": 2},
        {"prompts": array("I", [0, 71])},
        {"prompts": array("I", [0, 5, 4, 6])},
        {"sizes": array("Q")},
        {"sizes": array("Q", [0])},
        {"counts": array("Q")},
        {"stop": bytearray()},
    ],
    ids=str,
)
def test_the_binding_refuses_a_pool_that_does_not_fit(change, monkeypatch):
    run = planner.core.run_pool
    monkeypatch.setattr(planner.core, "run_pool", lambda **job: run(**job | change))
    picks = picks_of(parse_trace(trace_bytes(random_tokens(Random(0), 1, 20, 12, 70), 20)), 10).with_sizes([1])
    with pytest.raises(ValueError, match="do not agree"):
        planner.replay_pool(picks, Setting(12))


@pytest.mark.sanitizers
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    library = tmp_path / "cache.so"
    flags = "-std=c11 -O1 -g -ffp-contract=off -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover"
    sources = sorted((ROOT / "native").glob("*.c"))
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", *flags.split(), include, "-shared", "-fPIC", *sources, "-o", library], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # With Python's own allocator, a read past the end of a small trace would go unseen.
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-P", differential.__file__, library, "200"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{library} 600\n"), done.stderr
