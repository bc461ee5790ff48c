"""Tests that an answer depends on its prompt, and on every part of it."""

from collections.abc import Sequence

from servecheck.conformance.evidence.sequential import Bet
from servecheck.conformance.server.routes.agreement import WHOLE_PROMPT, Agreement
from servecheck.conformance.server.routes.distance import gaps, mean_gap
from servecheck.conformance.server.routes.trial import WINDOW
from servecheck.reference.findings import Message
from servecheck.reference.openai.answer import Answer

_IDENTICAL = 1e-6
_WITHIN_NOISE = 1.3
"""A change has had no effect if it moves the answer by at most this many times the typical noise ..."""
_CLEAR_EFFECT = 3
"""... while the same change in two other parts of the prompt moves it by this many times the limit."""
_NO_EFFECT_CHANCE = 0.5
_QUESTIONS = "What does the word {} mean?", "Write a poem about the {}.", "Translate into French: {}", "1 2 3 {} 4 5"
_ANSWER_TOKENS = 24
"""Enough to get past an opening that a model always writes."""


def require_other_answers(agreement: Agreement) -> None:
    """Fails a server that answers unrelated prompts alike, as one that writes nothing but "!!!!" does."""
    server, form, bet = agreement.server, agreement.form, Bet(_NO_EFFECT_CHANCE)
    trial, tokens = agreement.trial(), WINDOW if form.has_logprobs else _ANSWER_TOKENS
    while bet.is_open and bet.wins == bet.trials:
        prompts = [question.format(server.words(1)) for question in server.fresh.sample(_QUESTIONS, 2)]
        one, other = (server.ask(form.endpoint.request(p, max_tokens=tokens, **form.usual_fields)) for p in prompts)
        found = gaps(trial.reading(one), trial.reading(other), greedy=True, same_limit=False)
        bet.add(one.text == other.text and max(found, default=0) < _IDENTICAL)
    if bet.won:
        actual = f"the same answer for {bet} pairs of prompts"
        server.fail(WHOLE_PROMPT, "different answers to unrelated prompts", actual, one, other)


def require_every_part_read(agreement: Agreement, length: int, parts: Sequence[range]) -> None:
    """Fails if changing one of these parts of a prompt has no effect. The parts should be equally long."""
    effects, _ = _effects(agreement, length, parts)
    for index in (index for index in range(len(parts)) if _is_unread(agreement, effects, index)):
        bet = Bet(_NO_EFFECT_CHANCE)
        # Two parts with a clear effect are changed too, to show that the model is sensitive to such a change.
        controls = sorted(range(len(parts)), key=effects.__getitem__)[-2:] if effects[index] >= _IDENTICAL else []
        while bet.is_open:
            found, answers = _effects(agreement, length, [parts[each] for each in (index, *controls)])
            bet.add(_is_unread(agreement, found, 0))
        if bet.won:
            part = parts[index]
            expected = f"another answer when words {part.start} to {part.stop - 1} of a prompt of {length} change"
            actual = f"a gap of {found[0]:.2g} nats, and no effect beyond rounding in {bet} trials"
            note = Message(f"The server's noise. {agreement.noise}")
            agreement.server.fail(WHOLE_PROMPT, expected, actual, *answers[:2], notes=[note])


def _is_unread(agreement: Agreement, effects: list[float], index: int) -> bool:
    noise = agreement.noise
    is_sensitive = sum(effect > _CLEAR_EFFECT * noise.limit for effect in effects) >= 2
    return effects[index] < _IDENTICAL or (is_sensitive and effects[index] <= _WITHIN_NOISE * noise.usual)


def _effects(agreement: Agreement, length: int, parts: Sequence[range]) -> tuple[list[float], list[Answer]]:
    """The gap that changing each part gives, and the answers, the unchanged prompt's first.

    A part is replaced by one word over and over, which any model notices more than it does other random words.
    """
    server, form, trial = agreement.server, agreement.form, agreement.trial()
    *choices, filler = server.fresh.sample(form.pieces, len(form.pieces))
    words = server.fresh.choices(choices, k=length)
    prompts = [words, *([filler if at in part else word for at, word in enumerate(words)] for part in parts)]
    requests = (form.endpoint.request(form.prompt([("user", each)]), **form.usual_fields) for each in prompts)
    answers = [trial.cold(request.but(max_tokens=WINDOW)) for request in requests]
    first, *others = map(trial.reading, answers)
    return [mean_gap(gaps(first, other, greedy=False, same_limit=False) or [1]) for other in others], answers
