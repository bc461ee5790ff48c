"""Vectors for planners: small route tables that test one rule each, and longer traces that combine the rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from random import Random
from typing import Any, NamedTuple

import numpy as np

from servecheck.reference.cache import Policy, parse_trace
from servecheck.reference.cache.importing import picks_of
from servecheck.reference.cache.picks import NO_PICK, Picks
from servecheck.reference.cache.planner import replay_pool
from servecheck.reference.cache.pools import POOL_POLICIES, PlanResult, Pool, Setting
from servecheck.vectors.cache.builder import VectorBuilder
from servecheck.vectors.cache.traces import below, random_tokens, trace_bytes
from servecheck.vectors.store import Vector

COLUMNS = "turn", "phase", "step", "layer", "slot", "expert", "weight", "expert_bytes"
JUDGED = "budget_bytes", "pool", "policy", "hit_rate", "decode_hit_rate", "read_bytes"


class Token(NamedTuple):
    turn: int
    in_prompt: bool
    picks: Mapping[int, Sequence[int]]
    """The picked experts, by layer number."""


@dataclass(frozen=True)
class RouteTable:
    tokens: Sequence[Token]
    sizes: Mapping[int, int]
    columns: Sequence[str] = COLUMNS

    def csv(self) -> bytes:
        """The table as CSV, in the order in which an engine runs: a prompt layer by layer, then token by token."""
        rows = []
        for turn, tokens in groupby(self.tokens, lambda token: token.turn):
            for step, token in enumerate(tokens):
                for layer, ids in token.picks.items():
                    for slot, expert in enumerate(ids):
                        read = self.sizes.get(layer, 0) * (expert % 2)
                        cells = turn, int(not token.in_prompt), step, layer, slot, expert, 0.5, read
                        order = turn, -1 if token.in_prompt else step, layer, step, slot
                        rows.append((order, dict(zip(COLUMNS, cells, strict=True))))
        lines = [f"# layer={layer} expert_bytes={size} dense_bytes=77" for layer, size in self.sizes.items()]
        lines.append(",".join(self.columns))
        lines += [",".join(str(row[name]) for name in self.columns) for _, row in sorted(rows)]
        return "".join(f"{line}\n" for line in lines).encode()

    def picks(self) -> Picks:
        """The picks that the table describes, built directly so that they do not depend on the CSV reader."""
        layers = sorted({layer for token in self.tokens for layer, ids in token.picks.items() if ids})
        top_k = max(len(ids) for token in self.tokens for ids in token.picks.values())
        ids = [[[*token.picks.get(at, ()), *[NO_PICK] * top_k][:top_k] for at in layers] for token in self.tokens]
        experts = 1 + max(max(ids, default=0) for token in self.tokens for ids in token.picks.values())
        prompts, first = [], 0
        for (_, in_prompt), run in groupby(self.tokens, lambda token: (token.turn, token.in_prompt)):
            end = first + len(list(run))
            if in_prompt:
                prompts.append((first, end))
            first = end
        return Picks("table", np.array(ids, np.uint16), top_k, experts, layers, prompts, self.sizes)


def table_of(text: str, *sizes: int) -> RouteTable:
    """A table from a short notation, with the expert size of each layer.

    `;` separates turns, a space separates tokens and `/` separates layers. Each digit is a picked expert, and a
    leading `p` marks a prompt token. So `p12/3` is a prompt token that picks 1 and 2 in layer 0, and 3 in layer 1.
    """
    tokens = [
        Token(turn, word[0] == "p", {at: list(map(int, ids)) for at, ids in enumerate(word.lstrip("p").split("/"))})
        for turn, words in enumerate(text.split(";"))
        for word in words.split()
    ]
    return RouteTable(tokens, dict(enumerate(sizes)))


def random_table(random: Random) -> RouteTable:
    """A table with several turns, dense layers and unequal sizes. In a prompt, only the last token has a last layer."""
    top_k, layers = 2 + below(random, 3), [layer for layer in range(1, 7) if layer < 3 or random.random() < 0.7]
    tokens = []
    for turn in range(1 + below(random, 3)):
        prompt = 2 + below(random, 8)
        for step, records in enumerate(random_tokens(random, len(layers), 16, top_k, prompt + 20 + below(random, 20))):
            present = records[:-1] if step < prompt - 1 else records
            tokens.append(Token(turn, step < prompt, {at: r.ids for at, r in zip(layers, present, strict=False)}))
    return RouteTable(tokens, {0: 0} | {layer: 2_000_000 + 300_001 * below(random, 9) for layer in layers})


def expected_rows(
    picks: Picks,
    budgets: Iterable[int],
    policies: Iterable[Policy],
    pools: Iterable[Pool] = Pool,
    simulate: Callable[[Picks, Setting], PlanResult] = replay_pool,
    keys: Sequence[str] = JUDGED,
) -> list[dict[str, Any]]:
    rows = (simulate(picks, Setting(*each)).row() for each in product(budgets, pools, policies))
    return [{key: row[key] for key in keys} for row in rows]


def define(build: VectorBuilder) -> None:
    def add(name: str, rules: str, catches: str, data: bytes, words: str, outcome: str, rows: object) -> None:
        asset = f"plan-{name}.{'q4rt' if data.startswith(b'Q4RT') else 'csv'}"
        build.assets[asset] = data
        given, named = {"trace": asset, "arguments": words.split()}, tuple(f"cache.plan.{r}" for r in rules.split())
        build.groups["plan"].append(Vector(name, named, catches, given, {"outcome": outcome, "rows": rows}))

    lru, lfu, belady = POOL_POLICIES
    shuffled_columns = RouteTable(table_of("1/2 2/1 1/2", 0).tokens, {1: 30, 0: 10}, COLUMNS[::-1])
    # The last number in each row is the bytes read, worked out from the spec without running the planner.
    for name, rule, catches, table, budget, policy, read in (
        ("prompt-batch", "prompt-batch", "a prompt taken token by token", table_of("p1 p2 p1 2", 10), 10, lru, 20),
        ("prompt-order", "prompt-batch", "layers out of order", table_of("p1/1 p2/2 1/2", 10, 10), 30, lru, 50),
        ("decode-batch", "decode-batch", "tokens taken together", table_of("1/1 2/1 1/1", 10, 10), 20, lru, 40),
        ("lookups", "lookups", "a repeat counted as a hit", table_of("p1 p1 p2 p1 1", 10), 90, lru, 20),
        ("repeat", "recency", "a repeated pick not made most recent", table_of("p1 p2 p1 3 1", 10), 20, lru, 30),
        ("rank", "recency", "picks ordered by id", table_of("21 34 15", 10), 30, lru, 50),
        ("sizes", "sizes", "one size for all layers", table_of("1/1 2/1 3/1 1/1", 10, 70), 100, lru, 100),
        ("exact-fit", "budget", "evicting at the budget", table_of("1 2 3 1 2", 10), 30, lru, 30),
        ("byte-short", "budget", "a budget rounded up", table_of("1 2 3 1 2", 10), 29, lru, 50),
        ("many-victims", "budget", "too few evictions", table_of("p1/ p2/ p3/1 2/1", 10, 25), 35, lru, 65),
        ("batch-stays", "batch-stays", "evicting experts in use", table_of("12 12 13", 10), 5, lru, 30),
        ("hit-stays", "batch-stays", "evicting a hit in use", table_of("12 12 12 34 35 36", 10), 30, lfu, 60),
        ("lru", "lru", "first in, first out", table_of("1 2 1 3 1", 10), 20, lru, 30),
        ("lfu", "lfu", "counts lost on eviction", table_of("1 1 2 3 2 3 2 4 2", 10), 20, lfu, 60),
        ("lfu-ties", "lfu", "ties broken by id", table_of("2 1 3 1", 10), 20, lfu, 30),
        ("lfu-repeats", "lfu", "repeats counted as lookups", table_of("p1 p1 p1 2 2 3 2", 10), 20, lfu, 30),
        ("belady", "belady", "evicting the one needed soonest", table_of("1 2 3 1 2", 10), 20, belady, 40),
        ("belady-layers", "belady", "ignoring layer order", table_of("1/1 2/2 1/1", 10, 20), 40, belady, 80),
        ("belady-sizes", "belady", "weighing by size", table_of("1/1 2/2 2/1 1/1", 10, 20), 50, belady, 70),
        ("figures", "figures", "prompts counted as decoding", table_of("p1 p2 p3 1 4", 10), 90, lru, 40),
        ("columns", "table-columns", "a fixed column order or size column", shuffled_columns, 80, lru, 80),
        ("gaps", "table-gaps", "a gap read as expert 0", table_of("p1/ p2/ p3/4 1/0", 10, 20), 200, lru, 70),
        ("turns", "table-turns", "prompts merged or dropped", table_of("p1 p2 3; p3 p4 p3 1", 10), 20, lru, 50),
    ):
        rows = expected_rows(table.picks(), [budget], [policy], [Pool.SHARED])
        if rows[0]["read_bytes"] != read:
            raise ValueError(f"{name}: the definition says {read} bytes, and the reference {rows[0]['read_bytes']}")
        add(name, rule, catches, table.csv(), f"--budgets {budget} --policies {policy.label}", "result", rows)

    for name, rules, catches, table in (
        ("shares", "per-layer", "unequal or rounded-up shares", table_of("1/1 2/2 3/1 1/2 2/1", 10, 15)),
        ("dense-layer", "table-gaps per-layer", "budget for a dense layer", table_of("/1/1 /2/2 /1/1", 0, 15, 15)),
    ):
        rows = expected_rows(table.picks(), [59, 60], [lru], [Pool.PER_LAYER])
        add(name, rules, catches, table.csv(), "--budgets 59,60 --policies lru", "result", rows)
    add("no-sizes", "needs-sizes", "a size guessed", table_of("1/1 2/2", 10).csv(), "--budgets 50", "refusal", [])
    cliff = table_of("12/12 12/12", 10, 20).csv()
    add("cliff", "cliff", "no warning about a useless budget", cliff, "--budgets 59 --policies lru", "warning", [])

    # One prompt of three experts, then tokens of one. The first two budgets are too small for the prompt.
    peaks = table_of("p1/1 p2/1 p3/2 1/1 4/3", 10, 25)
    for policy in POOL_POLICIES:
        rows = expected_rows(peaks.picks(), [1, 40, 90, 999], [policy], keys=(*JUDGED, "peak_bytes"))
        words = f"--budgets 1,40,90,999 --policies {policy.label}"
        add(f"peak-{policy.label}", "peak", "the budget reported as the peak", peaks.csv(), words, "result", rows)

    records, words = random_tokens(Random("top-k"), 2, 24, 12, 20), "--budgets 200 --policies lru --expert-bytes 10"
    stated = trace_bytes(records, 24, top_k=3)
    rows = expected_rows(picks_of(parse_trace(stated)).with_sizes([10]), [200], [lru])
    add("top-k-stated", "top-k", "a footer that is ignored", stated, words, "result", rows)
    add("top-k-unknown", "top-k", "a guess of 10 picks", trace_bytes(records, 24), words, "refusal", [])

    table, data = random_table(Random("plan")), trace_bytes(random_tokens(Random("plan"), 3, 24, 8, 80), 24)
    sizes = 3_000_000_000, 5_000_000_001, 1_000_000_000
    from_trace = picks_of(parse_trace(data), 4).with_prompt(9).with_sizes(sizes)
    options = f"--top-k 4 --prefill 9 --expert-bytes {','.join(map(str, sizes))}"
    for name, content, picks, words in ("table", table.csv(), table.picks(), ""), ("q4rt", data, from_trace, options):
        budgets = [picks.token_bytes() * thirds // 3 for thirds in (2, 3, 4, 7, 11)]
        words = f"--budgets {','.join(map(str, budgets))} {words}"
        rows = expected_rows(picks, budgets, POOL_POLICIES)
        rules, catches = "figures lru lfu belady per-layer", "a fault that shows only when several rules interact"
        add(f"long-{name}", rules, catches, content, words, "result", rows)
