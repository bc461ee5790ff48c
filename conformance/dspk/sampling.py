"""Sampled traffic as an engine makes it: each request keeps its seed, and never drafts a position twice."""

import itertools
from collections.abc import Callable, Iterator

from servecheck.conformance.dspk.entries import GENERATION, I64_MAX, I64_MIN, Planned, entry
from servecheck.conformance.dspk.session import Session

ROUNDS_PER_REQUEST = 60
MOST_IDLE_STEPS = 50
"""The judge counts no draw in a reply with a broken trailer, so without a limit such a worker would never be done."""


def _requests(session: Session, slot: int) -> Iterator[Planned]:
    """One slot's entries, of every kind that a worker might treat apart."""
    random, stride = session.random, session.num_spec
    rounds = min(ROUNDS_PER_REQUEST, session.terms.max_model_len // (2 * stride))
    can_be_complete = slot == 0 and stride <= min(session.window, session.step_rows - session.batch + 1)
    for generation in itertools.count(GENERATION):
        seed = random.randint(I64_MIN, I64_MAX)
        start, rows = (0, stride) if can_be_complete else (random.randrange(rounds * stride), 1)
        for first_pos in range(start, start + rounds * stride, stride):
            token, mask = random.randrange(session.terms.vocab_size), int(random.random() < 0.9)
            common = entry(slot=slot, generation=generation, anchor_token=token, mask=mask, seed=seed)
            wire = common.wire._replace(first_pos=first_pos, n_rows=rows, anchor_pos=first_pos + rows)
            if random.random() < 0.15:  # the rows first, and then the draft without any
                yield common._replace(wire=wire._replace(req_flags=0))
                wire = wire._replace(n_rows=0)
            yield common._replace(wire=wire)


def draw(session: Session, until: Callable[[], bool]) -> None:
    slots = [_requests(session, slot) for slot in range(min(session.batch, 8))]
    session.trusting_model, idle = True, 0
    while not until() and idle < MOST_IDLE_STEPS:
        before = session.judge.draws.draws
        session.random.shuffle(slots)
        session.step(*map(next, slots), step_id=session.seq)
        idle = idle + 1 if session.judge.draws.draws == before else 0
