"""Holds each response of a replay to the rules of `trace.replay`."""

from collections import Counter
from collections.abc import Iterator

from servecheck.conformance.trace.replay.cached_token_limit import Allowance
from servecheck.reference.findings import Finding
from servecheck.reference.openai.reply import Usage
from servecheck.reference.text import counted
from servecheck.reference.trace.replay.sending import Outcome, Replay
from servecheck.reference.trace.replay.workload import Request, Workload

SECTION = "trace.replay"
SILENT_TOKENS = 64
"""A server that has generated so many tokens must have shown some text."""
Breach = tuple[str, str, str]
"""A rule's name within the section, what was expected, and what came."""


def judge(workload: Workload, replay: Replay) -> dict[int, list[Finding]]:
    """The findings of each request that has an outcome, by its index and in order."""
    requests, allowance = workload.requests, Allowance(workload, replay)
    whole = {index: each.usage for index, each in replay.outcomes.items() if each.usage}
    excess = Counter(usage.prompt_tokens - requests[index].input_length for index, usage in whole.items())
    bos = int(excess[1] > excess[0])
    silent = not any(each.visible_events for each in replay.outcomes.values())
    silent &= sum(usage.completion_tokens for usage in whole.values()) >= SILENT_TOKENS

    def breaches(index: int, outcome: Outcome) -> Iterator[Breach]:
        if flaw := outcome.flaw:
            yield flaw.aspect, flaw.expected, flaw.actual
        if not (usage := outcome.usage):
            return
        yield from _counts(requests[index], outcome, usage, bos)
        if claimed := usage.cached_tokens:
            allowed = allowance.tokens(index, outcome, claimed, bos)
            if claimed > allowed:
                yield "cached-tokens", f"at most {counted(allowed, 'cached token')}", str(claimed)
        if not outcome.visible_events:
            yield "any-text" if silent else "text", "an event with text", "none"
        if outcome.untidy:
            yield "http", "a text/event-stream that ends with its last event", outcome.untidy

    return {
        index: [
            Finding(f"{SECTION}.{name}", expected, actual, f"request {index + 1}, CSV line {requests[index].line}")
            for name, expected, actual in breaches(index, outcome)
        ]
        for index, outcome in sorted(replay.outcomes.items())
    }


def _counts(request: Request, outcome: Outcome, usage: Usage, bos: int) -> Iterator[Breach]:
    prompt, completion, total, _ = usage
    if prompt != request.input_length + bos:
        expected = f"{request.input_length + bos} prompt tokens" + ", with the BOS that most requests have" * bos
        yield "prompt-tokens", expected, str(prompt)
    elif bos:
        yield "no-bos", f"{request.input_length} prompt tokens", f"{prompt}, as if a BOS was added"
    if completion != request.output_length:
        yield "completion-tokens", counted(request.output_length, "completion token"), str(completion)
    if outcome.visible_events > completion:
        yield "visible-events", f"at most {counted(completion, 'visible event')}", str(outcome.visible_events)
    if total != prompt + completion:
        yield "total-tokens", f"{prompt + completion} total tokens", str(total)
