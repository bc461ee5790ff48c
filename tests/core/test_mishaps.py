"""Every command, when a file is missing or wrong, an output cannot be written, or the user presses Ctrl-C.

Each must say so in a line that names the file, without a traceback, and leave every file as it was.
"""

import json
import os
import random
import resource
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from servecheck.cli import COMMANDS, INTERRUPTED
from tests.support import ROOT, SERVECHECK, respecting_permissions, servecheck

pytestmark = pytest.mark.slow

# `<` marks what a command reads, and `>` what it writes.
GATE = "<gate/finch-run --profile <gate/finch.json"
LINES = [
    "run dspk -k dspk.ping --profile <worker/my-model.json --known-failures <known.txt --json >r.json --junit >r.xml"
    " --html >r.html --write-known-failures >new.txt",
    "audit <dspk/capture.jsonl --json >r.json --html >r.html",
    "decode <dspk/capture.jsonl",
    "trace prepare --trace <trace/chats.jsonl --model <trace/tokenizer --output-root >new --sampling-u-max 1",
    "trace import --format mooncake --trace <trace/mooncake.jsonl --output-root >new",
    "trace verify <bundle",
    "trace export <bundle --output >r.csv",
    "trace export <bundle --format mooncake --output >r.jsonl",
    "trace report <bundle --plot >r.png",
    "cache replay <cache/small.q4rt <cache/keep.txt 20 lru 0 0",
    "cache sweep <cache/small.q4rt --keep <cache/keep.txt --csv >r.csv --json >r.json --plot >r.png",
    "cache plan <cache/routes.csv --budgets 96MiB --csv >r.csv --json >r.json --plot >r.png",
    "cache import <cache/picks.jsonl >r.q4rt",
    "cache info <cache/small.q4rt",
    f"gate check {GATE} --json >r.json --junit >r.xml",
    f"gate compare <gate/finch-run {GATE} --json >r.json",
    "gate unpack schema-4 >new",
    "spec export c -o >r.h",
    "vectors export >new pp3q",
]
# These would serve for ever, or need a model or a server, so they are only tried with a mistake.
UNFINISHED = [
    "worker --profile <worker/my-model.json",
    "server --port 0",
    "tap --worker tcp://127.0.0.1:9 --capture >r.jsonl --json >r.json --html >r.html",
    "bench --worker tcp://127.0.0.1:0 --profile <worker/my-model.json --json >r.json --html >r.html",
    "parity --worker tcp://127.0.0.1:0 --capture <dspk/capture.jsonl --json >r.json",
    "trace replay <bundle --url http://127.0.0.1:0 --json >r.json --junit >r.xml --html >r.html",
    "gate record >new --server-cmd 'false {port}' --prompt <trace/chats.jsonl",
    "cache record no/model <known.txt >r.q4rt",
]
REPORTING = "run-dspk", "parity", "gate-check", "gate-compare"

INTERRUPTER = """
import os, sys
from servecheck.cli import main

def interrupt(event, arguments, left=[int(sys.argv[1])]):
    if event in ("open", "os.mkdir", "os.rename") and os.path.abspath(str(arguments[0])).startswith(os.getcwd()):
        left[0] -= 1
        if left[0] == 0:
            print("pressed", file=sys.__stdout__)
            raise KeyboardInterrupt

sys.addaudithook(interrupt)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples") / "examples"
    shutil.copytree(ROOT / "examples", folder)
    (folder / "known.txt").write_text("# nothing\n")
    (folder / "noise").write_bytes(b"\xff" + random.Random(0).randbytes(3000))
    (folder / "empty").mkdir()
    (folder / "locked").mkdir(0o555)
    assert servecheck(*words(LINES[4], ">new", "bundle"), cwd=folder).returncode == 0
    return folder


@pytest.fixture
def home(samples, tmp_path):
    return shutil.copytree(samples, tmp_path / "home")


def words(line, marked="", other=""):
    return [other if word == marked else word.lstrip("<>") for word in shlex.split(line)]


def name(line):
    return "-".join(word for word in line.split()[:2] if word.isalpha())


def each_file(mark, lines):
    pairs = [(line, word) for line in lines for word in dict.fromkeys(line.split()) if word.startswith(mark)]
    return pytest.mark.parametrize(("line", "word"), pairs, ids=[f"{name(line)}-{word[1:]}" for line, word in pairs])


def state(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def attempt(home, command, **options):
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=120, **options)
    assert "Traceback" not in done.stdout + done.stderr, done.stderr
    return done


def test_every_command_is_tried():
    assert {line.split()[0] for line in LINES + UNFINISHED} == set(COMMANDS)


@each_file("<", LINES + UNFINISHED)
@pytest.mark.parametrize("other", ["absent", "noise", "empty"])
def test_a_missing_or_wrong_input_is_named(home, line, word, other):
    before = state(home)
    done = attempt(home, [*SERVECHECK, *words(line, word, f"./{other}")])
    assert done.returncode in (1, 2)
    assert other in done.stdout + done.stderr
    assert before.items() <= state(home).items()
    # A report that says what went wrong is a result, and is written.
    assert state(home).keys() - before.keys() <= ({"r.json", "r.xml", "r.html"} if name(line) in REPORTING else set())


@each_file(("<", ">"), LINES + UNFINISHED)
def test_an_empty_argument_is_bad_usage(home, line, word):
    before = state(home)
    done = attempt(home, [*SERVECHECK, *words(line, word, "")])
    assert (done.returncode, state(home) == before, "is empty" in done.stderr) == (2, True, True)


@pytest.mark.parametrize(("line", "code"), [(f"gate check {GATE} ''", 0), ("decode -", 1), ("audit -", 2)])
def test_closed_streams_change_no_exit_code(home, line, code):
    assert attempt(home, ["sh", "-c", '"$@" <&- >&-', "sh", *SERVECHECK, *words(line)]).returncode == code


def test_an_output_on_stdout_joins_the_log_that_stdout_goes_to(home):
    script = 'echo earlier > log; ("$@"; echo later) >> log'
    attempt(home, ["sh", "-c", script, "sh", *SERVECHECK, "audit", "dspk/capture.jsonl", "--json", "/dev/stdout"])
    log = (home / "log").read_text()
    assert log.startswith('earlier\n{\n "format": 1')
    assert log.endswith("Verdict  PASSED\nlater\n")


@each_file(">", LINES + UNFINISHED)
@pytest.mark.parametrize("other", ["locked/out.png", "noise/out.png"])
def test_an_unwritable_output_is_named(home, line, word, other):
    before = state(home)
    done = attempt(home, [*respecting_permissions(), *SERVECHECK, *words(line, word, other)])
    assert (done.returncode, state(home) == before) == (2, True)
    assert done.stderr.splitlines()[-1].startswith(f"servecheck: error: {other}: ")


@pytest.mark.parametrize("line", [line for line in LINES if ">" in line], ids=name)
def test_a_full_disk_is_named_and_leaves_nothing_half_written(home, line):
    before = state(home)
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # or Python leaves cut files that later imports choke on
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (64, 64))
    done = attempt(home, [*SERVECHECK, *words(line)], env=env, preexec_fn=limit)
    assert (done.returncode, state(home) == before) == (2, True)
    assert done.stderr.splitlines()[-1].endswith(": File too large")


@pytest.mark.parametrize(
    "line",
    [
        "run dspk --known-failures known.txt --json known.txt",
        "audit dspk/capture.jsonl --html ./dspk/capture.jsonl",
        "trace export bundle --output bundle/public/manifest.json",
        "cache sweep cache/small.q4rt --csv cache/small.q4rt",
        "cache import cache/picks.jsonl cache/picks.jsonl",
        f"gate check {GATE} --json gate/finch-run/summary.json",
        f"gate compare gate/finch-run {GATE} --json gate/finch.json",
        f"gate compare gate/finch-run {GATE} --json gate/finch-run/stream-1.sse",
    ],
    ids=name,
)
def test_an_output_never_replaces_an_input(home, line):
    before = state(home)
    done = attempt(home, [*SERVECHECK, *words(line)])
    assert (done.returncode, state(home) == before) == (2, True)
    assert "would be lost" in done.stderr


def is_whole_report(path, data):
    endings = {".xml": b"</testsuites>", ".html": b"</html>", ".json": b"\n}"}
    return (ending := endings.get(Path(path).suffix)) is not None and data.rstrip().endswith(ending)


def test_the_model_that_a_bundle_names_is_an_input_too(tmp_path):
    servecheck("gate", "unpack", "schema-4", tmp_path)
    model = json.loads((tmp_path / "bundle/gate-config.json").read_text())["model"]
    assert "would be lost" in servecheck("gate", "check", tmp_path / "bundle", "--json", model).stderr


@pytest.mark.parametrize("line", LINES, ids=name)
def test_ctrl_c_at_a_file_operation_leaves_whole_files_only(samples, tmp_path, line):
    whole = shutil.copytree(samples, tmp_path / "whole")
    assert attempt(whole, [*SERVECHECK, *words(line)]).returncode == 0
    finished, count = state(whole), 1
    while True:
        home = shutil.copytree(samples, tmp_path / str(count))
        done = attempt(home, [sys.executable, "-P", "-c", INTERRUPTER, str(count), *words(line)])
        if "pressed" not in done.stdout:
            break
        assert (done.returncode, done.stderr.splitlines()[-1]) == (INTERRUPTED, "servecheck: error: interrupted")
        for path, data in state(home).items():
            if line.startswith("run") and is_whole_report(path, data):  # it may hold only the results so far
                continue
            # Times and paths in a report vary, so a whole one is told by its size.
            assert data == finished[path] or len(data) == pytest.approx(len(finished[path]), rel=0.1), path
        count += 1 + count // 4
    assert count > 1
