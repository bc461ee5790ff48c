"""Drafts that must be equal up to rounding, because their windows are."""

from collections.abc import Callable, Container
from functools import partial
from typing import NoReturn

from servecheck.conformance.cases import Violation, fail
from servecheck.conformance.dspk.drafts.distance import Value, in_words, shown, whereabouts, widest
from servecheck.conformance.dspk.drafts.noise import Noise, Pair, noise_of
from servecheck.conformance.dspk.drafts.script import (
    EVERY_ROW,
    UNCHANGED,
    Change,
    History,
    Place,
    Script,
    by_plain_route,
    play,
)
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.conformance.evidence.sequential import Bet

DEAD_DATA_RULE, LIVE_DATA_RULE, ANY_ROUTE_RULE = "dspk.draft.dead-data", "dspk.draft.live-data", "dspk.draft.any-route"
RUNS = 1, 23
"""Loud rows whose signs alternate show a row in its neighbour's place, but a block of them cancels out."""
_MOST_SUSPECTS = 6
_OUTLIERS = 1 / 3
"""The share of windows in which rounding may exceed what is allowed, as when it flips the choice of an expert."""
_FLIPS = 1 / 4
"""The share in which it may flip the token at one given position, if it was seen to flip any in less than a third."""
_SETTINGS = {Value.CONFIDENCE: "confidence_tolerance", Value.MARGIN: "margin_tolerance", Value.Q: "margin_tolerance"}

Trial = Callable[[int, Container[Place] | None], dict[Place, Pair]]
"""From the number of a window, and the places that matter if not all do, to pairs of drafts."""


def excess(noise: Noise, one: Draft, other: Draft) -> dict[Value, float]:
    """Each difference, as a multiple of what is allowed."""
    allowed = noise.allowed(one)
    return {value: gap / allowed[value] for value, gap in widest(one, other).items() if value in allowed}


def is_certain(noise: Noise, one: Draft, other: Draft) -> Value | None:
    """A value that differs although the worker does not round at all. One such pair is proof."""
    found = excess(noise, one, other) if noise.is_exact else {}
    return next((value for value in (Value.CONFIDENCE, Value.Q) if found.get(value, 0) > 1), None)


def differ(noise: Noise, pair: Pair, value: Value, expected: str, *, times: str = "", rule: str = "") -> NoReturn:
    allowed = in_words({value: noise.allowed(pair[0])[value]}) if value in _SETTINGS else "a token now and then"
    setting = f"; a profile's {_SETTINGS[value]} sets another limit" if value in _SETTINGS else ""
    actual = (
        f"a difference of {in_words(widest(*pair))}: {shown(pair[0])} against {shown(pair[1])}. Rounding explains "
        f"{allowed}{times}. With this worker {noise.near(pair[0])}{setting}"
    )
    fail(expected, actual, rule=rule, field=f"entries[0].{value}")


def _symptoms(noise: Noise, place: Place, pair: Pair) -> dict[tuple[Place, Value, float], float]:
    """The differences above what is allowed. Rounding flips some token often, so a flip's position is part of it."""
    flip = widest(*pair).get(Value.TOKENS, 0.0)
    found = ((value, size) for value, size in excess(noise, *pair).items() if size > 1)
    return {(place, value, flip * (value is Value.TOKENS)): size * (value is not Value.TOKENS) for value, size in found}


def _rivals(one: Draft, other: Draft) -> frozenset[int]:
    return next(frozenset(tokens) for tokens in zip(one.tokens, other.tokens, strict=False) if tokens[0] != tokens[1])


def require_agreement(session: Session, trial: Trial, like: str, *, rule: str = "") -> None:
    """Rounding has outliers. So a difference in the first window only raises a suspicion, and must then recur."""
    noise, suspects = noise_of(session), dict[tuple[Place, Value, float], float]()
    for place, pair in trial(0, None).items():
        if value := is_certain(noise, *pair):
            differ(noise, pair, value, f"{whereabouts(place, pair[0])} to be the same {like}", rule=rule)
        suspects |= _symptoms(noise, place, pair)
    likeliest, number = sorted(suspects, key=suspects.__getitem__)[-_MOST_SUSPECTS:], 1
    bets = {suspect: Bet(_FLIPS if suspect[1] is Value.TOKENS else _OUTLIERS) for suspect in likeliest}
    flipped = set[tuple[Place, frozenset[int]]]()
    while bets := {suspect: bet for suspect, bet in bets.items() if bet.is_open}:
        pairs, number = trial(number, {place for place, _, _ in bets}), number + 1
        for (place, value, flip), bet in bets.items():
            recurs = place in pairs and (place, value, flip) in _symptoms(noise, place, pairs[place])
            if recurs and value is Value.TOKENS:  # two tokens may be tied whatever the window, so they count once
                recurs = (tie := (place, _rivals(*pairs[place]))) not in flipped
                flipped.add(tie)
            bet.add(recurs)
            if bet.won:
                expected = f"{whereabouts(place, pairs[place][0])} to be the same {like}"
                differ(noise, pairs[place], value, expected, times=f", which {bet} windows exceeded", rule=rule)


def require_any_route(
    session: Session,
    history: History,
    mask: int = 0,
    *,
    first: Script | None = None,
    rule: str = "",
    runs: tuple[int, ...] = RUNS[:1],
) -> None:
    """`first` is a play of window 0 with ordinary rows, if one has been made already."""
    noise = noise_of(session)
    changes = [UNCHANGED] if noise.is_hash else [Change(EVERY_ROW, noise.loud, run=run) for run in runs]

    def trial(rows: Change, number: int, places: Container[Place] | None) -> dict[Place, Pair]:
        script = first if noise.is_hash and not number else None
        script = script or play(session, history, number, rows, mask, alike=not noise.is_exact)
        plain = by_plain_route(script, (place for place in script.drafts if places is None or place in places))
        return {place: (script.drafts[place], draft) for place, draft in plain.items()}

    try:
        for rows in changes:
            require_agreement(session, partial(trial, rows), "as for its window sent in one piece", rule=rule)
    except Violation:
        if not session.wrong_status and not session.lost:  # a row too many or too few shows here as well
            session.case.rests_on(DEAD_DATA_RULE, LIVE_DATA_RULE)
        raise
