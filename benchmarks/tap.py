"""What `servecheck tap` costs: the time that it adds to a round, its CPU time and its memory."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.bare import BareClient, instant_worker
from servecheck.reference.dspk import load_profile
from servecheck.reference.dspk.client import Client, Update
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker

NEW_ROWS = 3
TURNS = 3
PACES = (10, 0), (0, 5), (0, 0)
"""The milliseconds that the engine takes between two rounds, and that the worker takes for one."""
ROUNDS_BETWEEN_RECONNECTS = 500


def cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def measure(rounds: int, *options: str) -> str:
    profile, peak, peaks = load_profile(), 0, []
    rows = b"\x3f" * (NEW_ROWS * profile.row_bytes)
    with serving(Worker(profile)) as address:
        command = [sys.executable, "-m", "servecheck", "tap", "--worker", str(address), *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tap:
            assert tap.stdout
            try:
                with Client(tap.stdout.readline(), profile, timeout=60) as client:
                    start, own_start = cpu_seconds(tap.pid), time.process_time()
                    for done in range(1, rounds + 1):
                        client.step([Update(slot, rows, 7, done * NEW_ROWS) for slot in range(profile.max_slots)])
                        if done % ROUNDS_BETWEEN_RECONNECTS == 0:
                            client.close()  # the next STEP then rebuilds every slot, which is the largest request
                        peak = max(peak, psutil.Process(tap.pid).memory_info().rss)
                        if done in (rounds // 4, rounds):
                            peaks.append(f"{peak >> 20} MiB after {done} rounds")
                    spent, own = cpu_seconds(tap.pid) - start, time.process_time() - own_start
            finally:
                tap.terminate()
            verdict = tap.stdout.read().split()[-1]
    cost = f"{1000 * spent / rounds:.2f} ms of CPU a round, {spent / own:.1f} times the client's and worker's together"
    return f"{cost}; peak {', '.join(peaks)}; {verdict}"


def added_time(rounds: int, pause_ms: float, worker_ms: float, *options: str) -> str:
    """Times the largest decode round, alternately sent straight to a worker and through a tap."""
    times = {"direct": [], "tapped": []}
    with instant_worker(worker_ms / 1000) as address:
        command = [sys.executable, "-m", "servecheck", "tap", "--worker", str(address), *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tap:
            try:
                addresses = {"direct": address, "tapped": Address.parse(tap.stdout.readline())}
                for turn, way in enumerate([*addresses] * TURNS, 1):
                    with contextlib.closing(BareClient(addresses[way], turn)) as client:
                        for _ in range(-(-rounds // TURNS)):
                            times[way].append(client.round_trip(4, 6))
                            if pause_ms:
                                time.sleep(pause_ms / 1000)
            finally:
                tap.terminate()
            assert tap.stdout.read().split()[-1] == "PASSED"
    direct, tapped = map(statistics.median, times.values())
    return f"p50 {direct:.2f} ms direct and {tapped:.2f} ms tapped, so it adds {tapped - direct:.2f} ms"


def main(arguments=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2400)
    rounds = parser.parse_args(arguments).rounds
    print("judging:  ", measure(rounds))
    with tempfile.TemporaryDirectory() as folder:
        capturing = "--capture", f"{folder}/capture.jsonl"
        print("capturing:", measure(rounds, *capturing))
        for label, options in ("judging", ()), ("capturing", capturing):
            for engine_ms, worker_ms in PACES:
                added = added_time(rounds // 8 + 1, engine_ms, worker_ms, *options)
                print(f"{label}, engine {engine_ms} ms, worker {worker_ms} ms: {added}")


if __name__ == "__main__":
    main()
