"""Random and damaged traces, run through every C engine and the Python model. The sanitizers run it as a script."""

import importlib.util
import sys
from dataclasses import replace
from random import Random


def outcome(function, *arguments, **keywords):
    from servecheck.reference.errors import InputError

    try:
        return function(*arguments, **keywords)
    except InputError as error:
        return str(error)


def each_engine():
    """Makes replay use each engine that this processor can run, in turn."""
    from servecheck.reference.cache.simulator import core

    widest = core.SIMD_BITS
    try:
        for core.SIMD_BITS in (bits for bits in (0, 256, 512) if bits <= widest):
            yield core.SIMD_BITS
    finally:
        core.SIMD_BITS = widest


def check(seed, damaged):
    """Returns the model's result, or its refusal."""
    from servecheck.reference.cache import Options, Policy, miss_curve, model, parse_trace, replay
    from servecheck.vectors.cache.traces import LOGITS, random_tokens, trace_bytes

    random = Random(seed)
    top_m = random.choice([random.randint(1, 20), random.randint(1, 70), 16, 32, 48, 64])
    experts, layers = top_m + random.choice([0, 1, 5, 30, 100, 448]), random.choice([1, 1, 2, 3, 18])
    tokens = random.randint(1, 300 // layers)
    kind = random.choice([name for name in LOGITS if top_m >= 10 or name not in ("brink", "tenths")])
    data = bytearray(trace_bytes(random_tokens(random, layers, experts, top_m, tokens, kind, random.random()), experts))
    for _ in range(random.randint(1, 3) * damaged):
        at = 2 * random.randrange(len(data) // 2 if random.random() < 0.9 else 8)
        near = max(0, at - 2 * random.randrange(top_m))
        data[at : at + 2] = random.choice([random.randbytes(2), data[near : near + 2], b"\0\0", b"\0\x7c", b"\0\xfc"])
    if damaged and random.random() < 0.2:
        del data[random.randrange(len(data)) :]
    trace = outcome(parse_trace, bytes(data))
    if isinstance(trace, str):
        return trace

    top_k = random.randint(1, random.choice([top_m, min(top_m, 10)]))
    options = Options(
        random.randint(top_k, experts + 1),
        random.choice(list(Policy)),
        random.choice([0, 0, 0, 0.1, 0.5, 1, 30, 3e38]),
        random.choice([0, 0, 1, 3, 100]),
        top_k=top_k,
        warmup=random.randrange(tokens) // 2,
        decay=random.choice([0.99, 0.99, 1, 0.5, 1e-3, 1e-100]),
        window=random.randint(1, 70),
    )
    keep = None
    if random.random() < 0.4 and trace.experts < 1000:
        keep = [random.sample(range(trace.experts), random.randint(0, trace.experts)) for _ in range(trace.layers)]
    expected = outcome(model.replay, trace, options, keep)
    for _ in each_engine():
        how = {"threads": random.choice([1, 2, 5])}
        assert outcome(replay, trace, options, keep, **how) == expected, (seed, options, how)
        if options.reroutes:
            continue
        capacities = [options.capacity, top_k, *(random.randint(top_k, experts) for _ in range(3))]
        curve = outcome(miss_curve, trace, options, keep, capacities=capacities, **how)
        each = [outcome(replay, trace, replace(options, capacity=capacity), keep) for capacity in capacities]
        assert curve == (expected if isinstance(expected, str) else each), (seed, options, how)
    return expected


def check_pools(seed):
    """Returns the model's outcome. The picks have gaps and repeats, as a route table's may."""
    import numpy as np

    from servecheck.reference.cache import planner, pool_model
    from servecheck.reference.cache.picks import NO_PICK, Picks
    from servecheck.reference.cache.pools import POOL_POLICIES, Pool, Setting

    random = Random(seed)
    layers, experts, top_k = random.randint(1, 5), random.choice([1, 3, 8, 20, 70]), random.choice([1, 2, 4, 40])
    tokens = random.randint(1, random.choice([8, 80, 3000]) // (layers * top_k) + 2)
    weights = [random.random() ** 3 for _ in range(experts)] + [random.choice([0, 0, 1])]
    ids = random.choices([*range(experts), NO_PICK], weights, k=tokens * layers * (top_k + 1))
    edges = sorted(random.choices(range(tokens + 1), k=random.choice([0, 2, 2, 6])))
    prompts = [(first, end) for first, end in zip(edges[::2], edges[1::2], strict=True) if first < end]
    sizes = {layer: random.choice([1, 7, 8, 50]) << random.choice([0, 0, seed % 2 * 33]) for layer in range(layers)}
    picks = Picks(
        "picks", np.array(ids, np.uint16).reshape(tokens, layers, -1), top_k, experts, range(layers), prompts, sizes
    )
    budget = int(random.random() ** 2 * 1.2 * experts * sum(sizes.values()))
    setting = Setting(budget, random.choice(list(Pool)), random.choice(POOL_POLICIES))
    expected = pool_model.replay_pool(picks, setting)
    assert planner.replay_pool(picks, setting) == expected, (seed, setting)
    return expected


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("servecheck.native.cache", sys.argv[1])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    results = [check(seed, damaged) for seed in range(int(sys.argv[2])) for damaged in (False, True)]
    results += [check_pools(seed) for seed in range(int(sys.argv[2]))]
    print(sys.modules["servecheck.reference.cache.simulator"].core.__file__, len(results))
