"""Reused random numbers are found, and those that the spec lets a worker repeat are not held against it."""

import functools
import random

import numpy as np
import pytest

from servecheck.conformance.dspk.judge.draws import INDEPENDENT, DrawJudge
from servecheck.reference import dspk, pp3q
from tests.dspk.frames import rows_at

SOURCE = random.Random(0)
PROPOSALS = [pp3q.dyadic24([SOURCE.gauss(0, 2) for _ in range(32)]) for _ in range(97)]


def judged(key_of, *, seeds=(1, 2), step_id=lambda step: step, advances=(1, 2, 3, 4, 5), steps=150):
    """Two slots in step. Draws with the same `key_of(seed, step_id, anchor, j)` share a number."""
    source, judge, anchor = random.Random(1), DrawJudge(), 0
    ticket = functools.cache(lambda key: source.getrandbits(24))
    for number in map(step_id, range(steps)):
        anchor += source.choice(advances)
        ids, q = (np.array(each).reshape(2, 5, -1) for each in zip(*source.choices(PROPOSALS, k=10), strict=True))
        keys = [[key_of(seed, number, anchor, j) for j in range(5)] for seed in seeds]
        tokens = np.array([[pp3q.pick(q[at, j], ticket(keys[at][j])) for j in range(5)] for at in range(2)])
        entries, metas = [rows_at(anchor, 0, slot=slot) for slot in range(2)], [dspk.SampleMeta(s, 1) for s in seeds]
        results, trailer = [dspk.EntryResult()] * 2, pp3q.Trailer(np.ones(2), ids, q)
        reply = dspk.StepReply(dspk.ReplyHeader(num_spec=5), results, tokens, tokens * 0, None, trailer)
        list(judge.observe(1, dspk.make_step(number, entries, b"", 0, metas=metas), reply, set()))
    return judge


@pytest.mark.parametrize(
    ("key_of", "traffic"),
    [
        (lambda seed, step, anchor, j: (seed, anchor + j), {}),
        (lambda seed, step, anchor, j: (seed, anchor + j), {"advances": (1,)}),
        (lambda seed, step, anchor, j: (seed, anchor + j), {"seeds": (7, 7)}),
        (lambda seed, step, anchor, j: (seed, step, j), {"step_id": lambda step: step // 2, "advances": (5,)}),
    ],
)
def test_repeats_that_are_free_leave_little_evidence(key_of, traffic):
    judge = judged(key_of, **traffic)
    assert judge.draws >= 150
    assert max(judge.evidence().values())[0] < 5


@pytest.mark.parametrize(
    ("key_of", "traffic"),
    [
        (lambda seed, step, anchor, j: anchor + j, {}),
        (lambda seed, step, anchor, j: (seed, step + j), {"advances": (5,)}),
        (lambda seed, step, anchor, j: (seed, 4 * anchor + j), {"advances": (1,), "steps": 250}),
        (lambda seed, step, anchor, j: (seed, (5 * step + j) % 335), {"advances": (5,)}),
    ],
)
def test_reuse_is_found(key_of, traffic):
    assert [finding.rule for finding in judged(key_of, **traffic).findings()] == [INDEPENDENT]
