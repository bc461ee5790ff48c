"""What `servecheck tap` costs: its CPU time for a round, and its peak memory as the traffic goes on. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servecheck.reference.dspk import load_profile
from servecheck.reference.dspk.client import Client, Update
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.worker import Worker

NEW_ROWS = 3
ROUNDS_BETWEEN_RECONNECTS = 500


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10


def measure(rounds: int, *options: str) -> str:
    profile, peaks = load_profile(), []
    rows = bytes(NEW_ROWS * profile.row_bytes)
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
                            client.close()  # the resync is a full batch
                        if done in (rounds // 4, rounds):
                            peaks.append(f"{peak_mebibytes(tap.pid)} MiB after {done} rounds")
                    spent, own = cpu_seconds(tap.pid) - start, time.process_time() - own_start
            finally:
                tap.terminate()
            verdict = tap.stdout.read().split()[-1]
    cost = f"{1000 * spent / rounds:.2f} ms of CPU a round, {spent / own:.1f} times the client's and worker's together"
    return f"{cost}; peak {', '.join(peaks)}; {verdict}"


def main(arguments=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2400)
    rounds = parser.parse_args(arguments).rounds
    print("judging:  ", measure(rounds))
    with tempfile.TemporaryDirectory() as folder:
        print("capturing:", measure(rounds, "--capture", f"{folder}/capture.jsonl"))


if __name__ == "__main__":
    main()
