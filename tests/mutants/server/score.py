"""Measures the suite's power: `python -m tests.mutants.server.score [--noise NOISE] [--seeds N] [NAME ...]`."""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from servecheck import runner
from servecheck.conformance.settings import Settings
from tests.mutants.server.faulty import FAULTS, SHOULD_VIOLATIONS
from tests.mutants.server.legal import LEGAL
from tests.mutants.server.variant import NOISES, command

GROUPS = {
    "faulty": (FAULTS, "caught by their rule"),
    "warned": (SHOULD_VIOLATIONS, "warned of their SHOULD, and passed"),
    "legal": (LEGAL, "passed"),
}


def complaint(name, noise, seed, whole):
    """What is wrong with the suite's verdict on one server; empty if nothing is."""
    chosen = (FAULTS | SHOULD_VIOLATIONS | LEGAL)[name]
    settings = Settings(server_cmd=command(name, noise), seed=seed)
    if name in FAULTS and not whole:
        # Proving a fault takes many trials, so the first failure ends the run if it is of the right rule.
        report = runner.run(["server"], settings, keyword=chosen.rule, exit_first=True)
        if any(each.rule.id == chosen.rule and each.status == "failed" for each in report.rules()):
            return ""
    report = runner.run(["server"], settings, keyword="" if whole else chosen.rule)
    failed, warned = (
        {each.rule.id for each in report.rules() if each.status == status} for status in ("failed", "warned")
    )
    if name in FAULTS:
        right = report.exit_code == 1 and chosen.rule in failed
    else:
        right = report.exit_code == 0 and warned - set(chosen.also) == {chosen.rule} - {""}
    found = [f"{case.id}: {each.rule}: {each}" for case in report.cases for each in case.findings]
    return "" if right else "\n    ".join([f"exit code {report.exit_code}", *report.errors[:2], *found[:3]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"servers, starts of rule ids, or the groups {', '.join(GROUPS)}")
    parser.add_argument("--noise", choices=NOISES, default="low", help="the rounding to add to each server")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to try each server with")
    parser.add_argument("--whole", action="store_true", help="run every case, not only those of the broken rule")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many servers to try at a time")
    options = parser.parse_args()

    def is_chosen(name, server, group):
        return not options.names or any(each in (name, group) or server.rule.startswith(each) for each in options.names)

    wrong, runs = 0, 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for group, (servers, outcome) in GROUPS.items():
            names, started = [name for name in servers if is_chosen(name, servers[name], group)], time.monotonic()
            trials = [(name, options.noise, seed, options.whole) for seed in range(options.seeds) for name in names]
            jobs, missed = {trial: pool.submit(complaint, *trial) for trial in trials}, set()
            for (name, _, seed, _), job in jobs.items():
                if job.result():
                    missed.add(name)
                    print(f"WRONG {name}, seed {seed}: {job.result()}", flush=True)
            if names:
                seconds = time.monotonic() - started
                print(f"{len(names) - len(missed)} of {len(names)} {group} servers {outcome}, in {seconds:.0f} s")
            wrong, runs = wrong + len(missed), runs + len(jobs)
    if not runs:
        parser.error("no server has such a name")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
