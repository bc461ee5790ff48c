"""`servecheck gate check` against the shell checker: the same results, and the time of each whole command.

python -m benchmarks.gate --baseline verify_gate.sh --make-bundle make_bundle.py

The baseline uses the first jq on PATH.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

OURS = (sys.executable, "-P", "-m", "servecheck", "gate", "check")
Words = Sequence[str | Path]


def output_of(*words: str | Path) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(command: Words) -> tuple[float, float]:
    """Wall and CPU seconds."""
    wall, cpu = time.perf_counter(), cpu_seconds()
    output_of(*command)
    return time.perf_counter() - wall, cpu_seconds() - cpu


def make_bundle(generator: Path, folder: Path, *options: str) -> Words:
    output_of(sys.executable, generator, folder, *options)
    return folder, folder / "inputs" / "gem"


def require_same_result(baseline: Words, bundle: Words, label: str) -> None:
    theirs, ours = (json.loads(output_of(*checker, *bundle)) for checker in (baseline, OURS))
    if theirs != ours:
        sys.exit(f"{label}: the results differ:\n{theirs}\n{ours}")


def race(baseline: Words, bundle: Words, label: str, runs: int) -> None:
    require_same_result(baseline, bundle, label)
    rounds = [(timed([*baseline, *bundle]), timed([*OURS, *bundle])) for _ in range(runs)]
    for index, clock in enumerate(("wall", "CPU")):
        theirs, ours = (statistics.median(each[index] for each in side) for side in zip(*rounds, strict=True))
        print(f"{label}, {clock}: baseline {theirs:.3f} s, servecheck {ours:.3f} s, {theirs / ours:.1f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="the shell checker")
    parser.add_argument("--make-bundle", type=Path, required=True, help="the generator of its bundles")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    baseline = "sh", options.baseline
    print(output_of("jq", "--version").strip())
    with tempfile.TemporaryDirectory() as scratch:
        for schema in "1234":
            bundle = make_bundle(options.make_bundle, Path(scratch, schema), "--schema-version", schema)
            require_same_result(baseline, bundle, f"gate schema {schema}")
            print(f"gate schema {schema}: the same result")
        race(baseline, bundle, "ordinary bundle", options.runs)
        large = make_bundle(options.make_bundle, Path(scratch, "large"), "--model-bytes", str(1 << 30))
        race(baseline, large, "1 GiB model", options.runs)


if __name__ == "__main__":
    main()
