"""How far apart two drafts are, in each of the values that a draft has."""

from enum import StrEnum

import numpy as np

from servecheck.conformance.dspk.session import Draft, SampledDraft
from servecheck.reference.text import counted


class Value(StrEnum):
    """Named after the reply's fields."""

    CONFIDENCE = "confidence"
    MARGIN = "margin"
    Q = "q"
    TOKENS = "draft_ids"


Sizes = dict[Value, float]


def mask_of(draft: Draft) -> int:
    return int(isinstance(draft, SampledDraft))


def gaps(one: Draft, other: Draft, confidence_precedes_draw: bool = False) -> dict[Value, list[float]]:
    """The differences, position by position. Once a token differs, the rest of a draft may differ freely."""
    depth = min(len(one.tokens), len(other.tokens))
    flip = next((at for at in range(depth) if one.tokens[at] != other.tokens[at]), depth)
    compared = range(min(flip + 1, depth))
    confidence = [abs(one.confidence[at] - other.confidence[at]) for at in compared]
    if isinstance(one, SampledDraft) and isinstance(other, SampledDraft):
        # Other tokens are no difference here, since they are drawn; and a confidence may be about the token.
        confidence = confidence if confidence_precedes_draw else confidence[:flip]
        found = {Value.CONFIDENCE: confidence, Value.Q: [_moved_mass(one, other, at) for at in compared]}
    else:
        found = {Value.CONFIDENCE: confidence, Value.TOKENS: [1 / (1 + flip) if flip < depth else 0.0]}
        if one.margin and other.margin:  # to flip a token, the scores must move by both margins
            found[Value.MARGIN] = [abs(one.margin[at] - other.margin[at] * (1 if at < flip else -1)) for at in compared]
    return {value: each for value, each in found.items() if each}


def _moved_mass(one: SampledDraft, other: SampledDraft, at: int) -> float:
    """The total variation between two q."""
    _, here, there = np.intersect1d(one.ids[at], other.ids[at], assume_unique=True, return_indices=True)
    return max(0.0, 1 - float(np.minimum(one.q[at, here], other.q[at, there]).sum(dtype=np.float64)))


def widest(one: Draft, other: Draft) -> Sizes:
    return {value: max(each) for value, each in gaps(one, other).items()}


def in_words(sizes: Sizes) -> str:
    """Such as `0.002 in confidence and 0.06 in margin`."""
    parts = [f"{size:.2g} in {value}" for value, size in sizes.items() if size and value is not Value.TOKENS]
    return " and ".join(parts) or ("other tokens" if sizes.get(Value.TOKENS) else "nothing")


def shown(draft: Draft) -> str:
    return f"tokens {list(draft.tokens)} with confidence {[round(value, 6) for value in draft.confidence]}"


def whereabouts(place: tuple[int, int], draft: Draft) -> str:
    rows = counted(len(draft.window), "row")
    kind = "q" if mask_of(draft) else "draft"
    return f"the {kind} for slot {place[1]} in STEP {place[0]} of its history ({rows} before {draft.entry.anchor_pos})"
