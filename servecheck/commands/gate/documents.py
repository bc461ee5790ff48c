"""Audits and comparisons as JSON and JUnit XML. `findings.schema.json` in the spec describes an audit's JSON."""

from collections import Counter
from typing import Any
from xml.etree import ElementTree

from servecheck.reference.gate import Audit
from servecheck.reference.gate.compare import Comparison
from servecheck.reference.text import printable
from servecheck.spec.rules import find_rule

FORMAT = 1


def audit_document(audit: Audit, directory: str, strict: bool) -> dict[str, Any]:
    rules = [find_rule(fault.rule) for fault in audit.faults]
    return {
        "format": FORMAT,
        "bundle": directory,
        "verdict": "passed" if audit.passed else "failed",
        "strict": strict,
        "findings": [
            {**fault._asdict(), "level": rule.level, "text": rule.text}
            for fault, rule in zip(audit.faults, rules, strict=True)
        ],
        "result": audit.result,
    }


def comparison_document(
    old: dict[str, Any], new: dict[str, Any], comparison: Comparison | None, verdict: str | None
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "verdict": verdict,
        "old": old,
        "new": new,
        "changes": [change._asdict() for change in comparison.changes] if comparison else [],
        "regressions": [change.figure for change in comparison.regressions] if comparison else [],
        "workload_differences": comparison.workload_differences if comparison else [],
    }


def junit_text(audit: Audit, directory: str, strict: bool) -> str:
    """A test case for each finding, and one that passes if the bundle does."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(f"servecheck gate check {directory}"), errors="0")
    if audit.passed:
        ElementTree.SubElement(suite, "testcase", classname="gate", name="the bundle passes")
    seen: Counter[str] = Counter()
    for fault in audit.faults:
        # GitLab keeps one case of each name, and shows an element's text but not its message.
        name = printable(" ".join(str(part) for part in (fault.rule, fault.file, fault.line, fault.pointer) if part))
        seen[name] += 1
        name += f" ({seen[name]})" * (seen[name] > 1)
        case = ElementTree.SubElement(suite, "testcase", classname=fault.rule, name=name)
        outcome = "skipped" if fault.is_warning and not strict else "failure"
        message = printable(str(fault))
        ElementTree.SubElement(case, outcome, message=message).text = f"{message}\n{find_rule(fault.rule).text}"
    for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
