"""The JSON report. `report.schema.json` describes it."""

import json
from dataclasses import asdict
from typing import Any

from servecheck import __version__, spec
from servecheck.conformance.results import CaseResult, Report, Table

FORMAT = 1


def report_document(report: Report) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "servecheck": __version__,
        "verdict": report.verdict,
        "seed": report.settings.seed,
        "effort": report.settings.effort,
        "strict": report.settings.strict,
        "spec_versions": {contract: spec.version(contract) for contract in spec.CONTRACTS},
        "targets": report.targets,
        "errors": report.problems,
        "rules": [
            {"id": each.rule.id, "level": each.rule.level, "status": each.status, "text": each.rule.text}
            for each in report.rules()
        ],
        "cases": [_case(case) for case in report.cases],
        **({"figures": report.figures} if report.figures else {}),
        **({"tables": {table.name: _rows(table) for table in report.tables}} if report.tables else {}),
    }


def _rows(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


def _case(case: CaseResult) -> dict[str, Any]:
    return {
        "id": case.id,
        "rules": case.all_rules,
        "status": case.status,
        "reason": case.reason,
        "cause": case.cause,
        "seconds": round(case.seconds, 3),
        "findings": [asdict(finding) for finding in case.findings],
    }


def report_json(report: Report) -> str:
    return json.dumps(report_document(report), indent=1) + "\n"
