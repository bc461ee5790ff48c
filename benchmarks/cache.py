"""Cache replay on a generated trace: speed, memory and agreement. Times are CPU seconds on one thread."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from random import Random
from statistics import geometric_mean

import numpy as np
import psutil

from benchmarks.cost import SERVECHECK, cost_of
from servecheck.reference.cache import Options, Policy, miss_curve, model, read_trace, replay, write_trace
from servecheck.reference.cache.q4rt.arrays import ids_of
from servecheck.spec.cache.layouts import DEFAULT_TOP_K, HEADER
from servecheck.vectors.cache.traces import keep_text, random_tokens, trace_bytes

COMMAND = (*SERVECHECK, "cache", "replay")
EXPERTS, TOP_M, TOPIC_TOKENS = 512, 64, 50
BONUSES, TOP_J = (0, 0.5), 2
ORACLE_GENERAL = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next_use", "<i8")])
"""A request in libCacheSim's own binary format."""


def router(tokens, layers):
    """A logit is the sum of an expert's popularity, its fit to the current topic, and noise."""
    rng = np.random.default_rng(0)
    popularity = rng.standard_normal((layers, EXPERTS), np.float32)
    for first in range(0, tokens, TOPIC_TOKENS):
        topic = rng.standard_normal(popularity.shape, np.float32)
        noise = rng.standard_exponential((min(TOPIC_TOKENS, tokens - first), layers, EXPERTS), np.float32)
        logits = 0.7 * (popularity + topic) + noise
        ids = np.argsort(-logits)[..., :TOP_M]
        yield ids, np.take_along_axis(logits, ids, -1)


def run(command, path, options, *more, keep="NONE"):
    six = path, keep, options.capacity, options.policy.value, options.bonus, options.top_j
    return cost_of(*command, *six, *more, OMP_NUM_THREADS="1")


def timed_call(function, path, options):
    """Opening, validating and closing the trace are part of the call."""
    start = time.process_time()
    result = function(read_trace(path), options, threads=1)
    return time.process_time() - start, result


def check_same(options, *lines):
    first, second = (map(float, line.split()) for line in lines)
    if any(abs(a - b) > 1.5e-6 for a, b in zip(first, second, strict=True)):
        sys.exit(f"{options}: the results differ: {lines}")


def speed(path, args):
    """The whole command and the library call, each against the baseline's command. Each runs once."""
    run(COMMAND, path, Options(EXPERTS))  # fills the page cache
    ratios = defaultdict(list)
    for policy, bonus, capacity in product(Policy, BONUSES, args.capacities):
        options = Options(capacity, policy, bonus, TOP_J)
        ours = run(COMMAND, path, options, "--threads", "1")
        call, result = timed_call(replay, path, options)
        check_same(options, ours.stdout, result.line())
        line = f"{policy.label:10} lambda {bonus:<3} capacity {capacity:3}: hit rate {result.hit_rate:.4f}"
        line += f", command {ours.seconds:.3f} s, library {call:.3f} s"
        if args.baseline:
            theirs = run(args.baseline, path, options)
            check_same(options, theirs.stdout, ours.stdout)
            ratios["command"].append(theirs.seconds / ours.seconds)
            ratios["library"].append(theirs.seconds / call)
            line += f", baseline {theirs.seconds:.2f} s, ratios {ratios['command'][-1]:.1f} {ratios['library'][-1]:.1f}"
        print(line, flush=True)
    for name, found in ratios.items():
        print(f"{name} against the baseline: geometric mean {geometric_mean(found):.1f}, least {min(found):.1f}")


def curve(path, _):
    """Compares the time of one pass over all capacities with that of a single replay, both as library calls."""
    for policy in Policy:
        whole, results = timed_call(miss_curve, path, Options(DEFAULT_TOP_K, policy))
        single, result = timed_call(replay, path, Options(128, policy))
        check_same(result.options, result.line(), results[128 - DEFAULT_TOP_K].line())
        print(f"curve {policy.label:10} {len(results)} capacities in {whole:.2f} s, or {whole / single:.1f} replays")


def libcachesim(path, args):
    """Compares LRU with libCacheSim, both as library calls. Its input is converted beforehand and not timed."""
    try:
        from libcachesim import LRU, TraceReader, TraceType
    except ImportError:
        print("libCacheSim: not measured; pip install libcachesim")
        return
    picks, files = ids_of(read_trace(path))[..., :DEFAULT_TOP_K], []
    for layer in range(picks.shape[1]):
        requests = np.ones(len(picks) * DEFAULT_TOP_K, ORACLE_GENERAL)
        requests["id"] = picks[:, layer].ravel()
        files.append(str(path.with_name(f"layer{layer}.bin")))
        requests.tofile(files[-1])
    for capacity in args.capacities:
        start = time.process_time()
        # Its default table of 2^24 buckets would double its time.
        misses = [
            LRU(capacity, hashpower=12).process_trace(TraceReader(file, TraceType.ORACLE_GENERAL_TRACE))[0]
            for file in files
        ]
        theirs = time.process_time() - start
        ours, result = timed_call(replay, path, Options(capacity, warmup=0))
        print(
            f"lru capacity {capacity:3}: library {ours:.2f} s, hit rate {result.hit_rate:.4f}; "
            f"libCacheSim {theirs:.2f} s, hit rate {1 - np.mean(misses):.4f}; ratio {theirs / ours:.1f}"
        )


def peak_mebibytes(*command):
    """The command's peak resident memory, without the pages of mapped files. Linux only."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            usage = process.memory_info()
            peak = max(peak, usage.rss - usage.shared)
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{command} failed")
    return peak / 2**20


def with_ten_copies(path):
    trace, longer = read_trace(path), path.with_name("longer.q4rt")
    with longer.open("wb") as stream:
        stream.write(
            HEADER.build({"layers": trace.layers, "experts": trace.experts, "top_m": trace.top_m, "tokens": 0})
        )
        stream.writelines([trace.records] * 10)
    return ("1x", path), ("10x", longer)


def memory(path, _):
    """Peak memory on the trace, and on a trace ten times as long."""
    for policy, (name, file) in product((Policy.INV_ROUTER, Policy.BELADY), with_ten_copies(path)):
        peak = peak_mebibytes(*COMMAND, file, "NONE", "128", policy.label, "0", "0", "--threads", "2")
        print(f"memory {policy.label:11} {name:4}{peak:7.1f} MiB", flush=True)


def agreement(path, args):
    """Checks that the C core with and without SIMD, the Python model and any baseline agree on small traces."""
    random, small, keep_path = Random(0), path.with_name("small.q4rt"), path.with_name("keep.txt")
    settings = list(product(("smooth", "ties", "zeros"), Policy, BONUSES, (False, True)))
    for logits, policy, bonus, prunes in settings:
        tokens = random_tokens(random, min(args.layers, 3), 48, 32, min(args.tokens, 400), logits, skew=0.1)
        small.write_bytes(trace_bytes(tokens, 48))
        trace, options = read_trace(small), Options(random.randint(11, 20), policy, bonus, TOP_J)
        keep = [random.sample(range(48), 36) for _ in range(trace.layers)] if prunes else None
        result = model.replay(trace, options, keep)
        if not result == replay(trace, options, keep) == replay(trace, options, keep, simd=False):
            sys.exit(f"{logits} logits, {options}: the native core and the model disagree")
        if args.baseline:
            keep_path.write_text(keep_text(keep or []))
            theirs = run(args.baseline, small, options, keep=keep_path if prunes else "NONE")
            check_same(options, theirs.stdout, result.line())
    print(f"agreement: all {len(settings)} runs")


def main(arguments=None):
    measures = {each.__name__: each for each in (speed, curve, libcachesim, memory, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=shlex.split, metavar="CMD", help="a simulator that takes the six arguments")
    parser.add_argument("--tokens", type=int, default=32_000)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--capacities", type=int, nargs="+", default=[32, 128, 256])
    parser.add_argument("--measure", nargs="+", choices=measures, default=list(measures))
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "router.q4rt")
        write_trace(path, EXPERTS, router(args.tokens, args.layers), top_k=DEFAULT_TOP_K)
        for name in args.measure:
            measures[name](path, args)


if __name__ == "__main__":
    main()
