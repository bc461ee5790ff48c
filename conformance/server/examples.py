"""Finds requests whose replies have what a case needs. The suite cannot assume that the model's text makes sense."""

from collections.abc import Iterator
from itertools import cycle

from servecheck.conformance.cases import not_applicable, undecided
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.spelling import REPLACEMENT
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.request import Request

SEARCH_SECONDS, SECOND_ENDING_SECONDS = 10, 1
WIDE_SEARCH_SECONDS, FURTHER_WIDTHS_SECONDS = 20, 5
"""How long to look for any character of several bytes, and how long for the other widths once one is found."""
SEARCH_ROUNDS, SEARCH_TOKENS = 24, 16
RARE_TEXTS = ("\U0001f682", "\U0001f99a", "鱻", "龘", "ǯ", "Ѭ", "\U0001f9ff", "ꙮ")
"""Characters of 2, 3 and 4 bytes that few tokenizers have a token for. A trained model goes on repeating them."""


def optional_logprobs(endpoint: Endpoint) -> int | None:
    """The value of `logprobs` that lists a reply's tokens, where the server can."""
    return None if endpoint.logprobs is None else min(1, endpoint.logprobs)


def need_choices(endpoint: Endpoint) -> None:
    if not endpoint.choices:
        not_applicable(f"n is {endpoint.choices} on {endpoint.name}")


def seed_repeats(server: ServerSession, endpoint: Endpoint) -> bool:
    """Whether a sampled reply can be had twice. Rounding may change one, so up to three are tried."""
    if not endpoint.accepts(seed=7):
        return False
    requests = (endpoint.request(server.words(6), max_tokens=4, temperature=1, seed=7) for _ in range(3))
    return any(server.ask(request).text == server.ask(request).text for request in requests)


def wide_characters(text: str) -> list[str]:
    """The characters that take several bytes in UTF-8."""
    return [char for char in text if not char.isascii() and char != REPLACEMENT]


def ending_requests(server: ServerSession, endpoint: Endpoint) -> Iterator[Request]:
    """Requests whose reply the model ends by itself, without end. The case is undecided if none is found."""
    if not endpoint.natural_endings(1, SEARCH_SECONDS * server.effort):
        undecided("the model ended none of its short replies by itself")
    return cycle(answer.request for answer in endpoint.natural_endings(2, SECOND_ENDING_SECONDS * server.effort))


def wide_requests(server: ServerSession, endpoint: Endpoint) -> list[Request]:
    """Requests whose reply has characters of several bytes: one or two for each width that was found."""
    if endpoint.name not in server.target.wide_requests:
        server.target.wide_requests[endpoint.name] = _search_wide(server, endpoint)
    if not (found := server.target.wide_requests[endpoint.name]):
        undecided("no reply had a character outside ASCII")
    return found


def _search_wide(server: ServerSession, endpoint: Endpoint) -> list[Request]:
    by_width: dict[int, list[Request]] = {}
    seconds = 0.0
    for _ in range(SEARCH_ROUNDS):
        prompts = [f"{server.words(3)}. Repeat this: {text * 4}" for text in RARE_TEXTS]
        fields = {"max_tokens": SEARCH_TOKENS, "logprobs": optional_logprobs(endpoint)}
        answers = server.ask_all([endpoint.request(prompt, **fields) for prompt in prompts])
        for answer in answers:
            for width in {len(char.encode(errors="replace")) for char in wide_characters(answer.text)}:
                by_width.setdefault(width, []).append(answer.request.but(logprobs=None))
        seconds += max(answer.seconds for answer in answers)
        allowed = FURTHER_WIDTHS_SECONDS if by_width else WIDE_SEARCH_SECONDS
        if by_width.keys() >= {2, 3, 4} or seconds > allowed * server.effort:
            break
    return [request for width in sorted(by_width, reverse=True) for request in by_width[width][:2]]
