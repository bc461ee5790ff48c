"""The subsets of the compared drafts to which a fault may be confined, such as one slot or the full windows."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.deployment.compared_drafts import ROW_KINDS, SHORT_WINDOW, ComparedDraft
from servecheck.conformance.dspk.drafts.distance import mask_of

Region = NDArray[np.bool_]
"""A subset of the compared drafts, as one boolean for each draft."""
_LONG_REQUEST = 8
_MAX_SLOTS = 16


def regions_of(drafts: Sequence[ComparedDraft], window: int) -> dict[str, Region]:
    """The regions, keyed by a phrase that reads well after "only". Empty, complete and duplicate ones are left out."""
    regions: dict[bytes, tuple[str, Region]] = {}
    for words, region in _candidates(drafts, window):
        if region.any() and not region.all():
            regions.setdefault(region.tobytes(), (words, region))
    return dict(regions.values())


def _candidates(drafts: Sequence[ComparedDraft], window: int) -> Iterator[tuple[str, Region]]:
    rows, sampled = np.array([(len(each.draft.window), mask_of(each.draft)) for each in drafts]).T
    position, slot, token, sent, n_out = (
        np.array([getattr(each.draft.entry, name) for each in drafts])
        for name in ("anchor_pos", "slot", "anchor_token", "n_rows", "n_out")
    )
    entries, index, age, rolled_back = (
        np.array([getattr(each.origin, name) for each in drafts])
        for name in ("batch_size", "index_in_batch", "earlier_entries", "rolled_back")
    )
    yield "in full windows", rows == window
    yield "in windows that are not full", rows < window
    for size in sorted({1, SHORT_WINDOW, window // 4, window // 2, window * 3 // 4}):
        yield f"in windows of more than {size} rows" if size != 1 else "in windows of several rows", rows > size
        yield f"in windows of at most {size} rows" if size != 1 else "in windows of 1 row", rows <= size
    last = int(position.max())
    for start in (1 << power for power in range(5, last.bit_length())):
        yield f"past position {start}", position > start
        yield f"up to position {start}", position <= start
    for start in (last * 3 // 10, last * 6 // 10, last * 9 // 10, last - 2 * window):
        yield f"past about position {start}", position > start
    yield "in batches of one entry", entries == 1
    for size in (2, 3, 4, 5, 9):
        yield f"in batches of {size} or more entries", entries >= size
    for size in (2, 3):
        yield f"in batches of {size} entries", entries == size
    yield "after the first entry of a batch", index > 0
    yield "in the last entry of a batch", (index == entries - 1) & (entries > 1)
    for number in np.unique(slot)[:_MAX_SLOTS]:
        yield f"in slot {number}", slot == number
    yield "in a request's first draft", age == 0
    yield "after a request's first draft", age > 0
    yield f"after {_LONG_REQUEST} rounds of a request", age >= _LONG_REQUEST
    yield "after a rollback", rolled_back
    yield "after an append of 1 row", (sent == 1) & (age > 0)
    yield "after an append of several rows", (sent > 1) & (age > 0)
    yield "in drafts that n_out cuts short", n_out > 0
    yield "in sampled drafts", sampled > 0
    yield "in greedy drafts", sampled == 0
    for part in (2, 8):  # the top half and the top eighth of the vocabulary
        least = int(token.max()) + 1 - (int(token.max()) + 1) // part
        yield f"for anchor tokens from about {least} up", token >= least
    for edge in (0, token.max()):
        yield f"for the anchor token {edge}", token == edge
    for kind in ROW_KINDS[1:]:
        yield f"with {kind} rows", np.array([each.origin.row_kind == kind for each in drafts])
