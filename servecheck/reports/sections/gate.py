"""Shows what `gate check` and `gate compare` found: as JSON, as the common report, and in the terminal."""

import json
from collections import Counter
from typing import Any

from servecheck.conformance.results import CaseResult, Report, Status, Table
from servecheck.conformance.settings import Settings
from servecheck.reference.gate import CheckedBundle
from servecheck.reference.gate.compare import Comparison
from servecheck.reference.gate.figures import LATENCIES, PHASES, SPEEDUP
from servecheck.reference.secrets import masked
from servecheck.reports.tables import print_table
from servecheck.spec.rules import find_rule, rules_of

FORMAT = 1
_SKIPPED_RULES = {
    "kv-size": ("gate.config.kv-bytes",),
    "server-log": ("gate.log.lines", "gate.log.order"),
    "model-digest": ("gate.digest.model",),
    "prompt-digest": ("gate.digest.prompt",),
    "binary-digest": ("gate.digest.binary",),
    "context": ("gate.measurement.fits-context",),
    "server-timings": ("gate.stream.server-timings", "gate.doubt.unexplained-wait"),
    "host-limits": ("gate.host.within-limit",),
}
"""For each name in a result's `checks_not_made`, the rules that could not be checked."""


def findings_document(checked: CheckedBundle) -> dict[str, Any]:
    """The output of `gate check --json`, which spec/gate/schemas/findings.schema.json describes."""
    keys = "rule", "file", "line", "pointer", "expected", "actual"
    findings = [
        {key: getattr(finding, key) for key in keys} | {"level": rule.level, "text": rule.text}
        for finding in checked.faults
        for rule in [find_rule(finding.rule)]
    ]
    head = {"format": FORMAT, "bundle": checked.directory, "verdict": "passed" if checked.passed else "failed"}
    return head | {"strict": checked.strict, "findings": findings, "result": checked.result}


def comparison_document(
    old: CheckedBundle, new: CheckedBundle, comparison: Comparison | None, verdict: str | None
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "verdict": verdict,
        "old": findings_document(old),
        "new": findings_document(new),
        "changes": [change._asdict() for change in comparison.changes] if comparison else [],
        "regressions": [change.figure for change in comparison.regressions] if comparison else [],
        "workload_differences": comparison.workload_differences if comparison else [],
    }


def json_text(document: dict[str, Any]) -> str:
    return masked(json.dumps(document, indent=1)) + "\n"


def gate_report(checked: CheckedBundle, min_speedup: float | None = None) -> Report:
    """A case for each finding. The other rules are listed only for a pass, since one fault can hide another."""
    report = Report(Settings(strict=checked.strict), targets={"gate": checked.directory})
    seen: Counter[str] = Counter()
    for finding in checked.faults:
        seen[name := f"{finding.rule} {finding.where}"] += 1
        # GitLab shows only one JUnit case of each name.
        unique_name = name if seen[name] == 1 else f"{name} ({seen[name]})"
        report.cases.append(CaseResult(unique_name, (finding.rule,), Status.PASSED, (finding,)))
    if result := checked.result:
        not_made = [f"{name}-digest" for name in ("model", "prompt", "binary") if not result[f"{name}_digest_verified"]]
        skipped = {
            rule for name in not_made + result.get("checks_not_made", []) for rule in _SKIPPED_RULES.get(name, ())
        }
        for rule in rules_of("gate").values():
            if rule.id in skipped:
                report.cases.append(CaseResult(rule.id, (rule.id,), Status.NOT_APPLICABLE, reason="no evidence for it"))
            elif rule.id == "gate.summary.min-speedup" and min_speedup is None:
                report.cases.append(CaseResult(rule.id, (rule.id,), Status.NOT_APPLICABLE, reason="no limit was given"))
            elif rule.side == "bundle" and not any(finding.rule == rule.id for finding in checked.faults):
                report.cases.append(CaseResult(rule.id, (rule.id,), Status.PASSED))
        columns = [name for key, spread in LATENCIES.items() for name in (f"mean_{key}", spread)]
        rows = [[phase, *(result[phase][name] for name in columns)] for phase in PHASES]
        report.tables.append(Table("latencies", ("request", *columns), rows))
        speedup = f"the first token came {result['prefix_extension'][SPEEDUP]:.2f} times as fast with the prefix cached"
        report.figures["speedup"] = {"summary": speedup}
    return report


def print_comparison(comparison: Comparison) -> None:
    rows = [
        (figure, f"{old:.3f}", f"{new:.3f}", f"{change:+.1f}%", f"{noise:.1f}%", verdict)
        for figure, old, new, change, noise, verdict in comparison.changes
    ]
    print_table([("figure", "old", "new", "change", "noise", "verdict"), *rows])
