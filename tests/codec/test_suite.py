"""The codec suite's verdict on right, wrong and broken adapters."""

import os
import shlex
import sys

import pytest

from servecheck.conformance.process import adapter
from servecheck.conformance.results import Status
from servecheck.conformance.settings import Settings
from servecheck.runner import run
from servecheck.spec.rules import rules_of
from tests.mutants.codec.faulty import CLEAN_ERROR, DECODE, FAULTS, LEGAL, Variant, answering, command, declaring
from tests.support import run_suite, servecheck

QUICK_FAULTS = "signed-generation", "dirty-padding", "wrong-error-type", "confidence-below-one"
RESETS = "codec:decode[reset-"
FIRST_RESET = 'request.get("hex") == "05030201"'


def judge(folder, *variants, keyword="", exit_first=False, **settings):
    settings = Settings(codec_cmd=command(folder, *variants), **settings)
    return run(["codec"], settings, keyword=keyword, exit_first=exit_first)


def statuses(report):
    return [case.status for case in report.cases]


def test_the_reference_passes_every_case(tmp_path):
    code, report = run_suite(tmp_path, "codec")
    assert code == 0
    assert {case["status"] for case in report["cases"]} == {"passed"}
    assert {rule["id"] for rule in report["rules"]} == {r.id for r in rules_of("dspk").values() if r.side == "codec"}


def test_the_example_passes_with_every_freedom_at_once(tmp_path):
    assert set(statuses(judge(tmp_path, *LEGAL.values(), seed=1))) == {Status.PASSED}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 7))
def test_the_example_passes_with_other_seeds(tmp_path, seed):
    assert set(statuses(judge(tmp_path, keyword="generated or damaged or truncated", seed=seed))) == {Status.PASSED}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK_FAULTS else pytest.mark.slow) for name in FAULTS]
)
def test_a_fault_is_caught_by_its_rule(tmp_path, name):
    fault = FAULTS[name]
    report = judge(tmp_path, fault, keyword=fault.rule, exit_first=True)
    assert report.exit_code == 1
    assert {finding.rule for case in report.cases for finding in case.findings} == {fault.rule}


def test_a_failure_names_the_field_and_both_values(tmp_path):
    adapter_command = command(tmp_path, FAULTS["signed-generation"])
    done = servecheck("run", "--codec-cmd", adapter_command, "-k", "codec:decode[step-generation-max]")
    assert done.returncode == 1
    assert "expected entries[1].generation 4294967295, got -1" in done.stdout
    assert ">>> generation=-1 <<<" in done.stdout


def test_a_wrong_error_type_is_told_from_a_missing_refusal(tmp_path):
    case = "codec:refuse[step-slot-at-limit]"
    [wrong_type], [missing] = (
        judge(tmp_path, FAULTS[name], keyword=case).cases[0].findings
        for name in ("wrong-error-type", "no-check-of-slot")
    )
    assert wrong_type.actual == "an error that is not the codec's own: ValueError('wrong slot')"
    assert (missing.expected, missing.actual) == ("a refusal, since slot breaks dspk.step.slot-range", "no refusal")


def test_what_is_not_declared_is_not_applicable(tmp_path):
    report = judge(tmp_path, declaring("decode:reset"))
    assert report.exit_code == 0
    for case in report.cases:
        declared = "[reset" in case.id and not case.id.startswith("codec:encode")
        assert case.status is (Status.PASSED if declared else Status.NOT_APPLICABLE), case.id


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        (declaring(), "declares no operation"),
        (declaring("decode", "decode:stpe"), '"decode:stpe", which is unknown'),
        (declaring("validate_q:step"), "which is unknown"),
        (declaring(["decode"]), "which is unknown"),
        (Variant("", "import codec", "import no_such_codec"), "No module named 'no_such_codec'"),
        (Variant("", "import codec", "print('Loading', flush=True)"), "Loading"),
    ],
)
def test_an_adapter_that_cannot_be_tested_never_passes(tmp_path, variant, cause):
    report = judge(tmp_path, variant, keyword=RESETS)
    assert report.exit_code == 2
    assert cause in report.errors[0]


@pytest.mark.parametrize("words", ["no-such-adapter", "true", "cat"])
def test_a_command_that_is_no_adapter_gets_one_line(words):
    done = servecheck("run", "--codec-cmd", words, "-k", RESETS)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


ADAPTER_FAILURES = {
    "exit": ("sys.exit(0)", "a crash (exit code 0)"),
    "signal": ("os.kill(os.getpid(), signal.SIGKILL)", "a crash (SIGKILL)"),
    "child-keeps-pipes": ("os._exit(3) if os.fork() else time.sleep(60)", "a crash (exit code 3)"),
    "closes-stdout": ("os.close(1); time.sleep(60)", "it closed its stdout"),
    "hang": ("time.sleep(60)", "a hang (no answer"),
    "no-newline": ("print('{}', end='', flush=True)", "a hang (no end of line"),
    "endless-log": ("[os.write(2, b'x' * 999) and time.sleep(0.001) for _ in iter(int, 1)]", "a hang (no answer"),
    "endless-line": ("[os.write(1, b'x' * 9999) for _ in iter(int, 1)]", "bytes without an answer"),
    "endless-blank-lines": ("[os.write(1, b'\\n' * 9999) for _ in iter(int, 1)]", "bytes without an answer"),
    "endless-lines": ("[os.write(1, b'{}\\n' * 99) for _ in iter(int, 1)]", "more than one line"),
    "garbage": ("os.write(1, b'\\xff\\x1b[2J\\n')", "not JSON in UTF-8: \ufffd\\x1b[2J"),
    "deep-json": ("print('[' * 100000, flush=True)", "not JSON in UTF-8"),
    "array": ("print([], flush=True)", 'not an object with "id"'),
    "wrong-id": ("print(json.dumps({'id': 0, **answer}), flush=True)", 'not an object with "id"'),
    "two-outcomes": ("print(json.dumps({'id': request['id'], 'refused': '', **answer}), flush=True)", "exactly one"),
}


@pytest.mark.parametrize("name", ADAPTER_FAILURES)
def test_an_adapter_failure_fails_its_own_case_and_no_other(tmp_path, name):
    statement, cause = ADAPTER_FAILURES[name]
    timeout = 1 if "hang" in cause else 10
    report = judge(tmp_path, answering(statement, FIRST_RESET), keyword=RESETS, timeout=timeout)
    assert statuses(report) == [Status.FAILED, Status.PASSED, Status.PASSED]
    [finding] = report.cases[0].findings
    assert (finding.rule, cause in finding.actual) == (DECODE, True), finding


@pytest.mark.parametrize("value", ["7", "'zz'", "[[]]", "{'entries': [1, {}], 'draft_ids': 3}", "False", "10**400"])
def test_a_nonsensical_answer_is_a_finding(tmp_path, value):
    variant = answering(f"print(json.dumps({{'id': request['id'], 'ok': {value}}}), flush=True)")
    report = judge(tmp_path, variant, keyword="typical")
    assert (set(statuses(report)), report.errors) == ({Status.FAILED}, [])


def test_hangs_cost_a_bounded_number_of_timeouts(tmp_path):
    report = judge(tmp_path, answering("time.sleep(60)"), timeout=0.05)
    assert report.exit_code == 1
    assert statuses(report).count(Status.FAILED) == adapter.RUN_BUDGET // adapter.HANG_COST
    assert Status.PASSED not in statuses(report)


def test_hangs_on_one_message_leave_the_others_tested(tmp_path):
    variant = answering("time.sleep(60)", 'request["message"] == "reset"')
    report = judge(tmp_path, variant, keyword="codec:refuse[reset- or codec:refuse[stats-", timeout=1)
    assert statuses(report)[:4] == [Status.FAILED] * 2 + [Status.UNDECIDED] * 2
    assert set(statuses(report)[4:]) == {Status.PASSED}
    assert report.cases[0].findings[0].rule == CLEAN_ERROR


def test_an_adapter_that_stops_reading_cannot_block_a_large_request():
    script = """input(); print('{"id": 1, "ok": ["decode"]}', flush=True); import time; time.sleep(60)"""
    settings = Settings(codec_cmd=shlex.join([sys.executable, "-c", script]), timeout=0.3)
    [case] = run(["codec"], settings, keyword="decode_full_batch").cases
    assert "a hang" in case.findings[0].actual


def test_no_adapter_outlives_the_run(tmp_path):
    pid_file = tmp_path / "pid"
    lingering = f"import atexit, os, time; print(os.getpid(), file=open({str(pid_file)!r}, 'w'), flush=True)"
    variant = Variant("", "import codec", f"import codec; {lingering}; atexit.register(time.sleep, 60)")
    assert judge(tmp_path, variant, keyword=RESETS).exit_code == 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)
