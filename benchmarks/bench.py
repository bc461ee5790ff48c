"""What `servecheck bench` adds to the round trips that it measures, compared with a bare socket loop."""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.bare import BareClient, instant_worker

SHOWN = (1, 1), (2, 3), (4, 6), (1, 128), (4, 128)


def bench_p50(address, rounds: int) -> dict[tuple[int, int], float]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = ["--worker", str(address), "--rounds", str(rounds), "--deadline-ms", "9000", "--json", report]
        subprocess.run([sys.executable, "-m", "servecheck", "bench", *options], check=True, stdout=subprocess.DEVNULL)
        shapes = json.loads(report.read_text())["figures"]["shapes"]
    uniform = [shape for shape in shapes if shape["kind"] in ("decode", "prefill")]  # the bare client has no others
    return {(shape["requests"], shape["rows"]): shape["p50_ms"] for shape in uniform}


def bare_p50(address, shapes, rounds: int) -> dict[tuple[int, int], float]:
    times = defaultdict(list)
    with contextlib.closing(BareClient(address, 1)) as client:
        for _ in range(rounds):
            for shape in random.sample(shapes, len(shapes)):
                times[shape].append(client.round_trip(*shape))
    return {shape: statistics.median(each) for shape, each in times.items()}


def main(arguments=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args(arguments)
    for worker_ms in (0, 5):
        ours, bare = [], []
        with instant_worker(worker_ms / 1000) as address:
            for _ in range(options.turns):
                ours.append(bench_p50(address, options.rounds))
                bare.append(bare_p50(address, list(ours[0]), options.rounds))
        p50 = {shape: [statistics.median(each[shape] for each in turns) for turns in (ours, bare)] for shape in ours[0]}
        within = sum(mine - theirs < max(0.1, mine / 10) for mine, theirs in p50.values())
        print(f"a worker that takes {worker_ms} ms: {within} of {len(p50)} shapes within 10% or 0.1 ms")
        for requests, rows in SHOWN:
            mine, theirs = p50[requests, rows]
            print(f"  {requests} x {rows:3} rows: bench {mine:.3f} ms, bare {theirs:.3f} ms, {mine - theirs:+.3f} ms")


if __name__ == "__main__":
    main()
