"""A simulated engine: requests come and go in the slots, grow, roll back and skip ahead."""

import contextlib
import random

from servecheck.reference.dspk.client import RefusedError, Update
from tests.live.support import TINY

FINITE = bytes(byte & 0xBF for byte in range(256))
"""Clears the highest bit of each bfloat16's exponent, so that none is a NaN."""


def lossy(seed, rate=0.12):
    """A `fate` function for Loopback that loses some requests and replies at random."""
    rng = random.Random(seed)
    return lambda request: rng.choice(["unsent", "request lost", "reply lost"]) if rng.random() < rate else "answered"


def workload(seed, steps, *, sampled=False, profile=TINY):
    """Yields lists of updates."""
    rng, ends, last_rows = random.Random(seed), {}, {}
    for _ in range(steps):
        updates = []
        for slot in rng.sample(range(profile.max_slots), rng.randint(1, profile.max_slots)):
            move = rng.choices(["grow", "new", "replace", "rollback", "gap"], [12, 2, 2, 2, 1])[0]
            move, count = move if slot in ends else "new", rng.randint(1, 4)
            if move == "new":
                first, count = 0, rng.randint(1, 2 * profile.window)
            elif move == "rollback":
                first, count = ends[slot] - rng.randrange(min(last_rows[slot], profile.window)), 0
            else:
                first = max(0, ends[slot] + {"grow": 0, "replace": -rng.randint(1, 12), "gap": 2}[move])
            ends[slot], last_rows[slot] = first + count, count or 1
            seed_of_draw = rng.choice([None, slot, -1]) if sampled else None
            rows, token = rng.randbytes(count * profile.row_bytes).translate(FINITE), rng.randrange(profile.vocab_size)
            updates.append(Update(slot, rows, token, ends[slot], move == "new", rng.random() < 0.9, seed=seed_of_draw))
        yield updates


def drive(client, updates):
    """Each step's drafts, or None where it failed."""
    results = []
    for index, step in enumerate(updates):
        results.append(None)
        with contextlib.suppress(OSError, RefusedError):
            results[-1] = client.step(step)
            if index % 7 == 0:
                (client.ping if index % 2 else client.stats)()
    return results
