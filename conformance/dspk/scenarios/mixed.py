"""Batches in which entries of every fate stand side by side."""

from typing import Any

from servecheck.conformance.dspk.entries import GENERATION, entry
from servecheck.conformance.dspk.session import Session

FATES: list[dict[str, Any]] = [
    {},
    {"first_pos": 300},
    {"draft": False},
    {"generation": GENERATION - 1},
    {"anchor_pos": 9},
    {"rows": 0, "anchor_pos": 999},
]


def send_mixed_batches(session: Session, rounds: int, *, margin: bool = False) -> None:
    """The judge checks the replies."""
    random, slots = session.random, list(range(min(session.batch, 8)))
    n_outs = (0, session.num_spec) if session.sampled else range(session.num_spec + 1)
    session.trusting_model = True
    session.step(*(entry(slot=slot) for slot in slots))
    for turn in range(rounds):
        random.shuffle(slots)
        fates = [FATES[turn % len(FATES)], *random.choices(FATES, k=len(slots) - 1)]
        batch = (
            entry(
                slot=slot,
                anchor_token=random.randrange(session.terms.vocab_size),
                n_out=random.choice(n_outs),
                mask=random.getrandbits(1),
                **fate,
            )
            for slot, fate in zip(slots, fates, strict=True)
        )
        session.step(*batch, margin=margin)
