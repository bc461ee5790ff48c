"""All trials of the suite. Several cases judge the same trial, because each run of a preparer takes seconds."""

import contextlib
import gzip
import json
import os
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import pytest

from servecheck.conformance.cases import rule
from servecheck.conformance.trace import generated
from servecheck.conformance.trace.expected import data_files, write_earlier_bundle
from servecheck.conformance.trace.target import PreparerTrial, Run
from servecheck.vectors.store import Vector, load

VECTORS = {vector.id: vector for group in ("bundles", "refusals") for vector in load("trace", group)}
OTHER_FILES = ("notes.txt", "public/README", "public/u1/plot.txt", "public/u0/plot.txt", "private/u1/run.log", "x/y")
WINDOW_SECONDS = 7.5
CODE_MARKER = "code-was-run"
_USUAL_UMASK = 'umask 022 && exec "$@"'
_PLAIN = VECTORS["plain"]


def each_trial(trials: Iterable[PreparerTrial]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("trial", [pytest.param(trial, id=trial.id) for trial in trials])


def each_trial_by_its_rules(trials: Iterable[PreparerTrial]) -> pytest.MarkDecorator:
    cases = [pytest.param(trial, id=trial.id, marks=rule(*VECTORS[trial.id].rules)) for trial in trials]
    return pytest.mark.parametrize("trial", cases)


def _stored(id_: str, perform: Callable[[Run], None] = Run.start) -> PreparerTrial:
    return PreparerTrial(id_, VECTORS[id_], perform)


def _into_a_deep_folder(run: Run) -> None:
    run.root = run.folder / "new" / "a bundle.v1"
    run.start(_USUAL_UMASK)


def _by_relative_paths(run: Run) -> None:
    run.root.mkdir()
    run.trace, run.model, run.root = (Path(os.path.relpath(path)) for path in (run.trace, run.model, run.root))
    run.start()


def _unredacted_by_relative_paths(run: Run) -> None:
    run.arguments.append("--no-redact")
    _by_relative_paths(run)


def _three_times(run: Run) -> None:
    """Run on the trace, on the same trace with other words, and on the trace again, all at the same paths."""
    for name, vector in (("same-text", run.vector), ("other-text", generated.dated_chats("other words"))):
        earlier = replace(run, vector=vector, earlier=[])
        run.trace.write_bytes(vector.input["trace"].encode())
        earlier.start()
        earlier.root = run.folder / name
        if run.root.exists():
            run.root.rename(earlier.root)
        run.earlier.append(earlier)
    run.trace.write_bytes(run.vector.input["trace"].encode())
    run.start()


def _saved_as(change: Callable[[bytes], bytes], name: str = "trace.jsonl") -> Callable[[Run], None]:
    def perform(run: Run) -> None:
        data, run.trace = run.trace.read_bytes(), run.folder / name
        run.trace.write_bytes(change(data))
        run.start()

    return perform


def _in_the_c_locale(run: Run) -> None:
    run.env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run.start()


def _through_a_pipe(run: Run) -> None:
    run.trace_argument = "/dev/stdin"
    run.start('cat "$0" | "$@"', run.trace)


def _with(*arguments: str) -> Callable[[Run], None]:
    def perform(run: Run) -> None:
        run.arguments += arguments
        run.start()

    return perform


def _with_code_in_the_tokenizer(run: Run) -> None:
    config = run.model / "tokenizer_config.json"
    auto_map = {"auto_map": {"AutoTokenizer": [None, "own_code.OwnTokenizer"]}}
    config.write_text(json.dumps(json.loads(config.read_bytes()) | auto_map))
    (run.model / "own_code.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(run.folder / CODE_MARKER)!a}, 'w').close()\n"
        "class OwnTokenizer(PreTrainedTokenizerFast): pass\n"
    )
    run.env = {"HF_MODULES_CACHE": str(run.folder / "modules")}
    run.start()


def _over_an_earlier_bundle(run: Run) -> None:
    write_earlier_bundle(run, VECTORS["options"])
    for name in OTHER_FILES:
        (run.root / name).parent.mkdir(exist_ok=True)
        (run.root / name).write_text(name)
    run.start(_USUAL_UMASK)


def _blocked_and_killed(run: Run) -> None:
    """Interrupt two runs over an earlier bundle: one finds a file where it needs a folder, and the other is killed."""
    blocked = replace(run, root=run.folder / "blocked", earlier=[])
    write_earlier_bundle(blocked, VECTORS["defaults"])
    (blocked.root / "private" / "u1").touch()
    blocked.start()
    run.earlier.append(blocked)
    write_earlier_bundle(run, VECTORS["options"])
    pid_file, ended = run.folder / "pid", threading.Event()
    watched = [path for threshold in run.expect["thresholds"] for path in data_files(run, threshold)]
    before = _states(watched)

    def kill_at_the_first_change() -> None:
        while not ended.wait(0.002):
            if _states(watched) != before:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(int(pid_file.read_text()), signal.SIGKILL)
                return

    killer = threading.Thread(target=kill_at_the_first_change)
    killer.start()
    try:
        run.start('echo $$ > "$0" && exec "$@"', pid_file)
    finally:
        ended.set()
        killer.join()


def _states(paths: list[Path]) -> list[tuple[int, int]]:
    try:
        return [(state.st_ino, state.st_mtime_ns) for state in map(Path.stat, paths)]
    except OSError:
        return []


def _with_status(status: str) -> list[Vector]:
    return [vector for vector in VECTORS.values() if vector.expect["status"] == status]


DEFAULTS = _stored("defaults", _into_a_deep_folder)
RELATIVE = _stored("smallest", _by_relative_paths)
NOTHING_ELIGIBLE = _stored("nothing-eligible")
CONVERSATIONS = PreparerTrial("conversations", lambda settings: generated.conversations(settings.seed, settings.effort))
VALID = [
    DEFAULTS,
    _stored("options"),
    RELATIVE,
    NOTHING_ELIGIBLE,
    CONVERSATIONS,
    PreparerTrial("widest-blocks", lambda settings: generated.widest_blocks()),
]
CHILD_FIRST, CONFIG_TOKEN, TOLERATED = map(_stored, ("child-first", "config-token", "tolerated"))
FAILING = [_stored(vector.id) for vector in _with_status("fail")]
REFUSED = [_stored(vector.id) for vector in _with_status("refused")]
SAVED_FORMS = [
    PreparerTrial(
        "crlf-and-blank-lines", _PLAIN, _saved_as(lambda data: b"\n" + data[:-1].replace(b"\n", b"\r\n \t\r\n\n"))
    ),
    PreparerTrial("bom", _PLAIN, _saved_as(lambda data: b"\xef\xbb\xbf" + data)),
    PreparerTrial("gzip", _PLAIN, _saved_as(gzip.compress, "trace.jsonl.gz")),
]
C_LOCALE = PreparerTrial("c-locale", _PLAIN, _in_the_c_locale)
PIPE = PreparerTrial("stdin", _PLAIN, _through_a_pipe)
WINDOW = PreparerTrial("window-seconds", _PLAIN, _with("--window-seconds", str(WINDOW_SECONDS)))
REDACT = PreparerTrial("redact", _PLAIN, _with("--redact"))
UNREDACTED = PreparerTrial("no-redact", VECTORS["defaults"], _with("--no-redact"))
RELATIVE_UNREDACTED = _stored("smallest", _unredacted_by_relative_paths)
REWORDED = PreparerTrial("reworded", lambda settings: generated.dated_chats(settings.seed), _three_times)
REMOTE_CODE = PreparerTrial("auto-map", _PLAIN, _with_code_in_the_tokenizer)
RERUN = PreparerTrial("rerun", _PLAIN, _over_an_earlier_bundle)
REFUSED_RERUN = PreparerTrial("refused-rerun", VECTORS["cut-line"], _over_an_earlier_bundle)
STOPPED_RERUN = PreparerTrial("stopped-rerun", _PLAIN, _blocked_and_killed)
