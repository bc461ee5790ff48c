"""`servecheck trace import`, `verify`, `report` and `export` on a long trace without text: CPU time and peak memory."""

import argparse
import json
import random
import shlex
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.cost import SERVECHECK, cost_of

BLOCK = 512


def write_trace(path: Path, requests: int) -> None:
    """In Mooncake's format, with about 12,000 tokens a prompt. Two requests in five continue an earlier one."""
    rng, ids, prompts = random.Random(0), count(1), []
    with path.open("w") as stream:
        for number in range(requests):
            start = rng.choice(prompts[-500:])[:-1] if prompts and rng.random() < 0.4 else [0]
            prompts.append(prompt := start + [next(ids) for _ in range(1 + int(rng.expovariate(1 / 14)))])
            length = BLOCK * len(prompt) - rng.randrange(BLOCK)
            row = {"timestamp": 300 * number, "input_length": length, "output_length": 300, "hash_ids": prompt}
            stream.write(json.dumps(row) + "\n")


def main(arguments=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=shlex.split, help="the command of another release of servecheck")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, in place of the generated one")
    parser.add_argument("--requests", type=int, default=12_000)
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        if not (trace := args.trace):
            write_trace(trace := Path(scratch, "trace.jsonl"), args.requests)
        commands = {
            "import": ("import", "--format", "mooncake", "--trace", trace, "--output-root", bundle),
            "verify": ("verify", bundle),
            "report": ("report", bundle),
            "export to Frontier": ("export", bundle, "--format", "frontier", "--output", Path(scratch, "a.csv")),
            "export to Mooncake": ("export", bundle, "--format", "mooncake", "--output", Path(scratch, "a.jsonl")),
        }
        for name, words in commands.items():
            # The other release works on a bundle of its own, since it may not know this one's format.
            its_words = (Path(scratch, "theirs") if word == bundle else word for word in words)
            base = args.baseline and cost_of(*args.baseline, "trace", *its_words)
            for more in [(), ("--capacities",)] if name == "report" else [()]:
                cost = cost_of(*SERVECHECK, "trace", *words, *more)
                line = f"{' '.join([name, *more])}: {cost.seconds:.1f} s, {cost.mebibytes:.0f} MiB"
                if base:
                    line += f"; baseline {base.seconds:.1f} s, {base.mebibytes:.0f} MiB"
                    line += f"; ratio {base.seconds / cost.seconds:.1f}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
