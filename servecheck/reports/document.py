"""The JSON report. `report.schema.json` describes it."""

import json
from dataclasses import asdict
from typing import Any

from servecheck import __version__, spec
from servecheck.conformance.results import CaseResult, Report, Table
from servecheck.reference.secrets import masked

FORMAT = 1


def report_document(report: Report) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "servecheck": __version__,
        "verdict": report.verdict,
        "undecided_musts": report.undecided_musts,
        "seed": report.settings.seed,
        "effort": report.settings.effort,
        "strict": report.settings.strict,
        "spec_versions": {contract: spec.version(contract) for contract in spec.CONTRACTS},
        "targets": _masked(report.targets),
        "errors": _masked(report.problems),
        "rules": [
            {"id": each.rule.id, "level": each.rule.level, "status": each.status, "text": each.rule.text}
            for each in report.rules()
        ],
        "cases": [_case(case) for case in report.cases],
        **({"figures": _masked(report.figures)} if report.figures else {}),
        **({"tables": {table.name: _masked(_rows(table)) for table in report.tables}} if report.tables else {}),
    }


def _masked(value: Any) -> Any:
    """A JSON value with the secrets in its strings masked."""
    if isinstance(value, dict):
        return {key: _masked(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return masked(value) if isinstance(value, str) else value


def _rows(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


def _case(case: CaseResult) -> dict[str, Any]:
    return {
        "id": case.id,
        "rules": case.all_rules,
        "status": case.status,
        "reason": masked(case.reason),
        "cause": case.cause,
        "seconds": round(case.seconds, 3),
        "findings": [_masked(asdict(finding)) for finding in case.findings],
    }


def report_json(report: Report) -> str:
    return json.dumps(report_document(report), indent=1) + "\n"
