"""Judges sampling by how many different replies one request gets. This needs no logprobs."""

from collections.abc import Callable

from servecheck.conformance.evidence.sequential import Bet
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.request import Request

_SHORT_REPLY, _LONG_REPLY = 6, 32
_CLEAN_TRIALS = 2
"""A test ends early if its first so many trials show no symptom."""


def replies(server: ServerSession, request: Request, count: int) -> list[Answer]:
    return server.ask_all([request] * count)


def variety(answers: list[Answer]) -> int:
    """The number of different texts. An empty one is an end token or part of a character, and so counts once."""
    return len({answer.first.reasoning + answer.text for answer in answers})


def same_texts(server: ServerSession, requests: list[Request], *, alone: bool = False) -> list[Answer]:
    """The answers if two of their choices have the same text, or else none.

    A model may begin every reply alike, so equal short replies are asked for again at length. With `alone`, the
    requests are sent one at a time, since in a batch rounding may make two greedy texts differ.
    """
    for tokens in _SHORT_REPLY, _LONG_REPLY:
        sized = [request.but(max_tokens=tokens) for request in requests]
        answers = list(map(server.ask, sized)) if alone else server.ask_all(sized)
        texts = [choice.reasoning + choice.text for answer in answers for choice in answer.choices]
        if len(set(texts)) == len(texts):
            return []
    return answers


def require_rare(
    server: ServerSession, trial: Callable[[], list[Answer]], chance: float, rule: str, expected: str, actual: str
) -> None:
    """Fails `rule` if trials show a symptom more often than `chance`, the most that a correct server may show it.

    `trial` makes one trial with a new prompt. It returns the answers that show the symptom, or none.
    """
    bet, shown = Bet(chance), list[Answer]()
    while bet.is_open and (bet.wins or bet.trials < _CLEAN_TRIALS):
        answers = trial()
        bet.add(bool(answers))
        shown = answers or shown
    if bet.won:
        server.fail(rule, expected, f"{actual}, in {bet} trials with fresh prompts", *shown)
