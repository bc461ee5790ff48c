"""No figure rests on a guessed top-k or a budget that was not kept, and private input gives private output."""

import csv
import json
import os
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from servecheck.reference.cache import Options, miss_curve, model, parse_trace, read_trace, replay, write_trace
from servecheck.reference.cache.importing import Source
from servecheck.reference.errors import UsageError
from servecheck.vectors.cache.plans import table_of
from tests.support import ROOT

STORED = Path(__file__).parent / "stored"
LOGITS = np.random.default_rng(0).standard_normal((80, 2, 24))
RANKED = np.argsort(-LOGITS)[..., :12]
CHUNKS = [(RANKED, np.take_along_axis(LOGITS, RANKED, -1))]


@pytest.fixture(autouse=True)
def _traces(tmp_path):
    write_trace(tmp_path / "stated.q4rt", 24, CHUNKS, top_k=8)
    write_trace(tmp_path / "silent.q4rt", 24, CHUNKS)


def test_top_k_follows_the_counted_tokens_where_older_readers_ignore_it(tmp_path):
    stated, silent = ((tmp_path / name).read_bytes() for name in ("stated.q4rt", "silent.q4rt"))
    assert stated == silent + b"TOPK\x08\x00"
    assert int.from_bytes(stated[12:16], "little") == 80
    assert (parse_trace(stated).top_k, parse_trace(stated).warnings, parse_trace(silent).top_k) == (8, (), None)


@pytest.mark.parametrize("tail", [b"TOPK\0\0", b"TOPK\x0d\0", b"TOPK\x08", b"KPOT\x08\0"])
def test_other_bytes_after_the_tokens_give_no_top_k(tmp_path, tail):
    assert parse_trace((tmp_path / "silent.q4rt").read_bytes() + tail).top_k is None


def test_a_trace_written_to_a_pipe_has_its_count_and_top_k(tmp_path):
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb") as reader:
        with os.fdopen(write_end, "wb"):
            write_trace(f"/dev/fd/{write_end}", 24, CHUNKS, top_k=8)
        assert reader.read() == (tmp_path / "stated.q4rt").read_bytes()


def test_the_writer_refuses_more_picks_than_candidates(tmp_path):
    with pytest.raises(UsageError, match="13 picks"):
        write_trace(tmp_path / "t.q4rt", 24, CHUNKS, top_k=13)


@pytest.mark.parametrize("command", ["replay {} NONE 9 lru 0 0", "sweep {}", "plan {} --expert-bytes 9", "info {}"])
def test_every_command_takes_top_k_from_the_trace(run_cache, command):
    code, out, err = run_cache(command.format("stated.q4rt"))
    assert (code, out.replace("stated", "silent"), err) == run_cache(command.format("silent.q4rt"), "--top-k 8")
    assert code == 0


def test_the_library_takes_top_k_from_the_trace(tmp_path):
    trace = read_trace(tmp_path / "stated.q4rt")
    expected = replay(trace, Options(9, top_k=8))
    assert replay(trace, Options(9)) == model.replay(trace, Options(9)) == miss_curve(trace, Options(9))[0] == expected
    assert Source(tmp_path / "stated.q4rt").read().top_k == 8


@pytest.mark.parametrize("command", ["sweep silent.q4rt", "plan silent.q4rt --expert-bytes 9"])
def test_plan_and_sweep_ask_for_an_unknown_top_k(run_cache, command):
    code, out, err = run_cache(command)
    assert (code, out) == (2, "")
    assert "give --top-k" in err


def test_info_guesses_no_top_k(run_cache):
    code, out, _ = run_cache("info silent.q4rt --json")
    assert (code, json.loads(out)["top_k"], json.loads(out)["skew"]) == (0, None, [])
    assert "give --top-k" in run_cache("info silent.q4rt")[1]


def test_replay_assumes_10_picks_and_says_so(run_cache):
    code, out, err = run_cache("replay silent.q4rt NONE 12 lru 0 0")
    assert (code, out, "") == run_cache("replay silent.q4rt NONE 12 lru 0 0 --top-k 10")
    assert "assuming 10" in err
    assert "assuming 10" in json.loads(run_cache("replay silent.q4rt NONE 12 lru 0 0 --json")[1])["warnings"][0]


@pytest.mark.parametrize("command", ["replay stated.q4rt NONE 12 lru 0 0", "plan stated.q4rt --expert-bytes 9"])
def test_a_top_k_that_contradicts_the_trace_gets_a_warning(run_cache, command):
    assert "in place of the 8 picks" in run_cache(command, "--top-k 10")[2]


def test_every_output_of_a_plan_gives_the_bytes_that_the_cache_really_takes(run_cache):
    Path("t.csv").write_bytes(table_of("p12/12 p13/13 12/12 12/12", 1024, 2048).csv())
    _, out, err = run_cache("plan t.csv --budgets 1,1MiB --policies lru --json p.json --csv p.csv --plot p.svg")
    # Shared and per-layer at each budget. A prompt uses 3 experts in each layer, and a decoded token 2.
    expected = [(6144, 4096), (9216, 6144), (9216, 9216), (9216, 9216)]
    for rows in json.loads(Path("p.json").read_text())["rows"], csv.DictReader(Path("p.csv").read_text().splitlines()):
        assert [(int(row["peak_bytes"]), int(row["decode_peak_bytes"])) for row in rows] == expected
    assert " ".join(out.splitlines()[3].split()).startswith("1 B 9 KiB 6 KiB per-layer")
    assert "in 2 of 4 rows the cache takes more than its budget" in err
    assert "really takes" in Path("p.svg").read_text()


@pytest.mark.parametrize(("mode", "readable"), [(0o600, False), (0o640, False), (0o644, True)])
def test_an_imported_trace_is_no_more_readable_than_its_capture(run_cache, mode, readable):
    Path(shutil.copy(ROOT / "examples/cache/picks.jsonl", "picks.jsonl")).chmod(mode)
    shutil.copy("silent.q4rt", "old.q4rt")
    umask = os.umask(0o022)
    try:
        for name in "new.q4rt", "old.q4rt":
            assert run_cache("import picks.jsonl", name)[0] == 0
            assert bool(Path(name).stat().st_mode & 0o044) == readable
    finally:
        os.umask(umask)


def test_traces_of_the_first_release_give_the_figures_that_it_printed(run_cache):
    logits = run_cache("replay", STORED / "logits-0.1.0.q4rt", "NONE 6 ema 0.5 1 --top-k 3 --warmup 2")
    assert logits[:2] == (0, "2.388889 0.601852\n")
    assert run_cache("replay", STORED / "ids-0.1.0.q4rt", "NONE 6 lru 0 0") == (0, "2.583333 0.677083\n", "")


def test_a_plan_of_the_first_release_still_fits_the_schema_and_keeps_its_figures(run_cache):
    old = json.loads((STORED / "plan-0.1.0.json").read_text())
    jsonschema.validate(old, json.loads((ROOT / "spec/cache/schemas/plan.schema.json").read_text()))
    shutil.copy(STORED / "plan-0.1.0.json", "p.json")
    run_cache("plan", STORED / "ids-0.1.0.q4rt", "--expert-bytes 10 --budgets 120 --policies lru --json p.json")
    for old_row, row in zip(old["rows"], json.loads(Path("p.json").read_text())["rows"], strict=True):
        assert old_row.items() < row.items()
