import fcntl
import gzip
import json
import os
import shutil
import sys

import pytest

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.trace import PrepareOptions, prepare, report, verify
from servecheck.reference.trace.ingest import preparing
from servecheck.reference.trace.store.bundle import Bundle
from servecheck.reference.trace.store.records import PRIVATE_DIGESTS
from servecheck.vectors.store import load
from tests.support import servecheck
from tests.trace.samples import TOKENIZER, files_of, vector


@pytest.fixture
def run(cli, tmp_path):
    def run(text, *arguments, model=TOKENIZER):
        (tmp_path / "in.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        paths = "--trace", tmp_path / "in.jsonl", "--model", model, "--output-root", tmp_path / "out"
        return cli("prepare", *paths, *(arguments or ["--sampling-u-max", 1]))

    return run


@pytest.mark.parametrize("flag", ["--redact", "--no-redact"])
@pytest.mark.parametrize(
    "case", [case for case in load("trace", "bundles") if case.expect["eligible"]], ids=lambda case: case.id
)
def test_gives_the_vectors_bundle(run, tmp_path, case, flag):
    code, out, _ = run(case.input["trace"], *case.input["arguments"], flag)
    assert (code, json.loads(out)["failures"]) == (int(case.expect["status"] == "fail"), case.expect["failures"])
    csv_key = "redacted_csv_sha256" if flag == "--redact" else "frontier_csv_sha256"
    for actual, expected in zip(Bundle(tmp_path / "out").thresholds, case.expect["thresholds"], strict=True):
        assert actual["frontier_csv_sha256"] == expected[csv_key]
        assert [actual[key] for key in PRIVATE_DIGESTS] == [expected[key] for key in PRIVATE_DIGESTS]
    assert bool(verify(tmp_path / "out").problems) == bool(code)


@pytest.mark.parametrize(("flags", "window"), [([], 18.5), (["--no-redact"], 600), (["--window-seconds", 30], 30)])
def test_the_request_rate_is_the_real_one_by_default(run, tmp_path, flags, window):
    _, out, _ = run(vector("plain").input["trace"], "--sampling-u-max", 1, *flags)
    assert json.loads(out)["thresholds"][0]["request_rate"] == 3 / window
    assert report(tmp_path / "out").summary["request_rate"] == 3 / 18.5


def test_one_request_has_no_rate(run):
    assert json.loads(run(vector("config-token").input["trace"])[1])["thresholds"][0]["request_rate"] is None


@pytest.mark.parametrize("case", load("trace", "refusals"), ids=lambda case: case.id)
def test_refuses_and_leaves_nothing(run, tmp_path, case):
    code, _, err = run(case.input["trace"], *case.input["arguments"] or ["--redact"])
    assert code == (2 if "trace.command.bad-options" in case.rules else 1)
    assert "line" not in case.expect or f"line 137: {case.expect['field']}" in err
    assert not (tmp_path / "out").exists()


def test_says_what_it_dropped_and_that_the_window_is_short(run):
    _, _, err = run(vector("plain").input["trace"], "--sampling-u-max", 0, "--window-seconds", 1)
    assert "0 too long, 1 without output" in err
    assert "--sampling-u-max 0 selects no request" in err
    assert "set --window-seconds" in err


def test_names_only_the_first_lines(run):
    case = vector("many")
    _, _, err = run(case.input["trace"], *case.input["arguments"])
    assert f"(input_length_mismatches: 12), first in {', '.join(f'line {n}' for n in range(137, 147))}\n" in err


@pytest.mark.parametrize(
    ("data", "cause"),
    [(gzip.compress(b"\n" * 99)[:-9], "gzip data is cut"), ("{}".encode("utf-16"), "not UTF-8"), (b"", "no rows")],
    ids=["cut-gzip", "utf-16", "empty"],  # gzip's bytes hold the time, and parallel workers must agree on the ids
)
def test_an_unreadable_trace_is_refused_with_its_cause(run, data, cause):
    code, _, err = run(data)
    assert code == 1
    assert cause in err


@pytest.mark.parametrize("files", [None, [], ["tokenizer_config.json"], ["config.json"]])
def test_a_folder_without_a_tokenizer_is_refused(run, tmp_path, files):
    for name in files or []:
        (tmp_path / "model").mkdir()
        (tmp_path / "model" / name).write_text('{"model_type": "gpt2", "tokenizer_class": "GPT2Tokenizer"}')
    if files == []:
        (tmp_path / "model").mkdir()
    code, _, err = run(vector("plain").input["trace"], model=tmp_path / "model")
    assert code == 2
    assert str(tmp_path / "model") in err


def test_runs_a_tokenizers_code_when_told_to(trace, tmp_path):
    model = shutil.copytree(TOKENIZER, tmp_path / "model")
    config = json.loads((model / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "own.py").write_text("import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass\n")
    paths = "--trace", trace, "--model", model, "--output-root", tmp_path / "out", "--sampling-u-max", 1
    done = servecheck("trace", "prepare", *paths, "--trust-remote-code", env={"HF_MODULES_CACHE": str(tmp_path / "m")})
    assert done.returncode == 0
    assert json.loads((tmp_path / "out/public/manifest.json").read_text())["execution"]["tokenizer"] == "Own"


def test_ctrl_c_leaves_the_earlier_bundle(bundle, trace, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before = files_of(bundle)
    monkeypatch.setattr(preparing.BundleWriter, "commit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare(trace, TOKENIZER, bundle)
    assert files_of(bundle) == before


def test_a_file_in_place_of_a_folder_leaves_the_earlier_bundle(bundle, trace):
    (bundle / "private" / "u0p25").touch()
    before = files_of(bundle)
    with pytest.raises(NotADirectoryError):
        prepare(trace, TOKENIZER, bundle, PrepareOptions(sampling_u_max=[0.25]))
    assert files_of(bundle) == before


def test_one_run_at_a_time(bundle, trace):
    lock = os.open(bundle, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(UsageError, match="another run"):
        prepare(trace, TOKENIZER, bundle)
    os.close(lock)


def test_a_repeated_id_names_both_lines(write_rows, tmp_path):
    row = {"chat_id": 1, "parent_chat_id": -1, "input_length": 1, "output_length": 0}
    with pytest.raises(InputError, match="line 2: chat_id 1 is repeated; line 1 has it too"):
        prepare(write_rows(row, row), TOKENIZER, tmp_path / "out")


def test_a_kill_at_any_moment_leaves_a_valid_bundle_or_no_manifest(bundle, trace, tmp_path, monkeypatch):
    """What is on disk before an operation is what a kill at that moment would leave."""
    tokenizer, snapshots, watching = preparing.load_tokenizer(TOKENIZER), [], [True]
    monkeypatch.setattr(preparing, "load_tokenizer", lambda *arguments: tokenizer)

    def snapshot(event, arguments):
        if watching and (event == "open" or event.startswith(("os.", "shutil."))):
            watching.clear()
            if not snapshots or files_of(bundle) != files_of(snapshots[-1]):
                snapshots.append(shutil.copytree(bundle, tmp_path / str(len(snapshots))))
            watching.append(True)

    options = PrepareOptions(sampling_u_max=[0.25, 1], served_model_name="other", runtime_block_size=8)
    sys.addaudithook(snapshot)
    try:
        prepare(trace, TOKENIZER, bundle, options)
    finally:
        watching.clear()
    outcomes = []
    for folder in snapshots:
        result, has_manifest = verify(folder), (folder / "public/manifest.json").exists()
        assert not has_manifest or not result.problems
        outcomes.append(tuple(sorted(result.requests)))
        prepare(trace, TOKENIZER, folder, options)
        # The output check creates an empty file for a moment, to see whether the folder is writable.
        assert {name for name, data in files_of(folder).items() if data} == files_of(bundle).keys()
    assert list(dict.fromkeys(outcomes)) == [(0.5, 1), (), (0.25, 1)]
