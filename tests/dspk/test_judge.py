"""The model where the suite does not take it: replies that were lost, and traffic that is joined halfway."""

import random

import numpy as np
import pytest

from servecheck.conformance.dspk.judge.draws import FOLLOWS_Q, INDEPENDENT, DrawJudge
from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.reference import dspk, pp3q
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import Op
from tests.dspk.frames import SESSION, TINY, hello_frame, rows_at, step_frame


def broken_rules(script):
    """Each frame is `seen`, `lost` before or after it is applied, or `hidden` from the judge."""
    worker, judge, rules = Worker(TINY), WorkerJudge(), []
    for fate, frame in script:
        reply = None if fate == "lost before" else worker.handle(frame)
        if fate != "hidden":
            rules += [finding.rule for finding in judge.observe(1, frame, reply if fate == "seen" else None)]
    return rules


START = ("seen", hello_frame(1)), ("seen", step_frame(2, rows_at(0, 3)))


@pytest.mark.parametrize("fate", ["lost before", "lost after"])
@pytest.mark.parametrize(
    "frame",
    [
        step_frame(4, rows_at(3, 2)),
        step_frame(3, rows_at(0, 1, generation=6)),
        dspk.encode_frame(Op.RESET, 3, SESSION, dspk.encode_reset(1)),
        hello_frame(1, session=8),
    ],
    ids=["rows", "generation", "reset", "hello"],
)
def test_lost_request_may_or_may_not_have_been_applied(fate, frame):
    after = [step_frame(4, rows_at(5, 1)), step_frame(5, rows_at(5, 1)), step_frame(6, rows_at(0, 1), session=8)]
    assert broken_rules([*START, (fate, frame), *(("seen", each) for each in after)]) == []


def test_lost_step_does_not_excuse_everything():
    script = [*START, ("lost after", step_frame(3, rows_at(3, 1))), ("hidden", step_frame(4, rows_at(2, 0)))]
    assert broken_rules([*script, ("seen", step_frame(5, rows_at(3, 1)))]) == ["dspk.window.append"]


def test_session_that_is_joined_halfway_is_learnt_and_then_judged():
    before = [("hidden", frame) for _, frame in START]
    joined = [*before, ("seen", hello_frame(3)), ("seen", step_frame(4, rows_at(3, 1)))]
    assert broken_rules(joined) == []
    wiped = ("hidden", dspk.encode_frame(Op.RESET, 5, SESSION, dspk.encode_reset(1)))
    assert broken_rules([*joined, wiped, ("seen", step_frame(6, rows_at(4, 1)))]) == ["dspk.window.append"]


def judged_draws(seed, choose, entries=120):
    source, judge = random.Random(seed), DrawJudge()
    for number in range(entries):
        spreads = source.choices((0.1, 2, 30), k=5)
        proposals = [pp3q.dyadic24([source.gauss(0, spread) for _ in range(32)]) for spread in spreads]
        ids, q = (np.array([each]) for each in zip(*proposals, strict=True))
        tokens = np.array([choose(source, q[0])])
        step = dspk.make_step(number, [rows_at(5 * number, 0)], b"", 0, metas=[dspk.SampleMeta(0, 1)])
        trailer = pp3q.Trailer(np.ones(1), ids, q)
        reply = dspk.StepReply(dspk.ReplyHeader(num_spec=5), [dspk.EntryResult()], tokens, tokens * 0, None, trailer)
        list(judge.observe(1, step, reply, set()))
    return judge


def test_fair_draws_leave_little_evidence():
    for seed in range(8):
        judge = judged_draws(seed, lambda source, q: [pp3q.pick(row, source.getrandbits(24)) for row in q])
        assert max(judge.evidence().values())[0] < 7


def test_each_fault_of_a_draw_breaks_its_own_rule():
    def one_ticket(source, q):
        ticket = source.getrandbits(24)
        return [pp3q.pick(row, ticket) for row in q]

    assert INDEPENDENT in [finding.rule for finding in judged_draws(0, one_ticket, entries=400).findings()]
    assert [finding.rule for finding in judged_draws(0, lambda _, q: q.argmax(axis=1)).findings()] == [FOLLOWS_Q]
