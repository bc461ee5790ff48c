"""Measures the suite's power: `python -m tests.mutants.dspk.score [--seeds N] [--whole | --causes] [NAME ...]`."""

import argparse
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from servecheck import runner
from servecheck.conformance.settings import Settings
from servecheck.reports.summary import broken
from tests.mutants.dspk.faults.transformer import TRANSFORMER
from tests.mutants.dspk.faulty import FAULTS
from tests.mutants.dspk.legal import LEGAL
from tests.mutants.dspk.should_violations import SHOULD_VIOLATIONS
from tests.mutants.dspk.variant import TEST_DOUBLE_PROFILE, command

QUICK_CASES = "not test_drafts.py and not test_sampled.py and not test_generated.py"
"""All but the slow ones: drafts, draws and generated conversations."""


def failures(report):
    """The rule that the report shows first, and every rule that fails."""
    shown = broken(report, report.rules(), ["failed"])
    return shown[0].rule.id if shown else "", {each.rule.id for each in report.rules() if each.status == "failed"}


def blame(name, seed):
    settings = Settings(worker_cmd=command(name), profile="tiny", seed=seed, timeout=3.0)
    return failures(runner.run(["dspk"], settings, keyword=QUICK_CASES))


def measure_causes(pool, names, seed):
    """How well the report points at the one bug. Gives the number of workers that their own rule did not catch."""
    counts, right, missed = [], 0, 0
    for name, (first, failed) in zip(names, pool.map(blame, names, [seed] * len(names)), strict=True):
        own = FAULTS[name].rule
        counts.append(len(failed))
        right, missed = right + (first == own), missed + (own not in failed)
        if failed != {own}:
            print(f"{name} breaks {own}: first {first or 'nothing'}, also {sorted(failed - {first})}", flush=True)
    print(f"{right} of {len(names)} faulty workers fail their own rule first, and {counts.count(1)} fail only one")
    print(f"{statistics.mean(counts):.2f} rules fail on average, and at most {max(counts)}")
    return missed


def complaint(name, seed, whole):
    """What is wrong with the suite's verdict on one worker; empty if nothing is."""
    chosen = (FAULTS | SHOULD_VIOLATIONS | LEGAL)[name]
    rule = chosen.rule
    profile = str(TEST_DOUBLE_PROFILE) if chosen.test_double else "tiny"
    settings = Settings(worker_cmd=command(name), profile=profile, seed=seed, timeout=3.0 if name in FAULTS else 10.0)
    keyword = rule if name not in LEGAL and not whole else ""
    if name in FAULTS and not whole:
        # Each further failure of a noisy drafter takes seconds to prove.
        report = runner.run(["dspk"], settings, keyword=keyword, exit_first=True)
        if report.exit_code == 1 and rule in failures(report)[1]:
            return ""
    report = runner.run(["dspk"], settings, keyword=keyword)
    by_status = {status: set() for status in ("failed", "warned")}
    for result in report.rules():
        by_status.get(result.status, set()).add(result.rule.id)
    if name in FAULTS:
        right = report.exit_code == 1 and rule in by_status["failed"]
    else:
        right = report.exit_code == 0 and by_status["warned"] - set(chosen.also) == ({rule} if rule else set())
    found = [f"{case.id}: {each.rule}: {each}" for case in report.cases for each in case.findings if each.rule != rule]
    return "" if right else "\n    ".join([f"exit code {report.exit_code}", *report.errors[:2], *found[:3]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workers, or the groups faulty, rounding, should and legal")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to try each worker with")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--whole", action="store_true", help="run every case, not only those of the broken rule")
    parser.add_argument("--causes", action="store_true", help="measure which rules fail, and which of them first")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many workers to try at a time")
    options = parser.parse_args()
    exact = [name for name in FAULTS if name not in TRANSFORMER]
    groups = {"faulty": exact, "rounding": TRANSFORMER, "should": SHOULD_VIOLATIONS, "legal": LEGAL}
    outcomes = {"should": "warned of their SHOULD, and passed", "legal": "passed"}
    seeds, wrong, runs = range(options.first_seed, options.first_seed + options.seeds), 0, 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        if options.causes:
            quick = [name for name, each in FAULTS.items() if not each.rule.startswith(("dspk.draft", "pp3q"))]
            if names := [name for name in quick if not options.names or name in options.names]:
                return int(measure_causes(pool, names, options.first_seed) > 0)
            parser.error("no worker with a fault outside drafts and draws has such a name")
        for group, workers in groups.items():
            names = [name for name in workers if not options.names or {name, group} & set(options.names)]
            jobs = {(name, seed): pool.submit(complaint, name, seed, options.whole) for seed in seeds for name in names}
            missed = set()
            for (name, seed), job in jobs.items():
                if job.result():
                    missed.add(name)
                    print(f"WRONG {name}, seed {seed}: {job.result()}", flush=True)
            if names:
                outcome = outcomes.get(group, "caught by their rule")
                print(f"{len(names) - len(missed)} of {len(names)} {group} workers {outcome}", flush=True)
            wrong, runs = wrong + len(missed), runs + len(jobs)
    if not runs:
        parser.error("no worker has such a name")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
