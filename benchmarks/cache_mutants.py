"""Mutation testing: how many one-token changes to a C++ simulator's source the cache suite's basic cases catch.

python -m benchmarks.cache_mutants --source cache_replay.cpp

Only the cases that the unchanged source passes count. The changes that no case catches are printed. Review each one,
since many of them do not change the simulator's behaviour.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from random import Random

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.generated import INPUTS_PER_CASE, RANDOM_CASES
from servecheck.conformance.cache.target import CacheInput, CacheRun
from servecheck.conformance.cases import Violation
from servecheck.conformance.process.command import Completed
from servecheck.vectors.store import load

SWAPS = {
    " < ": (" <= ", " > "),
    " <= ": (" < ",),
    " > ": (" >= ", " < "),
    " >= ": (" > ", " == "),
    " == ": (" != ",),
    " != ": (" == ",),
    " + ": (" - ",),
    " - ": (" + ",),
    " * ": (" / ",),
    " / ": (" * ",),
    " += ": (" = ",),
    " *= ": (" = ",),
    " && ": (" || ",),
    " || ": (" && ",),
    "std::min": ("std::max",),
    "std::max": ("std::min",),
    "double ": ("float ",),
    "<double>": ("<float>",),
    "(double)": ("(float)",),
    "float ": ("double ",),
    "vector<int> ": ("vector<uint16_t> ",),
    "k_used": ("(k_used + 1)", "(k_used - 1)"),
    "chosen[i]": ("rec.ids[i]",),
}
NUMBER = re.compile(r"(?<![\w.%])(0x[0-9a-f]+|\d+\.\d+f?|\d+e-?\d+f?|\d+)(?![\w.])")
COMPILE = ["g++", "-O0", "-w", "-ffp-contract=off"]


def near_numbers(text):
    if "x" in text or text.isdigit():
        return [str(int(text, 0) + step) for step in (1, -1) if int(text, 0) + step >= 0]
    value, suffix = float(text.rstrip("f")), "f" * text.endswith("f")
    return [f"{each!r}{suffix}" for each in ([value * 1.01, value * 0.99] if value else [0.02])]


def mutants(lines):
    for number, line in enumerate(lines):
        if line.startswith(("#", "//")) or "fprintf" in line:
            continue
        changes = [(match, new) for old in SWAPS for match in re.finditer(re.escape(old), line) for new in SWAPS[old]]
        changes += [(match, new) for match in NUMBER.finditer(line) for new in near_numbers(match[0])]
        yield from ((number, line[: match.start()] + new + line[match.end() :]) for match, new in changes)
        if line.endswith(";") and not re.match(
            r"(const |std::|u?int|float|double|bool|char|auto|long|\})", line.strip()
        ):
            yield number, ";"


def passes(program, trial, arguments):
    try:
        ended = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace", timeout=10)
    except subprocess.TimeoutExpired:
        return False
    done = Completed((), ended.returncode, ended.stdout, ended.stderr)
    if done.crash:
        return False
    if trial.expect["outcome"] == "refusal" or (trial.expect.get("may_refuse") and judge.refused(done)):
        return judge.refused(done)
    try:
        judge.check_result(CacheRun(trial.input, trial.expect, done), done)
    except Violation:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--sample", type=int, default=40, help="Try this many mutants, chosen at random.")
    arguments = parser.parse_args()
    lines = arguments.source.read_text().splitlines()
    chosen = list(mutants(lines))
    Random(0).shuffle(chosen)
    trials = [CacheInput.of(vector) for vector in load("cache", "valid")]
    trials += [CacheInput.of(vector) for vector in load("cache", "refusal") if vector.id.startswith("capacity")]
    for recipe in RANDOM_CASES:
        random = Random(f"0:{recipe.id}")
        trials += [recipe.trial(random) for _ in range(INPUTS_PER_CASE)]

    with tempfile.TemporaryDirectory() as scratch:
        header, program = Path(scratch, "all.h"), Path(scratch, "simulator")
        header.write_text("".join(f"{line}\n" for line in lines if line.startswith("#include")))
        subprocess.run([*COMPILE, "-x", "c++-header", header], check=True)

        def builds(source):
            command = [*COMPILE, "-include", header, "-x", "c++", "-", "-o", program]
            return subprocess.run(command, input="\n".join(source).encode(), capture_output=True).returncode == 0

        command_lines = {id(trial): trial.write(Path(scratch)) for trial in trials}

        def outcomes(trials):
            return ((trial, passes(program, trial, command_lines[id(trial)])) for trial in trials)

        if not builds(lines):
            parser.error("the source does not compile")
        trials = sorted((trial for trial, passed in outcomes(trials) if passed), key=lambda trial: len(trial.trace))
        built = caught = 0
        for number, line in chosen[: arguments.sample]:
            if not builds([*lines[:number], line, *lines[number + 1 :]]):
                continue
            built += 1
            if killer := next((trial for trial, passed in outcomes(trials) if not passed), None):
                caught += 1
                trials = [killer, *(trial for trial in trials if trial is not killer)]
            else:
                print(f"survived ({caught}/{built}), line {number + 1}: {lines[number]}  =>  {line}", flush=True)
    print(f"caught {caught} of {built} mutants that compile, with {len(trials)} runs")


if __name__ == "__main__":
    main()
