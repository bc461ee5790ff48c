"""`servecheck trace replay` against a server without a model: send lag, peak memory, and CPU for each token.

python -m benchmarks.replay [--aiperf PROGRAM] [--scale 1]
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.cost import SERVECHECK, cost_of

ROOT = Path(__file__).parent.parent
TOKENIZER = ROOT / "examples/trace/tokenizer"
BLOCK, CONCURRENCY = 512, 8
RATE, LAG_PROMPT, MEMORY_PROMPT, CPU_PROMPT, CPU_OUTPUT = 100, 2048, 8192, 256, 1000


@contextlib.contextmanager
def serving(*options):
    command = [sys.executable, ROOT / "tests/mutants/replay/stand_in.py", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def bundle(folder, count, prompt_tokens, output_tokens, text=False):
    """Requests that share nothing, as a Poisson process."""
    root, rng, moment, blocks = Path(tempfile.mkdtemp(dir=folder)), random.Random(0), 0.0, -(-prompt_tokens // BLOCK)
    with (trace := root / "trace.jsonl").open("w") as stream:
        for number in range(count):
            moment += rng.expovariate(RATE)
            row = {"chat_id": number, "parent_chat_id": -1, "timestamp": moment, "sampling_u": 1}
            row |= {"input_length": prompt_tokens, "output_length": output_tokens}
            row["hash_ids"] = list(range(number * blocks, (number + 1) * blocks))
            if text:  # each of these is one token, for the example's tokenizer as for the server
                row["prompt"] = "".join(rng.choices("QXZJ%&@#", k=prompt_tokens))
            stream.write(json.dumps(row) + "\n")
    how = ("prepare", "--model", TOKENIZER) if text else ("import", "--format", "bailian")
    options = "--trace", trace, "--output-root", root / "bundle", "--source-block-size", BLOCK, "--sampling-u-max", 1
    cost_of(*SERVECHECK, "trace", *how, *options)
    return root / "bundle"


def replay(made, url, *options):
    return *SERVECHECK, "trace", "replay", made, "--url", url, *options


def send_lag(folder, count):
    made, report = bundle(folder, count, LAG_PROMPT, 32), folder / "report.json"
    with serving("--seconds-a-token", 0.01) as url:
        cost_of(*replay(made, url, "--json", report))
    lags = json.loads(report.read_text())["figures"]["send_lag_seconds"]
    shown = ", ".join(f"{name} {1000 * seconds:.2f} ms" for name, seconds in lags.items())
    print(f"send lag of {count} requests at {RATE} a second: {shown}", flush=True)


def memory(folder, count):
    for kind, text in ("token ids", False), ("text", True):
        for requests in (count, 10 * count):
            made = bundle(folder, requests, MEMORY_PROMPT, 2, text)
            with serving("--block", BLOCK) as url:
                peak = cost_of(*replay(made, url, "--concurrency", CONCURRENCY)).mebibytes
            print(f"{requests} prompts of {MEMORY_PROMPT} tokens, as {kind}: {peak:.1f} MiB", flush=True)


def cpu_seconds(command):
    """Of a whole tree of processes, whether or not a parent waits for them. Each is read ten times a second."""
    seconds = {}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while True:
            has_ended = process.status() == psutil.STATUS_ZOMBIE
            for each in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    seconds[each.pid] = sum(each.cpu_times()[:2])
            if has_ended:
                break
            time.sleep(0.1)
        if process.wait():
            log.seek(0)
            sys.exit(f"{log.read()}{command[0]} failed")
    return sum(seconds.values())


def cpu(folder, count, aiperf):
    def ours(url, output_tokens):
        return cpu_seconds(replay(bundle(folder, count, CPU_PROMPT, output_tokens), url, "--concurrency", CONCURRENCY))

    def theirs(url, output_tokens):
        results = folder / f"aiperf-{output_tokens}"
        options = f"--model stand-in --url {url} --endpoint-type completions --streaming --use-legacy-max-tokens"
        options += f" --concurrency {CONCURRENCY} --request-count {count} --isl {CPU_PROMPT} --osl {output_tokens}"
        # All that makes it cheaper.
        options += " --use-server-token-count --ui-type none --no-gpu-telemetry --no-server-metrics"
        options += " --workers-max 1 --record-processors 1"
        spent = cpu_seconds([aiperf, "profile", *options.split(), "--tokenizer", TOKENIZER, "--artifact-dir", results])
        done = json.loads((results / "profile_export_aiperf.json").read_text())
        if (done["request_count"]["avg"], done["output_sequence_length"]["avg"]) != (count, output_tokens):
            sys.exit("aiperf did other work")
        return spent

    for name, measure in {"servecheck": ours, **({"aiperf": theirs} if aiperf else {})}.items():
        with serving() as first, serving() as second:
            short, long = measure(first, 1), measure(second, CPU_OUTPUT)
        whole, more = long / CPU_OUTPUT / count, (long - short) / (CPU_OUTPUT - 1) / count
        each = f"{1e6 * whole:.0f} us a token in all, {1e6 * more:.0f} us for each further one"
        print(f"{name}: {long:.2f} CPU s for {count * CPU_OUTPUT} tokens, {each}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--aiperf", metavar="PROGRAM", help="Also measure this aiperf's CPU time.")
    parser.add_argument("--only", choices=("lag", "memory", "cpu"))
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the numbers of requests.")
    options = parser.parse_args(arguments)
    parts = {"lag": (send_lag, 1500), "memory": (memory, 150), "cpu": (cpu, 96, options.aiperf)}
    with tempfile.TemporaryDirectory() as folder:
        for name, (part, count, *others) in parts.items():
            if options.only in (None, name):
                part(Path(folder), max(round(count * options.scale), 1), *others)


if __name__ == "__main__":
    main()
