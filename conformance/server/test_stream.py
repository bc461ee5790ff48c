"""A server streams what it would answer whole, as one response."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from servecheck.conformance.cases import not_applicable, rule, undecided
from servecheck.conformance.server.comparison import (
    both_endpoints,
    compare,
    is_slow,
    long_replies,
    settled_text,
    until_decided,
)
from servecheck.conformance.server.evidence import finding, quote, side_by_side
from servecheck.conformance.server.examples import (
    ending_requests,
    need_choices,
    optional_logprobs,
    seed_repeats,
    wide_characters,
    wide_requests,
)
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.spelling import REPLACEMENT
from servecheck.reference.findings import Finding
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.request import Request

SAME_TEXT, CHARACTERS = "server.stream.same-text", "server.stream.characters"
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "one-token": {"max_tokens": 1},
    "no-usage": {"include_usage": False},
    "sampled": {"temperature": 1, "seed": 7},
}


def same_as_whole(whole: Answer, stream: Answer, index: int) -> Finding | None:
    expected, actual = whole.by_index[index], stream.by_index[index]
    texts = expected.reasoning + settled_text(expected), actual.reasoning + settled_text(actual)
    if texts[0] != texts[1] or expected.reasoning != actual.reasoning:
        ascii_parts = {text.encode("ascii", "ignore") for text in texts}
        broken = CHARACTERS if len(ascii_parts) == 1 and wide_characters(texts[0]) else SAME_TEXT
        wanted = f"choice {index} of the stream B to have the text of the whole response A"
        return finding(broken, wanted, "another text", whole, stream, notes=[side_by_side(*texts)])
    if actual.finish_reason != expected.finish_reason:
        wanted = f"the finish reason {expected.finish_reason} in the stream B, as in the whole response A"
        return finding(SAME_TEXT, wanted, actual.finish_reason, whole, stream)
    if whole.request.n == 1 and expected.token_ids != actual.token_ids and whole.request.token_ids:
        return finding("server.stream.tokens", f"the token ids {expected.token_ids}", actual.token_ids, whole, stream)
    if whole.request.n == 1 and whole.usage and stream.usage:
        counts = whole.usage.completion_tokens, stream.usage.completion_tokens
        if counts[0] != counts[1]:
            wanted = f"completion_tokens {counts[0]} in the stream B, as for the same text in A"
            return finding("server.usage.completion", wanted, counts[1], whole, stream)
    return None


def stream_and_whole(server: ServerSession, make: Callable[[], Request]) -> Callable[[], bool]:
    """A trial that sends a new request whole and then as a stream."""

    def trial() -> bool:
        whole = server.ask(make())
        return compare(server, whole, whole.request.but(stream=True), same_as_whole)

    return trial


def new_request(server: ServerSession, endpoint: Endpoint, words: int = 6, **fields: Any) -> Callable[[], Request]:
    return lambda: endpoint.request(server.words(words), **{"max_tokens": 12, **fields})


@rule("server.stream.answered", "server.stream.schema", "server.stream.finish", "server.stream.labels")
@both_endpoints
def test_whole_response(server: ServerSession, chat: bool) -> None:
    server.ask(server.endpoint(chat).request(server.words(6), max_tokens=4))


@rule(*(f"server.stream.{name}" for name in ("answered", "schema", "finish", "one-response", "done", "labels")))
@both_endpoints
def test_streamed_response(server: ServerSession, chat: bool) -> None:
    request = server.endpoint(chat).request(server.words(6), max_tokens=6, stream=True)
    server.ask_all([request, request.but(include_usage=False)])


@rule(SAME_TEXT)
@both_endpoints
@pytest.mark.parametrize("settings", SETTINGS)
def test_stream_is_the_whole_text(server: ServerSession, chat: bool, settings: str) -> None:
    endpoint, fields = server.endpoint(chat), SETTINGS[settings]
    if "seed" in fields and not seed_repeats(server, endpoint):
        not_applicable("a seed does not repeat a sampled reply")
    # The longer prompt fills blocks of a cache, so its stream starts from a hit.
    until_decided(server, [stream_and_whole(server, new_request(server, endpoint, size, **fields)) for size in (6, 70)])


@rule(SAME_TEXT)
@both_endpoints
def test_long_stream(server: ServerSession, chat: bool) -> None:
    until_decided(server, [stream_and_whole(server, long_replies(server, server.endpoint(chat)))])


@rule(SAME_TEXT)
@both_endpoints
def test_stream_that_the_model_ends(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)
    requests = ending_requests(server, endpoint)
    with_logprobs = stream_and_whole(server, lambda: next(requests).but(logprobs=optional_logprobs(endpoint)))
    until_decided(server, [stream_and_whole(server, partial(next, requests)), with_logprobs])


@rule("server.stream.tokens", SAME_TEXT)
@both_endpoints
@pytest.mark.parametrize("listing", ["logprobs", "ids"])
def test_listed_tokens(server: ServerSession, chat: bool, listing: str) -> None:
    endpoint = server.endpoint(chat)
    if endpoint.logprobs is None if listing == "logprobs" else not endpoint.token_ids:
        not_applicable(f"the server lists no {listing} on {endpoint.name}")
    fields = {"logprobs": min(3, endpoint.logprobs or 0)} if listing == "logprobs" else {"token_ids": True}
    until_decided(server, [stream_and_whole(server, new_request(server, endpoint, max_tokens=20, **fields))] * 2)


@rule(SAME_TEXT)
def test_stream_with_echo(server: ServerSession) -> None:
    endpoint = server.endpoint(chat=False)
    if not endpoint.prompt_scores:
        not_applicable(f"echo is {endpoint.prompt_scores}")
    until_decided(server, [stream_and_whole(server, new_request(server, endpoint, max_tokens=6, echo=True))])


@rule(CHARACTERS)
@both_endpoints
def test_characters_split_over_tokens(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)
    requests, logprobs = wide_requests(server, endpoint), optional_logprobs(endpoint)
    decided, garbled = False, 0
    for request in requests[:: 2 if is_slow(server) else 1]:
        whole = server.ask(request)
        garbled += REPLACEMENT in settled_text(whole.first)
        if wide_characters(whole.text):
            decided |= compare(server, whole, request.but(stream=True), same_as_whole)
        if logprobs is not None:
            server.ask(request.but(stream=True, logprobs=logprobs))
    if garbled and logprobs is None:
        undecided(f"replies hold {quote(REPLACEMENT)}, and without logprobs it is unknown what bytes the model wrote")
    if not decided:
        undecided("no reply with a character outside ASCII stayed the same when it was sent again")


@rule(CHARACTERS)
@both_endpoints
def test_limit_inside_a_character(server: ServerSession, chat: bool) -> None:
    """The limit falls on each token of a reply's first wide character, and on those before it."""
    request = wide_requests(server, server.endpoint(chat))[0]
    arrived = server.ask(request.but(stream=True)).first.pieces
    # Each piece before that character is at least one token.
    before = next((count for count, piece in enumerate(arrived) if wide_characters(piece)), 0)
    limits = range(before + 1, before + 5)
    until_decided(server, [stream_and_whole(server, partial(request.but, max_tokens=limit)) for limit in limits])


@rule("server.stream.choices", "server.stream.finish", "server.stream.one-response", SAME_TEXT)
@both_endpoints
@pytest.mark.parametrize("draws", ["greedy", "sampled"])
def test_several_choices(server: ServerSession, chat: bool, draws: str) -> None:
    need_choices(endpoint := server.endpoint(chat))
    if draws == "greedy":
        until_decided(server, [stream_and_whole(server, new_request(server, endpoint, n=2))])
        return
    make = new_request(server, endpoint, n=3, temperature=1, max_tokens=6 if is_slow(server) else 16)
    # Sampled choices differ, so text or tokens that go to the wrong choice show.
    server.ask_all([make().but(logprobs=optional_logprobs(endpoint), stream=stream) for stream in (False, True)])
    if seed_repeats(server, endpoint):
        until_decided(server, [stream_and_whole(server, lambda: make().but(seed=7))] * 2)


@rule(CHARACTERS)
@both_endpoints
def test_characters_in_several_choices(server: ServerSession, chat: bool) -> None:
    """Choices that share one decoder mix the bytes of their unfinished characters."""
    need_choices(endpoint := server.endpoint(chat))
    requests = iter(wide_requests(server, endpoint) * 8 * server.effort)
    until_decided(server, [stream_and_whole(server, lambda: next(requests).but(n=2))])


@rule("server.stream.finish", "server.stream.choices")
@both_endpoints
def test_choices_that_end_at_different_times(server: ServerSession, chat: bool) -> None:
    """Sampled choices meet these common stop strings after different numbers of tokens."""
    need_choices(endpoint := server.endpoint(chat))
    make = new_request(server, endpoint, n=3, temperature=1, stop=["th", "ou", "ar"], stream=True)
    for _ in range(2 * server.effort):
        server.ask(make())


@rule("server.stream.one-response", "server.stream.finish")
@both_endpoints
def test_streams_side_by_side(server: ServerSession, chat: bool) -> None:
    """Under load a server merges tokens into one chunk, and may send a chunk to the wrong stream."""
    endpoint = server.endpoint(chat)
    make = new_request(server, endpoint, stream=True, temperature=1, logprobs=optional_logprobs(endpoint))
    server.ask_all([make().but(max_tokens=6 + 2 * number) for number in range(4 if is_slow(server) else 12)])
