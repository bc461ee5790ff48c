"""The time of `servecheck gate check` as a whole command, alone or beside another checker.

python -m benchmarks.gate [--baseline "sh verify_gate.sh"] [--runs 5]
"""

import argparse
import hashlib
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from servecheck.vectors.gate.builder import BundleBuilder
from servecheck.vectors.gate.unpack import BINARY, unpack_vector

OURS = (sys.executable, "-P", "-m", "servecheck", "gate", "check")
BUNDLES = {"ordinary": (16, 1), "4,000 tokens a response": (4000, 1), "1 GiB model": (16, 1024)}
"""The tokens of a response, and the model's MiB."""


def make_bundle(root, tokens, model_mib):
    """Returns a checker's arguments."""
    builder, block, digest = BundleBuilder(max_tokens=tokens), Random(0).randbytes(1 << 20), hashlib.sha256()
    for _ in range(model_mib):
        digest.update(block)
    builder.files["gate-config.json"]["model_sha256"] = digest.hexdigest()
    arguments = unpack_vector({"edits": [], "arguments": [builder.bundle, BINARY]}, root, builder.texts())
    with (root / builder.model_file).open("wb") as model:
        model.writelines([block] * model_mib)
    return arguments


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def result_of(command):
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def timed(command):
    """CPU and wall seconds."""
    cpu, wall = cpu_seconds(), time.perf_counter()
    result_of(command)
    return cpu_seconds() - cpu, time.perf_counter() - wall


def race(label, commands, runs):
    ours, *others = map(result_of, commands)  # this also fills the caches
    if any(theirs != ours for theirs in others):
        sys.exit(f"{label}: the results differ:\n{ours}\n{others[0]}")
    rounds = [[timed(command) for command in commands] for _ in range(runs)]
    for index, clock in enumerate(("CPU", "wall")):
        ours, *others = (statistics.median(each[index] for each in side) for side in zip(*rounds, strict=True))
        beside = "".join(f", baseline {theirs:.2f} s, {theirs / ours:.1f} times as fast" for theirs in others)
        print(f"{label}, {clock}: servecheck {ours:.2f} s{beside}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", metavar="CMD", help="Another checker, which is run as CMD DIR BINARY.")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    checkers = [OURS, *([shlex.split(options.baseline)] if options.baseline else [])]
    with tempfile.TemporaryDirectory() as scratch:
        # An installed package has its bytecode, which a clone may lack.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{scratch}/bytecode")
        for number, (label, shape) in enumerate(BUNDLES.items()):
            arguments = make_bundle(Path(scratch, str(number)), *shape)
            race(label, [[*checker, *arguments] for checker in checkers], options.runs)


if __name__ == "__main__":
    main()
