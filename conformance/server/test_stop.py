"""A server cuts at the first stop string, and loses nothing else.

Each case takes a reply without stop strings, makes stop strings from its text, and sends the same request with them.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import pytest

from servecheck.conformance.cases import not_applicable, rule
from servecheck.conformance.server import stops
from servecheck.conformance.server.comparison import (
    both_endpoints,
    compare,
    compare_together,
    confirm_on_new_prompts,
    is_slow,
    long_replies,
    settled_text,
    until_decided,
)
from servecheck.conformance.server.examples import (
    ending_requests,
    need_choices,
    optional_logprobs,
    seed_repeats,
    wide_requests,
)
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.spelling import REPLACEMENT
from servecheck.conformance.server.stops import CUT, NOTHING_LOST, REASON, Stops, StopSource, judge_stops
from servecheck.reference.findings import Finding
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.request import Request

MakeStops = Callable[[StopSource], list[Stops]]
REPLY_TOKENS = 10
STREAM_RULES = "server.stream.same-text", "server.stream.characters"


def streaming_modes(server: ServerSession, baseline: Answer) -> tuple[bool, ...]:
    """The values of `stream` to test. Streams are left out if this one is wrong even without a stop string."""
    if broken := [each for each in STREAM_RULES if each in server.case.broken]:
        streamed = server.ask(baseline.request.but(stream=True))
        if [choice.text for choice in streamed.choices] != [choice.text for choice in baseline.choices]:
            server.case.cause = broken[0]
            return (False,)
    return False, True


def with_stops(
    server: ServerSession, make_request: Callable[[], Request], *makers: MakeStops, alone: bool = False
) -> Callable[[], bool]:
    """A trial that sends a new request without stop strings, and then with each `stop` value, whole and streamed.

    With `alone` they are sent one at a time. That is slower, but an engine may speculate only for a lone request.
    """

    def trial() -> bool:
        baseline = server.ask(request := make_request())
        if len({choice.text for choice in baseline.choices}) > 1:  # rounding has made the greedy choices differ
            return False
        source = StopSource(settled_text(baseline.first), str(request.prompt), server.fresh)
        tried = [request.but(stop=value) for make in makers for value in make(source)]
        # Engines differ on whether a stop string applies to reasoning, and on what it means for half a character.
        tried = [
            each
            for each in tried
            if not any(REPLACEMENT in stop or stop in baseline.first.reasoning for stop in each.stops)
            and (not isinstance(each.stop, str) or server.endpoint(each.chat).accepts(stop=stops.ABSENT))
        ]
        modes = streaming_modes(server, baseline)
        if is_slow(server):  # each value is sent in only one mode, and the first as a stream
            tried = [each.but(stream=mode) for each, mode in zip(tried, cycle(reversed(modes)))]
        else:
            tried = [each.but(stream=mode) for each in tried for mode in modes]
        if alone:
            return bool(tried) and all(compare(server, baseline, each, judge_stops) for each in tried)
        return bool(tried) and compare_together(server, baseline, tried, judge_stops)

    return trial


def plain_and_scored(server: ServerSession, endpoint: Endpoint, *makers: MakeStops, **fields: object) -> None:
    """Runs once on a short prompt, and once with logprobs on a prompt that is long enough for a cache hit."""

    def request(words: int, logprobs: int | None) -> Request:
        return endpoint.request(server.words(words), **{"max_tokens": REPLY_TOKENS, "logprobs": logprobs, **fields})

    plain, scored = partial(request, 6, None), partial(request, 20, optional_logprobs(endpoint))
    is_main = endpoint is server.endpoint()
    until_decided(server, [with_stops(server, plain, *makers, alone=is_main), with_stops(server, scored, *makers)])


@rule(CUT, NOTHING_LOST, REASON)
@both_endpoints
@pytest.mark.parametrize("place", stops.MATCHING)
def test_stop_string(server: ServerSession, chat: bool, place: str) -> None:
    plain_and_scored(server, server.endpoint(chat), stops.MATCHING[place])


@rule(NOTHING_LOST)
@both_endpoints
@pytest.mark.parametrize("kind", stops.NOT_MATCHING)
def test_stop_string_that_never_comes(server: ServerSession, chat: bool, kind: str) -> None:
    plain_and_scored(server, server.endpoint(chat), stops.NOT_MATCHING[kind])


@rule(NOTHING_LOST, CUT, "server.stop.end-token")
@both_endpoints
def test_stop_string_before_the_end_token(server: ServerSession, chat: bool) -> None:
    requests = ending_requests(server, server.endpoint(chat))
    until_decided(server, [with_stops(server, partial(next, requests), stops.held_to_the_end, stops.at_the_end)])


@rule(CUT, NOTHING_LOST)
@both_endpoints
def test_stop_string_and_wide_characters(server: ServerSession, chat: bool) -> None:
    requests = cycle(wide_requests(server, server.endpoint(chat)))
    until_decided(server, [with_stops(server, partial(next, requests), stops.around_a_wide_character)] * 2)


@rule(CUT, NOTHING_LOST)
def test_stop_string_late_in_a_long_reply(server: ServerSession) -> None:
    def late(source: StopSource) -> list[Stops]:
        return source.stops([(start + 1, end) for start, end in source.runs(2)[-8:]])

    until_decided(server, [with_stops(server, long_replies(server, server.endpoint()), late)])


@rule(CUT, NOTHING_LOST, REASON)
@both_endpoints
@pytest.mark.parametrize("field", ["min_tokens", "ignore_eos"])
def test_stop_string_with(server: ServerSession, chat: bool, field: str) -> None:
    """Neither `ignore_eos`, nor a `min_tokens` that has been reached, switches stop strings off."""
    endpoint, fields = server.endpoint(chat), {field: True if field == "ignore_eos" else 2}
    if not endpoint.accepts(**fields):
        not_applicable(f"the server refuses {field}")

    def late(source: StopSource) -> list[Stops]:
        return source.stops(source.runs(2)[4:])

    def make() -> Request:
        return endpoint.request(server.words(6), max_tokens=REPLY_TOKENS + 2, **fields)

    until_decided(server, [with_stops(server, make, late)])


@rule(CUT, NOTHING_LOST, REASON)
@both_endpoints
def test_stop_string_in_equal_choices(server: ServerSession, chat: bool) -> None:
    """Greedy choices end together, so the stop string does not change how the server rounds."""
    need_choices(endpoint := server.endpoint(chat))

    def request() -> Request:
        return endpoint.request(server.words(6), max_tokens=REPLY_TOKENS, n=2)

    def some_of_each(source: StopSource) -> list[Stops]:
        return stops.across_tokens(source) + stops.held_to_the_end(source)[1:2] + stops.at_the_end(source)[:1]

    until_decided(server, [with_stops(server, request, some_of_each, alone=True)])


@rule(NOTHING_LOST, CUT, REASON)
@both_endpoints
def test_stop_string_in_one_of_several_choices(server: ServerSession, chat: bool) -> None:
    """A stop string that ends one sampled choice leaves the others alone."""
    need_choices(endpoint := server.endpoint(chat))
    if not seed_repeats(server, endpoint):
        not_applicable("a seed does not repeat a sampled reply")

    def trial() -> Finding | bool:
        baseline = server.ask(endpoint.request(server.words(6), max_tokens=REPLY_TOKENS, n=3, temperature=1, seed=7))
        source = StopSource(settled_text(server.fresh.choice(baseline.choices))[:24], "", server.fresh)
        compared = 0
        for value in stops.across_tokens(source)[:1]:
            for mode in streaming_modes(server, baseline):
                answer = server.ask(baseline.request.but(stop=value, stream=mode))
                for index, free in baseline.by_index.items():
                    if free.text.startswith(answer.by_index[index].text) and not free.reasoning:
                        compared += 1
                        if found := judge_stops(baseline, answer, index):
                            return found
        return compared > 1

    confirm_on_new_prompts(server, trial, rounds=2)
