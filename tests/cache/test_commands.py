"""`servecheck cache`, as a user runs it."""

import csv
import json
import signal
import subprocess
import sys
import time
from random import Random

import jsonschema
import numpy as np
import pytest

from servecheck.reference.cache import Options, Policy, model, read_trace, write_trace
from servecheck.vectors.cache.traces import expanded, keep_text, random_tokens, trace_bytes
from tests.support import ROOT, SERVECHECK, servecheck

KEEP = [range(23, 5, -1), range(14)]
PICKS = [[[0, 1], [2, 3]], [[0, 4], [3, 2]], [[1, 0], [5, 2]]]
SWEEP = "sweep t.q4rt --capacities 10-17,30 --lambdas 0,0.5 --keep NONE --keep =keep.txt --top-j 1"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.q4rt").write_bytes(trace_bytes(random_tokens(Random(1), 2, 24, 16, 100), 24, top_k=10))
    (tmp_path / "=keep.txt").write_text(keep_text(KEEP), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "picks.jsonl").write_text("".join(json.dumps({"layers": token}) + "\n" for token in PICKS))
    return lambda line: servecheck("cache", *line.split())


def test_replay_json(cache):
    done = cache("replay t.q4rt =keep.txt 12 Inv_Router 0.5 1 --json --warmup 10 --no-simd")
    document = json.loads(done.stdout)
    jsonschema.validate(document, json.loads((ROOT / "spec/cache/schemas/result.schema.json").read_text()))
    assert (
        document
        == model.replay(read_trace("t.q4rt"), Options(12, Policy.INV_ROUTER, 0.5, 1, warmup=10), KEEP).to_json()
    )
    assert document["unfilled"] > 0
    assert document["rerouted_share"] == document["rerouted"] / 1800 > 0
    assert "are estimates" in done.stderr


def test_replay_imports_nothing_slow(cache):
    command = [
        sys.executable,
        "-X",
        "importtime",
        *SERVECHECK[1:],
        *["cache", "replay", "t.q4rt", "NONE", "12", "0", "0", "0"],
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "servecheck.native.cache" in imported
    assert not imported & {"numpy", "pydantic", "rich"}


def test_replay_reads_a_pipe(cache, tmp_path):
    command = [*SERVECHECK, *["cache", "replay", "/dev/stdin", "none", "12", "0", "0", "0"]]
    piped = subprocess.run(command, input=(tmp_path / "t.q4rt").read_bytes(), capture_output=True, check=True)
    assert piped.stdout.decode() == model.replay(read_trace("t.q4rt"), Options(12)).line() + "\n"


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("replay gone.q4rt NONE 12 0 0 0", 2, "gone.q4rt: No such file"),
        ("replay . NONE 12 0 0 0", 2, "Is a directory"),
        ("replay picks.jsonl NONE 12 0 0 0", 1, "may not be a Q4RT trace"),
        ("replay t.q4rt t.q4rt 12 0 0 0", 1, "not UTF-8"),
        ("replay t.q4rt NONE 12 0 0,5 0", 2, "such as 0.5, not '0,5'"),
        ("replay t.q4rt NONE 20 0 0 0 --top-k 17", 1, "--top-k 16"),
        ("replay t.q4rt NONE 12 0 0 0 --threads 0", 2, "'--threads': 0 is not in the range"),
        ("sweep t.q4rt --capacities 20-12", 2, "'20-12' is not a capacity"),
        ("sweep t.q4rt --capacities 4,12", 2, "capacity 4 is below"),
        ("sweep t.q4rt --csv gone/out.csv", 2, "gone/out.csv: No such file"),
        ("sweep t.q4rt --csv t.q4rt", 2, "is an input"),
        ("sweep t.q4rt --plot out.bmp", 2, "must end in"),
        ("import t.q4rt out.q4rt", 1, "line 1"),
        ("import picks.jsonl out.q4rt --field picks", 1, "one of: layers"),
        ("import picks.jsonl out.q4rt --experts 5", 1, "token 2, layer 1: expert id 5"),
        ("record model gone.txt out.q4rt", 2, "gone.txt: No such file"),
        ("record model picks.jsonl gone/out.q4rt", 2, "gone/out.q4rt: No such file"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_changes_no_file(cache, tmp_path, line, code, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = cache(line)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_sweep_outputs(cache, tmp_path):
    assert cache(f"{SWEEP} --csv out.csv --json out.json --plot out.svg").returncode == 0
    rows, trace = json.loads((tmp_path / "out.json").read_text())["results"], read_trace("t.q4rt")
    assert len({(row["keep"], row["lambda"], row["policy"], row["capacity"]) for row in rows}) == len(rows) == 216
    for row in rows:
        options, keep = Options(row["capacity"], row["policy"], row["lambda"], 1), row["keep"] != "NONE"
        assert row == {"keep": row["keep"], **model.replay(trace, options, KEEP if keep else None).summary()}
    table = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [int(line["misses"]) for line in table] == [row["misses"] for row in rows]
    assert table[-1]["keep"] == "./=keep.txt"
    assert "belady (not optimal here)" in (tmp_path / "out.svg").read_text()


def test_the_plot_has_the_bound_even_if_the_table_has_not(cache, tmp_path):
    done = cache("sweep t.q4rt --policies lfu --capacities 12 --plot out.svg")
    misses = model.replay(read_trace("t.q4rt"), Options(12, Policy.LFU)).misses_per_token
    assert done.stdout.splitlines()[1:] == ["keep  lambda  capacity    lfu", f"NONE       0        12  {misses:.3f}"]
    assert "per-layer bound at" in (tmp_path / "out.svg").read_text()


def test_sweep_on_a_dask_cluster(cache, tmp_path):
    from distributed import LocalCluster

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, protocol="tcp://", **loopback) as cluster:
        on_cluster = cache(f"{SWEEP} --scheduler {cluster.scheduler_address}")
        assert sum(each.state.executed_count for each in cluster.workers.values()) == 2 * (6 + 6 * 9)
        data = (tmp_path / "t.q4rt").read_bytes()
        (tmp_path / "bad.q4rt").write_bytes(data[:16] + b"\xff\xff" + data[18:])
        refused = cache(f"sweep bad.q4rt --policies lru --scheduler {cluster.scheduler_address}")
    assert (on_cluster.returncode, on_cluster.stdout) == (0, cache(SWEEP).stdout)
    assert refused.returncode == 1
    assert "token 0, layer 0: expert id 65535" in refused.stderr


def test_ctrl_c_ends_a_sweep_and_leaves_no_output(cache, tmp_path):
    (tmp_path / "long.q4rt").write_bytes(
        expanded(trace_bytes(random_tokens(Random(1), 1, 99, 12, 99), 99, tokens=0, version=2), [[0, 99, 5000]])
    )
    before = set(tmp_path.iterdir())
    command = [
        *SERVECHECK,
        *[
            "cache",
            "sweep",
            "long.q4rt",
            "--top-k",
            "10",
            "--capacities",
            "all",
            "--lambdas",
            "1,2,3",
            "--csv",
            "out.csv",
        ],
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "version 2" in process.stderr.readline()  # the sweep starts right after this warning
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[1] == "servecheck: error: interrupted\n"
    assert set(tmp_path.iterdir()) == before


def test_an_imported_trace_supports_only_the_policies_that_need_no_logits(cache, tmp_path):
    np.save("picks.npy", np.asfortranarray(np.array(PICKS, ">i8")))
    assert "assuming 6 experts" in cache("import picks.jsonl a.q4rt").stderr
    assert "--top-k 2" in cache("import picks.npy b.q4rt --experts 6").stdout
    assert (tmp_path / "a.q4rt").read_bytes() == (tmp_path / "b.q4rt").read_bytes()
    assert cache("replay a.q4rt NONE 2 lru 0 0 --warmup 1").stdout == "1.500000 0.625000\n"
    for arguments, reason in ("near-pick 0", "not picked"), ("inv-router 0", "logits"), ("lru 0.5", "logits"):
        done = cache(f"replay a.q4rt NONE 2 {arguments} 0 --top-k 2 --warmup 1")
        assert done.returncode == 1
        assert "ids only" in done.stderr
        assert reason in done.stderr
    assert cache("sweep a.q4rt --warmup 0").stdout.splitlines()[1].split()[3:] == [
        "lru",
        "lfu",
        "ema",
        "belady",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "no tokens"),
        ("a.jsonl", b'{"layers": [[1]]}\n\n{"layers": [[1], [2]]}', "line 3: 2 layers"),
        ("a.jsonl", b'{"layers": [[1, 2], [3]]}', "layer 1 has 1 picks"),
        ("a.jsonl", b'{"layers": [[true]]}', "true is not an expert id"),
        ("a.jsonl", b'{"layers": [1, 2]}', "a list of expert ids for each layer"),
        ("a.npy", b"\x93NUMPY\x01\x00\x08\x00{'a': (\n", "not a whole .npy"),
    ],
)
def test_import_names_the_fault(cache, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    done = cache(f"import {name} out.q4rt")
    assert done.returncode == 1
    assert message in done.stderr


def test_info(cache, tmp_path):
    cache("import picks.jsonl a.q4rt --experts 10")
    facts = json.loads(cache("info a.q4rt --json").stdout)
    assert (facts["tokens"], facts["layers"], facts["experts"], facts["ids_only"], facts["valid"]) == (
        3,
        2,
        10,
        True,
        True,
    )
    uses = [3, 2, 1] + [0] * 7
    gini = sum(abs(a - b) for a in uses for b in uses) / (2 * 10 * 6)
    assert facts["skew"][0] == pytest.approx({"unused_experts": 7, "busiest_tenth_share": 0.5, "gini": gini})
    (tmp_path / "bad.q4rt").write_bytes((tmp_path / "t.q4rt").read_bytes()[:-8] + b"\0\x7e")
    done = cache("info bad.q4rt")
    assert (done.returncode, done.stdout.splitlines()[2]) == (1, "valid   no")
    assert "token 99, layer 1: the logit at rank 15 is nan" in done.stderr


def test_the_most_layers_and_experts(cache, tmp_path):
    write_trace("wide.q4rt", 65535, [(np.full((1, 65535, 1), 65534), None)])
    facts = json.loads(servecheck("cache", "info", "wide.q4rt", "--json", timeout=60).stdout)
    assert facts["skew"][-1] == pytest.approx(
        {"unused_experts": 65534, "busiest_tenth_share": 1, "gini": 1 - 1 / 65535}
    )
    for line in "plan wide.q4rt --expert-bytes 1", "sweep wide.q4rt --warmup 0":
        assert "65535 layers of 65535 experts" in cache(line).stderr
