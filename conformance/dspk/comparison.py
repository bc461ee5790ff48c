"""When two drafts count as different, given that rounding follows the shape of a batch."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import fail
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.reference.dspk.profile import Profile

TRIALS = 8
"""Flipped tokens count only if they recur: one flip may be rounding, even at a fair margin."""
Pairs = list[tuple[Draft, Draft]]


class Difference(NamedTuple):
    position: int
    certain: bool
    """More than rounding can explain. Otherwise it is a flipped token, at a margin that is wide or unknown."""


def difference(one: Draft, other: Draft, profile: Profile) -> Difference | None:
    """The first difference that is not plainly rounding. After a flipped token, the rest may differ freely."""
    for at, (token, other_token) in enumerate(zip(one.tokens, other.tokens, strict=False)):
        apart = abs(one.confidence[at] - other.confidence[at]) > profile.confidence_tolerance
        if token == other_token:
            if apart:
                return Difference(at, certain=True)
            continue
        margins = [draft.margin[at] for draft in (one, other) if draft.margin]
        if margins and min(margins) <= profile.margin_tolerance:
            return None
        return Difference(at, certain=apart and len(margins) == 2)
    return None


def differ(one: Draft, other: Draft, between: str, rule: str = "") -> NoReturn:
    def shown(draft: Draft) -> str:
        return f"tokens {list(draft.tokens)} with confidence {[round(value, 6) for value in draft.confidence]}"

    field = "draft_ids" if one.tokens != other.tokens[: len(one.tokens)] else "confidence"
    fail(f"the same draft {between}: {shown(one)}", shown(other), rule=rule, field=f"entries[0].{field}")


def require_agreement(session: Session, trial: Callable[[int], Pairs], between: str) -> None:
    """`trial` gives pairs of drafts that should be equal up to rounding, from other rows for each number."""
    flips: dict[tuple[int, int], dict[object, tuple[Draft, Draft]]] = defaultdict(dict)
    for number in range(TRIALS):
        pairs, agreed = trial(number), True
        for index, (one, other) in enumerate(pairs):
            found = difference(one, other, session.facts.profile)
            if found and found.certain:
                differ(one, other, between)
            if found:
                flips[index, found.position][one.tokens, other.tokens] = one, other
            agreed &= all(a == b for a, b in zip(one.tokens, other.tokens, strict=False))
        if agreed and not any(len(seen) == number for seen in flips.values()):
            return
        for seen in flips.values():
            one, other = next(reversed(seen.values()))
            if len(seen) >= (TRIALS // 2 if one.margin and other.margin else TRIALS - 1):
                differ(one, other, f"{between} (a token flipped in {len(seen)} of {number + 1} trials)")


def by_plain_route(session: Session, draft: Draft) -> Draft:
    """The full draft for the same window and anchor, sent in one piece into slot 0 of a new session."""
    session.restart()
    first_pos, token = draft.entry.anchor_pos - len(draft.window), draft.entry.anchor_token
    with session.setting_up():
        session.load(draft.window, first_pos, anchor_token=token, margin=session.has_margin)
    return session.drafts[0]
