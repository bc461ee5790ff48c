"""How far apart two drafts are, in each of their fields, and how to say that in a report."""

from enum import StrEnum

import numpy as np

from servecheck.conformance.dspk.session import SampledWorkerDraft, WorkerDraft
from servecheck.reference.text import counted


class DraftField(StrEnum):
    """The parts of a draft that can be compared. Each value is the name of that field in a reply."""

    CONFIDENCE = "confidence"
    MARGIN = "margin"
    Q = "q"
    TOKENS = "draft_ids"


Sizes = dict[DraftField, float]
"""A difference, or a limit on one, for each field."""


def mask_of(draft: WorkerDraft) -> int:
    """1 for a sampled draft and 0 for a greedy one, as in the mask of its entry."""
    return int(isinstance(draft, SampledWorkerDraft))


def gaps(one: WorkerDraft, other: WorkerDraft, confidence_precedes_draw: bool = False) -> dict[DraftField, list[float]]:
    """The differences in each field, position by position, up to the first token that differs.

    Later positions follow from that token, so they are not compared. For the tokens themselves there is one number,
    which is larger the earlier they differ.
    """
    depth = min(len(one.tokens), len(other.tokens))
    flip = next((at for at in range(depth) if one.tokens[at] != other.tokens[at]), depth)
    compared = range(min(flip + 1, depth))
    confidence = [abs(one.confidence[at] - other.confidence[at]) for at in compared]
    if isinstance(one, SampledWorkerDraft) and isinstance(other, SampledWorkerDraft):
        # Sampled tokens differ by chance, and so may the confidence at a position where they do.
        confidence = confidence if confidence_precedes_draw else confidence[:flip]
        found = {DraftField.CONFIDENCE: confidence, DraftField.Q: [_moved_mass(one, other, at) for at in compared]}
    else:
        found = {DraftField.CONFIDENCE: confidence, DraftField.TOKENS: [1 / (1 + flip) if flip < depth else 0.0]}
        if one.margin and other.margin:  # for the best token to change, the logits must move by the sum of both margins
            found[DraftField.MARGIN] = [
                abs(one.margin[at] - other.margin[at] * (1 if at < flip else -1)) for at in compared
            ]
    return {value: each for value, each in found.items() if each}


def _moved_mass(one: SampledWorkerDraft, other: SampledWorkerDraft, at: int) -> float:
    """The total variation distance between the two distributions q at one position."""
    _, here, there = np.intersect1d(one.ids[at], other.ids[at], assume_unique=True, return_indices=True)
    return max(0.0, 1 - float(np.minimum(one.q[at, here], other.q[at, there]).sum(dtype=np.float64)))


def widest(one: WorkerDraft, other: WorkerDraft) -> Sizes:
    """The largest difference in each field."""
    return {value: max(each) for value, each in gaps(one, other).items()}


def in_words(sizes: Sizes) -> str:
    """Such as `0.002 in confidence and 0.06 in margin`."""
    parts = [f"{size:.2g} in {value}" for value, size in sizes.items() if size and value is not DraftField.TOKENS]
    return " and ".join(parts) or ("other tokens" if sizes.get(DraftField.TOKENS) else "nothing")


def shown(draft: WorkerDraft) -> str:
    return f"tokens {list(draft.tokens)} with confidence {[round(value, 6) for value in draft.confidence]}"


def draft_name(key: tuple[int, int], draft: WorkerDraft) -> str:
    rows = counted(len(draft.window), "row")
    where = f"for slot {key[1]} in STEP {key[0]} of its history ({rows} before position {draft.entry.anchor_pos})"
    return f"the {'q' if mask_of(draft) else 'draft'} {where}"
