"""The planner in plain Python, following the spec step by step. It is slow, and the C core is tested against it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from servecheck.reference.cache.picks import NO_PICK, Picks
from servecheck.reference.cache.pools import PhaseCounts, PlanResult, Pool, Setting
from servecheck.spec.cache.layouts import Policy


class Expert(NamedTuple):
    layer: int
    id: int


class Batch(NamedTuple):
    """The picks of one layer in one forward pass."""

    layer: int
    picks: Sequence[Expert]
    in_prompt: bool


def batches_of(picks: Picks) -> Iterator[Batch]:
    ids = picks.ids[..., : picks.top_k].tolist()
    for tokens, in_prompt in picks.forward_passes():
        for layer in range(len(picks.layers)):
            experts = [Expert(layer, each) for token in tokens for each in ids[token][layer] if each != NO_PICK]
            yield Batch(layer, experts, in_prompt)


class ExpertPool:
    def __init__(self, budget: int, policy: Policy, sizes: Sequence[int], future: Sequence[Batch]) -> None:
        self.budget, self.policy, self.sizes = budget, policy, sizes
        self.cached: set[Expert] = set()
        self.time = 0
        self.last_picked: dict[Expert, int] = {}
        self.lookups: Counter[Expert] = Counter()
        self.coming: dict[Expert, deque[int]] = defaultdict(deque)
        for number, batch in enumerate(future):
            for expert in set(batch.picks):
                self.coming[expert].append(number)

    def step(self, batch: Batch) -> tuple[int, int]:
        """Process one batch. Returns its number of lookups and of hits."""
        wanted = set(batch.picks)
        hits = len(wanted & self.cached)
        self.cached |= wanted
        self.lookups.update(wanted)
        for expert in batch.picks:
            self.time += 1
            self.last_picked[expert] = self.time
        for expert in wanted:
            self.coming[expert].popleft()
        self.evict(spared=wanted)
        return len(wanted), hits

    def evict(self, spared: set[Expert]) -> None:
        used = sum(self.sizes[expert.layer] for expert in self.cached)
        for expert in sorted(self.cached - spared, key=self.eviction_order):
            if used <= self.budget:
                break
            self.cached.remove(expert)
            used -= self.sizes[expert.layer]

    def held_bytes(self, batch: Batch) -> int:
        """The pool's size after this batch. For Belady, experts that will never be used again do not count."""
        held = self.cached
        if self.policy is Policy.BELADY:
            held = {expert for expert in held if self.coming[expert]}.union(batch.picks)
        return sum(self.sizes[expert.layer] for expert in held)

    def eviction_order(self, expert: Expert) -> tuple[float, ...]:
        """The sort key for eviction: the expert with the lowest key is evicted first."""
        match self.policy:
            case Policy.LRU:
                return (self.last_picked[expert],)
            case Policy.LFU:
                return self.lookups[expert], self.last_picked[expert]
            case _:
                return (-self.coming[expert][0] if self.coming[expert] else -inf,)


def replay_pool(picks: Picks, setting: Setting) -> PlanResult:
    """Replay `picks` with one `setting`. The result and the errors are those of `planner.plan` for that setting."""
    sizes, by_pool = picks.expert_bytes(), defaultdict(list)
    for batch in batches_of(picks):
        by_pool[batch.layer if setting.pool is Pool.PER_LAYER else 0].append(batch)
    prompt, decode = [0, 0, 0], [0, 0, 0]
    peak = decode_peak = 0
    for batches in by_pool.values():
        pool = ExpertPool(setting.pool_bytes(len(sizes)), setting.policy, sizes, batches)
        held_in_prompts, held_in_decode = [0], [0]
        for batch in batches:
            lookups, hits = pool.step(batch)
            counts = prompt if batch.in_prompt else decode
            counts[0] += lookups
            counts[1] += hits
            counts[2] += (lookups - hits) * sizes[batch.layer]
            (held_in_prompts if batch.in_prompt else held_in_decode).append(pool.held_bytes(batch))
        peak += max(held_in_prompts + held_in_decode)
        decode_peak += max(held_in_decode)
    tallies = PhaseCounts(picks.prompt_tokens, *prompt), PhaseCounts(picks.tokens - picks.prompt_tokens, *decode)
    return PlanResult(setting, *tallies, peak, decode_peak)
