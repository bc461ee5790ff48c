"""`servecheck trace prepare` on generated chats, with and without shared prefixes: CPU time and peak memory."""

import argparse
import filecmp
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.cost import SERVECHECK, cost_of

_FREE_KEYS = {
    "execution",
    "identity",
    "selection_contract",
    "privacy",
    "model",
    "frontier_csv",
    "real_requests_private",
}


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


def differences(theirs: Path, ours: Path, whole: bool) -> Iterator[str]:
    """Where two bundles differ: in every file if `whole`, and otherwise in the private requests."""
    for path in theirs.glob("*/*/*" if whole else "private/*/*"):
        if not filecmp.cmp(path, ours / path.relative_to(theirs), shallow=False):
            yield str(path.relative_to(theirs))
    if whole:
        manifests = (json.loads((root / "public/manifest.json").read_bytes()) for root in (theirs, ours))
        yield from manifest_differences(*manifests)


def main(arguments=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a preparer in Python, whose bundles must be the same")
    parser.add_argument("--model", help="a tokenizer's folder or name; by default one is trained on the chats' words")
    parser.add_argument("--requests", type=int, default=8000)
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        # The traces are generated in another process, because a child's peak memory starts at its parent's.
        made = cost_of(sys.executable, "-m", "benchmarks.chats", scratch, args.requests, *filter(None, [args.model]))
        print(made.stdout, end="")
        for name in "shared", "unshared":
            ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
            options = "--trace", Path(scratch, f"{name}.jsonl"), "--model", args.model or Path(scratch, "tokenizer")
            options += "--sampling-u-max", "0.25", "--sampling-u-max", "1", "--output-root"
            base = args.baseline and cost_of(sys.executable, args.baseline, *options, theirs)
            for flag in "--redact", "--no-redact":
                cost = cost_of(*SERVECHECK, "trace", "prepare", *options, ours, flag)
                line = f"{name}, {flag}: command {cost.seconds:.1f} s, {cost.mebibytes:.0f} MiB"
                if base:
                    line += f"; baseline {base.seconds:.1f} s, {base.mebibytes:.0f} MiB"
                    line += f"; ratio {base.seconds / cost.seconds:.1f}"
                    line += f", in {cost.mebibytes / base.mebibytes:.0%} of the memory"
                    if different := list(differences(theirs, ours, whole=flag == "--no-redact")):
                        sys.exit(f"{name}, {flag}: differs from the baseline in {', '.join(different)}")
                print(line, flush=True)


if __name__ == "__main__":
    main()
