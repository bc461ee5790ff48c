"""The simulator in plain Python, following the spec step by step. It is slow, and the C core is tested against it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from servecheck.reference.cache.keep import KeepMap, kept_experts
from servecheck.reference.cache.options import Options, f32
from servecheck.reference.cache.q4rt.records import Record, Trace
from servecheck.reference.cache.result import LayerCounts, Result
from servecheck.spec.cache.layouts import MIN_SPREAD, NEAR_CREDIT, RESCALE_ABOVE, Policy


def spread(high: float, low: float) -> float:
    return max(f32(MIN_SPREAD), f32(high - low))


class LayerCache:
    """One layer's cache. An expert is identified by its position in the keep map, which the spec calls its name."""

    def __init__(self, options: Options, future: Iterable[Record] = ()) -> None:
        self.options = options
        self.token = 0
        self.cached: set[int] = set()
        self.last_used: dict[int, int] = {}
        self.uses: dict[int, int] = defaultdict(int)
        self.score: dict[int, float] = defaultdict(float)
        self.weight = 1.0
        self.natural_uses: dict[int, list[int]] = defaultdict(list)
        for token, record in enumerate(future):
            for expert in record.ids[: options.k]:
                self.natural_uses[expert].append(token)

    def step(self, candidates: Record) -> tuple[Sequence[int], int]:
        """Process one token. Returns its picks, and how many of them had to be loaded."""
        picks = self.route(candidates)
        loads = len(set(picks) - self.cached)
        self.cached.update(picks)
        if (excess := len(self.cached) - self.options.capacity) > 0:
            self.cached.difference_update(sorted(self.evictable(picks), key=self.eviction_order)[:excess])
        for expert in picks:
            self.last_used[expert] = self.token
            self.uses[expert] += 1
        self.grow_weight()
        for expert, credit in self.credits(candidates, picks):
            self.score[expert] += credit * self.weight
        self.token += 1
        return picks, loads

    def route(self, candidates: Record) -> Sequence[int]:
        (ids, logits), top_k = candidates, self.options.k
        if len(ids) <= top_k or not self.options.reroutes:
            return ids[:top_k]
        bonus = f32(f32(self.options.bonus) * spread(logits[0], logits[top_k - 1]))
        favoured = [rank < self.options.top_j or expert in self.cached for rank, expert in enumerate(ids)]
        steered = [f32(logit + bonus) if favour else logit for logit, favour in zip(logits, favoured, strict=True)]
        return [ids[rank] for rank in sorted(range(len(ids)), key=lambda rank: (-steered[rank], rank))[:top_k]]

    def evictable(self, picks: Sequence[int]) -> set[int]:
        return self.cached.difference(picks)

    def eviction_order(self, expert: int) -> tuple[float, ...]:
        """The sort key for eviction: the expert with the lowest key is evicted first."""
        match self.options.policy:
            case Policy.LRU:
                return self.last_used[expert], expert
            case Policy.LFU:
                return self.uses[expert], self.last_used[expert], expert
            case Policy.BELADY:
                uses = self.natural_uses[expert]
                upcoming = bisect_right(uses, self.token)
                return -uses[upcoming] if upcoming < len(uses) else float("-inf"), expert
            case _:
                return self.score[expert], self.last_used[expert], expert

    def grow_weight(self) -> None:
        """Make new credits weigh more, which has the same effect as decaying every old score."""
        self.weight *= 1.0 / self.options.decay
        if self.weight > RESCALE_ABOVE:
            scale = 1.0 / self.weight
            for expert in self.score:
                self.score[expert] *= scale
            self.weight = 1.0

    def credits(self, candidates: Record, picks: Sequence[int]) -> Iterable[tuple[int, float]]:
        """The experts whose score this token raises, each with the amount."""
        (ids, logits), top_k = candidates, self.options.k
        if self.options.policy is Policy.EMA:
            yield from ((expert, 1.0) for expert in picks)
        elif self.options.policy is Policy.NEAR_PICK:
            window = ids[: self.options.window]
            for rank, expert in enumerate(window):
                yield expert, 1.0 if rank < top_k else NEAR_CREDIT * (1.0 - (rank - top_k) / (len(window) - top_k))
        elif self.options.policy is Policy.INV_ROUTER and ids:
            span = spread(logits[0], logits[-1])
            for rank, expert in enumerate(ids):
                yield expert, f32(f32(logits[rank] - logits[-1]) / span) + (1.0 if rank < top_k else 0.0)


def pruned(record: Record, names: dict[int, int]) -> Record:
    """The record without the experts that the layer does not keep, and with each id replaced by `names[id]`."""
    ranks = [rank for rank, expert in enumerate(record.ids) if expert in names]
    return Record([names[record.ids[rank]] for rank in ranks], [record.logits[rank] for rank in ranks])


def replay_layer(records: Iterable[Record], kept: Sequence[int], options: Options) -> LayerCounts:
    names = {expert: place for place, expert in enumerate(kept)}
    tokens = [pruned(record, names) for record in records]
    unfilled = sum(max(0, options.k - len(candidates.ids)) for candidates in tokens[options.warmup :])
    if options.capacity >= len(kept):
        return LayerCounts(0, unfilled, 0, resident=True)
    cache, misses, rerouted = LayerCache(options, tokens), unfilled, 0
    for token, candidates in enumerate(tokens):
        picks, loads = cache.step(candidates)
        if token >= options.warmup:
            misses += loads
            rerouted += len(set(picks).difference(candidates.ids[: options.k]))
    return LayerCounts(misses, unfilled, rerouted, resident=False)


def replay(trace: Trace, options: Options, keep: KeepMap | None = None) -> Result:
    """Takes the same trace, options and keep map as `servecheck.reference.cache.replay`; same result and errors."""
    warning, options = options.top_k_warning(trace), options.for_trace(trace, keep)
    layers = range(trace.layers)
    for token in range(trace.tokens):
        for layer in layers:
            if fault := trace.record(token, layer).fault(trace.experts, options.uses_logits):
                raise trace.error_at(token, layer, fault)
    counts = (replay_layer(trace.layer(layer), kept_experts(keep, trace, layer), options) for layer in layers)
    return Result(options, options.counted_tokens(trace), tuple(counts), warning)
