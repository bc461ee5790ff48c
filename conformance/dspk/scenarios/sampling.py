"""Sampled traffic as an engine makes it: each request keeps its seed, and each STEP of a session has its own id."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from servecheck.conformance.dspk.entries import GENERATION, I64_MAX, I64_MIN, Planned, entry
from servecheck.conformance.dspk.session import Session

MOST_SLOTS = 8
MIXED_ROUNDS, REGULAR_ROUNDS = 60, 20
"""The rounds of one request."""
MIXED_ENTRIES, OVERLAPPING_ENTRIES = 600, 320
"""With the regular sessions, these make about 6,000 draws that count."""
MOST_IDLE_STEPS = 50
"""The judge counts no draw in a reply with a broken trailer, so without a limit such a worker would never be done."""
_Round = tuple[int, list[Planned]]
"""A step_id, and the entries."""


def _most_rounds(session: Session, wanted: int) -> int:
    return max(1, min(wanted, session.terms.max_model_len // (2 * session.num_spec)))


def _can_be_complete(session: Session) -> bool:
    """Whether one entry of a full batch can bring all the rows since its last draft."""
    return session.num_spec <= min(session.window, session.step_rows - session.batch + 1)


def _placed(planned: Planned, first_pos: int, rows: int) -> Planned:
    return planned._replace(wire=planned.wire._replace(first_pos=first_pos, n_rows=rows, anchor_pos=first_pos + rows))


def _requests(session: Session, slot: int) -> Iterator[Planned]:
    """One slot's entries, of every kind that a worker might treat apart."""
    random, stride = session.random, session.num_spec
    rounds = _most_rounds(session, MIXED_ROUNDS)
    can_be_complete = slot == 0 and _can_be_complete(session)
    for generation in itertools.count(GENERATION):
        seed = random.randint(I64_MIN, I64_MAX)
        room = random.choice((rounds * stride, session.terms.max_model_len - rounds * stride))
        start, rows = (0, stride) if can_be_complete else (random.randrange(room), 1)
        for first_pos in range(start, start + rounds * stride, stride):
            token, mask = random.randrange(session.terms.vocab_size), int(random.random() < 0.8)
            common = entry(slot=slot, generation=generation, anchor_token=token, mask=mask, seed=seed)
            wire = _placed(common, first_pos, rows).wire
            if random.random() < 0.15:  # the rows first, and then the draft without any
                yield common._replace(wire=wire._replace(req_flags=0))
                wire = wire._replace(n_rows=0)
            yield common._replace(wire=wire)


def _mixed(session: Session, slots: int) -> Iterator[_Round]:
    session.restart()
    requests = [_requests(session, slot) for slot in range(slots)]
    for _ in range(MIXED_ENTRIES // slots):
        size = slots if session.random.random() < 0.6 else session.random.randint(1, slots)
        yield session.seq, [next(request) for request in session.random.sample(requests, size)]


def _in_step(
    session: Session, slots: int, generation: int, anchors: Sequence[int], step_ids: Iterator[int]
) -> Iterator[_Round]:
    """A request in each slot, all alike but for their seeds, rows and anchor tokens."""
    random = session.random
    seeds = [random.randint(I64_MIN, I64_MAX) for _ in range(slots)]
    for before, anchor in itertools.pairwise([0, *anchors]):
        batch = []
        for slot, seed in enumerate(seeds):
            rows = anchor - before if slot == 0 and _can_be_complete(session) else 1
            token = random.randrange(session.terms.vocab_size)
            common = entry(slot=slot, generation=generation, anchor_token=token, mask=1, seed=seed)
            batch.append(_placed(common, anchor - rows, rows))
        yield next(step_ids), batch


def _regular(session: Session, slots: int) -> Iterator[_Round]:
    """Sessions that repeat each other, so that a number which is used again comes a fixed count of draws later."""
    stride = session.num_spec
    anchors = range(stride, (_most_rounds(session, REGULAR_ROUNDS) + 1) * stride, stride)
    for step_id_stride in (1, 1, 1, 1 << 16):  # the last shows a counter that is cut short
        session.restart()
        step_ids = itertools.count(1, step_id_stride)
        for generation in range(GENERATION, GENERATION + MOST_SLOTS // slots):
            yield from _in_step(session, slots, generation, anchors, step_ids)


def _overlapping(session: Session, slots: int) -> Iterator[_Round]:
    """Every other round accepts only one or two tokens, so the next one drafts the other positions again."""
    session.restart()
    advances = [each for advance in (1, 2, 1, 1, 2) for each in (session.num_spec, advance)]
    anchors = list(itertools.accumulate(advances[: _most_rounds(session, len(advances))]))
    step_ids = itertools.count(1)
    for generation in range(GENERATION, GENERATION + OVERLAPPING_ENTRIES // (slots * len(anchors))):
        yield from _in_step(session, slots, generation, anchors, step_ids)


def draw(session: Session, until: Callable[[], bool]) -> None:
    slots, kinds = min(session.batch, MOST_SLOTS), itertools.cycle((_mixed, _regular, _overlapping))
    rounds = itertools.chain.from_iterable(kind(session, slots) for kind in kinds)
    session.trusting_model, idle = True, 0
    while not until() and idle < MOST_IDLE_STEPS:
        before = session.judge.draws.draws
        step_id, batch = next(rounds)
        session.step(*batch, step_id=step_id)
        idle = idle + 1 if session.judge.draws.draws == before else 0
