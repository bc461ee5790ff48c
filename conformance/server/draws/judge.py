"""Statistical tests of many sampled answers. `evidence.draws` explains why they may be read at any time."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from servecheck.conformance.evidence import draws
from servecheck.conformance.evidence.draws import Array
from servecheck.conformance.server.draws.expected import TIE, Expected, Reporting, expected
from servecheck.conformance.server.routes.distance import is_plain
from servecheck.reference.openai.answer import Answer, Choice
from servecheck.reference.openai.request import Request
from servecheck.reference.openai.tokens import Token

GREEDY, REPORTED, DISTRIBUTION, TEMPERATURE, TOP_K, TOP_P, INDEPENDENT = (
    f"server.sampling.{name}"
    for name in ("greedy", "logprobs", "distribution", "temperature", "top-k", "top-p", "independent")
)
_TESTS_IN_A_RUN = 5000
"""An upper bound: about 20 cases, each with a few groups of draws and some 30 tests for each group."""
PROOF = math.log(_TESTS_IN_A_RUN / draws.FALSE_ALARM_RATE)
"""The log likelihood ratio at which a test fails a server."""
_SLIP_CHANCE = 0.002
"""What must never happen is allowed in this share of the draws, in case two tokens have the same text."""
_MORE_OFTEN, _LESS_OFTEN = np.array([1.4, 3, 20, 500]), np.array([0.7, 0.3, 0.02])
"""The factors on an event's odds that are tested."""
_UNLISTED_TOLERANCE = 0.6
"""Unlisted tokens need only have this share of their chance, since a server may leave some of them out of its list."""
_CONTEXT_PRIOR = 25
"""The frequencies after one context are learned starting from this many imaginary correct draws."""
_FIRST, _LATER = "in the first token of a reply", "after the first token of a reply"


class Evidence(NamedTuple):
    log_ratio: float
    rule: str
    seen: str
    """What the test has found, in words."""
    example: Answer | None = None


class _Draw(NamedTuple):
    expected: Expected
    rank: int
    position: int
    context: object
    """Equal for draws with the same prompt, settings and earlier tokens."""
    written: frozenset[str]
    """The earlier tokens of the reply."""


class _Events:
    """Events that each have a known chance, or a known bound on it."""

    def __init__(self, odds: Array) -> None:
        self._odds, self._chances, self._happened = odds, list[float](), list[bool]()
        self.example: Answer | None = None
        self._detail = ""

    def add(self, chance: float, happened: bool, answer: Answer | None = None, detail: str = "") -> None:
        """`answer` and `detail` show the event in a report, if it has happened."""
        self._chances.append(chance)
        self._happened.append(happened)
        if happened:
            self.example, self._detail = answer, detail

    def log_ratio(self) -> float:
        return float(draws.event_log_ratios(np.array(self._chances), np.array(self._happened), self._odds).max())

    def __str__(self) -> str:
        count = f"{sum(self._happened)} times in {len(self._chances)} draws, against {sum(self._chances):.0f} by chance"
        return f"{count}, such as {self._detail}" if self._detail else count


class DrawJudge:
    def __init__(self, reporting: Reporting, source: random.Random) -> None:
        self._reporting, self._random = reporting, source
        self.draws, self.bits = 0, 0.0
        """How many tokens were judged, and the entropy of the distributions that the statistical tests have used."""
        self._events: dict[tuple[str, str], _Events] = {}
        self._biases: dict[tuple[str, str, str], Array] = defaultdict(lambda: np.zeros(len(draws.BIASES)))
        """By the rule of the settings, the settings in words, and the positions."""
        self._uniformity: dict[str, draws.UniformityTest] = defaultdict(lambda: draws.UniformityTest(draws.TAIL_BINS))
        self._dependence = draws.DependenceTest()
        self._counts: dict[object, Counter[str]] = defaultdict(Counter)
        self._frequencies = dict.fromkeys((_FIRST, _LATER), 0.0)
        self._latest: dict[object, str] = {}

    def add(self, answer: Answer) -> None:
        for choice in answer.choices:
            if usable := list(self._usable_draws(answer, choice)):
                self._test_ranks(answer.request, usable)
                for draw in usable:
                    self._test_history(draw)

    def _event(self, rule: str, seen: str, odds: Array = _MORE_OFTEN) -> _Events:
        if (rule, seen) not in self._events:
            self._events[rule, seen] = _Events(odds)
        return self._events[rule, seen]

    def _usable_draws(self, answer: Answer, choice: Choice) -> Iterator[_Draw]:
        """Checks each token against what must never happen, and yields those that the other tests can use."""
        request, labels = answer.request, tuple(token.label for token in choice.tokens)
        start = repr(request.prompt), _settings(request)
        for position, token in enumerate(choice.tokens):
            if token.logprob is None or not token.top:
                continue
            self.draws += 1
            self._test_listing(answer, token, token.logprob)
            if not (bounds := expected(token, request, self._reporting)):
                continue
            self._test_cuts(answer, token, token.logprob, bounds)
            if len(bounds.labels) > 1 and token.label in bounds.labels:
                earlier = labels[:position]
                yield _Draw(bounds, bounds.labels.index(token.label), position, (start, earlier), frozenset(earlier))

    def _test_listing(self, answer: Answer, token: Token, logprob: float) -> None:
        if is_plain(token.label):
            listed = token.top.get(token.label)
            contradicts = logprob > min(token.top.values()) + TIE if listed is None else abs(logprob - listed) > TIE
            seen = "a token whose logprob contradicts the list of candidates"
            self._event(REPORTED, seen).add(_SLIP_CHANCE, contradicts, answer)
        mass = sum(math.exp(min(value, 1)) for value in token.top.values())
        self._event(REPORTED, "probabilities that add up to more than 1").add(_SLIP_CHANCE, mass > 1 + TIE, answer)

    def _test_cuts(self, answer: Answer, token: Token, logprob: float, bounds: Expected) -> None:
        request, settings = answer.request, _settings(answer.request)
        cuts = [
            (TOP_K if request.temperature else GREEDY, bounds.lowest_by_top_k),
            (TOP_P, bounds.lowest_by_top_p),
        ]
        for rule, lowest in cuts:
            if lowest > -math.inf:
                # The listed value counts, in case the token's own one belongs to another position.
                is_below = token.top.get(token.label, min(logprob, bounds.lowest_listed - 2 * TIE)) < lowest
                seen = f"a token that is too unlikely for {settings}"
                detail = f"{token.label!r} with the logprob {logprob:.2f}, where the least allowed is {lowest:.2f}"
                self._event(rule, seen).add(_SLIP_CHANCE, is_below and is_plain(token.label), answer, detail)
        if bounds.unlisted:
            events = self._event(DISTRIBUTION, "a token from beyond the listed candidates", _LESS_OFTEN)
            events.add(_UNLISTED_TOLERANCE * bounds.unlisted, logprob < bounds.lowest_listed)
        if bounds.ends_at_the_cut and len(bounds.labels) > 1 and token.label in bounds.labels:
            events = self._event(_rule_of(request), f"the last token that {settings} keeps", _LESS_OFTEN[-1:])
            events.add(bounds.probabilities[-1], token.label == bounds.labels[-1])

    def _test_ranks(self, request: Request, usable: list[_Draw]) -> None:
        q = np.zeros((len(usable), self._reporting.candidates))
        for row, draw in zip(q, usable, strict=True):
            row[: len(draw.expected.labels)] = draw.expected.probabilities
        chosen, positions = (np.array(each) for each in zip(*((d.rank, d.position) for d in usable), strict=True))
        self.bits -= float((q * np.log2(np.where(q > 0, q, 1))).sum())
        ratios, within = draws.bias_log_ratios(q, chosen), [self._random.random() for _ in usable]
        quantiles = draws.intervals(q, chosen)[0, 0] + q[np.arange(len(q)), chosen] * within
        for group, members in (_FIRST, positions == 0), (_LATER, positions > 0):
            self._biases[_rule_of(request), _settings(request), group] += ratios[:, members].sum(axis=1)
            self._uniformity[group].add(quantiles[members])
        self._dependence.add(quantiles[:-1], quantiles[1:])

    def _test_history(self, draw: _Draw) -> None:
        """Tests a draw against the earlier tokens of its reply, and against earlier draws in the same context."""
        chances = dict(zip(draw.expected.labels, draw.expected.probabilities, strict=True))
        label, counts = draw.expected.labels[draw.rank], self._counts[draw.context]
        if repeats := sum(chances[each] for each in draw.written & chances.keys()):
            for rule, odds in (INDEPENDENT, _MORE_OFTEN), (DISTRIBUTION, _LESS_OFTEN):
                self._event(rule, "a token that the reply already has", odds).add(repeats, label in draw.written)
        if (latest := self._latest.get(draw.context)) in chances:
            seen = "the same token as in the previous reply with the same prompt and start"
            self._event(INDEPENDENT, seen).add(chances[latest], label == latest)
        # A forecast from the counts so far beats the reported chances only if those are wrong.
        total = sum(counts[each] for each in chances)
        forecast = (counts[label] + _CONTEXT_PRIOR * chances[label]) / (total + _CONTEXT_PRIOR)
        self._frequencies[_LATER if draw.position else _FIRST] += math.log(forecast / chances[label])
        counts[label] += 1
        self._latest[draw.context] = label

    def strongest(self) -> Evidence:
        return max(self._evidence(), key=lambda each: each.log_ratio)

    def _evidence(self) -> Iterator[Evidence]:
        for (rule, seen), events in self._events.items():
            yield Evidence(events.log_ratio(), rule, f"{seen} {events}", events.example)
        for rule, settings in {key[:2] for key in self._biases}:
            first, later = (self._biases[rule, settings, group] for group in (_FIRST, _LATER))
            # Speculation never touches the first token. A bias that spares it is not the fault of a setting.
            for logs, where in (first + later, ""), (first, f" {_FIRST}"), (later, f" {_LATER}"):
                seen = f"{draws.BIASES[logs.argmax()]}{where}, with {settings}"
                yield Evidence(logs.max(), rule if first[logs.argmax()] > 0 else DISTRIBUTION, seen)
        for group, histogram in self._uniformity.items():
            yield Evidence(histogram.log_ratio(), DISTRIBUTION, f"some ranks of candidates too often {group}")
        for group, log_ratio in self._frequencies.items():
            yield Evidence(log_ratio, DISTRIBUTION, f"other frequencies than the logprobs give {group}")
        yield Evidence(self._dependence.log_ratio(), INDEPENDENT, "a draw that depends on the one before it")


def _settings(request: Request) -> str:
    named = {"top_k": request.top_k, "top_p": request.top_p}
    return " and ".join([f"temperature {request.temperature:g}", *(f"{k} {v:g}" for k, v in named.items() if v)])


def _rule_of(request: Request) -> str:
    """The rule of the setting that shapes this request's distribution last."""
    if request.top_p or request.top_k:
        return TOP_P if request.top_p else TOP_K
    return DISTRIBUTION if request.temperature == 1 else TEMPERATURE
