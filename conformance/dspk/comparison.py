"""When two drafts count as different, given that rounding follows the shape of a batch."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import fail
from servecheck.conformance.dspk.script import History, play
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.reference.dspk.profile import Profile

TRIALS = 8
"""Flipped tokens count only if they recur: one flip may be rounding, even at a fair margin."""
F32_ROUNDING = 1e-6
Pairs = list[tuple[Draft, Draft]]


class Difference(NamedTuple):
    position: int
    trials_needed: int
    """In how many trials it must show. 1 if rounding cannot explain it."""


def difference(one: Draft, other: Draft, profile: Profile) -> Difference | None:
    """The first difference that is not plainly rounding. After a flipped token, the rest may differ freely."""
    for at, (token, other_token) in enumerate(zip(one.tokens, other.tokens, strict=False)):
        apart = abs(one.confidence[at] - other.confidence[at]) > profile.confidence_tolerance + F32_ROUNDING
        if token == other_token:
            if apart:
                return Difference(at, 1)
            continue
        wide = [draft.margin[at] > profile.margin_tolerance for draft in (one, other) if draft.margin]
        if any(wide):
            return Difference(at, 1 if apart and wide == [True, True] else TRIALS // 2)
        return Difference(at, TRIALS - 1) if apart or not wide else None
    return None


def differ(one: Draft, other: Draft, between: str, rule: str = "") -> NoReturn:
    def shown(draft: Draft) -> str:
        return f"tokens {list(draft.tokens)} with confidence {[round(value, 6) for value in draft.confidence]}"

    field = "draft_ids" if one.tokens != other.tokens[: len(one.tokens)] else "confidence"
    fail(f"the same draft {between}: {shown(one)}", shown(other), rule=rule, field=f"entries[0].{field}")


def require_agreement(session: Session, trial: Callable[[int], Pairs], between: str) -> None:
    """`trial` gives pairs of drafts that should be equal up to rounding, from other rows for each number."""
    seen: dict[tuple[int, int], dict[object, int]] = defaultdict(dict)
    for number in range(TRIALS):
        pairs = trial(number)
        for index, (one, other) in enumerate(pairs):
            if found := difference(one, other, session.facts.profile):
                # By tokens, so that one tie of a constant drafter does not count once for each trial.
                flips = seen[index, found.position]
                flips[one.tokens, other.tokens] = found.trials_needed
                if any(sum(needed <= count for needed in flips.values()) >= count for count in flips.values()):
                    differ(one, other, between + f" (in {len(flips)} of {number + 1} trials)" * (number > 0))
        if number == 0 and all(one.tokens == other.tokens[: len(one.tokens)] for one, other in pairs):
            return


def require_no_effect(session: Session, history: History, window: int = 0) -> None:
    """A history's dead data must not change its last draft in slot 0. `window` picks the live rows."""

    def twins(number: int) -> Pairs:
        one, other = (play(session, history, number, variant)[0][0] for variant in (0, 1))
        # Whether a slot survives BAD_ENTRY is free, and may differ from one time to the next.
        return [(one, other)] if len(one.window) == len(other.window) else []

    def values(pairs: Pairs) -> list[object]:
        return [draft.values for pair in pairs for draft in pair]

    between = "from two histories that differ only in dead data"
    first = twins(window)
    if first and first[0][0].values != first[0][1].values:
        # The shapes are equal, so even a tiny difference counts, provided that it follows the dead data.
        if all(values(twins(window)) == values(first) for _ in range(3)):
            differ(*first[0], between)
        require_agreement(session, twins, between)


def by_plain_route(session: Session, draft: Draft) -> Draft:
    """The full draft for the same window and anchor, sent in one piece into slot 0 of a new session."""
    session.restart()
    first_pos, token = draft.entry.anchor_pos - len(draft.window), draft.entry.anchor_token
    with session.setting_up():
        session.load(draft.window, first_pos, anchor_token=token, margin=session.has_margin)
    return session.drafts[0]
