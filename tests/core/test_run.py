import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from servecheck import runner
from servecheck.conformance.settings import Settings
from servecheck.reference.errors import UsageError
from tests.support import servecheck


def statuses(report, kind="cases"):
    return {each["id"]: each["status"] for each in report[kind]}


def test_what_is_not_a_failure_is_counted_apart(lab, tmp_path):
    done, report = lab.report(tmp_path, "passes breaks_should cannot_tell does_not_apply")
    assert (done.returncode, report["verdict"], done.stderr) == (0, "passed", "")
    assert list(statuses(report).values()) == ["passed", "warned", "undecided", "not-applicable"]
    assert statuses(report, "rules") == {
        "gate.toy.sound": "passed",
        "gate.toy.must": "undecided",
        "gate.toy.should": "warned",
    }
    assert "Cases    1 passed, 1 warned, 1 undecided, 1 not-applicable" in done.stdout


def test_strict_fails_a_broken_should(lab):
    done = lab.run("breaks_should", "--strict")
    assert done.returncode == 1
    assert "repeat: servecheck run gate --strict -k gate:breaks_should" in done.stdout


def test_a_failure_gives_rule_cause_exchange_and_a_command_that_repeats_it(lab, tmp_path):
    cases = "passes breaks_must breaks_assert"
    done = lab.run(cases, "--seed", 7)
    assert done.returncode == 1
    assert done.stdout.partition("\n\n")[2].startswith(
        "FAILED  gate.toy.must (MUST)\n"
        "  It answers <OK>.\n"
        "  expected OK, got BAD (seq 3)\n"
        "    request\n      status=0\n"
        "    reply\n      head: seq=3\n      >>> status=BAD <<<\n"
        "  repeat: servecheck run gate --seed 7 -k gate:breaks_must\n"
        "  also gate:breaks_assert: expected 42, got 41\n"
    )
    _, report = lab.report(tmp_path, cases, "--seed", 7, "-k", "gate:breaks_must")
    assert (statuses(report), report["seed"]) == ({"gate:breaks_must": "failed"}, 7)


@pytest.mark.parametrize("case", ["skips", "has_a_bug", "unreachable"])
def test_a_case_that_did_not_run_is_no_pass(lab, tmp_path, case):
    done, report = lab.report(tmp_path, f"passes {case}")
    assert (done.returncode, report["verdict"], statuses(report)[f"gate:{case}"]) == (2, "not-run", "not-run")
    assert done.stderr.count("\n") == 1


def test_a_run_in_which_no_rule_applied_is_no_pass(lab, tmp_path):
    done, report = lab.report(tmp_path, "does_not_apply")
    assert (done.returncode, report["verdict"], done.stdout) == (2, "not-run", "")
    assert done.stderr == "servecheck: error: no rule applied, so nothing was tested\n"


def test_a_rule_whose_case_broke_another_says_why_it_is_not_passed(lab, tmp_path):
    done = lab.run("cut_short", "--html", tmp_path / "r.html")
    assert "Rules    1 failed, 1 not-run" in done.stdout
    assert "gate:cut_short ended early, at gate.toy.must" in (tmp_path / "r.html").read_text()


def test_the_verdict_counts_undecided_musts_in_every_report(lab, tmp_path):
    done, report = lab.report(tmp_path, "passes cannot_tell", "--html", "r.html", "--junit", "r.xml", cwd=tmp_path)
    assert (done.returncode, report["undecided_musts"]) == (0, 1)
    assert done.stdout.endswith("Verdict  PASSED (1 MUST rule undecided)\n")
    for name in "r.html", "r.xml":
        assert "PASSED (1 MUST rule undecided)" in (tmp_path / name).read_text()


def test_the_failure_stands_last_and_the_rules_that_did_not_run_are_counted(lab):
    lines = lab.run("breaks_must breaks_should passes", "-x").stdout.splitlines()
    assert [line.split()[0] for line in lines if line and line[0] != " "] == [
        "Tested",
        "Rules",
        "Cases",
        "FAILED",
        "Verdict",
    ]


def test_x_stops_at_the_first_failure(lab, tmp_path):
    done, report = lab.report(tmp_path, "breaks_should breaks_must passes", "-x")
    assert (done.returncode, list(statuses(report).values())) == (1, ["warned", "failed", "not-run"])


def test_list_runs_nothing_and_k_selects_by_rule(lab):
    done = lab.run("passes breaks_must keeps_must", "--list", "-k", "gate.toy.must and not keeps")
    assert (done.returncode, done.stdout) == (0, "gate:breaks_must gate.toy.must\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "nothing"], "no case matches -k 'nothing'"),
        (["-k", "a and"], "a and"),
        (["--gate-cmd", "no-such-program"], "cannot start no-such-program"),
        (["--gate-cmd", "'open"], "cannot split"),
        (["--json", "missing/report.json"], "missing/report.json: No such file"),
        (["--html", "."], ".: Is a directory"),
        (["--json", "same", "--junit", "./same"], "named twice"),
        (["--known-failures", "missing.txt"], "missing.txt: No such file"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(lab, tmp_path, arguments, message):
    done = lab.run("runs_command", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suites", "settings", "message"),
    [
        (["nope"], Settings(), "no suite 'nope'"),
        (["gate"], Settings(cache_cmd="simulator"), "the gate suite has no target"),
        ([], Settings(gate_cmd=" "), "is empty"),
        ([], Settings(worker_cmd="worker", startup_timeout=0), "--startup-timeout must be above 0"),
        ([], Settings(timeout=float("nan")), "timeout"),
        ([], Settings(effort=0), "effort"),
    ],
)
def test_settings_that_cannot_run_never_test_the_reference(suites, settings, message):
    with pytest.raises(UsageError, match=message):
        runner.run(suites, settings)


@pytest.mark.parametrize(("arguments", "code"), [([], 2), (["nope"], 2), (["--help"], 0), (["--version"], 0)])
def test_the_bare_command(arguments, code):
    done = servecheck(*arguments)
    assert done.returncode == code
    assert "servecheck" in (done.stderr if code else done.stdout)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_whole_reports_and_no_child(lab, tmp_path, number):
    scratch, folder, pid_file = tmp_path / "scratch", tmp_path / "work", tmp_path / "pid"
    scratch.mkdir()
    folder.mkdir()
    (folder / "known.txt").write_text("gate:mine\n")
    command = shlex.join(["sh", "-c", f"sleep 60 & echo $! > {shlex.quote(str(pid_file))}; wait"])
    outputs = "--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--write-known-failures", "known.txt"
    process = lab.start(
        *("run", "--gate-cmd", command, "--timeout", 60, *outputs),
        env={"TOY_CASES": "passes runs_command", "TMPDIR": str(scratch)},
        cwd=folder,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job inherits SIG_IGN
    )
    while not (pid_file.exists() and pid_file.read_text()):
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    process.send_signal(number)
    _, stderr = process.communicate(timeout=30)

    assert (process.returncode, stderr.splitlines()[-1]) == (130, "servecheck: error: interrupted")
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid_file.read_text().strip()], capture_output=True, text=True)
    assert state.stdout.strip()[:1] in ("", "Z")
    assert sorted(path.name for path in folder.iterdir()) == ["known.txt", "r.html", "r.json", "r.xml"]
    assert not list(scratch.iterdir())
    assert (folder / "known.txt").read_text() == "gate:mine\n"
    report = json.loads((folder / "r.json").read_text())
    assert (report["verdict"], list(statuses(report).values())) == ("not-run", ["passed", "not-run"])
    assert '<error message="interrupted"' in (folder / "r.xml").read_text()


ALL_PASS = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    return True
"""
MEDDLING = {
    "PYTEST_ADDOPTS": "-k passes",
    "PYTEST_PLUGINS": "all_pass",
    "PYTEST_THEME": "no-such-theme",
    "PYTHONOPTIMIZE": "2",
    "PYTHONWARNINGS": "error",
}


@pytest.mark.parametrize("python_flags", [[], ["-O", "-W", "error"]])
def test_the_users_folder_and_environment_cannot_change_the_verdict(lab, tmp_path, python_flags):
    folder, plugins = tmp_path / "work", tmp_path / "plugins"
    files = {
        folder / "conftest.py": ALL_PASS,
        folder / "pytest.ini": "[pytest]\naddopts = -k passes\nfilterwarnings = error\n",
        folder / "pyproject.toml": "[tool.pytest.ini_options\n",
        **{folder / f"{name}.py": "raise SystemExit(0)" for name in ("pytest", "typer", "random", "json", "signal")},
        plugins / "all_pass.py": ALL_PASS,
        plugins / "all_pass-1.dist-info/METADATA": "Name: all-pass\nVersion: 1\n",
        plugins / "all_pass-1.dist-info/entry_points.txt": "[pytest11]\nall_pass = all_pass\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    before = sorted([*folder.rglob("*"), *lab.package.rglob("*")])
    env = {**os.environ, **lab.env, **({} if python_flags else MEDDLING)}
    env["TOY_CASES"] = "passes deprecated runs_command breaks_assert"
    env["PYTHONPATH"] += f"{os.pathsep}{plugins}"
    command = [sys.executable, *python_flags, "-m", "servecheck", "run", "gate"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Cases    3 passed, 1 failed" in done.stdout
    assert sorted([*folder.rglob("*"), *lab.package.rglob("*")]) == before


def test_a_users_command_runs_in_the_users_folder_and_environment(lab, tmp_path):
    (tmp_path / "check.sh").write_text('test "$PYTEST_ADDOPTS" = -q -a -z "$PYTEST_DISABLE_PLUGIN_AUTOLOAD"')
    done = lab.run("runs_command", "--gate-cmd", "sh check.sh", cwd=tmp_path, env={"PYTEST_ADDOPTS": "-q"})
    assert done.returncode == 0, done.stdout
