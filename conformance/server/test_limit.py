"""A server keeps both token limits, gives the true finish reason, and refuses a prompt that it cannot hold."""

from itertools import product

import pytest

from servecheck.conformance.cases import not_applicable, rule, undecided
from servecheck.conformance.server.comparison import (
    both_endpoints,
    compare,
    confirm_on_new_prompts,
    settled_text,
    until_decided,
)
from servecheck.conformance.server.evidence import finding, quote, side_by_side
from servecheck.conformance.server.examples import ending_requests, need_choices, optional_logprobs
from servecheck.conformance.server.judge import CONTEXT_MARGIN
from servecheck.conformance.server.lengths import SizedPrompts, seconds_to_read
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.spelling import token_ends
from servecheck.reference.findings import Finding
from servecheck.reference.openai.answer import LENGTH, STOP, Answer
from servecheck.reference.openai.discovery import Endpoint, Support
from servecheck.reference.openai.request import Request

MAX_TOKENS, MAX_COMPLETION_TOKENS = "server.limit.max-tokens", "server.limit.max-completion-tokens"
REASON, PROMPT, CONTEXT = "server.limit.reason", "server.limit.prompt", "server.limit.context"
EQUALLY_LONG_REPLIES, LEAST_HIDDEN_LIMIT = 5, 48
"""A model does not end so many different replies at one length, if that is at least this many tokens."""
LONGEST_LIMIT = 9
RUNAWAY_EVENTS = 48
"""A stream with a limit of a few tokens is cancelled after this many events."""
READING_SECONDS = 60
"""The longest that the suite lets a server read one prompt, at effort 1."""
UNSTATED_CONTEXT_TRIES = 5_000, 40_000


def judge_limit(baseline: Answer, answer: Answer) -> Finding | None:
    """Holds an answer to the start of a longer one. A text that parts ways with that one is not judged."""
    whole, text, limit = baseline.text, settled_text(answer.first), answer.request.max_tokens or 0
    if not whole.startswith(text) or text == settled_text(baseline.first):
        return None
    if answer.first.finish_reason == STOP:
        expected = f"the finish reason length in B, since A goes on with {quote(whole[len(text) :])}"
        return finding(REASON, expected, STOP, baseline, answer)
    # Chat parsers trim spaces at the end.
    if (ends := token_ends(baseline)) and text.rstrip() != (start := whole[: ends[limit - 1]]).rstrip():
        broken = MAX_TOKENS if len(text) > len(start) else "server.usage.completion"
        notes = [side_by_side(start, text, ("expected", "B"))]
        expected = f"B to have the first {limit} tokens of A, {quote(start)}"
        return finding(broken, expected, quote(text), baseline, answer, notes=notes)
    return None


@rule(MAX_TOKENS, REASON)
@both_endpoints
def test_each_small_limit(server: ServerSession, chat: bool) -> None:
    """With speculation, some of these limits fall inside an accepted draft."""
    endpoint = server.endpoint(chat)
    logprobs = optional_logprobs(endpoint)

    def trial() -> Finding | bool:
        request = endpoint.request(server.words(server.fresh.choice((6, 40))))
        baseline = server.ask(request.but(max_tokens=LONGEST_LIMIT + 4, logprobs=logprobs))
        if (
            baseline.first.finish_reason != LENGTH
            and baseline.usage
            and baseline.usage.completion_tokens <= LONGEST_LIMIT
        ):
            return False
        for stream in False, True:
            previous = None
            for limit in range(1, LONGEST_LIMIT + 1):
                scored = logprobs if server.fresh.random() < 1 / 3 else None
                answer = server.ask(request.but(max_tokens=limit, stream=stream, logprobs=scored))
                if found := judge_limit(baseline, answer) or _same_text_for_more_tokens(baseline, previous, answer):
                    return found
                previous = answer
        return True

    confirm_on_new_prompts(server, trial, rounds=2)


def _same_text_for_more_tokens(baseline: Answer, shorter: Answer | None, longer: Answer) -> Finding | None:
    """Without a list of tokens, this is how a reply that runs to the end of a draft shows."""
    if not shorter or not shorter.text or shorter.text != longer.text or not baseline.text.startswith(longer.text):
        return None
    following = baseline.text[len(longer.text) :][:3]
    if token_ends(baseline) or not following.isascii() or len(following.strip()) < 2:
        return None
    expected = f"one more token in B than in A, since the reply goes on with {quote(following)}"
    return finding(MAX_TOKENS, expected, "the same text", shorter, longer)


@rule(MAX_TOKENS, REASON)
@both_endpoints
def test_limit_of_each_choice(server: ServerSession, chat: bool) -> None:
    need_choices(endpoint := server.endpoint(chat))
    for limit, stream in product((1, 4, 7), (False, True)):
        logprobs = optional_logprobs(endpoint) if limit > 1 else None
        server.ask(
            endpoint.request(server.words(6), max_tokens=limit, stream=stream, n=3, temperature=1, logprobs=logprobs)
        )


@rule(REASON, MAX_TOKENS)
def test_large_limit(server: ServerSession) -> None:
    """Some servers have a limit of their own, such as 128 or 256 tokens, that they apply without saying so."""
    endpoint = server.endpoint()
    limit, goes_on = endpoint.room(330) - 60, endpoint.ignore_eos in (Support.HONOURED, Support.UNKNOWN)
    answers: list[Answer] = []
    for _ in range(EQUALLY_LONG_REPLIES):
        answer = server.ask(endpoint.request(server.words(6), max_tokens=limit, stream=True, ignore_eos=goes_on))
        if answer.first.finish_reason != STOP:
            return
        if endpoint.ignore_eos:
            expected = "the finish reason length, since ignore_eos is set and there is no stop string"
            server.fail(REASON, expected, STOP, answer)
        counts = {each.usage.completion_tokens if each.usage else 0 for each in (*answers, answer)}
        if len(counts) > 1 or min(counts) < LEAST_HIDDEN_LIMIT or answer.text in (each.text for each in answers):
            return
        answers.append(answer)
    actual = f"{len(answers)} different replies that all stop after {min(counts)} tokens"
    server.fail(REASON, f"a reply to go on until an end token or its limit of {limit}", actual, *answers[:2])


@rule(MAX_COMPLETION_TOKENS)
def test_max_completion_tokens(server: ServerSession) -> None:
    endpoint = server.endpoint(chat=True)
    request = endpoint.request(f"Tell a long story about {server.words(6)}", limit_field="max_completion_tokens")
    # The first request is a stream, so that it can be cancelled if the server ignores the limit.
    [first] = server.try_all([request.but(max_tokens=3, stream=True, cancel_after_events=RUNAWAY_EVENTS)])
    if first.is_refusal:
        not_applicable(f"the server refuses max_completion_tokens: {first.error}")
    if first.cancelled:
        server.fail(MAX_COMPLETION_TOKENS, "at most 3 tokens", f"{RUNAWAY_EVENTS} events with text, and more", first)
    if server.case.findings:
        return
    for limit, stream in product((1, 2, 5, 20), (False, True)):
        server.ask(
            request.but(max_tokens=limit, stream=stream, logprobs=optional_logprobs(endpoint) if stream else None)
        )
    if endpoint.choices:
        server.ask(request.but(max_tokens=3, n=2, temperature=1))
    server.try_all([request.but(max_tokens=3, extra={"max_tokens": 12})])


@rule(REASON, "server.limit.end-token", "server.usage.completion")
@both_endpoints
def test_limit_near_the_end_token(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)
    requests = ending_requests(server, endpoint)

    def trial() -> bool:
        baseline = server.ask(next(requests).but(logprobs=optional_logprobs(endpoint)))
        if baseline.first.finish_reason != STOP or not baseline.usage:
            return False
        count = baseline.usage.completion_tokens
        limits = [limit for limit in (count + 1, count, count - 1) if limit > 0]
        tried = [baseline.request.but(max_tokens=limit, stream=mode) for limit in limits for mode in (False, True)]
        return all(compare(server, baseline, each, _judge_ending) for each in tried)

    until_decided(server, [trial] * 2)


def _judge_ending(baseline: Answer, answer: Answer, index: int) -> Finding | None:
    """The baseline ends with an end token, which its count may include or not."""
    if answer.text != baseline.text or not baseline.usage:
        return None
    spare, reason = (answer.request.max_tokens or 0) - baseline.usage.completion_tokens, answer.first.finish_reason
    if spare > 0 and reason != STOP:
        expected = "the finish reason stop in B, whose limit is above the count of A with the same text"
        return finding(REASON, expected, reason, baseline, answer)
    if spare < 0 and reason == STOP:
        expected = "a lower completion_tokens in A, since B reaches the same end with a limit below that count"
        return finding("server.usage.completion", expected, baseline.usage.completion_tokens, baseline, answer)
    ends = token_ends(baseline)
    counts_end_token = bool(ends) and ends[-1] == (ends[-2] if len(ends) > 1 else 0)
    if spare == 0 and reason != STOP and counts_end_token:
        return finding("server.limit.end-token", "the finish reason stop in B, as in A", reason, baseline, answer)
    return None


@rule("server.limit.min-tokens")
@both_endpoints
@pytest.mark.parametrize("field", ["min_tokens", "ignore_eos"])
def test_going_past_the_end_token(server: ServerSession, chat: bool, field: str) -> None:
    endpoint = server.endpoint(chat)
    if not endpoint.accepts(**{field: True if field == "ignore_eos" else 1}):
        not_applicable(f"the server refuses {field}")
    requests = ending_requests(server, endpoint)
    if (support := getattr(endpoint, field)) is Support.UNKNOWN:
        undecided(f"the reply that the model ends did not stay the same, so the effect of {field} could not be seen")
    if not support:
        not_applicable(f"{field} is {support} on {endpoint.name}")
    request = next(requests)
    usage = server.ask(request).usage
    least = (usage.completion_tokens if usage else 0) + 2
    request = request.but(max_tokens=least + 3, **{field: True if field == "ignore_eos" else least})
    tried = [request, request.but(stream=True), request.but(stop=["~#~"])]
    if endpoint.choices:
        tried.append(request.but(n=2, temperature=0.01))
    for answer in map(server.ask, tried):
        if all(choice.finish_reason != STOP for choice in answer.choices):
            continue
        if field == "ignore_eos":
            server.fail("server.limit.min-tokens", "the finish reason length with ignore_eos", STOP, answer)
        is_counted = not server.case.is_broken("server.usage.completion")
        if is_counted and answer.usage and (count := answer.usage.completion_tokens) < least * answer.request.n:
            server.fail("server.limit.min-tokens", f"at least {least} tokens a choice", f"{count} in all", answer)


def require_refusal(server: ServerSession, request: Request, tokens: int, context: int) -> None:
    if any(found.rule == PROMPT for found in server.case.findings):
        return  # a server that shortens prompts takes long to read each
    [answer] = server.try_all([request])
    if not answer.is_refusal:
        read = f" that counts {answer.usage.prompt_tokens} prompt tokens" if answer.usage else ""
        expected = f"a refusal of a prompt of {tokens} tokens, since the context is {context}"
        server.note(PROMPT, expected, answer.error or f"an answer{read}", answer)


@rule(PROMPT)
@both_endpoints
def test_prompt_beyond_the_context(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)
    prompts, context = SizedPrompts(server, endpoint), server.discovery.context
    if not context:
        _beyond_an_unstated_context(server, endpoint, prompts)
        return
    for excess, stream in product((context // 4, 1), (False, True)):
        prompt, tokens = prompts.at_least(context + excess)
        require_refusal(server, endpoint.request(prompt, stream=stream, max_tokens=1), tokens, context)
    if endpoint.id_prompts:
        require_refusal(server, endpoint.request([100] * (context + 1), max_tokens=1), context + 1, context)
    if chat:
        # Some servers make room by dropping a chat's oldest turns.
        half, tokens = prompts.at_least(context * 2 // 3)
        turns = zip(("user", "assistant", "user"), (half, "Yes.", half), strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        require_refusal(server, endpoint.request(messages, max_tokens=1), 2 * tokens, context)


def _beyond_an_unstated_context(server: ServerSession, endpoint: Endpoint, prompts: SizedPrompts) -> None:
    for size in UNSTATED_CONTEXT_TRIES:
        prompt, tokens = prompts.at_least(size)
        request = endpoint.request(prompt, max_tokens=1, cancel_after_seconds=READING_SECONDS * server.effort)
        refusals = 0
        for stream in False, True:
            [answer] = server.try_all([request.but(stream=stream)])
            if answer.cancelled:
                undecided(f"the server states no context, and was still reading {tokens} tokens when time ran out")
            if answer.usage and answer.usage.prompt_tokens < tokens:
                actual = f"an answer that counts {answer.usage.prompt_tokens}"
                server.fail(PROMPT, f"a prompt of {tokens} tokens to be read whole or refused", actual, answer)
            refusals += answer.is_refusal
        if refusals == 2:
            return
    undecided(f"the server states no context, and took a prompt of {UNSTATED_CONTEXT_TRIES[-1]} tokens")


@rule(CONTEXT, PROMPT, REASON)
def test_prompt_that_nearly_fills_the_context(server: ServerSession) -> None:
    endpoint = server.endpoint()
    if not (context := server.discovery.context):
        not_applicable("the server does not state its context")
    too_much = endpoint.request(server.words(6), max_tokens=context + 1, stream=True, cancel_after_events=1)
    refuses_up_front = server.try_all([too_much])[0].is_refusal
    seconds = seconds_to_read(server, context)
    if seconds > READING_SECONDS * server.effort:
        if refuses_up_front:
            return
        undecided(f"filling the context of {context} tokens would take about {seconds:.0f} s; --effort allows more")
    _fill_the_context(server, endpoint, context)
    if not endpoint.chat and server.discovery.chat.exists and seconds < READING_SECONDS * server.effort / 6:
        _fill_the_context(server, server.discovery.chat, context)


def _fill_the_context(server: ServerSession, endpoint: Endpoint, context: int) -> None:
    """The prompts share their start, so a server with a cache reads it only once."""
    prompts = SizedPrompts(server, endpoint)
    prompt, tokens = prompts.at_most(context - CONTEXT_MARGIN - 2)
    [answer] = server.try_all([endpoint.request(prompt, max_tokens=2)])
    if not answer.ok or (answer.usage and answer.usage.prompt_tokens < tokens):
        actual = answer.error or f"an answer that counts {answer.usage and answer.usage.prompt_tokens}"
        server.fail(
            PROMPT, f"a prompt of {tokens} tokens to be read whole, since the context is {context}", actual, answer
        )
    prompt, tokens = prompts.at_least(context + 1)
    require_refusal(server, endpoint.request(prompt, max_tokens=1), tokens, context)
    for stream in False, True:
        stopped_at = []
        for shorter in range(3):
            prompt, tokens = prompts.at_most(context - CONTEXT_MARGIN - 2 - 3 * shorter)
            request = endpoint.request(prompt, max_tokens=40, stream=stream, ignore_eos=bool(endpoint.ignore_eos))
            [answer] = server.try_all([request])
            if answer.is_refusal or not answer.usage:
                break
            total = tokens + answer.usage.completion_tokens
            if total > context + 1:
                return server.note(CONTEXT, f"at most {context} tokens of prompt and reply", total, answer)
            if answer.first.finish_reason != STOP:
                break
            stopped_at.append(total)
        # A model does not end three different replies exactly where the context does.
        if len(stopped_at) == 3 and len(set(stopped_at)) == 1 and stopped_at[0] >= context - CONTEXT_MARGIN:
            server.note(CONTEXT, "the finish reason length where the context is full", STOP, answer)
    return None
