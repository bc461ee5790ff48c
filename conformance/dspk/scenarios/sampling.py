"""Sampled traffic as an engine sends it: each request keeps its seed, and each STEP of a session has its own id."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from servecheck.conformance.dspk.entries import GENERATION, I64_MAX, I64_MIN, PlannedEntry, entry
from servecheck.conformance.dspk.session import Session

MOST_SLOTS = 8
MIXED_ROUNDS, REGULAR_ROUNDS = 60, 20
"""How many STEPs one inference request lasts, in a mixed session and in a regular one."""
MIXED_ENTRIES, OVERLAPPING_ENTRIES = 600, 320
"""The entries in a mixed and in an overlapping session. With the regular sessions they make about 6,000 draws."""
MOST_IDLE_STEPS = 50
"""Stop after this many STEPs without a usable draw. The judge counts no draws in a reply with a broken trailer."""
_Round = tuple[int, list[PlannedEntry]]
"""A step_id, and the entries."""


def _most_rounds(session: Session, wanted: int) -> int:
    return max(1, min(wanted, session.terms.max_model_len // (2 * session.num_spec)))


def _can_be_complete(session: Session) -> bool:
    """Whether the limits let one entry of a full batch carry N rows, so that its window never has a gap."""
    return session.num_spec <= min(session.window, session.step_rows - session.batch + 1)


def _placed(planned: PlannedEntry, first_pos: int, rows: int) -> PlannedEntry:
    return planned._replace(wire=planned.wire._replace(first_pos=first_pos, n_rows=rows, anchor_pos=first_pos + rows))


def _requests(session: Session, slot: int) -> Iterator[PlannedEntry]:
    """An endless series of entries for one slot: sampled and greedy ones, with and without rows, at any position."""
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
    """STEPs in which all slots move through the same positions, and differ only in seeds, rows and anchor tokens."""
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
    """Sessions of the same shape. If a worker reuses a random number, it does so at a fixed distance here."""
    stride = session.num_spec
    anchors = range(stride, (_most_rounds(session, REGULAR_ROUNDS) + 1) * stride, stride)
    for step_id_stride in (1, 1, 1, 1 << 16):  # the last stride exposes a step id that is truncated to 16 bits
        session.restart()
        step_ids = itertools.count(1, step_id_stride)
        for generation in range(GENERATION, GENERATION + MOST_SLOTS // slots):
            yield from _in_step(session, slots, generation, anchors, step_ids)


def _overlapping(session: Session, slots: int) -> Iterator[_Round]:
    """Every second round accepts only one or two tokens, so the next round drafts the remaining positions again."""
    session.restart()
    advances = [each for advance in (1, 2, 1, 1, 2) for each in (session.num_spec, advance)]
    anchors = list(itertools.accumulate(advances[: _most_rounds(session, len(advances))]))
    step_ids = itertools.count(1)
    for generation in range(GENERATION, GENERATION + OVERLAPPING_ENTRIES // (slots * len(anchors))):
        yield from _in_step(session, slots, generation, anchors, step_ids)


def draw(session: Session, until: Callable[[], bool]) -> None:
    """Send the three kinds of session in turn until `until` is true. The judge collects the draws."""
    slots, kinds = min(session.batch, MOST_SLOTS), itertools.cycle((_mixed, _regular, _overlapping))
    rounds = itertools.chain.from_iterable(kind(session, slots) for kind in kinds)
    session.judge_decides, idle = True, 0
    while not until() and idle < MOST_IDLE_STEPS:
        before = session.judge.draws.draws
        step_id, batch = next(rounds)
        session.step(*batch, step_id=step_id)
        idle = idle + 1 if session.judge.draws.draws == before else 0
