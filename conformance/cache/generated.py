"""Random inputs, which depend on the run's seed. The simulator in plain Python supplies the expected counts."""

from dataclasses import dataclass
from random import Random
from typing import Any

from servecheck.conformance.cache.target import CacheInput
from servecheck.reference.cache import Policy, model, pool_model
from servecheck.spec.cache.layouts import DEFAULT_TOP_K
from servecheck.vectors.cache import plans
from servecheck.vectors.cache.builder import expectation
from servecheck.vectors.cache.traces import LOGITS, keep_text, random_tokens, trace_bytes

INPUTS_PER_CASE = 2


@dataclass(frozen=True)
class RandomCase:
    """A kind of random input: its policy, whether λ is above 0, and whether it has a keep map."""

    policy: Policy
    reroutes: bool
    prunes: bool

    @property
    def id(self) -> str:
        return self.policy.label + ("-rerouted" if self.reroutes else "") + ("-kept" if self.prunes else "")

    def trial(self, random: Random) -> CacheInput:
        top_m = random.choice([random.randint(11, 16), random.randint(17, 32), random.randint(33, 64)])
        experts, layers = top_m + random.choice([0, 3, 10, top_m, 2 * top_m]) + 4, random.randint(1, 3)
        tokens, logits = random.randint(100, 130) + 150 // layers, random.choice([*LOGITS, "ties", "smooth"])
        records = random_tokens(random, layers, experts, top_m, tokens, logits, random.choice([0, 0.2, 0.8]))
        capacity = random.randint(DEFAULT_TOP_K + 1, DEFAULT_TOP_K + 1 + (experts - DEFAULT_TOP_K) // 2)
        bonus = random.choice([0.1, 0.25, 0.5, 1, round(random.uniform(0.01, 1.5), 3)]) if self.reroutes else 0
        given: dict[str, Any] = {
            "trace": f"{layers} layers, {experts} experts, {top_m} candidates, {tokens} tokens, {logits} logits",
            "arguments": [str(each) for each in (capacity, self.policy.value, bonus, random.choice([0, 1, 2, 4, 7]))],
        }
        if self.prunes:
            counts = [random.randint(capacity + 1, experts) for _ in range(layers)]
            given["keep"] = keep_text([random.sample(range(experts), count) for count in counts])
        data = trace_bytes(records, experts)
        return CacheInput(data, given, expectation(data, given, model.replay))


RANDOM_CASES = [
    RandomCase(policy, reroutes, prunes) for policy in Policy for reroutes in (False, True) for prunes in (False, True)
]


def plan_trial(random: Random, policy: Policy) -> CacheInput:
    table = plans.random_table(random)
    token = table.picks().token_bytes()
    budgets = sorted({random.randint(token // 2, 4 * token) for _ in range(6)})
    arguments = ["--budgets", ",".join(map(str, budgets)), "--policies", policy.label]
    rows = plans.expected_rows(table.picks(), budgets, [policy], simulate=pool_model.replay_pool)
    return CacheInput(table.csv(), {"trace": "routes.csv", "arguments": arguments}, {"outcome": "result", "rows": rows})
