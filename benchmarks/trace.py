"""`servecheck trace prepare` against a baseline preparer: the same bytes, CPU time and peak memory.

python -m benchmarks.trace --baseline prepare_trace.py --model NAME TRACE [TRACE ...]
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

SERVECHECK = (sys.executable, "-P", "-m", "servecheck", "trace", "prepare")
_FREE_KEYS = {
    "execution",
    "identity",
    "selection_contract",
    "privacy",
    "model",
    "frontier_csv",
    "real_requests_private",
}


class Cost(NamedTuple):
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s of CPU, {self.mebibytes:.0f} MiB"


def measure(command: Sequence[str | Path]) -> Cost:
    """Of the whole process, with all its threads."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[1]} exited with status {process.returncode}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))


def manifest_differences(theirs: Any, ours: Any, pointer: str = "", free: bool = False) -> Iterator[str]:
    if isinstance(theirs, list) and len(theirs) == len(ours):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            if key in ours:
                yield from manifest_differences(value, ours[key], f"{pointer}/{key}", free or key in _FREE_KEYS)
            else:
                yield f"{pointer}/{key}"
    elif theirs != ours and not free:
        yield pointer


def differences(theirs: Path, ours: Path) -> Iterator[str]:
    for path in theirs.glob("*/*/*"):
        if not filecmp.cmp(path, ours / path.relative_to(theirs), shallow=False):
            yield str(path.relative_to(theirs))
    yield from manifest_differences(
        *(json.loads((root / "public/manifest.json").read_bytes()) for root in (theirs, ours))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--baseline", type=Path, help="a Python script; without it, only servecheck is measured")
    parser.add_argument("--model", required=True)
    args = parser.parse_args()
    for trace in args.traces:
        options = "--trace", trace, "--model", args.model, "--sampling-u-max", "0.25", "--sampling-u-max", "1"
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
            cost = measure([*SERVECHECK, *options, "--output-root", ours])
            print(f"{trace.name}: servecheck {cost}", flush=True)
            if args.baseline:
                base = measure([sys.executable, args.baseline, *options, "--output-root", theirs])
                if different := list(differences(theirs, ours)):
                    sys.exit(f"{trace.name}: differs from the baseline in {', '.join(different)}")
                ratios = f"{base.seconds / cost.seconds:.2f} times as fast in {cost.mebibytes / base.mebibytes:.0%}"
                print(f"{trace.name}: baseline {base}; the same bytes, {ratios} of the memory", flush=True)


if __name__ == "__main__":
    main()
