"""`trace report --capacities`."""

import json
from collections import OrderedDict
from random import Random

import pytest

from servecheck.reference.trace import report
from tests.trace.samples import request, rows_of

BLOCK = 16


def simulated_hits(rows, blocks):
    """A plain LRU cache that frees a request's last blocks first."""
    cache, hits = OrderedDict(), 0
    for row in sorted(rows, key=lambda row: row.arrival):
        full = row.identities[: row.input_length // BLOCK]
        found = next((index for index, each in enumerate(full) if each not in cache), len(full))
        hits += BLOCK * min(found, max(row.input_length - 1, 0) // BLOCK)
        for each in reversed(full):
            cache[each] = None
            cache.move_to_end(each)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits


def branching_requests(random):
    prompts = [[]]
    for _ in range(random.choice([3, 20, 60])):
        start = random.choice(prompts)
        ids = start[: random.randint(0, len(start))] + random.choices(range(3), k=random.randint(0, 5))
        prompts.append(ids)
        yield request(BLOCK * len(ids) - bool(ids) * random.choice([0, 0, 15, 7]), ids, random.randrange(25))


@pytest.mark.parametrize("seed", range(20))
def test_the_curve_equals_a_simulation_at_every_size(imported, seed):
    folder = imported("bailian", list(branching_requests(Random(seed))))
    rows, result = rows_of(folder), report(folder, capacities=[])
    expected = [simulated_hits(rows, blocks) for blocks in range(2 + len({i for row in rows for i in row.identities}))]
    for spare_tokens in (0, BLOCK - 1):
        assert [result.curve.hits(BLOCK * blocks + spare_tokens) for blocks in range(len(expected))] == expected
    assert expected[-1] == result.summary["hit_tokens"]
    assert result.summary["finite_cache"]["needed_tokens"]["100%"] == BLOCK * expected.index(expected[-1])


@pytest.fixture
def two_chats(imported):
    return imported("bailian", [request(49, [chat, 1, 2, 3], time) for time, chat in enumerate([7, 8, 7, 8])])


def test_the_last_blocks_go_first(two_chats, cli, tmp_path):
    code, out, _ = cli("report", two_chats, "--capacities", "48,64", "--capacities", "1.5k", "--json")
    rows = json.loads(out)["finite_cache"]["rows"]
    assert [(row["capacity_tokens"], row["hit_tokens"]) for row in rows] == [(48, 0), (64, 32), (1500, 96)]
    code, out, _ = cli("report", two_chats, "--capacities", "64", "--plot", tmp_path / "curve.svg")
    assert (code, "64 16.33%" in " ".join(out.split())) == (0, True)
    assert "Prefix hit rate by the cache's size" in (tmp_path / "curve.svg").read_text()


def test_the_sizes_may_be_left_out(two_chats, cli):
    for words in (("--json", two_chats, "--capacities"), ("--json", "--capacities", two_chats)):
        rows = json.loads(cli("report", *words)[1])["finite_cache"]["rows"]
        assert [row["capacity_tokens"] for row in rows] == [20, 50, 100]


@pytest.mark.parametrize("sizes", ["1,000,000", "3GiB", "-5", "1x"])
def test_an_unclear_size_is_refused(two_chats, cli, sizes):
    code, _, err = cli("report", two_chats, "--capacities", sizes)
    assert (code, "is not a number of tokens" in err) == (2, True)
