"""The parts of the traffic to which a fault may be confined."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from servecheck.conformance.dspk.deployment.trials import ROW_KINDS, SHORT, Trial
from servecheck.conformance.dspk.drafts.distance import mask_of

Region = NDArray[np.bool_]
"""Whether each trial is in it."""
_OLD = 8
_MOST_SLOTS = 16


def regions_of(trials: Sequence[Trial], window: int) -> dict[str, Region]:
    """By words that can follow "only". Of two that hold the same trials, the first is kept."""
    regions: dict[bytes, tuple[str, Region]] = {}
    for words, region in _candidates(trials, window):
        if region.any() and not region.all():
            regions.setdefault(region.tobytes(), (words, region))
    return dict(regions.values())


def _candidates(trials: Sequence[Trial], window: int) -> Iterator[tuple[str, Region]]:
    rows, drawn = np.array([(len(trial.draft.window), mask_of(trial.draft)) for trial in trials]).T
    position, slot, token, sent, n_out = (
        np.array([getattr(trial.draft.entry, name) for trial in trials])
        for name in ("anchor_pos", "slot", "anchor_token", "n_rows", "n_out")
    )
    entries, order, age, rolled_back = (
        np.array([getattr(trial.place, name) for trial in trials])
        for name in ("entries", "order", "age", "rolled_back")
    )
    yield "in full windows", rows == window
    yield "in windows that are not full", rows < window
    for size in sorted({1, SHORT, window // 4, window // 2, window * 3 // 4}):
        yield f"in windows of more than {size} rows" if size != 1 else "in windows of several rows", rows > size
        yield f"in windows of at most {size} rows" if size != 1 else "in windows of 1 row", rows <= size
    last = int(position.max())
    powers = [1 << power for power in range(5, last.bit_length())]
    for start in powers:
        yield f"past position {start}", position > start
        yield f"up to position {start}", position <= start
    for start in (last * 3 // 10, last * 6 // 10, last * 9 // 10, last - 2 * window):
        yield f"past about position {start}", position > start
    yield "in batches of one entry", entries == 1
    for size in (2, 3, 4, 5, 9):
        yield f"in batches of {size} or more entries", entries >= size
    for size in (2, 3):
        yield f"in batches of {size} entries", entries == size
    yield "after the first entry of a batch", order > 0
    yield "in the last entry of a batch", (order == entries - 1) & (entries > 1)
    for each in np.unique(slot)[:_MOST_SLOTS]:
        yield f"in slot {each}", slot == each
    yield "in a request's first draft", age == 0
    yield "after a request's first draft", age > 0
    yield f"after {_OLD} rounds of a request", age >= _OLD
    yield "after a rollback", rolled_back
    yield "after an append of 1 row", (sent == 1) & (age > 0)
    yield "after an append of several rows", (sent > 1) & (age > 0)
    yield "in drafts that n_out cuts short", n_out > 0
    yield "in drawn drafts", drawn > 0
    yield "in greedy drafts", drawn == 0
    for share in (2, 8):
        least = int(token.max()) + 1 - (int(token.max()) + 1) // share
        yield f"for anchor tokens from about {least} up", token >= least
    for each in (0, token.max()):
        yield f"for the anchor token {each}", token == each
    for kind in ROW_KINDS[1:]:
        yield f"with {kind} rows", np.array([trial.place.row_kind == kind for trial in trials])
