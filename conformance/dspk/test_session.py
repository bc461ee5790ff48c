"""Sessions and their seqs, and the requests PING, STATS and RESET."""

from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import each, require, rule
from servecheck.conformance.dspk.driver.link import Reply
from servecheck.conformance.dspk.entries import FILLED, GENERATION, U32_MAX, U64_MAX, destructive_entry, entry
from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.conformance.dspk.root_cause import require_state_kept
from servecheck.conformance.dspk.session import Session
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op

Sender = Callable[..., Reply]
STEP_OR_RESET: dict[str, Sender] = {
    "step": lambda s, /, **header: s.send(destructive_entry(), **header),
    "reset": lambda s, /, **header: s.reset(**header),
}


def first_and_last(session: Session) -> list[int]:
    return sorted({0, session.slots - 1})


@rule("dspk.session.new-id", isolates_cases=True)
@each("flip", {"low-bit": 1, "bit-16": 1 << 16, "top-bit": 1 << 31})
def test_new_session_drops_the_windows(session: Session, flip: int) -> None:
    for slot in first_and_last(session):
        session.fill(slot=slot)
    session.restart(session.id ^ flip, seq=session.seq + 1)
    for slot in first_and_last(session):
        assert session.step(entry(slot=slot, first_pos=FILLED)).entries[0].window_rows == 1


@rule("dspk.session.new-id", isolates_cases=True)
def test_new_session_drops_the_generations(session: Session) -> None:
    for slot in first_and_last(session):
        session.fill(slot=slot)
    session.restart(seq=session.seq + 1)
    for slot in first_and_last(session):
        assert session.step(entry(slot=slot, generation=GENERATION - 1)).entries[0].status == EntryStatus.OK


@rule("dspk.session.new-id", isolates_cases=True)
@each("seq", {"0": 0, "1": 1})
def test_new_session_drops_the_last_seq(session: Session, seq: int) -> None:
    session.seq = 500
    session.fill()
    session.restart(seq=seq)
    assert session.send(entry()).status == FrameStatus.OK


@rule("dspk.session.new-id", isolates_cases=True)
def test_earlier_session_id_starts_afresh(session: Session) -> None:
    session.fill()
    earlier = session.id
    session.restart()
    session.restart(earlier)
    assert session.step(entry(generation=GENERATION, first_pos=FILLED)).entries[0].window_rows == 1


@rule("dspk.session.same-id")
@each("changes", {"identical": {}, "other-name": {"client_name": b"other", "max_model_len": 1000}})
def test_same_session_keeps_its_state(session: Session, changes: dict[str, Any]) -> None:
    session.fill()
    last = session.seq
    assert session.hello(**changes).status == FrameStatus.OK
    require_state_kept(session, last)


@rule("dspk.session.same-id")
def test_same_session_keeps_the_generation_of_an_empty_slot(session: Session) -> None:
    session.fill()
    with session.setting_up():
        session.step(entry(rows=0, anchor_pos=0))
        for _ in range(2):
            session.step(entry(generation=GENERATION - 1))
    session.hello()
    assert session.step(entry(generation=GENERATION - 1)).entries[0].status == EntryStatus.STALE_GENERATION


@rule("dspk.session.required")
@each("send", STEP_OR_RESET)
def test_other_session_is_refused(session: Session, send: Sender) -> None:
    session.fill()
    for other in (0, U32_MAX, session.id + 1, session.id - 1, session.id ^ 1 << 16, session.id ^ 1 << 31):
        assert send(session, session=other, seq=session.seq + 99).status == FrameStatus.NO_SESSION
    assert session.window_rows() == FILLED


@rule("dspk.session.required")
@each("send", STEP_OR_RESET)
def test_previous_session_is_refused(session: Session, send: Sender) -> None:
    previous = session.id
    session.restart()
    session.fill()
    assert send(session, session=previous).status == FrameStatus.NO_SESSION
    assert session.window_rows() == FILLED


@rule("dspk.session.required")
def test_refused_hello_opens_no_session(session: Session) -> None:
    other = session.other_id()
    with session.setting_up():
        session.hello(session=other, proto_min=2, proto_max=2)
    assert session.send(entry(), session=other).status == FrameStatus.NO_SESSION


@rule("dspk.session.required")
def test_no_session_before_the_first_hello(session: Session) -> None:
    """Checks the RESETs that were sent before the run's first HELLO, when the worker may have had no session at all."""
    for request, reply in session.facts.before_hello:
        session.transcript.append((request, reply))
        status = read_reply(reply)[0].status
        refused = status in (FrameStatus.NO_SESSION, FrameStatus.STALE_SEQ)
        require(refused, "NO_SESSION", f"status {status}", field="status")


@rule("dspk.session.stale-seq")
@each("send", STEP_OR_RESET)
@each("last", {"small": 50, "above-32-bits": (1 << 32) + 1, "above-63-bits": (1 << 63) + 1, "nearly-top": U64_MAX - 1})
def test_stale_seq_is_refused(session: Session, send: Sender, last: int) -> None:
    session.seq = last - 1
    session.fill()
    for seq in (last, last - 2, last - 1, 0, 2, 40, last):
        assert send(session, seq=seq).status == FrameStatus.STALE_SEQ
    assert session.window_rows() == FILLED


@rule("dspk.session.stale-seq")
def test_seq_does_not_wrap(session: Session) -> None:
    assert session.send(entry(), seq=U64_MAX).status == FrameStatus.OK
    for seq in (0, 1, 5, U64_MAX):
        assert session.send(entry(), seq=seq).status == FrameStatus.STALE_SEQ


@rule("dspk.session.stale-seq")
def test_replayed_step_is_refused(session: Session) -> None:
    frame = session.step_frame(entry())
    session.exchange(frame)
    assert session.exchange(frame).status == FrameStatus.STALE_SEQ


@rule("dspk.session.stale-seq")
@each(
    "use",
    {
        "reset": lambda s: s.reset(0),
        "bad-entry": lambda s: s.send(entry(first_pos=-1)),
        "undrafted": lambda s: s.send(entry(draft=False)),
    },
)
def test_any_accepted_request_uses_up_its_seq(session: Session, use: Callable[[Session], Reply]) -> None:
    use(session)
    assert session.send(entry(), seq=session.seq).status == FrameStatus.STALE_SEQ


@rule("dspk.session.any-higher-seq")
@each("send", STEP_OR_RESET)
def test_seq_may_jump(session: Session, send: Sender) -> None:
    for seq in (2, 4, 1000, 1 << 16, 1 << 31, 1 << 32, 1 << 53, (1 << 53) + 1, 1 << 63, U64_MAX - 1, U64_MAX):
        assert send(session, seq=seq).status == FrameStatus.OK


@rule("dspk.session.any-higher-seq")
def test_seq_is_not_a_serial_number(session: Session) -> None:
    assert session.send(entry(), seq=U64_MAX - 1).status == FrameStatus.OK


@rule("dspk.session.outlives-connection")
@each("reset", {"closed": False, "reset": True})
def test_session_outlives_its_connection(session: Session, reset: bool) -> None:
    session.fill()
    last = session.seq
    session.reconnect(reset=reset)
    require_state_kept(session, last)


@rule("dspk.session.outlives-connection")
def test_last_seq_outlives_the_connection(session: Session) -> None:
    """This sends no HELLO on the new connection, since that would set the last seq again and hide the fault."""
    session.fill()
    with session.setting_up():
        session.reset(seq=session.seq)
    session.disconnect()
    assert session.reset(seq=session.seq).status in (FrameStatus.STALE_SEQ, FrameStatus.NO_SESSION)


@rule("dspk.session.no-second-hello")
def test_session_goes_on_without_a_hello(session: Session) -> None:
    session.fill()
    session.disconnect()
    assert session.window_rows() == FILLED


@rule("dspk.ping.ok")
def test_ping_needs_no_session(session: Session) -> None:
    session.disconnect()
    for session_id in (0, session.id, session.other_id(), U32_MAX):
        for seq in (0, 1, U64_MAX):
            assert session.request(Op.PING, session=session_id, seq=seq).status == FrameStatus.OK


@rule("dspk.ping.changes-nothing")
@each("current", {"current-id": True, "other-id": False})
def test_ping_changes_nothing(session: Session, current: bool) -> None:
    session.fill()
    session_id = session.id if current else session.other_id()
    session.request(Op.PING, session=session_id, seq=0)
    require_state_kept(session, session.seq)
    session.fill(new_gen=True)
    session.request(Op.PING, session=session_id, seq=session.seq + 99)
    assert session.window_rows() == FILLED


@rule("dspk.stats.json")
def test_stats_is_a_json_object(session: Session) -> None:
    """The judge parses the body: before any STEP, when an average may be 0 / 0, and after."""
    assert session.request(Op.STATS).status == FrameStatus.OK
    session.fill()
    assert session.request(Op.STATS).status == FrameStatus.OK
    assert session.window_rows() == FILLED


@rule("dspk.stats.session")
def test_stats_needs_the_session(session: Session) -> None:
    assert session.request(Op.STATS, session=session.other_id()).status == FrameStatus.NO_SESSION


@rule("dspk.stats.session")
def test_stats_needs_a_fresh_seq(session: Session) -> None:
    session.fill()
    assert session.request(Op.STATS, seq=session.seq).status == FrameStatus.STALE_SEQ
    session.request(Op.STATS)
    assert session.reset(seq=session.seq).status == FrameStatus.STALE_SEQ


@rule("dspk.reset.masked-slots")
@each(
    "mask",
    {
        "none": 0,
        "first": 1,
        "second": 2,
        "odd": 0xAAAAAAAA,
        "even": 0x55555555,
        "all-but-first": U32_MAX - 1,
        "top-byte": 0xFF << 24,
        "all": U32_MAX,
    },
)
def test_reset_empties_the_masked_slots(session: Session, mask: int) -> None:
    maskable = range(min(session.slots, 32))
    slots = [slot for slot in maskable if slot < 4 or slot % 8 == 0 or slot == maskable[-1]]
    for slot in slots:
        session.fill(slot=slot)
    assert session.reset(mask).status == FrameStatus.OK
    for slot in slots:
        if mask >> slot & 1:
            assert session.window_rows(slot) == 0
        else:
            require_state_kept(session, None, slot)


@rule("dspk.reset.length")
@each("size", {"0": 0, "1": 1, "3": 3, "5": 5, "8": 8})
def test_reset_of_wrong_length(session: Session, size: int) -> None:
    session.fill()
    assert session.request(Op.RESET, b"\x01".ljust(size, b"\0")[:size]).status == FrameStatus.MALFORMED
    assert session.window_rows() == FILLED


@rule("dspk.reset.forgets-generation")
@each("generation", {"older": GENERATION - 1, "below-zero": U32_MAX})
def test_reset_forgets_the_generation(session: Session, generation: int) -> None:
    session.fill()
    session.reset(1)
    assert session.step(entry(generation=generation)).entries[0].status == EntryStatus.OK
