"""Finds out, after a replay, whether the server's cache was cold, whether its counts are true, and its block size.

A request *overclaims* if it reports more cached tokens than the replay's other requests can explain. That has three
possible causes, which a few extra requests tell apart:

- The server's own warm-up prompt left a few tokens in the cache. That is harmless.
- An earlier replay of the same prompts left them there. The server is fine, but the figures are void.
- The count is false, which breaks `trace.replay.cached-tokens`.
"""

import contextlib
import math
import random
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from servecheck.conformance.trace.replay.cached_token_limit import CachedTokenLimit
from servecheck.reference.errors import UsageError
from servecheck.reference.gate.checks.measurements import WARM_UP_TOKENS
from servecheck.reference.openai.prompts import random_words
from servecheck.reference.trace.replay.sending import Replay
from servecheck.reference.trace.replay.synthetic_tokens import ordinary_ids

LARGEST_USUAL_BLOCK = 256
PROBE_TOKENS = 48
PROBE_ROUNDS = 3
"""A probe's result counts against a server or a run only if it comes this many times in a row."""
TIMING_CANDIDATES = 20
"""The request that is timed again is chosen among this many at the start, before a server evicts what it had."""
MIN_PREFILL_SECONDS = 0.02
"""A prefill that is shorter than this cannot be told from the noise in the time to the first token."""
WARM_PREFILL_SHARE = 0.25
"""A request was served from a warm cache if it took less than this share of the prefill time that it needs."""


class RepeatTimes(NamedTuple):
    """The seconds to the first token of a new prompt, when it is first sent and when it is sent again."""

    prompt_tokens: int
    cold_seconds: float
    repeated_seconds: float


@dataclass
class CacheState:
    false_claims: dict[int, int] = field(default_factory=dict)
    """For each request whose count of cached tokens is false, the most that it could have had."""
    warm_evidence: str = ""
    """What shows that the cache held the trace's prompts before the replay. Empty if nothing does."""
    block_size: int | None = None
    block_size_source: str = ""
    repeat_times: RepeatTimes | None = None
    """Measured only if the server reports cached tokens neither in its usage nor in a counter."""


def examine_cache(replay: Replay) -> CacheState:
    return _Examiner(replay).examine()


class _Examiner:
    def __init__(self, replay: Replay) -> None:
        self._replay, self._workload, self._server = replay, replay.workload, replay.server
        self._limit, self._state = CachedTokenLimit(replay), CacheState()
        self._usages = {index: each.usage for index, each in sorted(replay.outcomes.items()) if each.usage}
        self._claims = {i: usage.cached_tokens for i, usage in self._usages.items() if usage.cached_tokens is not None}
        self._may_probe = not (replay.interrupted or replay.error)
        self._ids = ordinary_ids(replay.options.vocab_size or replay.server.vocabulary)
        self._common_divisor = math.gcd(*self._claims.values(), LARGEST_USUAL_BLOCK)
        """The largest power of two that every hit is a multiple of. It estimates the block size without a probe."""

    def examine(self) -> CacheState:
        try:
            if self._claims:
                self._explain_overclaims()
                self._check_that_one_was_cold()
            elif self._replay.counted_hits:
                self._check_counter(self._replay.counted_hits.tokens)
            elif self._may_probe:
                self._check_times()
            if (self._claims or self._replay.counted_hits) and not self._state.warm_evidence:
                self._find_block_size()
        except KeyboardInterrupt:
            self._replay.interrupted = True
        return self._state

    def _explain_overclaims(self) -> None:
        limits = {index: self._limit.tokens(index, claimed) for index, claimed in self._claims.items() if claimed}
        overclaims = {index: limit for index, limit in limits.items() if self._claims[index] > limit}
        if overclaims and not self._claims_hits_on_new_prompts():
            added = self._replay.added_tokens
            overclaims = {i: limit for i, limit in overclaims.items() if self._claims[i] > added(i) + WARM_UP_TOKENS}
            if overclaims and self._fits_an_earlier_run(list(overclaims)) and self._could_have_run_before():
                first = next(iter(overclaims))
                self._state.warm_evidence = (
                    f"request {first + 1} found {self._claims[first]} tokens cached, "
                    f"and this replay had sent at most {overclaims[first]} of them"
                )
                overclaims = {}
        self._state.false_claims = overclaims

    def _check_that_one_was_cold(self) -> None:
        """Requests that overlap can each explain the others' hits, but one of them must have been read first."""
        state, replay = self._state, self._replay
        if state.warm_evidence or state.false_claims or len(self._claims) < len(replay.sent):
            return
        all_hit = all(claim > replay.added_tokens(index) + WARM_UP_TOKENS for index, claim in self._claims.items())
        if all_hit and self._could_have_run_before():
            state.warm_evidence = f"every request found at least {min(self._claims.values())} tokens cached"

    def _claims_hits_on_new_prompts(self) -> bool:
        """Whether the server also reports cached tokens for prompts that nobody can have sent before."""
        return self._may_probe and all(self._claims_a_hit_on_a_new_prompt() for _ in range(PROBE_ROUNDS))

    def _claims_a_hit_on_a_new_prompt(self) -> bool:
        # No synthetic prompt uses an id below `self._ids`, so not even the first token can be cached.
        ids = [random.randrange(self._ids.start // 2, self._ids.start), *random.choices(self._ids, k=PROBE_TOKENS - 1)]
        usage, chance_tokens = self._server.probe(ids).usage if self._replay.has_exact_prompts else None, 0
        if not usage:
            usage, chance_tokens = self._server.probe(random_words(PROBE_TOKENS)).usage, WARM_UP_TOKENS
        return bool(usage and (usage.cached_tokens or 0) > max(0, usage.prompt_tokens - PROBE_TOKENS) + chance_tokens)

    def _fits_an_earlier_run(self, overclaimers: list[int]) -> bool:
        """Whether the hits look like the leftovers of an earlier replay.

        Such a replay leaves whole prompts, or else their beginnings. A beginning must then already have been a hit for
        the earlier request of this replay that shares the longest prefix with the first overclaiming one.
        """
        if any(self._claims[index] > self._usages[index].prompt_tokens for index in overclaimers):
            return False
        first = overclaimers[0]
        earlier, depth = self._workload.tree.forks[first]
        if earlier not in self._claims or self._covers(first, self._usages[first].prompt_tokens):
            return True
        return self._covers(earlier, depth * self._workload.block_size)

    def _covers(self, index: int, tokens: int) -> bool:
        """Whether a request's hit is as much of its first `tokens` tokens as a cache of whole blocks can serve."""
        return self._claims[index] + self._common_divisor > min(tokens, self._usages[index].prompt_tokens - 1)

    def _could_have_run_before(self) -> bool:
        """No earlier replay can have left synthetic prompts from a new seed, or text under a new salt that works."""
        if not self._workload.has_text:
            return self._replay.options.seed is not None
        with contextlib.suppress(UsageError):
            return not (self._may_probe and self._server.cache.salt)
        return True

    def _check_counter(self, counted: int) -> None:
        """The counter includes other clients' requests, so a count that is too high never fails the server."""
        outcomes = self._replay.outcomes
        if counted > sum(self._workload.predicted_hit(index, 1) for index in outcomes):
            limit = sum(max(self._limit.tokens(index), WARM_UP_TOKENS) for index in outcomes)
            if counted > limit:
                self._state.warm_evidence = (
                    f"its counter shows {counted} cached tokens where this replay explains at most {limit} "
                    "(or another client was using it)"
                )

    def _check_times(self) -> None:
        """Compare the request that should have had the longest prefill with a new prompt of the same length."""
        outcomes, requests = self._replay.outcomes, self._workload.requests
        uncached = {
            index: requests[index].input_length + self._replay.added_tokens(index) - self._limit.tokens(index)
            for index, outcome in outcomes.items()
            if index < TIMING_CANDIDATES and outcome.arrived_whole and outcome.first_token
        }
        if not uncached:
            return
        index = max(uncached, key=uncached.__getitem__)
        length, took = requests[index].input_length, (outcomes[index].first_token or 0) - outcomes[index].sent
        is_new = not self._workload.has_text and self._replay.options.seed is None
        cold = repeated = math.inf
        for _ in range(PROBE_ROUNDS):
            prompt = self._new_prompt_like(index)
            cold, repeated = min(cold, self._time(prompt)), min(repeated, self._time(prompt))
            if math.inf in (cold, repeated):
                return
            self._state.repeat_times = RepeatTimes(length, round(cold, 6), round(repeated, 6))
            prefill = (cold - repeated) * uncached[index] / length
            if is_new or prefill < MIN_PREFILL_SECONDS or took > repeated + WARM_PREFILL_SHARE * prefill:
                return
        self._state.warm_evidence = (
            f"request {index + 1} got its first token after {1000 * took:.0f} ms, "
            f"and a new prompt of its length takes {1000 * cold:.0f} ms"
        )

    def _new_prompt_like(self, index: int) -> str | list[int]:
        request = self._workload.requests[index]
        if text := self._workload.body(request).get("prompt"):
            return f"{secrets.token_hex(3)} {text}"[: len(text)]
        if self._server.form.takes_ids:
            return random.choices(self._ids, k=request.input_length)
        return random_words(request.input_length)

    def _time(self, prompt: str | list[int]) -> float:
        """The seconds to the prompt's first token, or infinity if the request fails."""
        reply = self._server.probe(prompt)
        return (reply.first_token or reply.ended) - reply.sent if reply.arrived_whole else math.inf

    def _find_block_size(self) -> None:
        """Every hit of the replay is a multiple of the block size, but only probes show that no smaller one fits."""
        state, cache, has_hits = self._state, self._server.cache, any(self._claims.values())
        if state.false_claims:
            return
        with contextlib.suppress(UsageError):
            if cache.listed_block_size:
                state.block_size, state.block_size_source = cache.listed_block_size, "/metrics"
                return
            if self._may_probe and any(fork.depth for fork in self._workload.tree.forks) and cache.block_size:
                state.block_size, state.block_size_source = cache.block_size, "the cached counts of probes"
                return
        # Hits that are multiples of the bundle's own blocks would look the same with any smaller block size.
        if has_hits and self._workload.block_size % self._common_divisor:
            state.block_size, state.block_size_source = self._common_divisor, "the cached counts of this replay"
