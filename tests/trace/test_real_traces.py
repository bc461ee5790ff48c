"""Traces as other tools really write them, and ones that would take too much memory."""

import gzip
import json
import shutil
import tracemalloc
from array import array

import pytest

from servecheck.reference import trace as library
from servecheck.reference.errors import InputError
from servecheck.reference.trace.store import collisions
from tests.trace.samples import TOKENIZER, request, rows_of, vector


@pytest.fixture
def run_import(write_rows, cli, tmp_path):
    def run(rows, *options, form="mooncake"):
        folder = tmp_path / "out"
        code, _, err = cli("import", "--format", form, "--trace", write_rows(*rows), "--output-root", folder, *options)
        return code, err, folder

    return run


@pytest.mark.parametrize("field", ["session_id", "conversation_id"])
@pytest.mark.parametrize("name", [str, int])
def test_named_sessions_are_sampled_whole(imported, field, name):
    rows = [request(1, [0], index, **{field: name(index % 40)}) for index in range(200)]
    folder = imported("mooncake", [*rows, request(1, [0], **{field: None})], sampling_u_max=[0.5, 1])
    assert library.report(folder).summary["sessions"] == 41
    sampled = [row.session_id for row in rows_of(folder, 0.5) if row.session_id < 40]
    assert {sampled.count(each) for each in sampled} == {5}


@pytest.mark.parametrize(("unit", "step"), [("s", 0.25), ("us", 250_000), ("NS", 250_000_000)])
def test_another_time_unit_gets_a_warning_until_it_is_stated(run_import, unit, step):
    rows = [request(1, [0], index * step) for index in range(41)]
    assert "set --time-unit" in run_import(rows)[1]
    code, err, folder = run_import(rows, "--time-unit", unit)
    assert (code, err, rows_of(folder)[-1].arrival) == (0, "", 10)


def test_dates_are_times_and_may_not_be_mixed_with_numbers(run_import):
    rows = [request(1, [0], "2025-01-31T08:00:00Z"), request(1, [0], "2025-01-31 09:00:02.5+01:00")]
    first, second = rows_of(run_import(rows)[2])
    assert second.arrival - first.arrival == 2.5
    code, err, _ = run_import([*rows, request(1, [0], 3)])
    assert (code, "line 3: timestamp is a number, but in line 1" in err) == (1, True)


@pytest.mark.parametrize("lengths", [(712, 1024), (1024, 712), (712, 713)])
def test_an_id_at_two_sizes_is_named(run_import, lengths):
    code, err, _ = run_import([request(length, [70, 71]) for length in lengths])
    assert code == 0
    assert f"one has {lengths[0] - 512} tokens in line 1 and {lengths[1] - 512} tokens in line 2" in err


def test_exports_are_in_order_of_time(imported, tmp_path):
    folder = imported("bailian", [request(16, [5], 9), request(32, [6, 7], 1), request(17, [6, 8], 9)])
    library.export_mooncake(folder, tmp_path / "out.jsonl", block_size=16)
    exported = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert exported == [request(32, [0, 1], 1000), request(16, [2], 9000), request(17, [0, 3], 9000)]
    library.export_frontier(folder, tmp_path / "out.csv")
    assert [line.split(",")[1] for line in (tmp_path / "out.csv").read_text().splitlines()[1:]] == ["32", "16", "17"]


def test_the_frontier_export_always_says_what_it_needs(imported, cli, tmp_path):
    folder = imported("bailian", [request(32, [1, 2], output_length=17), request(20, [1, 3])])
    code, _, err = cli("export", folder, "--format", "frontier", "--output", tmp_path / "run.csv")
    assert code == 0
    assert "max_tokens of 49 or more, and at least 4 blocks of 16 tokens" in err and "5 blocks hold every" in err


def test_a_plain_log_gives_the_bundle_of_the_full_trace(run_import, bundle, cli, tmp_path):
    full = map(json.loads, vector("plain").input["trace"].encode().splitlines())
    log = [{key: row[key] for key in ("timestamp", "prompt", "output_length")} for row in full]
    code, _, folder = run_import(log, "--model", TOKENIZER, form="prompts")
    assert (code, library.verify(folder).problems) == (0, [])

    def comparable(made):
        private = (made / "private/u1/real_requests.jsonl").read_bytes().splitlines()
        return [(row.arrival, row.identities) for row in rows_of(made)], [json.loads(row)["body"] for row in private]

    assert comparable(folder) == comparable(bundle)
    shutil.rmtree(folder)
    assert "needs --model" in run_import(log, form="prompts")[1]
    assert "use --format prompts" in run_import(log)[1]
    options = "--model", TOKENIZER, "--output-root", tmp_path / "other", "--sampling-u-max", 1
    assert "--format prompts" in cli("prepare", "--trace", tmp_path / "rows.jsonl", *options)[2]


@pytest.mark.parametrize(
    ("filling", "limit"), [(b"[],", "lists and objects"), (b"0,", "values"), (b"\n", "blank lines in a row")]
)
def test_a_gzip_bomb_is_refused_in_little_memory(tmp_path, filling, limit):
    head = b"" if filling == b"\n" else b'{"hash_ids": ['
    (path := tmp_path / "big.gz").write_bytes(gzip.compress(head) + gzip.compress(filling * 10**6) * 80)
    tracemalloc.start()
    with pytest.raises(InputError, match=f"more than the limit of .* {limit}"):
        library.import_trace(path, "mooncake", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def test_brackets_in_a_long_prompt_are_text(run_import):
    assert run_import([request(1, [0], note='\\"[{,' * 300_000)])[:2] == (0, "")


@pytest.mark.parametrize("in_memory", [3, 1000])
def test_collisions_are_the_same_in_memory_and_on_disk(monkeypatch, in_memory):
    monkeypatch.setattr(collisions, "_ENTRIES_IN_MEMORY", in_memory)
    finder = collisions.CollisionFinder()
    for line in range(1, 101):
        finder.add(line, (line % 30).to_bytes(16), array("q", [line in (45, 75, 99)]))
    assert finder.result() == (30, [45, 99])


def test_running_out_of_memory_gives_a_one_line_error(monkeypatch, cli, tmp_path):
    monkeypatch.setattr(library, "report", lambda *_, **__: bytearray(1 << 62))
    code, _, err = cli("report", tmp_path)
    assert (code, err.count("\n"), "out of memory" in err) == (2, 1, True)
