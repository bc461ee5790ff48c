"""Measures the client suite's power: `python -m tests.mutants.client.score [--seed N] [NAME ...]`."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from servecheck import runner
from servecheck.conformance.settings import Settings
from tests.mutants.client.faulty import FAULTS, SHOULD_VIOLATIONS
from tests.mutants.client.legal import LEGAL
from tests.mutants.client.variant import command

GROUPS = {"faulty": FAULTS, "should-violating": SHOULD_VIOLATIONS, "legal": LEGAL}


def wrong_verdict(name, seed=0, keyword=""):
    """What is wrong with the suite's verdict on one client; empty if nothing is."""
    rule = (FAULTS | SHOULD_VIOLATIONS | LEGAL)[name].rule
    settings = Settings(client_cmd=command(name), seed=seed, strict=True)
    report = runner.run(["client"], settings, keyword=keyword or rule, exit_first=True)
    found = [(case.id, finding) for case in report.cases for finding in case.findings]
    if rule in {finding.rule for _, finding in found} if rule else report.exit_code == 0:
        return ""
    lines = [f"{case}: {finding.rule}: {finding}" for case, finding in found[:3]]
    return "\n    ".join([f"exit code {report.exit_code}", *report.errors[:2], *lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="clients, or the groups faulty, should-violating and legal")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many clients to try at a time")
    options = parser.parse_args()
    if unknown := set(options.names).difference(GROUPS, *GROUPS.values()):
        parser.error(f"no client is named {', '.join(sorted(unknown))}")
    wrong = 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for group, clients in GROUPS.items():
            names = [name for name in clients if not options.names or {name, group} & set(options.names)]
            right = len(names)
            for name, text in zip(names, pool.map(partial(wrong_verdict, seed=options.seed), names), strict=True):
                if text:
                    right, wrong = right - 1, wrong + 1
                    print(f"WRONG {name}: {text}", flush=True)
            if names:
                outcome = "passed" if group == "legal" else "caught by their rule"
                print(f"{right} of {len(names)} {group} clients {outcome}", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
