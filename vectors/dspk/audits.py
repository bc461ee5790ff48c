"""Captures to audit, each with its verdict. They use the `tiny` profile, with W 8 and 32 rows a STEP."""

from collections.abc import Callable, Iterator

import numpy as np

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Missing, StepReply
from servecheck.spec.dspk.layouts import FrameStatus, Op
from servecheck.vectors.dspk.script import BAD, PARTIAL, RESTART, STALE, Catalogue, Script, rollback, rows
from servecheck.vectors.store import Vector

SESSION, SEQ, ONE_OUTSTANDING = "dspk.client.session", "dspk.client.seq", "dspk.client.one-outstanding"
HELLO_FIRST, WELL_FORMED = "dspk.client.hello-first", "dspk.client.well-formed"
RESERVED_ZERO, GENERATION, NO_REPEAT = "dspk.client.reserved-zero", "dspk.client.generation", "dspk.client.no-repeat"
RESYNC, AFTER_STALE = "dspk.client.resync", "dspk.client.new-session-after-stale"
HANDSHAKE, INVALID_REPLY = "dspk.client.handshake", "dspk.client.invalid-reply"

LEGAL, FAULTY = Catalogue(), Catalogue()
legal, faulty = LEGAL.case, FAULTY.case


def vectors() -> Iterator[Vector]:
    for cases, verdict in ((LEGAL, "passed"), (FAULTY, "failed")):
        for each in cases:
            capture = [exchange.to_json() for exchange in each.played().exchanges]
            broken = list(each.rules) if cases is FAULTY else []
            expect = {"verdict": verdict, "broken": broken}
            yield Vector(each.id, each.rules, each.catches, {"capture": capture}, expect)


def _lose_a_step(s: Script) -> None:
    """Send positions 0 to 6 to slot 0, lose the reply for the last two, and reconnect."""
    s.step(rows(0, 5, 5))
    s.step(rows(5, 7, 7))
    s.amend(reply=None)
    s.reconnect()


def _change_reply(s: Script, change: Callable[[StepReply], StepReply]) -> None:
    header, body = codec.decode_frame(s.exchanges[-1].reply or b"")
    s.amend(reply=codec.HEADER.pack(header) + codec.encode_step_reply(change(codec.decode_step_reply(body))))


def _change_result(s: Script, **fields: int) -> None:
    _change_reply(s, lambda reply: reply._replace(entries=[reply.entries[0]._replace(**fields)]))


def _get_stale_legally(s: Script) -> None:
    """Provoke STALE_GENERATION without breaking a client's rule.

    A generation that is 2^31 ahead is neither older nor newer, so a client may send it and a worker may refuse it.
    """
    s.step(rows(0, 2, 2, generation=0))
    s.step(rows(0, 2, STALE, generation=1 << 31, req_flags=RESTART))


@legal(
    SEQ, SESSION, HELLO_FIRST, WELL_FORMED, RESERVED_ZERO, ONE_OUTSTANDING, catches="A judge that fails every client."
)
def every_op(s: Script) -> None:
    s.step(rows(0, 5, 5, req_flags=RESTART), rows(0, 8, 8, slot=3), want_margin=True, extra_padding=64)
    s.seq += 1000
    s.step(rollback(4, 4, first_pos=-1), rows(8, 9, 8, slot=3, req_flags=0, anchor_token=-1))
    s.send(Op.PING)
    s.reset((1 << 32) - 1)
    s.send(Op.STATS)


@legal(WELL_FORMED, catches="Metas taken for padding.", sampled=True)
def sampled_session(s: Script) -> None:
    s.step(rows(0, 5, 5), rows(0, 2, 2, slot=1, n_out=5), masks=(1, 0))


@legal(HELLO_FIRST, SEQ, catches="An audit that blames the client for a refused HELLO.", greeted=False)
def hello_tried_in_both_modes(s: Script) -> None:
    s.hello(FrameStatus.CONFIG_MISMATCH, sample_mode=2)
    s.hello()
    s.step(rows(0, 1, 1))


@legal(SEQ, GENERATION, NO_REPEAT, catches="An audit that carries a seq, generation or STEP into the next session.")
def new_session_starts_again(s: Script) -> None:
    for _ in range(2):
        s.step_id = 0
        s.step(rows(0, 2, 2, generation=1))
        s.step(rows(0, 2, 2, generation=9, req_flags=RESTART))
        s.new_session()


@legal(GENERATION, catches="Generations that are compared as plain numbers, or across slots.")
def generation_wraps(s: Script) -> None:
    s.step(rows(0, 2, 2, generation=(1 << 32) - 1), rows(0, 2, 2, slot=1, generation=50))
    s.step(rows(0, 2, 2, generation=0, req_flags=RESTART))


@legal(RESYNC, NO_REPEAT, catches="An audit that expects a resync to include expired rows.")
def resync_after_a_lost_step(s: Script) -> None:
    _lose_a_step(s)
    s.step(rows(2, 10, 8, req_flags=RESTART))
    s.step(rows(10, 11, 8), rows(0, 1, 1, slot=1))


@legal(RESYNC, catches="An audit that expects the old request's rows from a new request.")
def resync_by_a_new_generation(s: Script) -> None:
    _lose_a_step(s)
    s.step(rows(6, 7, 1, PARTIAL, generation=2, req_flags=RESTART))


@legal(RESYNC, catches="An audit that expects a resync to include rows the client never had.")
def resync_of_a_partial_window(s: Script) -> None:
    s.step(rows(100, 102, 2, PARTIAL))
    s.reconnect()
    s.step(rows(100, 104, 4, PARTIAL, req_flags=RESTART))
    s.step(rows(100, 108, 8, req_flags=RESTART))
    s.step(rows(108, 109, 8))


@legal(WELL_FORMED, catches="An audit that demands a rebuild after a prefix-cache hit or a rollback.")
def window_is_simply_short(s: Script) -> None:
    s.step(rows(100, 102, 2, PARTIAL))
    s.step(rows(102, 110, 8))
    s.step(rows(105, 106, 4, PARTIAL))
    s.step(rows(106, 107, 5, PARTIAL))


@legal(
    HELLO_FIRST, catches="An audit that demands a HELLO of a health probe, which would evict the engine.", greeted=False
)
def only_pings(s: Script) -> None:
    s.send(Op.PING)
    s.send(Op.PING)


@legal(HANDSHAKE, catches="An audit that still counts a failed HELLO after a later one succeeded.")
def hello_tried_again(s: Script) -> None:
    s.hello()
    s.amend(reply=None, missing=Missing.REFUSED)
    s.hello()
    s.step(rows(0, 1, 1))


@legal(AFTER_STALE, GENERATION, catches="A new session that is not recognised without a new connection.")
def new_session_after_stale(s: Script) -> None:
    _get_stale_legally(s)
    s.send(Op.STATS)
    s.new_session()
    s.step(rows(0, 2, 2))


@legal("dspk.frame.one-reply", catches="An audit that blames the worker when a capture ends in mid-request.")
def last_request_unanswered(s: Script) -> None:
    s.step(rows(0, 2, 2))
    s.amend(reply=None)


@legal(ONE_OUTSTANDING, "dspk.frame.one-reply", catches="An audit that treats a reply which the tap missed as lost.")
def reply_unseen_by_the_tap(s: Script) -> None:
    s.step(rows(0, 2, 2))
    s.amend(reply=None, missing=Missing.UNSEEN)
    s.step(rows(2, 3, 3))


@faulty(SESSION, catches="A session id that is never set.")
def session_zero(s: Script) -> None:
    s.send(Op.PING, session=0)


@faulty(SESSION, catches="The old id, still in use after a HELLO with a new one.")
def session_of_an_earlier_hello(s: Script) -> None:
    s.new_session()
    s.send(Op.STATS, status=FrameStatus.NO_SESSION, session=s.session - 1)


@faulty(SEQ, catches="A client that increments seq only for some ops.")
def seq_repeated(s: Script) -> None:
    s.step(rows(0, 2, 2))
    s.send(Op.STATS, status=FrameStatus.STALE_SEQ, seq=s.seq)


@faulty(SEQ, catches="A client that restarts seq on each connection.")
def seq_restarts_with_the_connection(s: Script) -> None:
    s.step(rows(0, 2, 2))
    s.connection, s.seq = 2, 0
    s.hello(FrameStatus.STALE_SEQ)


@faulty(ONE_OUTSTANDING, catches="A client that does not wait for a reply.")
def pipelined(s: Script) -> None:
    s.step(rows(0, 2, 2))
    s.step(rows(2, 3, 3))
    s.amend(pipelined=True)


@faulty(ONE_OUTSTANDING, catches="A connection that is used again after a timeout.")
def request_after_a_timeout(s: Script) -> None:
    for _ in range(2):
        s.send(Op.PING)
        s.amend(reply=None)


@faulty(HELLO_FIRST, catches="A reconnect that skips the HELLO.")
def no_hello_after_a_reconnect(s: Script) -> None:
    s.connection += 1
    s.step(rows(0, 2, 2))


@faulty(HELLO_FIRST, catches="A HELLO whose status is not read.")
def refused_hello_ignored(s: Script) -> None:
    s.connection += 1
    s.hello(FrameStatus.CONFIG_MISMATCH, window=9)
    s.send(Op.STATS)


@faulty(HANDSHAKE, catches="An earlier HELLO that is trusted after a later one has failed.")
def failed_hello_ignored(s: Script) -> None:
    s.hello()
    s.amend(reply=None, missing=Missing.REFUSED)
    s.step(rows(0, 1, 1))


@faulty(INVALID_REPLY, "dspk.reply.token", catches="A client that goes on after a token outside the vocabulary.")
def invalid_reply_ignored(s: Script) -> None:
    s.step(rows(0, 2, 2))
    _change_reply(s, lambda reply: reply._replace(draft_ids=np.array([[1_000_000, 1, 2, 3, 4]], np.int32)))
    s.step(rows(2, 3, 3))


@faulty(WELL_FORMED, catches="A body_len that counts the header too.")
def wrong_body_len(s: Script) -> None:
    s.send(Op.PING, status=FrameStatus.MALFORMED, body_len=codec.HEADER.size)


@faulty(WELL_FORMED, catches="A slot that is not checked against the HELLO's reply.")
def slot_out_of_range(s: Script) -> None:
    s.refused(FrameStatus.MALFORMED, rows(0, 1, 1, slot=4))


@faulty(WELL_FORMED, catches="A whole prompt sent in place of its last W rows.")
def more_rows_than_the_window(s: Script) -> None:
    s.step(rows(0, 9, BAD))


@faulty(WELL_FORMED, catches="A client that sends the last row's position as anchor_pos.")
def anchor_off_by_one(s: Script) -> None:
    s.step(rows(0, 3, BAD, anchor_pos=2))


@faulty(RESERVED_ZERO, catches="A header that is not cleared.")
def header_flags_set(s: Script) -> None:
    s.send(Op.PING, flags=1)


@faulty(RESERVED_ZERO, catches="A send buffer whose padding holds an earlier STEP's bytes.")
def padding_not_cleared(s: Script) -> None:
    sent = rows(0, 1, 1)
    body = bytearray(s.step_body(sent, extra_padding=64))
    body[-s.profile.row_bytes - 1] = 1
    s.accepted(s.frame(Op.STEP, bytes(body)), sent)


@faulty(GENERATION, catches="A client that counts generations per request instead of per slot.")
def generation_goes_back(s: Script) -> None:
    s.step(rows(0, 2, 2, generation=0))
    s.step(rows(0, 2, STALE, generation=(1 << 32) - 1, req_flags=RESTART))


@faulty(NO_REPEAT, catches="A lost STEP that is sent again under a new seq.")
def lost_step_sent_again(s: Script) -> None:
    s.step(rows(0, 2, 2, req_flags=RESTART))
    s.amend(reply=None)
    s.reconnect()
    s.step_id -= 1
    s.step(rows(0, 2, 2, req_flags=RESTART))


@faulty(RESYNC, catches="A client that goes on as if a lost STEP had arrived.")
def no_resync_after_a_lost_step(s: Script) -> None:
    _lose_a_step(s)
    s.step(rows(7, 8, 8))


@faulty(RESYNC, catches="A resync that leaves out the oldest row.")
def resync_one_row_short(s: Script) -> None:
    _lose_a_step(s)
    s.step(rows(3, 10, 7, PARTIAL, req_flags=RESTART))


@faulty(RESYNC, catches="A resync of only the slots in the first STEP after a reconnect.")
def idle_slot_not_resynced(s: Script) -> None:
    s.step(rows(0, 2, 2), rows(0, 2, 2, slot=1))
    s.reconnect()
    s.step(rows(0, 3, 3, req_flags=RESTART))
    s.step(rows(2, 3, 3, slot=1))


@faulty(RESYNC, "dspk.window.append", catches="A client that ignores a PARTIAL_WINDOW which shows lost rows.")
def partial_window_ignored(s: Script) -> None:
    s.step(rows(4, 6, 2, PARTIAL))
    _change_result(s, window_rows=1)
    s.step(rows(6, 7, 3, PARTIAL))


@faulty(AFTER_STALE, catches="A client that only resyncs when it needs a new session.")
def resync_after_stale(s: Script) -> None:
    _get_stale_legally(s)
    s.step(rows(0, 2, STALE, generation=1 << 31, req_flags=RESTART))


@faulty("dspk.window.slide", catches="An audit that reads statuses, and not window_rows.")
def worker_keeps_a_row_too_few(s: Script) -> None:
    s.step(rows(0, 8, 8))
    s.step(rows(8, 9, 8, req_flags=0))
    _change_result(s, window_rows=7)
