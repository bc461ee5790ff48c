"""`servecheck gate`, as a user runs it."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from servecheck.vectors.gate.edits import put, remove
from tests.gate.support import FINCH, make_bundle
from tests.gate.test_schemas import validator
from tests.support import servecheck

NO_MODEL = remove("../inputs/model.gguf")


def test_options_do_not_change_the_result(tmp_path):
    bundle, report = make_bundle(tmp_path), tmp_path / "report.json"
    plain, full = servecheck("gate", "check", bundle), servecheck("gate", "check", "--json", report, bundle)
    assert (plain.returncode, plain.stderr, full.returncode, full.stdout) == (0, "", 0, plain.stdout)
    document = json.loads(report.read_text())
    validator("findings").validate(document)
    assert (document["verdict"], document["result"]) == ("passed", json.loads(plain.stdout))


def test_a_speedup_below_1_is_a_doubt(tmp_path):
    bundle = make_bundle(tmp_path, prefix_seconds=(30.5, 32.25, 31.375))
    done = servecheck("gate", "check", bundle)
    assert done.returncode == 0
    assert "warning: gate.doubt.no-speedup: prefix-summary.json: expected a speed-up above 1, got 0.6999" in done.stderr
    assert servecheck("gate", "check", bundle, "--strict").returncode == 1


@pytest.mark.parametrize(("least", "code"), [(45, 0), (45.5, 1), (0, 2), ("nan", 2)])
def test_min_speedup(tmp_path, least, code):
    done = servecheck("gate", "check", make_bundle(tmp_path), "--min-speedup", least)
    assert done.returncode == code
    assert ("expected a speed-up of at least 45.5, got 45.33" in done.stderr) == (code == 1)


def test_a_plain_check_loads_nothing_slow(tmp_path):
    script = "import sys, servecheck.cli as cli; cli.main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    argv = [sys.executable, "-P", "-c", script, "gate", "check", make_bundle(tmp_path)]
    loaded = set(subprocess.run(argv, capture_output=True, text=True, check=True).stderr.split())
    assert "jsonschema_rs" in loaded
    assert not loaded & {"pydantic", "jsonschema", "rich", "tomllib", "numpy", "aiohttp", "asyncio", "psutil", "pytest"}


def test_a_refusal_in_every_form_keeps_hostile_text_as_text(tmp_path):
    bundle = make_bundle(tmp_path, put("print-config.json/matrix_type", "\x1b[2J\n<b>\u202e\ufffe"), NO_MODEL)
    done = servecheck("gate", "check", bundle, "--json", tmp_path / "f.json", "--junit", tmp_path / "f.xml")
    assert (done.returncode, done.stdout) == (1, "")
    error, warning, total = done.stderr.splitlines()
    assert 'gate.config.profile: print-config.json /matrix_type: expected "Q4_0"' in error
    assert error.isprintable()
    assert "warning: gate.doubt.unverified-input" in warning
    assert "1 fault, 1 warning" in total
    document = json.loads((tmp_path / "f.json").read_text())
    validator("findings").validate(document)
    assert [(each["level"], each["pointer"]) for each in document["findings"]] == [
        ("MUST", "/matrix_type"),
        ("SHOULD", "/model"),
    ]
    suite = ElementTree.parse(tmp_path / "f.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["2", "1", "1"]


def test_a_bundle_that_has_moved(tmp_path):
    make_bundle(tmp_path / "old")
    new = (tmp_path / "old").rename(tmp_path / "new")
    check, model, prompt = ("gate", "check", new / "bundle"), new / "inputs/model.gguf", new / "inputs/prompt.txt"
    assert json.loads(servecheck(*check).stdout)["model_digest_verified"] is False
    assert servecheck(*check, "--strict").returncode == 1
    assert servecheck(*check, "--strict", "--model", model, "--prompt", prompt).returncode == 0
    assert "gate.digest.model" in servecheck(*check, "--model", prompt).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "nowhere"], "nowhere: No such file"),
        (["--profile", "nowhere"], "built-in profiles are gem"),
        (["--profile", "bundle/summary.json"], "profile bundle/summary.json, at /"),
        (["--junit", "nowhere/f.xml"], "nowhere/f.xml: No such file"),
        (["a", "b"], "unexpected extra argument"),
    ],
)
def test_bad_usage(tmp_path, arguments, cause):
    done = servecheck("gate", "check", make_bundle(tmp_path), *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_an_empty_directory_name_is_not_the_current_one(tmp_path):
    done = servecheck("gate", "check", "", cwd=make_bundle(tmp_path))
    assert done.returncode == 2
    assert "empty" in done.stderr


def test_unpack(tmp_path):
    done = servecheck("gate", "unpack", "gate:refuses[binary-changed]", "case", cwd=tmp_path)
    assert done.stdout == "case/bundle case/inputs/server\n"
    assert "gate.digest.binary" in servecheck("gate", "check", *done.stdout.split(), cwd=tmp_path).stderr
    assert "not empty" in servecheck("gate", "unpack", "schema-1", "case", cwd=tmp_path).stderr
    assert servecheck("gate", "unpack", "no-such", "other", cwd=tmp_path).returncode == 2


def test_compare_fails_only_when_asked_to(tmp_path):
    old, new = make_bundle(tmp_path / "old"), make_bundle(tmp_path / "new", cold_seconds=(30, 31, 32))
    shown = servecheck("gate", "compare", old, new, "--json", tmp_path / "c.json")
    assert (shown.returncode, json.loads((tmp_path / "c.json").read_text())["verdict"]) == (0, None)
    assert shown.stdout.splitlines()[1].split()[1:] == ["21.958", "31.000", "+41.2%", "25.1%", "worse"]
    done = servecheck("gate", "compare", old, new, "--fail-on-regression", "--json", tmp_path / "c.json")
    assert done.returncode == 1
    assert "cold.mean_completion_seconds" in json.loads((tmp_path / "c.json").read_text())["regressions"]
    done = servecheck(
        "gate", "compare", old, new, "--fail-on-regression", "--tolerance", "50", "--json", tmp_path / "c.json"
    )
    assert (done.returncode, json.loads((tmp_path / "c.json").read_text())["verdict"]) == (0, "passed")


def test_compare_needs_two_good_bundles_of_one_workload(tmp_path):
    old, other = make_bundle(tmp_path / "old"), make_bundle(tmp_path / "other", prompt_tokens=3000)
    done = servecheck("gate", "compare", old, make_bundle(tmp_path / "bad", put("summary.json/context", 1)))
    assert (done.returncode, done.stdout) == (1, "")
    assert "bad/bundle: gate.summary.same-run" in done.stderr
    done = servecheck("gate", "compare", old, other, "--fail-on-regression")
    assert done.returncode == 1
    assert "differ in prompt_tokens" in done.stderr
    finch = make_bundle(tmp_path / "finch", profile=str(FINCH))
    assert servecheck("gate", "compare", finch, old, "--old-profile", FINCH).returncode == 0


def test_junit_names_are_unique_and_each_fault_is_in_the_text(tmp_path):
    bundle = make_bundle(tmp_path, put("server-1.log", "nothing of use"))
    servecheck("gate", "check", bundle, "--junit", tmp_path / "f.xml")
    cases = list(ElementTree.parse(tmp_path / "f.xml").iter("testcase"))
    assert len({case.get("name") for case in cases}) == len(cases) == 3
    assert all('server-1.log: expected a line with "gem:' in case.find("failure").text for case in cases)


def test_the_page_shows_the_figures_and_is_as_private_as_the_bundle(tmp_path):
    bundle, page = make_bundle(tmp_path, NO_MODEL), tmp_path / "page.html"
    (bundle / "prefix-request-1.json").chmod(0o600)
    assert servecheck("gate", "check", bundle, "--html", page).returncode == 0
    assert all(words in page.read_text() for words in ("45.33 times as fast", "unverified-input", "no evidence for it"))
    assert page.stat().st_mode & 0o777 == 0o600
