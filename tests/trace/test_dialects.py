"""aiperf's increments and delays, WEKA's agent traces, and the ways in which a trace names its sessions."""

import gzip
import json
from random import Random

import pytest

from servecheck.reference.errors import InputError
from servecheck.reference.trace import ImportOptions, import_trace, report, verify
from servecheck.reference.trace.store import bundle as reading
from servecheck.reference.trace.store.bundle import Bundle
from tests.trace.samples import files_of, request, rows_of


def increments(timing):
    """Three sessions of four turns, each of which adds 512 tokens and gets a reply of 512."""
    return [
        {"session_id": f"s{chat}", "input_length": 512, "output_length": 512, "hash_ids": [100 * chat + turn]}
        | timing(chat, turn)
        for chat in range(3)
        for turn in range(4)
    ]


TIMED = increments(lambda chat, turn: {"timestamp": 500 * chat + 4000 * turn})
DELAYED = increments(lambda chat, turn: {"delay": 3000} if turn else {"timestamp": 500 * chat})


def call(time, length, ids, **more):
    return {"t": time, "type": "n", "model": "m", "in": length, "out": 8, "hash_ids": ids, **more}


def conversation(*requests, **more):
    return {"id": "c", "block_size": 64, "hash_id_scope": "local", "requests": list(requests), **more}


GROWING = conversation(*(call(3.0 * n, 649 + 640 * n, list(range(1, 11 + 10 * n))) for n in range(3)))


def hits(folder):
    return [arrival.hit_tokens for arrival in report(folder).arrivals]


def waits(folder):
    return [(row.line, row.after, row.delay) for row in rows_of(folder) if row.after]


@pytest.mark.parametrize("redact", [True, False])
@pytest.mark.parametrize("rows", [TIMED, DELAYED], ids=["timestamps", "delays"])
def test_aiperf_rows_add_to_their_session(imported, rows, redact):
    summary = report(imported("aiperf", rows, redact=redact)).summary
    assert (summary["prefix_hit_rate"], summary["sessions"], summary["input_length"]["max"]) == (0.5625, 3, 3584)


@pytest.mark.parametrize("rows", [TIMED, DELAYED, [row | {"input_length": 90} for row in TIMED]])
def test_mooncake_refuses_increments_and_names_both_readings(imported, rows):
    with pytest.raises(InputError, match=r"line 2: no turn .* --format mooncake takes .* --format aiperf"):
        imported("mooncake", rows)


def test_each_reading_warns_when_the_other_fits_better(imported):
    whole = [request(512 * (n + 1), list(range(n + 1)), n, session_id="a") for n in range(3)]
    assert Bundle(imported("mooncake", whole)).manifest["source"]["warnings"] == []
    assert "most turns repeat" in Bundle(imported("aiperf", whole)).manifest["source"]["warnings"][0]
    assert "most turns do not" in Bundle(imported("mooncake", TIMED + whole)).manifest["source"]["warnings"][0]


def test_short_prompts_that_grow_are_not_taken_for_increments(imported):
    rows = [request(100 * (n + 1), [n], n, output_length=20, session_id="a") for n in range(3)]
    assert report(imported("mooncake", rows)).summary["sessions"] == 1


@pytest.mark.parametrize("seed", range(8))
def test_aiperf_agrees_with_a_simulation_on_tokens(imported, seed):
    """Lengths fit no block, ids cover all, part or none of a turn, and sessions interleave."""
    rng, rows, histories, prompts = Random(seed), [], {}, []
    for index in range(40):
        session, length, output = rng.randrange(8), rng.randint(1, 40), rng.randint(1, 9)
        ids = [rng.randrange(2) for _ in range(rng.randint(0, -(-length // 8)))]
        rows.append(request(length, ids or None, index, output, session_id=str(session)))
        new = [("id", ids[at // 8], at % 8) if at < 8 * len(ids) else ("own", index, at) for at in range(length)]
        prompts.append(prompt := histories.get(session, []) + new)
        histories[session] = prompt + [("reply", index, at) for at in range(output)]
    cached, expected = set(), []
    for prompt in prompts:
        prefixes = [tuple(prompt[:end]) for end in range(4, len(prompt) + 1, 4)]
        expected.append(4 * min(sum(prefix in cached for prefix in prefixes), (len(prompt) - 1) // 4))
        cached.update(prefixes)
    assert hits(imported("aiperf", rows, source_block_size=8, runtime_block_size=4)) == expected


def test_a_delay_counts_from_the_turn_before(imported):
    folder = imported("aiperf", DELAYED, sampling_u_max=[0.5, 1])
    assert [row.arrival for row in rows_of(folder)] == [chat / 2 + 3 * turn for turn in range(4) for chat in range(3)]
    assert waits(folder) == [(line, line - 3, 3.0) for line in range(5, 14)]
    sample = {row.line: row for row in rows_of(folder, 0.5)}
    assert 0 < len(sample) < 12
    assert all(sample[row.after].session_id == row.session_id for row in sample.values() if row.after)
    assert report(folder).summary["waiting_requests"] == 9
    assert "public/u1/delays.csv" not in files_of(imported("aiperf", TIMED))


def test_turns_without_a_time_follow_each_other_and_skip_a_dropped_one(imported):
    turns = [{}, {"output_length": 0, "delay": 1000}, {"delay": 500}, {}, {"delay": -5}]
    folder = imported("aiperf", [{"session_id": 1, "input_length": 5, "output_length": 2} | each for each in turns])
    assert waits(folder) == [(3, 2, 1.5), (4, 3, 0), (5, 4, 0)]
    assert [row.input_length for row in rows_of(folder)] == [5, 17, 24, 31]


def test_mooncake_takes_a_delay_after_a_whole_prompt(imported):
    rows = [request(512, [1], 250, session_id="a"), request(600, [1, 2], None, session_id="a", delay=40)]
    assert waits(imported("mooncake", rows)) == [(3, 2, 0.04)]


def test_a_changed_delay_is_found(imported):
    folder = imported("aiperf", DELAYED)
    (folder / "public/u1/delays.csv").write_text("line,after_line,delay_seconds\n")
    assert [finding.rule for finding in verify(folder).findings] == ["trace.manifest.digests"]


def test_the_first_requests_are_read_without_the_rest(imported, monkeypatch):
    monkeypatch.setattr(reading, "_QUICKLY_HASHED_BYTES", 0)
    bundle = Bundle(imported("aiperf", DELAYED))
    with bundle.public_file(entry := bundle.threshold(None)).open("a") as stream:
        stream.write("this line would be refused\n")
    assert [row.line for row in bundle.in_time_order(entry, 2)] == [2, 3]
    with pytest.raises(InputError, match="SHA-256"):
        list(bundle.in_time_order(entry))


def test_the_first_requests_of_an_unsorted_bundle_are_the_earliest(imported):
    bundle = Bundle(imported("mooncake", [request(1, [0], time) for time in (9, 3, 3, 1)]))
    assert [row.line for row in bundle.in_time_order(bundle.threshold(None), 3)] == [5, 3, 4]


def test_weka_ids_are_local_to_a_conversation(imported):
    summary = report(imported("weka", [GROWING] * 4)).summary
    assert (round(summary["prefix_hit_rate"], 4), summary["sessions"], summary["requests"]) == (0.4965, 4, 12)
    assert hits(imported("weka", [GROWING | {"hash_id_scope": "global"}] * 2)) == [0, 640, 640, 1280, 1280, 1920]


def test_weka_shares_nothing_beyond_the_ids(imported):
    assert hits(imported("weka", [conversation(call(0, 127, [1]), call(1, 127, [1]), call(2, 127, None))])) == [
        0,
        64,
        0,
    ]


def test_weka_subagents_have_their_own_times_and_waits(imported):
    inner = [call(1, 65, [7], type="s"), call(12, 129, [7, 8], think_time=0.5)]  # a relative time, and an absolute one
    calls = call(0, 65, [1], think_time=0), {"t": 10, "type": "subagent", "requests": inner}
    folder = imported("weka", [conversation(*calls, call(11.5, 129, [1, 2], think_time=2), block_size=64.0)])
    assert [(row.arrival, row.session_id) for row in rows_of(folder)] == [(0, 0), (11, 0), (11.5, 0), (12, 0)]
    assert (waits(folder), hits(folder)) == ([(4, 2, 2.0), (5, 3, 0.5)], [0, 0, 64, 64])


def test_weka_may_be_a_folder_a_list_or_spread_over_lines(imported, tmp_path):
    expected = files_of(imported("weka", [GROWING] * 3))
    (folder := tmp_path / "traces").mkdir()
    (folder / "a.json").write_text("\ufeff" + json.dumps(GROWING, indent=2), newline="\r\n")
    (folder / "b.JSON").write_text(json.dumps(GROWING))
    (folder / "c.json.gz").write_bytes(gzip.compress(json.dumps(GROWING, indent=1).encode()))
    (folder / "README.md").write_text("Not a trace.")
    (tmp_path / "list.json").write_text(json.dumps([GROWING] * 3))
    for trace in (folder, tmp_path / "list.json"):
        import_trace(trace, "weka", tmp_path / "again", ImportOptions())
        assert files_of(tmp_path / "again") == expected


def nested(depth):
    return {"t": 0, "type": "subagent", "requests": [nested(depth - 1)]} if depth else call(0, 1, [])


@pytest.mark.parametrize(
    ("trace_format", "row", "cause"),
    [
        ("weka", conversation(call(0, 1, []), call(1, "9", [])), r"line 1: requests\[1\]\.in must be a whole number"),
        ("weka", conversation(call(0, 1, [], type="tool")), r"requests\[0\]\.type must be"),
        ("weka", conversation(7), r"requests\[0\] must be an object"),
        ("weka", conversation(nested(20)), "nested deeper than the limit"),
        ("weka", conversation(block_size=24), "block_size must be a positive multiple"),
        ("weka", conversation(hash_id_scope="file"), "hash_id_scope must be"),
        ("mooncake", GROWING, "use --format weka"),
        ("aiperf", request(512, [1, 2]), "hash_ids has 2 ids"),
        ("aiperf", request(1, [1], delay="3s"), "delay must be a finite number"),
        ("aiperf", {"text_input": "Hello", "output_length": 4}, "see --format prompts"),
    ],
)
def test_a_bad_row_is_named(imported, trace_format, row, cause):
    with pytest.raises(InputError, match=cause):
        imported(trace_format, [row])


@pytest.mark.parametrize(
    ("links", "sessions"),
    [
        ([{"chat_id": 1}, {"chat_id": 2, "parent_chat_id": 1}, {"chat_id": 3, "parent_chat_id": 2}], [0, 0, 0]),
        ([{"chat_id": n, "parent_chat_id": n - 1 or None, "session_id": None} for n in (1, 2, 3)], [0, 0, 0]),
        ([{}, {"chat_id": 0}, {"parent_chat_id": 0}, {}], [0, 1, 1, 2]),
        ([{"chat_id": 1, "session_id": "a"}, {"chat_id": 2, "parent_chat_id": 1}, {"session_id": "a"}], [0, 0, 0]),
        ([{"chat_id": 1}, {"parent_chat_id": 1, "session_id": "a"}, {"session_id": "a"}, {}], [0, 0, 0, 1]),
        ([{"chat_id": "x"}, {"chat_id": "y"}, {"chat_id": "x"}], [0, 1, 0]),
    ],
    ids=["first-without-parent", "nulls", "no-chat-id", "named-root", "named-child", "repeated-chat-id"],
)
def test_sessions_do_not_depend_on_the_first_row(imported, links, sessions):
    rows = [request(600, [1, 2 + index], index, **each) for index, each in enumerate(links)]
    assert [row.session_id for row in rows_of(imported("mooncake", rows))] == sessions


@pytest.mark.parametrize("threshold", [0.5, 1])
def test_numbering_without_hashes_shares_the_same_blocks(imported, threshold):
    rng = Random(0)
    lengths = [rng.randint(0, 40) for _ in range(200)]
    rows = [request(length, [rng.randrange(-1, 2) for _ in range(-(-length // 8))]) for length in lengths]
    options = {"source_block_size": 8, "runtime_block_size": 2, "sampling_u_max": [threshold]}

    def blocks(redact):
        folder, numbers = imported("mooncake", rows, redact=redact, **options), {}
        renamed = [[numbers.setdefault(each, len(numbers)) for each in row.identities] for row in rows_of(folder)]
        return renamed, Bundle(folder).manifest["block_contract"]["unique_runtime_identities"]

    assert blocks(redact=True) == blocks(redact=False)
