"""The suite passes a legal preparer, and names the rule that a faulty one breaks."""

import json

import pytest

from servecheck import runner
from servecheck.conformance.settings import Settings
from servecheck.reports.document import report_json
from servecheck.spec.rules import Level, find_rule
from tests.mutants.trace.faulty import FAULTS, LEGAL, command
from tests.support import rules_with, run_suite


def test_a_legal_preparer_passes_every_rule(tmp_path):
    code, report = run_suite(tmp_path, "--trace-cmd", command(tmp_path), "--strict", "--seed", 5)
    assert code == 0
    assert {rule["status"] for rule in report["rules"]} == {"passed"}


def test_every_fault_still_applies(tmp_path):
    for fault in FAULTS.values():
        command(tmp_path, fault)
        compile((tmp_path / "preparer.py").read_text(), "preparer.py", "exec")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_by_its_rule(tmp_path, name):
    fault = FAULTS[name]
    report = json.loads(
        report_json(runner.run(settings=Settings(trace_cmd=command(tmp_path, fault)), keyword=fault.rule))
    )
    assert fault.rule in rules_with(report, "failed" if find_rule(fault.rule).level is Level.MUST else "warned")


@pytest.mark.slow
@pytest.mark.parametrize("name", LEGAL)
def test_any_ids_that_do_not_depend_on_the_text_conform(tmp_path, name):
    code, report = run_suite(tmp_path, "--trace-cmd", command(tmp_path, LEGAL[name]), "-k", "ids_do_not_depend")
    assert (code, rules_with(report, "passed")) == (0, {"trace.privacy.opaque-ids"})


def test_a_preparer_without_the_extra_options_only_gets_a_warning(tmp_path):
    preparer = command(tmp_path, FAULTS["other-flag"])
    code, report = run_suite(tmp_path, "--trace-cmd", preparer, "-k", "redact")
    assert code == 0
    assert rules_with(report, "warned") == {"trace.command.extra-options"}
    assert rules_with(report, "not-applicable") == {"trace.privacy.redact"}


GARBAGE = """
while [ "$1" != --output-root ]; do shift; done
for name in u0p5 u1; do
  mkdir -p "$2/public/$name" "$2/private/$name"
  printf '\\377\\0' > "$2/public/$name/frontier.csv"
  echo '{"source_index": 0, "runtime_block_ids": 5}' > "$2/private/$name/real_requests.jsonl"
done
echo '{"status": [], "source": 3, "thresholds": [null], "block_contract": "x"}' > "$2/public/manifest.json"
"""


@pytest.mark.parametrize("script", ["exit 0", "exit 1", GARBAGE], ids=["idle", "refuses-all", "garbage"])
def test_invalid_output_fails_the_run_without_crashing_the_suite(tmp_path, script):
    (tmp_path / "nonsense.sh").write_text(script)
    code, report = run_suite(tmp_path, "--trace-cmd", f"sh {tmp_path / 'nonsense.sh'}")
    assert code == 1
    assert "not-run" not in {case["status"] for case in report["cases"]}


def test_hangs_cost_a_bounded_number_of_timeouts():
    report = runner.run(settings=Settings(trace_cmd="sh -c 'sleep 60'", timeout=0.05))
    assert report.exit_code == 1
    assert {str(case.status) for case in report.cases} == {"failed", "not-run"}


def test_a_missing_command_cannot_run():
    assert runner.run(settings=Settings(trace_cmd="no-such-preparer"), keyword="defaults").exit_code == 2
