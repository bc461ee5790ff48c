"""Checks that two drafts from the same window are equal up to rounding, however the window's rows arrived."""

from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import Violation
from servecheck.conformance.dspk.drafts import DEAD_DATA, LIVE_DATA
from servecheck.conformance.dspk.drafts import history as histories
from servecheck.conformance.dspk.drafts.distance import DraftField, draft_name, in_words, widest
from servecheck.conformance.dspk.drafts.history import EVERY_ROW, UNCHANGED, DataChange, DraftKey, History, HistoryRun
from servecheck.conformance.dspk.drafts.noise import Noise, Pair, noise_of
from servecheck.conformance.dspk.driver.transcript import session_lines
from servecheck.conformance.dspk.session import Session, SuspectDraft
from servecheck.conformance.evidence.sequential import Bet
from servecheck.reference.findings import Finding, Message

SIGN_RUNS = 1, 23
"""How many consecutive amplified rows have the same sign.

Alternating signs make a misplaced row visible, and long runs of one sign a lost block of rows.
"""
_MAX_SUSPECTS = 6
NEAR_THE_NOISE = 8
"""A tolerance is suggested for a difference of up to this many times the measured rounding."""
_OUTLIER_SHARE = 1 / 3
"""The share of trials in which rounding may exceed the allowed size, as when it makes a router pick another expert."""
_FLIP_SHARE = 1 / 4
"""The share of trials in which rounding may change the token at any one position of a draft."""

Experiment = Callable[[int, Container[DraftKey] | None], dict[DraftKey, Pair]]
"""Takes a dataset number and the drafts of interest (None for all), and returns pairs of drafts that should agree."""


class _Difference(NamedTuple):
    key: DraftKey
    field: DraftField
    flip: float
    """For tokens, a number that identifies the first position at which they differ; otherwise 0."""


def excess(noise: Noise, pair: Pair) -> dict[DraftField, float]:
    """The fields that differ by more than rounding allows, each with its difference as a multiple of that limit."""
    allowed = noise.allowed(pair[0])
    return {field: gap / allowed[field] for field, gap in widest(*pair).items() if gap > allowed.get(field, gap)}


def two_conversations(pair: Pair, second: str) -> tuple[Message, ...]:
    """The evidence for two drafts that differ. `second` says how the second conversation differs from the first."""
    one, other = (session_lines(draft.exchange, draft.entry.slot) for draft in pair)
    return Message("First conversation:"), *one, Message(f"Second conversation, {second}:"), *other


def fail_for_pair(session: Session, pair: Pair, expected: str, rule: str, details: str = "") -> NoReturn:
    """End the case because two drafts differ, with both their conversations as evidence."""
    session.suspect_draft = SuspectDraft(rule, *pair)
    second = "with other data outside the window" if rule == DEAD_DATA else "which sends the same window in one piece"
    actual = f"a difference of {in_words(widest(*pair))}" + (f". {details}" if details else "")
    raise Violation(Finding(rule, expected, actual, exchange=two_conversations(pair, second)))


def require_equal_if_exact(session: Session, pair: Pair, expected: str, rule: str) -> None:
    """If the worker does not round at all, one pair of drafts that differ is enough to fail it."""
    noise = noise_of(session)
    if noise.is_exact and excess(noise, pair).keys() & {DraftField.CONFIDENCE, DraftField.Q}:
        fail_for_pair(session, pair, expected, rule)


def _beyond_rounding(noise: Noise, pair: Pair, field: DraftField, bet: Bet) -> str:
    """Say why a difference is not rounding. A tolerance is suggested only if the difference is close to the noise."""
    if field is DraftField.TOKENS:
        return f"Rounding may change a token now and then, but this one changed in {bet} trials"
    sample, allowed = noise.near(pair[0]), in_words({field: noise.allowed(pair[0])[field]})
    text = f"Rounding explains {allowed}, which {bet} trials exceeded"
    if widest(*pair)[field] > NEAR_THE_NOISE * sample.rounding[field]:
        return text
    setting = "confidence_tolerance" if field is DraftField.CONFIDENCE else "margin_tolerance"
    return f"{text}. That is close to the noise: {sample}. If it is rounding too, set {setting} in the profile"


def _differences(noise: Noise, key: DraftKey, pair: Pair) -> dict[_Difference, float]:
    """The differences that exceed rounding, each with a score of how suspicious it is.

    A changed token gets the lowest score, since rounding often changes one.
    """
    found = {_Difference(key, field, 0.0): size for field, size in excess(noise, pair).items()}
    if found.pop(_Difference(key, DraftField.TOKENS, 0.0), None):
        found[_Difference(key, DraftField.TOKENS, widest(*pair)[DraftField.TOKENS])] = 0.0
    return found


def require_agreement(session: Session, experiment: Experiment, like: str, *, rule: str = "") -> None:
    """Check that the experiment's pairs agree. Rounding has outliers, so a difference must recur with other data."""
    noise, suspects = noise_of(session), dict[_Difference, float]()
    for key, pair in experiment(0, None).items():
        require_equal_if_exact(session, pair, f"{draft_name(key, pair[0])} to be the same {like}", rule)
        suspects |= _differences(noise, key, pair)
    likeliest, dataset = sorted(suspects, key=suspects.__getitem__)[-_MAX_SUSPECTS:], 1
    bets = {suspect: Bet(_FLIP_SHARE if suspect.flip else _OUTLIER_SHARE) for suspect in likeliest}
    swaps = set[tuple[DraftKey, frozenset[int]]]()
    while bets := {suspect: bet for suspect, bet in bets.items() if bet.is_open}:
        pairs, dataset = experiment(dataset, {suspect.key for suspect in bets}), dataset + 1
        for suspect, bet in bets.items():
            key = suspect.key
            recurs = key in pairs and suspect in _differences(noise, key, pairs[key])
            if recurs and suspect.flip:  # the same two tokens may be tied whatever the rows, so they count only once
                both = map(frozenset, zip(pairs[key][0].tokens, pairs[key][1].tokens, strict=False))
                recurs = (swap := (key, next(tokens for tokens in both if len(tokens) > 1))) not in swaps
                swaps.add(swap)
            bet.add(recurs)
            if bet.won:
                expected = f"{draft_name(key, pairs[key][0])} to be the same {like}"
                fail_for_pair(
                    session, pairs[key], expected, rule, _beyond_rounding(noise, pairs[key], suspect.field, bet)
                )


def require_any_route(
    session: Session,
    history: History,
    mask: int = 0,
    *,
    first: HistoryRun | None = None,
    rule: str = "",
    sign_runs: tuple[int, ...] = SIGN_RUNS[:1],
) -> None:
    """Compare each draft of the history with the draft that the same rows give when a single entry sends them all.

    If the caller has already run the history with dataset 0 and no change, it can pass that run as `first`.
    """
    noise = noise_of(session)

    def experiment(change: DataChange, dataset: int, keys: Container[DraftKey] | None) -> dict[DraftKey, Pair]:
        run = first if noise.is_hash and not dataset else None
        run = run or histories.run_history(session, history, dataset, change, mask, noise.is_exact)
        plain = histories.drafts_in_one_piece(run, (key for key in run.drafts if keys is None or key in keys))
        return {key: (run.drafts[key], draft) for key, draft in plain.items()}

    try:
        for change in (
            [UNCHANGED] if noise.is_hash else [DataChange(EVERY_ROW, noise.amplified, run=n) for n in sign_runs]
        ):
            require_agreement(session, partial(experiment, change), "as for its window sent in one piece", rule=rule)
    except Violation:
        if not session.must_violation and not session.lost:  # a stale or unread row would cause this difference too
            session.case.rests_on(DEAD_DATA, LIVE_DATA)
        raise
