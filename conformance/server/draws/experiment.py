"""Sends sampled requests in rounds, until their draws have proved a fault or used up the case's budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from servecheck.conformance.cases import not_applicable, undecided
from servecheck.conformance.evidence.draws import odds_in_words
from servecheck.conformance.server.draws.expected import Reporting
from servecheck.conformance.server.draws.judge import GREEDY, PROOF, DrawJudge
from servecheck.conformance.server.routes.distance import LOWEST_LOGPROB
from servecheck.conformance.server.routes.setup import setup_of
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.blocking import MAX_AT_ONCE
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.request import Request

Settings = Mapping[str, Any]
LEAST_CANDIDATES = 3
_SUSPICIOUS = 5.0
"""While some test's log likelihood ratio is above this, a case goes on for up to _EXTENSION times its budget."""
_EXTENSION = 5
_LEAST_BITS = 8
_PROBE_TEMPERATURE = 0.5

_reportings: WeakKeyDictionary[Endpoint, Reporting] = WeakKeyDictionary()


class Experiment:
    """The draws of one case on one endpoint."""

    def __init__(self, server: ServerSession, chat: bool) -> None:
        self.server, self.endpoint = server, server.endpoint(chat)
        if (self.endpoint.logprobs or 0) < LEAST_CANDIDATES:
            not_applicable("the server reports no distribution here, so a bias in its draws cannot be seen")
        setup = setup_of(server)
        setup.require_time_for(setup.forms[chat])
        self.share = setup.share(setup.forms[chat])
        if self.endpoint not in _reportings:
            _reportings[self.endpoint] = self._probe_reporting()
        self.judge = DrawJudge(_reportings[self.endpoint], server.fresh)

    def request(self, prompt: str | None = None, **settings: Any) -> Request:
        fields = {"logprobs": self.endpoint.logprobs, "temperature": 1, "max_tokens": 12, **settings}
        return self.endpoint.request(prompt or self.server.words(6), **fields)

    def seed(self) -> int:
        return self.server.fresh.getrandbits(30)

    def each_with(self, settings: Sequence[Settings]) -> Callable[[int], list[Request]]:
        """Rounds in which the requests take turns at these settings. Every other one is seeded, and some stream."""

        def requests(number: int) -> list[Request]:
            width = max(len(settings), min(MAX_AT_ONCE, math.ceil(MAX_AT_ONCE * 1.5 * self.share)))
            seeds = number % 2 and self.endpoint.accepts(seed=1)
            turns = enumerate(settings[(at + number) % len(settings)] for at in range(width))
            return [self.request(seed=self.seed() if seeds else None, stream=at % 5 == 4, **each) for at, each in turns]

        return requests

    def run(self, budget: int, requests: Callable[[int], Sequence[Request]]) -> None:
        """Fails the case if the draws prove a fault. `budget` is the number of draws from a fast server."""
        planned, asked, number = budget * self.share, 0, 0
        while True:
            answers = self.server.ask_all(requests(number))
            for answer in answers:
                self.judge.add(answer)
            asked, number = asked + sum((a.request.max_tokens or 0) * a.request.n for a in answers), number + 1
            strongest = self.judge.strongest()
            if strongest.log_ratio >= PROOF:
                case = self.server.case
                case.rests_on(*(rule for rule, fails in case.broken.items() if fails and ".sampling." in rule))
                actual = f"{strongest.seen} ({self.judge.draws} draws, {odds_in_words(strongest.log_ratio)})"
                expected = "independent draws from the reported distribution, as the request's settings shape it"
                if strongest.rule == GREEDY:
                    expected = "the likeliest token at temperature 0, with no repetition penalty"
                self.server.fail(strongest.rule, expected, actual, strongest.example or answers[-1])
            if asked >= planned * (_EXTENSION if strongest.log_ratio > _SUSPICIOUS else 1):
                return

    def require_randomness(self) -> None:
        if self.judge.bits < _LEAST_BITS:
            undecided(f"the {self.judge.draws} draws had only {self.judge.bits:.0f} bits of entropy")

    def _probe_reporting(self) -> Reporting:
        """Asks for one position's logprobs with several settings, to see which of them change the logprobs."""
        plain_spread = cooled_spread = 0.0
        are_filtered = False
        for _ in range(3):
            request = self.request(max_tokens=1)
            variants = request, request.but(temperature=_PROBE_TEMPERATURE), request.but(top_p=0.1)
            plain, cooled, cut = (self._first_logprobs(each) for each in variants)
            if depth := min(len(plain), len(cooled)):
                plain_spread += plain[0] - plain[depth - 1]
                cooled_spread += cooled[0] - cooled[depth - 1]
            are_filtered |= 0 < len(cut) <= len(plain) / 2
        # The temperature either leaves the spread as it is or doubles it. The threshold lies half-way on a log scale.
        are_scaled = cooled_spread > plain_spread / math.sqrt(_PROBE_TEMPERATURE)
        return Reporting(self.endpoint.logprobs or 0, are_scaled, are_filtered, bool(self.endpoint.top_k))

    def _first_logprobs(self, request: Request) -> list[float]:
        """The last place is left out, where some servers put the drawn token."""
        tops = [list(token.top.values()) for token in self.server.ask(request).first.tokens[:1]]
        return [value for top in tops for value in top[: (request.logprobs or 1) - 1] if value > LOWEST_LOGPROB]
