"""Checks each response of a replay against the rules `trace.replay.*`."""

from collections import Counter
from collections.abc import Iterator

from servecheck.conformance.trace.replay.cache_state import CacheState
from servecheck.reference.findings import Finding
from servecheck.reference.gate.checks.measurements import WARM_UP_TOKENS
from servecheck.reference.openai.reply import Usage
from servecheck.reference.text import counted
from servecheck.reference.trace.replay.sending import Replay

SECTION = "trace.replay"
MAX_TOKENS_WITHOUT_TEXT = 64
"""A few special tokens may have no text, but a server that has generated this many tokens must have shown some."""
MIN_EXPECTED_HITS = 128
"""The replay must give the server the chance to reuse this many tokens before its cache is called unused."""
Violation = tuple[str, str, str]
"""A rule's name without its section, what was expected, and what the server did."""


def judge(replay: Replay, cache: CacheState) -> dict[int, list[Finding]]:
    """The findings of each request that has a response, by its index and in that order."""
    requests, outcomes = replay.workload.requests, replay.outcomes
    usages = {index: each.usage for index, each in outcomes.items() if each.usage}
    excess = Counter(usage.prompt_tokens - requests[index].input_length for index, usage in usages.items())
    adds_bos = excess[1] > excess[0]
    generated = sum(usage.completion_tokens for usage in usages.values())
    shows_no_text = generated >= MAX_TOKENS_WITHOUT_TEXT and not any(each.visible_events for each in outcomes.values())
    missed = {} if found_hits(replay) is not False else expected_hits(replay, cache)

    def violations(index: int) -> Iterator[Violation]:
        outcome = outcomes[index]
        if flaw := outcome.flaw:
            yield flaw.aspect, flaw.expected, flaw.actual
        if not (usage := outcome.usage):
            return
        yield from _prompt_count(requests[index].input_length, usage, adds_bos, replay.has_exact_prompts)
        yield from _other_counts(requests[index].output_length, usage, outcome.visible_events)
        if index in cache.false_claims:
            yield (
                "cached-tokens",
                f"at most {counted(cache.false_claims[index], 'cached token')}",
                str(usage.cached_tokens),
            )
        if missed and index == max(missed):
            expected = f"cache hits, as earlier prompts had {sum(missed.values())} of the tokens sent"
            yield "cache-hits", expected, "none in the whole replay; is the prefix cache on?"
        if not outcome.visible_events:
            yield "any-text" if shows_no_text else "text", "an event with text", "none"
        if outcome.untidy and not flaw:
            yield "http", "a text/event-stream that ends with its last event", outcome.untidy

    return {
        index: [
            Finding(f"{SECTION}.{name}", expected, actual, f"request {index + 1}, CSV line {requests[index].line}")
            for name, expected, actual in violations(index)
        ]
        for index in sorted(outcomes)
    }


def found_hits(replay: Replay) -> bool | None:
    """Whether the server found more cached than a BOS or its warm-up prompt. None if it reports no cached tokens."""
    hits = [
        each.usage.cached_tokens - replay.added_tokens(index)
        for index, each in replay.outcomes.items()
        if each.usage and each.usage.cached_tokens is not None
    ]
    if not hits and replay.counted_hits:
        hits = [replay.counted_hits.tokens - sum(map(replay.added_tokens, replay.outcomes))]
    return max(hits) > WARM_UP_TOKENS if hits else None


def expected_hits(replay: Replay, cache: CacheState) -> dict[int, int]:
    """The predicted hit of each request whose prefix was prefilled before it was sent. Empty if they are too few."""
    hits = {}
    for index, outcome in replay.outcomes.items():
        earlier = replay.outcomes.get(replay.workload.tree.forks[index].owner)
        hit = replay.workload.predicted_hit(index, cache.block_size or replay.workload.block_size)
        if outcome.usage and earlier and (earlier.first_token or outcome.sent) < outcome.sent and hit > WARM_UP_TOKENS:
            hits[index] = hit
    return hits if sum(hits.values()) >= MIN_EXPECTED_HITS else {}


def _prompt_count(length: int, usage: Usage, adds_bos: bool, is_exact: bool) -> Iterator[Violation]:
    counted_tokens = usage.prompt_tokens
    if not is_exact:  # a chat template or a word of several tokens can only add to the count
        if counted_tokens < length:
            yield "prompt-tokens", f"at least {length} prompt tokens", str(counted_tokens)
    elif not adds_bos:
        if counted_tokens != length:
            yield "prompt-tokens", f"{length} prompt tokens", str(counted_tokens)
    elif counted_tokens != length + 1:
        yield "prompt-tokens", f"{length + 1} prompt tokens, with the BOS that most requests have", str(counted_tokens)
    else:
        yield "no-bos", f"{length} prompt tokens", f"{counted_tokens}, as if a BOS was added"


def _other_counts(output_length: int, usage: Usage, visible_events: int) -> Iterator[Violation]:
    prompt, completion, total, _ = usage
    if completion != output_length:
        yield "completion-tokens", counted(output_length, "completion token"), str(completion)
    if visible_events > completion:
        yield "visible-events", f"at most {counted(completion, 'event')} with text", str(visible_events)
    if total != prompt + completion:
        yield "total-tokens", f"{prompt + completion} total tokens", str(total)
