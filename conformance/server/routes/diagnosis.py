"""Shrinks a failing history to the calls and settings that it needs, and reports it."""

from collections.abc import Iterable
from dataclasses import replace
from string import ascii_uppercase
from typing import NoReturn

from servecheck.conformance.cases import Violation, not_applicable
from servecheck.conformance.evidence.conditions import Search
from servecheck.conformance.server.evidence import finding, quote, side_by_side
from servecheck.conformance.server.routes.agreement import Agreement, Failure
from servecheck.conformance.server.routes.distance import MISMATCH
from servecheck.conformance.server.routes.history import Call, Check, History, Start, has_overlap
from servecheck.conformance.server.routes.trial import Comparison
from servecheck.reference.findings import Message
from servecheck.reference.openai.tokens import Token

AS_PROMPT, HIT, NEIGHBOURS = "server.decode.as-prompt", "server.cache.hit", "server.batch.neighbours"
_SHRINK_SECONDS = 10.0
_SHOWN_CALLS, _SHOWN_CANDIDATES = 16, 5
_OVERLAP, _SHARED_CACHE = "when requests overlap", "when the requests share the cache"
_BASELINES = {
    Check.BASELINE: "the answer that the request gets cold and alone",
    Check.AS_PROMPT: "the logprobs that the same tokens get as a prompt",
    Check.ECHO: "the logprobs that echo gives for the same tokens",
}


def require_agreement(agreement: Agreement, histories: Iterable[History]) -> None:
    """Fails the case's first rule if the answers of one of the histories differ from their baselines."""
    if not (chosen := agreement.chosen(histories)):
        not_applicable("the server lacks a feature or the context that each of these experiments needs")
    if failure := agreement.search(chosen):
        Diagnosis(agreement, failure).fail(agreement.server.case.rules[0])
    agreement.require_evidence()


class Diagnosis:
    def __init__(self, agreement: Agreement, failure: Failure) -> None:
        self._agreement, self._failure = agreement, failure
        # While shrinking, a variant counts as failing only if its gap is a good part of the original one, so that
        # rounding alone cannot count.
        self._least_gap = max(agreement.noise.limit, min(failure.comparison.size, 1) / 3)
        self._evidence = [(failure.history, failure.trial, failure.comparison)]
        with Search(failure.history, self._fails, seconds=_SHRINK_SECONDS) as search:
            if search.is_repeatable():
                self._shrink(search)
        self._search = search

    def _fails(self, history: History) -> bool:
        """Whether the difference shows in two of at most three trials."""
        place, noise, outcomes = self._failure.place, self._agreement.noise, list[bool]()
        while outcomes.count(True) < 2 and outcomes.count(False) < 2:
            trial = self._agreement.trial().play(history)
            found = [each for each in trial.compare(history, place) if place in (None, each.place)]
            least = self._least_gap if place else max(self._least_gap, noise.outlier_limit)
            shown = [each for each in found if each.size > least or each.twin_gap is not None]
            self._evidence += [(history, trial, each) for each in sorted(shown, key=lambda each: each.size)[-1:]]
            outcomes.append(bool(shown))
        return outcomes[-1]

    def _shrink(self, search: Search[History]) -> None:
        search.drop_parts(list, _if_complete)
        if has_overlap(search.failing):
            in_turn = tuple(call.but(start=Start.ALONE) for call in search.failing)
            if not search.needs(_OVERLAP, in_turn):
                search.failing = in_turn
        if len(search.failing) > 1 and self._agreement.server.cache.salt:
            search.needs(_SHARED_CACHE, tuple(call.with_settings(salt=call.name) for call in search.failing))
        for call in search.failing:
            for setting in call.settings:
                plainer = tuple(_without(each, setting) if each.name == call.name else each for each in search.failing)
                if not search.needs(f"with {setting} in {call.name!r}", plainer):
                    search.failing = plainer

    @property
    def likeliest_rule(self) -> str:
        """The rule to blame, judged by what the shrunk requests still need: the cache, overlap, or neither."""
        history = self._search.failing
        if _SHARED_CACHE in self._search.conditions:
            return HIT
        if has_overlap(history):
            return NEIGHBOURS
        return HIT if len(history) > 1 else AS_PROMPT

    def fail(self, rule: str) -> NoReturn:
        agreement, history = self._agreement, self._search.failing
        if self.likeliest_rule != rule:  # the history has shrunk to one that a more basic rule is about
            agreement.server.case.rests_on(self.likeliest_rule)
        trial, comparison = next(each[1:] for each in reversed(self._evidence) if each[0] == history)
        call = next(call for call in history if call.name == comparison.place.call)
        shown = [each for each in history if each is call or history.index(each) < _SHOWN_CALLS]
        answers = [trial.answers[each.name] for each in shown]
        if comparison.baseline not in answers:
            answers.append(comparison.baseline)
        names = ascii_uppercase[shown.index(call)], ascii_uppercase[answers.index(comparison.baseline)]
        notes = [
            Message("The requests, in order", tuple(zip(ascii_uppercase, map(_named, shown), strict=False))),
            *describe(comparison, names),
            Message(f"The server's noise. {agreement.noise}"),
        ]
        expected = f"{names[0]} to agree with {names[1]}, {_BASELINES[call.check]}"
        actual = f"{self._difference(comparison)}; it recurred in {self._failure.bet} trials with fresh prompts"
        found = finding(rule, expected, actual, *answers, notes=notes)
        raise Violation(replace(found, where="; ".join(filter(None, [found.where, self._search.summary()]))))

    def _difference(self, comparison: Comparison) -> str:
        noise = self._agreement.noise
        token = f"token {comparison.place.position + comparison.gaps.index(comparison.size)} of the reply"
        if comparison.twin_gap is not None:
            return f"the answer to its twin, whose prompt differs in a few tokens (gap {comparison.twin_gap:.2g})"
        if not noise.has_logprobs:
            return f"other text from {token}"
        if comparison.size >= MISMATCH:
            return f"another ending, another number of candidates or wholly other logprobs at {token}"
        return f"a gap of {comparison.size:.2g} nats at {token}, where rounding explains {noise.limit:.2g}"


def describe(comparison: Comparison, names: tuple[str, str]) -> list[Message]:
    """The two texts, and the candidates at the position with the largest gap."""
    texts, notes = (comparison.answer.text, comparison.baseline.text), []
    if texts[0] != texts[1] and comparison.answer.request.prompt == comparison.baseline.request.prompt:
        notes.append(side_by_side(*texts, names))
    at = comparison.gaps.index(comparison.size)
    if at < len(comparison.tokens) and comparison.tokens[at][0].top:
        lines = tuple(zip(names, map(_candidates_in_words, comparison.tokens[at]), strict=True))
        notes.append(Message(f"The likeliest candidates for token {comparison.place.position + at}", lines))
    return notes


def _candidates_in_words(token: Token) -> str:
    return ", ".join(f"{quote(label)} {value:.3f}" for label, value in list(token.top.items())[:_SHOWN_CANDIDATES])


def _named(call: Call) -> str:
    return f"{call.name!r}: {call}"


def _without(call: Call, setting: str) -> Call:
    return call.but(settings={name: value for name, value in call.settings.items() if name != setting})


def _if_complete(_: History, kept: list[Call]) -> History | None:
    """The calls as a history, unless none is checked or one would be left without its baseline."""
    names = {"", *(call.name for call in kept)}
    is_checked = any(call.check is not Check.NONE for call in kept)
    return tuple(kept) if is_checked and all(call.same_as in names for call in kept) else None
