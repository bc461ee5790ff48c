import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servecheck.conformance.dspk.judge import client as client_judge
from servecheck.conformance.dspk.judge.client import _fingerprint
from servecheck.conformance.dspk.live.audit import Side, TrafficAudit
from servecheck.conformance.explain import offending_message
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.client import Client
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Missing
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op
from servecheck.vectors.dspk import conversations
from servecheck.vectors.dspk.script import Script, rollback, rows
from tests.live.support import WIRE_RULES, audited, broken
from tests.mutants.live import faulty

RESTART = NEW_GEN | NEED_DRAFT
RESYNC = {"dspk.client.resync"}


def greeted(**options):
    script = Script(**options)
    script.hello()
    return script


@pytest.mark.parametrize("name", faulty.FAULTS)
def test_a_faulty_client_is_caught_by_its_rule(name):
    fault = faulty.FAULTS[name]
    audit = audited(faulty.traffic(fault), Side.CLIENT)
    assert audit.counts[fault.rule]
    assert all(offending_message(finding) for finding in audit.findings[fault.rule] if finding.field)


def test_the_same_traffic_without_a_bug_passes_and_tests_every_rule():
    rules = WIRE_RULES - {"dspk.client.handshake", "dspk.client.invalid-reply", "dspk.client.fatal"}  # tested below
    audit = audited(faulty.traffic(faulty.Fault("", Client, faulty.now_and_then_stale)), Side.CLIENT)
    assert not audit.counts
    assert audit.exercised & rules == rules == {fault.rule for fault in faulty.FAULTS.values()}


@pytest.mark.parametrize("name", [name for name, fault in faulty.FAULTS.items() if fault.forge is bytes])
def test_a_client_s_bug_is_not_blamed_on_the_worker(name):
    # Where a client talks on after a lost reply, a capture cannot tell that the network lost it.
    assert broken(faulty.traffic(faulty.FAULTS[name]), Side.WORKER) <= {
        "dspk.frame.one-reply" * (name == "keeps-connection-after-timeout")
    }


@pytest.mark.parametrize(
    ("sampled", "fields", "options", "field"),
    [
        (False, {"first_pos": -1, "anchor_pos": 1}, {}, "entries[0].first_pos"),
        (False, {"first_pos": 327679, "anchor_pos": 327681}, {}, "entries[0].anchor_pos"),
        (False, {"anchor_token": 129280}, {}, "entries[0].anchor_token"),
        (False, {}, {"masks": (1,)}, "step_flags"),
        (False, {}, {"reserved": 1}, "reserved"),
        (False, {}, {"step_flags": 4}, "step_flags"),
        (True, {"n_out": 2}, {}, "entries[0].n_out"),
        (True, {}, {"want_margin": True}, "step_flags"),
        (True, {}, {"masks": (2,)}, "entries[0].mask"),
    ],
)
def test_a_wrong_step_names_its_field(sampled, fields, options, field):
    script = greeted(sampled=sampled)
    script.step(rows(0, 2, 2, **fields), **options)
    ((finding,),) = audited(script.exchanges, Side.CLIENT).findings.values()
    assert finding.field == field
    assert offending_message(finding)


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"client_name": "é".encode()}, "well-formed"),
        ({"client_name": b"a\0b"}, "reserved-zero"),
        ({"reserved": 1}, "reserved-zero"),
    ],
)
def test_a_wrong_hello(fields, rule):
    script = Script()
    script.hello(**fields)
    assert broken(script.exchanges) == {f"dspk.client.{rule}"}


@pytest.mark.parametrize(("flags", "expected"), [(NEED_DRAFT, RESYNC), (RESTART, set())])
@pytest.mark.parametrize("cause", ["refused", "bad entry", "refused by ofl"])
def test_a_failed_step_asks_for_a_resync(cause, flags, expected):
    script = greeted()
    script.step(rows(0, 3, 3), rows(0, 3, 3, slot=1))
    script.step(rollback(9, EntryStatus.BAD_ENTRY) if cause == "bad entry" else rows(3, 4, 4))
    if cause == "refused":
        script.amend(reply=script.frame(Op.STEP, seq=script.seq, status=FrameStatus.INTERNAL))
    elif cause == "refused by ofl":
        script.amend(reply=None, missing=Missing.REFUSED)
    script.step(rows(0, 5, 5, req_flags=flags), rows(3, 4, 4, slot=1))
    assert broken(script.exchanges, Side.CLIENT) == expected


@pytest.mark.parametrize(("max_rows", "expected"), [(4, set()), (5, RESYNC)])
def test_a_resync_may_be_cut_short_only_by_a_full_batch(max_rows, expected):
    script = Script()
    script.worker._about = script.worker._about._replace(max_rows_per_step=max_rows)
    script.hello()
    script.step(rows(0, 4, 4))
    script.reconnect()
    script.step(rows(2, 6, 4, req_flags=RESTART))
    assert broken(script.exchanges, Side.CLIENT) == expected


@pytest.mark.parametrize(
    ("op", "body"), [(Op.PING, b"x"), (Op.STATS, b"x"), (Op.RESET, b""), (Op.HELLO, b""), (6, b"")]
)
def test_a_wrong_op_or_body(op, body):
    script = greeted()
    script.send(op, body)
    assert broken(script.exchanges) == {"dspk.client.well-formed"}


@pytest.mark.parametrize(("flags", "expected"), [(NEED_DRAFT, {"dspk.client.invalid-reply"}), (RESTART, set())])
def test_an_invalid_reply_asks_for_a_rebuild(flags, expected):
    script = greeted()
    script.step(rows(0, 3, 3))
    script.amend(reply=script.exchanges[-1].reply[:-4] + b"\xff" * 4)  # the last confidence is NaN
    script.step(rows(0, 4, 4, req_flags=flags))
    assert broken(script.exchanges, Side.CLIENT) == expected


def test_no_step_may_follow_an_ok_from_another_worker():
    script = Script()
    script.worker._about = script.worker._about._replace(markov_identity=bytes(32))
    script.hello()
    assert broken(script.exchanges, Side.CLIENT) == set()
    script.step(rows(0, 1, 1))
    assert broken(script.exchanges, Side.CLIENT) == {"dspk.client.handshake"}


@pytest.mark.parametrize(
    ("then", "expected"),
    [("again", {"dspk.client.fatal"}), ("mended", set()), ("other engine", set()), ("unread", set())],
)
def test_going_on_after_a_fatal_status(then, expected):
    script = Script()
    script.hello(FrameStatus.CONFIG_MISMATCH, window=9)
    if then == "unread":
        script.exchanges.append(Exchange(1, None, missing=Missing.UNSEEN))
    script.connection += 1
    script.session += then == "other engine"
    script.hello(window=8 if then == "mended" else 9)
    assert broken(script.exchanges, Side.CLIENT) == expected


def test_a_slot_starts_afresh_after_a_reset():
    script = greeted()
    script.step(rows(0, 4, 4, generation=5))
    script.reset(1)
    script.reconnect()
    script.step(rows(0, 1, 1, generation=1))
    assert broken(script.exchanges) == set()


def test_a_second_connection_is_no_reconnect_for_the_first():
    script = greeted()
    script.step(rows(0, 4, 4))
    script.reconnect()
    script.connection = 1
    script.step(rows(4, 5, 5))
    assert broken(script.exchanges) == set()


def test_a_connection_that_was_forgotten_is_not_asked_for_another_hello():
    script = greeted()
    for _ in range(client_judge.REMEMBERED_CONNECTIONS + 1):
        script.reconnect()
    for script.connection, expected in ((1, set()), (1000, {"dspk.client.hello-first"})):
        script.send(Op.STATS)
        assert broken(script.exchanges) == expected


def test_memory_does_not_grow_with_the_traffic(monkeypatch):
    monkeypatch.setattr(client_judge, "REMEMBERED_STEPS", 20)
    monkeypatch.setattr(client_judge, "REMEMBERED_CONNECTIONS", 20)
    script, audit, sizes = greeted(), TrafficAudit(), []
    tracemalloc.start()
    try:
        for count in (100, 400):
            for _ in range(count):
                script.session += 1
                script.reconnect()
                script.step(rows(0, 1, 1, req_flags=8))
                for exchange in script.exchanges:
                    audit.add(exchange)
                script.exchanges, script.expected = [], []
            sizes.append(tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/dspk/*judge.py")]))
    finally:
        tracemalloc.stop()
    before, after = (sum(trace.size for trace in snapshot.traces) for snapshot in sizes)
    assert audit.counts == {"dspk.client.reserved-zero": 500}
    assert len(audit.findings["dspk.client.reserved-zero"]) < 10
    assert after < before + 10_000


PLAYED = [case.played().exchanges for case in conversations.CASES]
DAMAGE = st.tuples(st.integers(0, 99), st.booleans(), st.integers(0, 130), st.sampled_from([0, 1, 2, 128, 255, None]))


@given(st.sampled_from(PLAYED), st.lists(DAMAGE, min_size=1, max_size=6))
def test_no_bytes_make_a_judge_or_describe_raise(exchanges, damage):
    frames = [[bytearray(exchange.request), bytearray(exchange.reply)] for exchange in exchanges]
    for index, is_reply, offset, value in damage:
        frame = frames[index % len(frames)][is_reply]
        if value is None:
            del frame[offset:]
        elif offset < len(frame):
            frame[offset] = value
        assert describe(frame, reply=is_reply, full=True).title[0] == "><"[is_reply]
    assert audited(Exchange(1, *pair) for pair in frames).exchanges == len(frames)


@pytest.mark.parametrize("place", [0, 5000, 50_000, 100_002])
def test_a_step_that_differs_anywhere_is_no_repeat(place):
    body = bytearray(100_003)
    before, body[place] = _fingerprint(body), 1
    assert _fingerprint(memoryview(body)) != before
