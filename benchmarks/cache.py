"""Cache replay against a baseline simulator: speed, memory and agreement.

python -m benchmarks.cache --baseline PROGRAM --trace big.q4rt [--measure speed memory agreement]

Times are CPU seconds, user and system. Both sides run on one thread, so no time is spent spinning or sharing a core.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from random import Random
from statistics import geometric_mean

import numpy as np

from servecheck.reference.cache import Options, Policy, miss_curve, model, read_keep_map, read_trace, replay
from servecheck.reference.cache.trace import HEADER
from servecheck.spec.cache.constants import DEFAULT_TOP_K, FORMAT_VERSION, MAGIC
from servecheck.vectors.cache.traces import keep_text, random_tokens, trace_bytes

COMMAND = [sys.executable, "-P", "-m", "servecheck", "cache", "replay"]
CAPACITIES, BONUSES, TOP_J = (32, 128, 256), (0, 0.5), 2


def arguments_of(path, options, keep="NONE"):
    return [str(each) for each in (path, keep, options.capacity, options.policy.value, options.bonus, options.top_j)]


def timed_command(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def timed_call(function, path, options):
    """Opening and closing the trace are part of the call."""
    start = time.process_time()
    result = function(read_trace(path), options, threads=1)
    return time.process_time() - start, result


def check_same(line, result):
    if any(abs(float(a) - float(b)) > 1.5e-6 for a, b in zip(line.split(), result.line().split(), strict=True)):
        sys.exit(f"{result.options}: {result.line()}, but the other printed {line}")


def speed(baseline, path):
    experts = read_trace(path).experts
    timed_call(replay, path, Options(experts))  # into the page cache
    ratios, unsteered = [], {}
    print("policy      lambda capacity  baseline  library  command   ratios")
    for policy, bonus, capacity in product(Policy, BONUSES, CAPACITIES):
        options = Options(capacity, policy, bonus, TOP_J)
        theirs, line = timed_command([baseline, *arguments_of(path, options)])
        library, result = timed_call(replay, path, options)
        command, own_line = timed_command([*COMMAND, *arguments_of(path, options), "--threads", "1"])
        check_same(line, result)
        check_same(own_line, result)
        ratios.append((theirs / library, theirs / command))
        if not bonus:
            unsteered[policy, capacity] = theirs, line
        times = f"{theirs:9.2f} {library:8.3f} {command:8.3f}"
        print(f"{policy.label:11} {bonus:6} {capacity:8} {times} {ratios[-1][0]:6.1f} {ratios[-1][1]:5.1f}", flush=True)
    for name, values in zip(("library", "command"), zip(*ratios, strict=True), strict=True):
        print(f"{name}: geometric mean {geometric_mean(values):.1f}, least {min(values):.1f}")

    # One baseline run for each capacity would take hours, so its time is interpolated between five of them.
    sampled = DEFAULT_TOP_K, *CAPACITIES, experts - 1
    for policy in Policy:
        for capacity in sampled[0], sampled[-1]:
            unsteered[policy, capacity] = timed_command([baseline, *arguments_of(path, Options(capacity, policy))])
        ours, curve = timed_call(miss_curve, path, Options(DEFAULT_TOP_K, policy))
        for capacity in sampled:
            check_same(unsteered[policy, capacity][1], curve[capacity - DEFAULT_TOP_K])
        theirs = np.interp(range(DEFAULT_TOP_K, experts), sampled, [unsteered[policy, at][0] for at in sampled]).sum()
        print(f"curve {policy.label:11} baseline {theirs:6.0f}  one pass {ours:5.2f}  {theirs / ours:5.0f}", flush=True)


def memory(_, path):
    """Peak resident memory, mapped pages aside, on the trace and on ten copies of it end to end. Linux only."""
    trace = read_trace(path)
    with tempfile.NamedTemporaryFile(suffix=".q4rt") as longer:
        longer.write(HEADER.pack(MAGIC, FORMAT_VERSION, trace.layers, trace.experts, trace.top_m, 0))
        for _ in range(10):
            longer.write(trace.records)
        longer.flush()
        for policy, (name, file) in product((Policy.INV_ROUTER, Policy.BELADY), (("1x", path), ("10x", longer.name))):
            peak, command = 0, [*COMMAND, *arguments_of(file, Options(128, policy))]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                while process.poll() is None:
                    status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("RssAnon"))])
                    time.sleep(0.01)
            if process.returncode:
                sys.exit(f"{command} failed")
            print(f"memory {policy.label:11} {name:4}{peak / 1024:7.1f} MiB", flush=True)


def agreement(baseline, path):
    """The native core, its portable path, the model and the baseline, on the trace and on two that are full of ties."""
    random, runs = Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        paths, keep_path = [path], Path(scratch, "keep.txt")
        for logits in "ties", "zeros":
            paths.append(Path(scratch, f"{logits}.q4rt"))
            paths[-1].write_bytes(trace_bytes(random_tokens(random, 3, 48, 32, 400, logits, skew=0.1), 48))
        for each, policy, bonus, prunes in product(paths, Policy, BONUSES, (False, True)):
            trace, options = read_trace(each), Options(random.randint(11, 20), policy, bonus, TOP_J)
            groups = [random.sample(range(trace.experts), trace.experts * 3 // 4) for _ in range(trace.layers)]
            keep_path.write_text(keep_text(groups))
            keep = read_keep_map(keep_path, trace) if prunes else None
            result = model.replay(trace, options, keep)
            if not result == replay(trace, options, keep) == replay(trace, options, keep, simd=False):
                sys.exit(f"{each}, {options}: the native core and the model disagree")
            check_same(
                timed_command([baseline, *arguments_of(each, options, keep_path if prunes else "NONE")])[1], result
            )
            runs += 1
    print(f"agreement: all {runs} runs")


def main():
    measures = {each.__name__: each for each in (speed, memory, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", required=True, help="A simulator that takes the six arguments.")
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--measure", nargs="+", choices=measures, default=["speed"])
    arguments = parser.parse_args()
    for name in arguments.measure:
        measures[name](arguments.baseline, arguments.trace)


if __name__ == "__main__":
    main()
