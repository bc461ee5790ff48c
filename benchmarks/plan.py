"""Shared pools on a generated trace: speed beside libCacheSim, and memory. Times are CPU seconds on one thread."""

import argparse
import csv
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.cache import EXPERTS, ORACLE_GENERAL, peak_mebibytes, router, with_ten_copies
from benchmarks.cost import SERVECHECK
from servecheck.reference.cache import write_trace
from servecheck.reference.cache.importing import Source
from servecheck.reference.cache.planner import replay_pool
from servecheck.reference.cache.pools import POOL_POLICIES, Setting
from servecheck.spec.cache.layouts import DEFAULT_TOP_K

SHARES = 0.03, 0.25, 0.6
"""The budgets, as shares of all experts."""
THEIR_NAMES = {"lru": "LRU", "lfu": "LFU", "belady": "Belady"}


def sizes_of(layers):
    return [(2_600_000, 3_100_000, 4_200_000)[layer % 3] for layer in range(layers)]


def write_requests(picks, path):
    """The same lookups in libCacheSim's own binary format, which also holds each one's next use."""
    ids = picks.ids[..., : picks.top_k]
    keys = (ids + EXPERTS * np.arange(ids.shape[1])[:, None]).ravel()
    requests = np.ones(len(keys), ORACLE_GENERAL)
    requests["id"], requests["size"], requests["next_use"] = (
        keys + 1,
        np.array(picks.expert_bytes())[keys // EXPERTS],
        -1,
    )
    order = np.argsort(keys, kind="stable")
    again = keys[order[1:]] == keys[order[:-1]]
    requests["next_use"][order[:-1][again]] = order[1:][again] + 1
    requests.tofile(path)


def speed(path, args):
    """Both as library calls. Our time includes opening and checking the trace; their input is converted beforehand."""
    try:
        import libcachesim
    except ImportError:
        libcachesim = None
        print("libCacheSim: not measured; pip install libcachesim")
    sizes, requests = sizes_of(args.layers), str(path.with_name("requests.bin"))
    if libcachesim:
        write_requests(Source(path).read().with_sizes(sizes), requests)
    for policy, share in product(POOL_POLICIES, SHARES):
        budget, start = int(share * EXPERTS * sum(sizes)), time.process_time()
        outcome = replay_pool(Source(path).read().with_sizes(sizes), Setting(budget, policy=policy))
        ours, millions = time.process_time() - start, outcome.total.lookups / 1e6
        line = f"{policy.label:6} {share:4.0%}: {millions / ours:5.1f} M lookups/s, hit rate {outcome.hit_rate:.4f}"
        if libcachesim:
            start = time.process_time()
            cache = getattr(libcachesim, THEIR_NAMES[policy.label])(budget, hashpower=16)
            missed, _ = cache.process_trace(
                libcachesim.TraceReader(requests, libcachesim.TraceType.ORACLE_GENERAL_TRACE)
            )
            theirs = time.process_time() - start
            line += f"; libCacheSim {millions / theirs:4.1f} M/s, hit rate {1 - missed:.4f}; ratio {theirs / ours:.1f}"
        print(line, flush=True)


def memory(path, _):
    """The command's peak memory on the trace, and on a trace ten times as long."""
    for policy, (name, file) in product(POOL_POLICIES, with_ten_copies(path)):
        options = "--budgets", "16GiB", "--expert-bytes", "3MB", "--policies", policy.label, "--threads", "1"
        options += "--top-k", str(DEFAULT_TOP_K)
        print(f"memory {policy.label:7}{name:4}{peak_mebibytes(*SERVECHECK, 'cache', 'plan', file, *options):7.1f} MiB")


def published(routes, curve):
    """Compares our hit rates with the curve that BigMoeOnEdge publishes beside a route trace."""
    picks, gaps = Source(routes).read(), []
    for row in csv.DictReader(curve.read_text().splitlines()):
        if row["policy"] != "random":
            pool = "per-layer" if row["policy"].startswith("layer") else "shared"
            setting = Setting(int(row["budget_mib"]) << 20, pool, row["policy"].removeprefix("layer") or "lru")
            outcome = replay_pool(picks, setting)
            gaps.append(abs(100 * outcome.hit_rate - float(row["hit_pct_cum"])))
            gaps.append(abs(100 * outcome.decode_hit_rate - float(row["hit_pct_decode"])))
    print(f"published: {len(gaps)} hit rates, at most {max(gaps):.4f} points apart")
    if max(gaps) > 0.1:
        sys.exit("the results differ")


def main(arguments=None):
    measures = {each.__name__: each for each in (speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8_000)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--measure", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--published", type=Path, nargs=2, metavar=("ROUTES", "CURVE"), help="check these instead")
    args = parser.parse_args(arguments)
    if args.published:
        published(*args.published)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "router.q4rt")
        write_trace(path, EXPERTS, router(args.tokens, args.layers), top_k=DEFAULT_TOP_K)
        for name in args.measure:
            measures[name](path, args)


if __name__ == "__main__":
    main()
