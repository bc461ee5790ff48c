"""Import, export and report."""

import json

import pytest

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.trace import export_frontier, export_mooncake, report
from servecheck.reference.trace.store.bundle import Bundle
from tests.trace.samples import request, rows_of


def test_ids_that_depend_on_content_alone_are_chained(imported):
    first, second, third = rows_of(imported("bailian", [request(48, ids) for ids in ([1, 1, 2], [1, 3, 2], [1, 1, 2])]))
    assert first.identities == third.identities
    assert first.identities[0] == second.identities[0]
    assert len({*first.identities, *second.identities}) == 5


def test_mooncake_blocks_are_split_and_times_are_seconds(imported):
    folder = imported(
        "mooncake", [request(530, [0, 1], 1500), request(9, [5], output_length=0), request(513, [0, 2], 3500)]
    )
    first, second = rows_of(folder)
    assert [(row.arrival, len(row.identities), row.session_id) for row in (first, second)] == [
        (1.5, 34, 0),
        (3.5, 33, 1),
    ]
    assert first.identities[:32] == second.identities[:32]
    assert len({*first.identities, *second.identities}) == 35
    assert Bundle(folder).thresholds[0]["request_rate"] == 1
    assert not (folder / "private").exists()


def test_sampling_takes_whole_sessions_by_seed(imported):
    rows = [request(1, [0], parent_chat_id=index + 1 if index % 3 < 2 else -1) for index in range(600)]

    def sample(seed):
        return [row.session_id for row in rows_of(imported("bailian", rows, sampling_u_max=[0.25, 1], seed=seed), 0.25)]

    sessions = sample(1)
    assert {sessions.count(each) for each in sessions} == {3}
    assert 30 < len(set(sessions)) < 70
    assert sessions == sample(1) != sample(2)


def test_the_wrong_format_is_named(imported):
    with pytest.raises(InputError, match=r"line 1: hash_ids has 2 ids, but 32 tokens .* need 1; check --format"):
        imported("mooncake", [request(32, [0, 1])])


def test_frontier_gets_small_ids_in_brackets_and_no_shared_partial_block(imported, tmp_path):
    folder = imported("bailian", [request(20, [7, 8]), request(20, [7, 8]), request(16, [7], output_length=4081)])
    (warning,) = export_frontier(folder, tmp_path / "run.csv")
    assert "max_tokens to 4097" in warning
    assert (tmp_path / "run.csv").read_text().splitlines()[1:] == [
        "0.000000000000,20,1,0,[0|1]",
        "0.000000000000,20,1,1,[0|2]",
        "0.000000000000,16,4081,2,[0]",
    ]


def test_a_cell_that_frontier_cannot_read_is_refused(imported, tmp_path):
    with pytest.raises(InputError, match="Frontier reads at most 131072"):
        export_frontier(imported("mooncake", [request(512 * 800, [0] * 800)]), tmp_path / "run.csv")
    assert not (tmp_path / "run.csv").exists()


def test_mooncake_comes_back_as_it_went_in(imported, tmp_path):
    rows = [request(1030, [0, 1, 2], 1), request(1024, [0, 1], 1001), request(600, [0, 3], 987654)]
    export_mooncake(imported("mooncake", rows), tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_bytes() == (tmp_path / "rows.jsonl").read_bytes()


def test_an_export_never_overwrites_its_bundle(bundle):
    with pytest.raises(UsageError, match="is an input"):
        export_frontier(bundle, bundle / "public/u0p5/frontier.csv")


def test_hits_follow_vllms_rules_in_order_of_time(imported):
    rows = [
        request(33, [1, 2, 3], 4),  # both full blocks
        request(32, [1, 2], 3),  # the last token is computed, and with it the last block
        request(40, [1, 2, 4], 0),
        request(40, [1, 2, 4], 5),  # a partial block is never cached
        request(17, [2, 1], 8, parent_chat_id=0),
        request(1, [0], output_length=0),
        request(99, [0] * 7),
    ]
    result = report(imported("bailian", rows, max_model_len=50))
    assert [arrival.hit_tokens for arrival in result.arrivals] == [0, 16, 32, 32, 0]
    expected = {
        "prefix_hit_rate": 80 / 162,
        "request_rate": 5 / 8,
        "sessions": 4,
        "dropped_requests": {"too_long": 1, "no_output": 1, "not_sampled": 0},
        "input_length": {"min": 17, "mean": 32.4, "p50": 33, "p90": 40, "p99": 40, "max": 40},
    }
    assert {key: result.summary[key] for key in expected} == expected


@pytest.mark.parametrize("threshold", [0, 1])
def test_the_report_as_text_json_and_plot(imported, cli, tmp_path, threshold):
    folder = imported("bailian", [request(17, [1, 2])] * 2, sampling_u_max=[0, 1])
    code, out, _ = cli("report", folder, "--sampling-u-max", threshold, "--plot", tmp_path / "plot.png")
    assert code == 0
    assert f"prefix hit rate  {'47.06%' if threshold else 'none'}" in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(cli("report", folder, "--sampling-u-max", threshold, "--json")[1])["requests"] == 2 * threshold
    assert "the bundle has 0.0, 1.0" in cli("report", folder, "--sampling-u-max", 0.3)[2]
