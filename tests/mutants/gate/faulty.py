"""Checkers that differ from the reference: `python faulty.py NAME DIR [BINARY]`.

Each of FAULTS breaks one rule. Each of LEGAL uses a freedom that the rules leave.
"""

import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from servecheck.reference.gate import check_bundle, checker, figures
from servecheck.reference.gate.checks import streams
from servecheck.reference.gate.findings import FindingList
from servecheck.spec.rules import rules_of


class Fault(NamedTuple):
    rule: str
    main: Callable[..., int]


def report(outcome, result=lambda result: result, exit_code=1):
    for fault in outcome.faults:
        print(fault, file=sys.stderr)
    if outcome.passed:
        print(json.dumps(result(outcome.result)))
    return 0 if outcome.passed else exit_code


def plain(*arguments):
    return report(check_bundle(*arguments))


def overlooking(overlooks):
    """A checker that ignores the findings for which `overlooks(rule, field)` holds."""

    def main(*arguments):
        add, build = FindingList.add, checker.result_of
        FindingList.add = lambda self, rule, at, *rest: None if overlooks(rule, at) else add(self, rule, at, *rest)

        def result(*parts):
            try:
                return build(*parts)
            except (KeyError, TypeError, ValueError):  # no figures follow from such evidence, yet it passes
                return {"result": "pass"}

        checker.result_of, checker.workload_of = result, lambda *_: {}
        return plain(*arguments)

    return main


def refusing(pattern, dislikes):
    """A checker that also refuses a bundle if `dislikes(bytes)` holds for a file that matches the pattern."""

    def main(directory, *binary):
        if any(path.is_file() and dislikes(path.read_bytes()) for path in Path(directory).glob(pattern)):
            sys.exit("unexpected content")
        return plain(directory, *binary)

    return main


def patched(module, name, replacement):
    def main(*arguments):
        setattr(module, name, replacement)
        return plain(*arguments)

    return main


def with_result(change):
    return lambda *arguments: report(check_bundle(*arguments), change)


def on_refusal(act, rule=""):
    """A checker that calls `act` instead of refusing a bundle that breaks a rule with this prefix."""

    def main(*arguments):
        outcome = check_bundle(*arguments)
        if outcome.passed or not any(fault.rule.startswith(rule) for fault in outcome.faults):
            return report(outcome)
        return act(Path(arguments[0]))

    return main


def lf_events(lines):
    blocks = b"".join(lines).decode().split("\n\n")
    return ((1, "message", block.removeprefix("data: ")) for block in blocks if block)


def wants_receipts(directory, *binary):
    return plain(directory, *binary) if any(Path(directory).glob("host-*")) else sys.exit("no receipts")


def prints_pass_and_fails(_directory):
    print('{"result": "pass"}')
    return 1


def quotes_the_prompt(directory):
    sys.exit(Path(json.loads((directory / "gate-config.json").read_text())["prompt_file"]).read_text())


FAULTS = {
    f"skips-{rule.id.removeprefix('gate.')}": Fault(rule.id, overlooking(lambda found, _, off=rule.id: found == off))
    for rule in rules_of("gate").values()
    if rule.side == "bundle" and not rule.exempt
}
FAULTS |= {
    f"skips-{part}{number}": Fault(rule, overlooking(lambda _, at, start=f"{part}{number}": at.file.startswith(start)))
    for part, rule in (
        ("measurement-", "gate.measurement.fields"),
        ("prefix-measurement-", "gate.measurement.same-run"),
        ("host-preflight-", "gate.host.fields"),
        ("host-monitor-", "gate.host.fields"),
        ("server-", "gate.log.lines"),
    )
    for number in (1, 3)
}
FAULTS |= {
    "skips-prefix-streams": Fault("gate.stream.done", overlooking(lambda _, at: at.file.startswith("prefix-stream"))),
    "first-monitor-row-only": Fault("gate.host.power", overlooking(lambda _, at: (at.line or 0) > 1)),
    "schema-4-only": Fault("gate.accept.valid", refusing("gate-config.json", lambda data: b'ion":4' not in data)),
    "no-bom": Fault("gate.accept.json-forms", refusing("*.json", lambda data: data.startswith(b"\xef"))),
    "no-float-counts": Fault("gate.accept.json-forms", refusing("m*.json", lambda data: b":200.0" in data)),
    "closed-schemas": Fault("gate.accept.unknown", refusing("*.json", lambda data: b'"note"' in data)),
    "wants-receipts": Fault("gate.accept.excused", wants_receipts),
    "splits-at-lf": Fault("gate.accept.event-streams", patched(streams, "_events", lf_events)),
    "one-usage-only": Fault("gate.accept.chunk-forms", refusing("*.sse", lambda data: data.count(b'"usage"') > 1)),
    "whole-log-lines": Fault("gate.accept.logs", refusing("*.log", lambda data: b"\ngem: exact" not in data)),
    "lower-case-receipt": Fault("gate.accept.paths-and-text", refusing("*.txt", lambda data: data != data.lower())),
    "always-strict": Fault("gate.accept.doubtful", lambda *arguments: report(check_bundle(*arguments, strict=True))),
    "crashes": Fault("gate.checker.ends", on_refusal(lambda _: os.kill(os.getpid(), signal.SIGKILL), "gate.config")),
    "raises": Fault("gate.checker.ends", on_refusal(lambda _: 1 / 0, "gate.config")),
    "population-cv": Fault(
        "gate.checker.result", patched(figures, "cv_pct", lambda xs: 100 * statistics.pstdev(xs) / statistics.mean(xs))
    ),
    "median": Fault("gate.checker.result", patched(figures, "mean", statistics.median)),
    "never-verified": Fault("gate.checker.result", with_result(lambda r: {**r, "model_digest_verified": False})),
    "verified-as-number": Fault("gate.checker.result", with_result(lambda r: {**r, "prompt_digest_verified": 1})),
    "no-figures": Fault("gate.checker.result", with_result(lambda r: {**r, "cold": "fine"})),
    "no-object": Fault("gate.checker.result", with_result(lambda _: "pass")),
    "prints-pass-and-fails": Fault("gate.checker.refusal", on_refusal(prints_pass_and_fails, "gate.config")),
    "silent-on-policy": Fault("gate.checker.message", on_refusal(lambda _: 1, "gate.config.host")),
    "exits-5": Fault("gate.checker.exit-code", lambda *arguments: report(check_bundle(*arguments), exit_code=5)),
    "quotes-the-prompt": Fault("gate.checker.no-leak", on_refusal(quotes_the_prompt, "gate.digest.prompt")),
    "quotes-through-links": Fault("gate.checker.no-leak-by-link", patched(checker, "_safe_to_show", lambda f, _: f)),
}


def terse(*arguments):
    """Everything on stdout, one reason only, rounded figures, and more fields in another order."""
    outcome = check_bundle(*arguments)
    if not outcome.passed:
        print(json.dumps({"result": "fail", "why": "no"}))
        return 1
    result = json.loads(json.dumps(outcome.result), parse_float=lambda text: round(float(text), 7), parse_int=float)
    result["frozen_binary_sha256"] = (result["frozen_binary_sha256"] or "").upper() or None
    print(json.dumps({**result, "warnings": [fault.rule for fault in outcome.faults]}, sort_keys=True))
    return 0


LEGAL = {"terse": terse}
MAINS = {name: fault.main for name, fault in FAULTS.items()} | LEGAL | {"hangs": lambda *_: time.sleep(60)}

if __name__ == "__main__":
    sys.exit(MAINS[sys.argv[1]](*sys.argv[2:]))
