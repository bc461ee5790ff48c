"""`servecheck cache plan`."""

import csv
import json
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from random import Random

import jsonschema
import pytest

from benchmarks import plan as benchmark
from servecheck.reference.cache import Options, Policy, read_trace, replay
from servecheck.reference.cache.importing import Source, picks_of
from servecheck.reference.cache.planner import plan, replay_pool
from servecheck.reference.cache.pools import POOL_POLICIES, Pool, Setting
from servecheck.reference.cache.units import parse_bytes
from servecheck.vectors.cache.plans import table_of
from tests.support import ROOT, servecheck

SMALL = ROOT / "examples/cache/small.q4rt"


def engine_run(random):
    """Rows and sizes of several turns, with prompts in chunks, dense layers, and layers that skip prompt tokens."""
    sizes = {layer: random.choice([700, 900, 2500]) for layer in sorted(random.sample(range(9), random.randint(1, 5)))}
    top_k, rows, step = random.randint(1, 4), [], 0
    for turn in range(random.randint(1, 3)):
        step *= random.randint(0, 1)
        chunks = [(0, random.randint(1, 6)) for _ in range(random.randint(0, 3))] + [(1, 1)] * random.randint(1, 25)
        for phase, length in chunks:
            for layer, token in product(sizes, range(step, step + length)):
                picked = random.sample(range(random.choice([5, 12])), top_k) * (phase or random.random() < 0.8)
                rows += [(turn, phase, token, layer, slot, expert) for slot, expert in enumerate(picked)]
            step += length
    return rows, sizes


def by_hand(rows, sizes, setting):
    """The spec's accounting, from the rows, with no code of the package. Returns hits, lookups and bytes read."""
    grouped = {}
    for turn, phase, step, layer, _, expert in rows:
        grouped.setdefault((turn, phase, step * phase, layer), []).append((layer, expert))
    batches, shared = [grouped[key] for key in sorted(grouped)], setting.pool == "shared"
    budget = setting.budget // (1 if shared else len(sizes))
    pools, uses, hits, read = {}, Counter(), 0, 0
    for at, batch in enumerate(batches):
        pool = pools.setdefault(0 if shared else batch[0][0], [])
        hits += len(set(batch) & set(pool))
        read += sum(sizes[layer] for layer, _ in set(batch) - set(pool))
        uses.update(set(batch))
        for key in batch:
            pool[:] = [*(each for each in pool if each != key), key]
        while sum(sizes[layer] for layer, _ in pool) > budget and (others := [e for e in pool if e not in batch]):
            if setting.policy is Policy.BELADY:
                others.sort(key=lambda key: -next((n for n in range(at, len(batches)) if key in batches[n]), 1e9))
            pool.remove(min(others, key=uses.get) if setting.policy is Policy.LFU else others[0])
    return hits, uses.total(), read


@pytest.mark.parametrize("seed", range(25))
def test_an_engines_route_table_gives_the_plain_accounting(tmp_path, seed):
    random = Random(seed)
    rows, sizes = engine_run(random)
    order = random.sample(range(6), 6)
    lines = [f"# layer={layer} expert_bytes={sizes.get(layer, 0)} dense_bytes=1" for layer in range(9)]
    lines += [
        ",".join(str(row[at]) for at in order) for row in [["turn", "phase", "step", "layer", "slot", "expert"], *rows]
    ]
    (tmp_path / "routes.csv").write_text("\n".join(lines))
    budgets = [random.randrange(10 * sum(sizes.values())) for _ in range(2)]
    settings = [Setting(*each) for each in product(budgets, Pool, POOL_POLICIES)]
    for outcome in plan(Source(tmp_path / "routes.csv").read(), settings):
        total = outcome.total
        assert (total.hits, total.lookups, total.read_bytes) == by_hand(rows, sizes, outcome.setting)


def test_per_layer_belady_agrees_with_replay_and_a_shared_pool_beats_it():
    trace = read_trace(SMALL)
    picks, budget = picks_of(trace).with_sizes([1]), 12 * trace.layers
    misses = replay(trace, Options(12, Policy.BELADY, warmup=0)).misses
    assert replay_pool(picks, Setting(budget, Pool.PER_LAYER, Policy.BELADY)).total.read_bytes == misses
    assert replay_pool(picks, Setting(budget, Pool.SHARED, Policy.BELADY)).total.read_bytes < misses


@pytest.fixture
def run(run_cache):
    Path("t.csv").write_bytes(table_of("p12/12 p13/ 12/12 12/13", 1024, 2048).csv())
    return partial(run_cache, "plan")


def test_outputs(run):
    options = "--budgets 5KiB,1MB --bandwidth 10KiB/s --compute-ms 100 --json p.json --csv p.csv --plot p.svg"
    code, out, err = run("t.csv", *options.split())
    document = json.loads(Path("p.json").read_text())
    jsonschema.validate(document, json.loads((ROOT / "spec/cache/schemas/plan.schema.json").read_text()))
    assert (code, len(document["rows"]), document["token_bytes"]) == (0, 12, 6144)
    assert document["rows"][6] == {
        "budget_bytes": 10**6,
        "pool": "shared",
        "policy": "lru",
        "hit_rate": 7 / 13,
        "decode_hit_rate": 7 / 8,
        "read_bytes": 3 * 1024 + 3 * 2048,
        "read_bytes_per_token": 1024,
        "tokens_per_second": 5,
        "lookups": 13,
        "hits": 7,
        "decode_lookups": 8,
        "decode_hits": 7,
        "peak_bytes": 9216,
        "decode_peak_bytes": 9216,
    }
    table = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert table == [{key: str(value) for key, value in row.items()} for row in document["rows"]]
    assert " ".join(out.splitlines()[8].split()) == "977 KiB 9 KiB 9 KiB shared lru 53.8% 87.5% 1 KiB 5.00"
    assert "the LRU cliff: one token's experts take 6 KiB" in err
    assert "per-layer belady" in Path("p.svg").read_text()


def test_the_cliff_warning_needs_lru_and_a_budget_below_one_tokens_experts(run):
    assert "cliff" not in run("t.csv", "--budgets", 6144)[2] + run("t.csv", "--budgets", 6143, "--policies", "LFU")[2]


def test_options_replace_what_the_file_says(run):
    run("t.csv", "--budgets", ["1 KB-3 KB:1 KB, 2000 7"], "--prefill", 4, "--expert-bytes", "1,2", "--json", "p.json")
    rows = json.loads(Path("p.json").read_text())["rows"]
    assert [row["budget_bytes"] for row in rows[::6]] == [7, 1000, 2000, 3000]
    assert {(row["hit_rate"], row["decode_hit_rate"], row["read_bytes"]) for row in rows} == {(0, None, 9)}


@pytest.mark.parametrize(("text", "size"), [("1.5GiB", 3 << 29), ("2 gb", 2 * 10**9), ("1e3", 1000), (".1KiB", 102)])
def test_sizes(text, size):
    assert parse_bytes(text, "size") == size


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("t.csv --budgets 3G", "'3G' is not a size"),
        ("t.csv --budgets -1", "'-1' is not a size"),
        ("t.csv --budgets 1e30", "a budget must be from 0"),
        ("t.csv --budgets 2-1:1", "is not a range"),
        ("t.csv --budgets 1-1TiB:1", "at most 10000 budgets"),
        ("t.csv --policies ema", "but not ema"),
        ("t.csv --prefill 5", "the 4 tokens"),
        ("t.csv --expert-bytes 1,2,3", "has 2 routed layers"),
        ("t.csv --expert-bytes 0", "from 1 byte"),
        ("t.csv --bandwidth 10Gb/s", "is not a size"),
        ("t.csv --bandwidth 0", "at least one byte"),
        ("t.csv --bandwidth 1 --compute-ms nan", "--compute-ms must be"),
        ("t.csv --compute-ms 5", "needs --bandwidth"),
        ("t.csv --csv t.csv", "is an input"),
        ("t.csv --plot p.bmp", "must end in"),
        (f"{SMALL.name}", "give --expert-bytes"),
    ],
)
def test_mistakes(run, words, message):
    Path(SMALL.name).write_bytes(SMALL.read_bytes())
    code, out, err = run(*words.split())
    assert (code, out) == (2, "")
    assert message in err


def test_a_piped_trace_and_json_on_stdout(run):
    done = servecheck("cache", "plan", "/dev/stdin", "--json", "/dev/stdout", input=Path("t.csv").read_text())
    assert {row["budget_bytes"] for row in json.loads(done.stdout)["rows"]} == {6144, 12288}


def test_a_dask_cluster_gives_the_same(run):
    from distributed import LocalCluster

    words = "t.csv", "--budgets", "1KB-15KB:1KB", "--prefill", 1, "--expert-bytes", "900,1800"
    dashboard = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", **dashboard) as cluster:
        done = servecheck("cache", "plan", *words, "--scheduler", cluster.scheduler_address)
        assert sum(each.state.executed_count for each in cluster.workers.values()) == 64
    assert (done.returncode, done.stdout, done.stderr) == run(*words)


def test_the_benchmark_runs(capsys):
    benchmark.main(["--tokens", "50", "--layers", "2", "--measure", "speed"])
    assert capsys.readouterr().out.count("M lookups/s") == 9
