"""Batches that mix every kind of entry: complete, partial, undrafted, stale and bad ones."""

from typing import Any

from servecheck.conformance.dspk.entries import GENERATION, entry
from servecheck.conformance.dspk.session import Session

ENTRY_KINDS: list[dict[str, Any]] = [
    {},
    {"first_pos": 300},
    {"draft": False},
    {"generation": GENERATION - 1},
    {"anchor_pos": 9},
    {"rows": 0, "anchor_pos": 999},
]


def send_mixed_batches(session: Session, rounds: int, *, margin: bool = False) -> None:
    """Send the batches. This asserts nothing itself, since the session has every reply checked by the judge."""
    random, slots = session.random, list(range(min(session.batch, 8)))
    n_outs = (0, session.num_spec) if session.sampled else range(session.num_spec + 1)
    session.judge_decides = True
    session.step(*(entry(slot=slot) for slot in slots))
    for turn in range(rounds):
        random.shuffle(slots)
        kinds = [ENTRY_KINDS[turn % len(ENTRY_KINDS)], *random.choices(ENTRY_KINDS, k=len(slots) - 1)]
        batch = []
        for slot, kind in zip(slots, kinds, strict=True):
            token, n_out = random.randrange(session.terms.vocab_size), random.choice(n_outs)
            batch.append(entry(slot=slot, anchor_token=token, n_out=n_out, mask=random.getrandbits(1), **kind))
        session.step(*batch, margin=margin)
