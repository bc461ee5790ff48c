"""HELLO: which ones a worker accepts, what it says about itself, and that a refusal changes nothing."""

from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import each, not_applicable, require, rule
from servecheck.conformance.dspk.entries import U32_MAX, entry
from servecheck.conformance.dspk.root_cause import require_state_kept
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.codec import HELLO, HELLO_REPLY, decode_hello_reply
from servecheck.reference.dspk.validation import payload_capability
from servecheck.spec.dspk.layouts import MAX_TAPS, FrameStatus, Op, PayloadKind

Changes = dict[str, Any]
MODEL_FIELDS = "num_spec", "window", "hidden", "n_taps", "row_bytes", "noise_token_id", "vocab_size", "sample_mode"
REFUSALS: dict[str, Changes] = {
    "version": {"proto_min": 2, "proto_max": 2},
    "identity": {"drafter_identity": b"other", "markov_identity": b"other"},
    "config": {"window": 0xFFF0, "num_spec": 0xF0},
}


def expect_refusal(session: Session, status: FrameStatus, changes: Changes) -> None:
    """Send the HELLO with a new session id and with the current one, for which a worker might skip its checks."""
    for session_id in (session.other_id(), session.id):
        assert session.hello(session=session_id, **changes).status == status


@rule("dspk.hello.accept")
@each(
    "changes",
    {
        "plain": {},
        "versions-0-to-1": {"proto_min": 0},
        "versions-1-to-2": {"proto_max": 2},
        "all-versions": {"proto_min": 0, "proto_max": U32_MAX},
        "no-name": {"client_name": b""},
        "full-name": {"client_name": b"n" * 48},
        "tp-size-1": {"tp_size": 1},
        "tp-size-8": {"tp_size": 8},
        "one-slot": {"max_slots": 1},
        "one-row": {"max_rows_per_step": 1},
        "shorter-model": {"max_model_len": 1},
    },
)
def test_matching_hello_is_accepted(session: Session, changes: Changes) -> None:
    assert session.hello(session=session.other_id(), **changes).status == FrameStatus.OK


@rule("dspk.hello.accept")
def test_unused_tap_ids_are_ignored(session: Session) -> None:
    hello = session.facts.hello
    if hello.n_taps == MAX_TAPS:
        not_applicable("the model uses every tap")
    taps = (*hello.tap_layer_ids[: hello.n_taps], *[99] * (MAX_TAPS - hello.n_taps))
    assert session.hello(session=session.other_id(), tap_layer_ids=taps).status == FrameStatus.OK


@rule("dspk.hello.reply", "dspk.hello.name", "dspk.hello.capabilities")
def test_worker_describes_itself(session: Session) -> None:
    """The judge checks each field of the body."""
    with session.setting_up():
        body = session.hello().body
    assert len(body) == HELLO_REPLY.size


@rule("dspk.hello.length")
@each("size", {"empty": 0, "one-short": HELLO.size - 1, "one-long": HELLO.size + 1, "twice": 2 * HELLO.size})
def test_hello_of_wrong_length(session: Session, size: int) -> None:
    body = session.hello_body().ljust(size, b"\0")[:size]
    assert session.request(Op.HELLO, body, session=session.other_id()).status == FrameStatus.MALFORMED


@rule("dspk.hello.version")
@each(
    "lowest,highest",
    {
        "0": (0, 0),
        "2": (2, 2),
        "2-up": (2, U32_MAX),
        "2-to-1": (2, 1),
        "1-to-0": (1, 0),
        "65537": (65537, 65537),
        "top-to-1": (U32_MAX, 1),
    },
)
def test_hello_without_version_1(session: Session, lowest: int, highest: int) -> None:
    expect_refusal(session, FrameStatus.BAD_VERSION, {"proto_min": lowest, "proto_max": highest})


@rule("dspk.hello.identity")
@each("name", {"drafter": "drafter_identity", "markov": "markov_identity"})
def test_every_identity_byte_counts(session: Session, name: str) -> None:
    identity: bytes = getattr(session.facts.hello, name)
    flipped = [identity[:at] + bytes([byte ^ 1 << at % 8]) + identity[at + 1 :] for at, byte in enumerate(identity)]
    for wrong in (*flipped, bytes(len(identity)), identity[::-1]):
        if wrong != identity:
            expect_refusal(session, FrameStatus.IDENTITY_MISMATCH, {name: wrong})


@rule("dspk.hello.identity")
def test_swapped_or_blank_identities(session: Session) -> None:
    own = session.facts.hello.drafter_identity, session.facts.hello.markov_identity
    for drafter, markov in sorted({own[::-1], (bytes(32), bytes(32)), (b"\xff" * 32, b"\xff" * 32)} - {own}):
        expect_refusal(session, FrameStatus.IDENTITY_MISMATCH, {"drafter_identity": drafter, "markov_identity": markov})


@rule("dspk.hello.config")
@each("name", {name.replace("_", "-"): name for name in MODEL_FIELDS})
def test_other_model_is_refused(session: Session, name: str) -> None:
    own = getattr(session.facts.hello, name)
    for wrong in sorted({own - 1, own + 1, 0, 2 * own, own ^ 1 << 8, own ^ 1 << 16, own ^ 1 << 31} - {own}):
        expect_refusal(session, FrameStatus.CONFIG_MISMATCH, {name: wrong & U32_MAX})


@rule("dspk.hello.config")
def test_other_hidden_size_with_its_row_size(session: Session) -> None:
    hello = session.facts.hello
    expect_refusal(session, FrameStatus.CONFIG_MISMATCH, {"hidden": 2 * hello.hidden, "row_bytes": 2 * hello.row_bytes})


@rule("dspk.hello.config")
def test_other_taps_are_refused(session: Session) -> None:
    taps, used = session.facts.hello.tap_layer_ids, session.facts.hello.n_taps
    changed = [(*taps[:at], taps[at] ^ bit, *taps[at + 1 :]) for at in range(used) for bit in (1, 1 << 16)]
    for wrong in (*changed, (*taps[:used][::-1], *taps[used:])):
        if wrong != taps:
            expect_refusal(session, FrameStatus.CONFIG_MISMATCH, {"tap_layer_ids": wrong})


@rule("dspk.hello.config")
@each("kind", {"0": 0, "2": PayloadKind.MAINX_BF16, "3": 3, "65537": 65537})
def test_unsupported_payload_kind(session: Session, kind: int) -> None:
    if session.terms.capabilities & payload_capability(kind):
        not_applicable("the worker supports this payload kind")
    expect_refusal(session, FrameStatus.CONFIG_MISMATCH, {"payload_kind": kind})


@rule("dspk.hello.refusal-body")
@each("changes", REFUSALS)
def test_refusal_describes_the_worker(session: Session, changes: Changes) -> None:
    """The judge checks the fields other than the limits."""
    reply = session.hello(session=session.other_id(), **changes)
    size = len(reply.body)
    require(size == HELLO_REPLY.size, f"a body of {HELLO_REPLY.size} bytes", size, field="body_len")
    stated, about = decode_hello_reply(reply.body), session.facts.about
    assert (stated.max_slots, stated.max_rows_per_step) == (about.max_slots, about.max_rows_per_step)


@rule("dspk.hello.refusal-changes-nothing")
@each("changes", {**REFUSALS, "limits": {"max_slots": 0}})
@each("current", {"current-id": True, "new-id": False})
def test_refused_hello_changes_nothing(session: Session, changes: Changes, current: bool) -> None:
    session.fill()
    session_id, low = session.id if current else session.other_id(), {"max_model_len": 1, "max_rows_per_step": 1}
    if session.hello(session=session_id, seq=session.seq + 99, **low | changes).status == FrameStatus.OK:
        not_applicable("the worker accepted this HELLO")
    require_state_kept(session, session.seq)


@rule("dspk.hello.refusal-changes-nothing")
@each(
    "frame",
    {
        "short": lambda s: s.frame(Op.HELLO, s.hello_body()[:-1], session=s.other_id()),
        "session-0": lambda s: s.frame(Op.HELLO, s.hello_body(max_model_len=1), session=0),
        "stale": lambda s: s.frame(Op.HELLO, s.hello_body(max_model_len=1), seq=1),
    },
)
def test_unfit_hello_frame_changes_nothing(session: Session, frame: Callable[[Session], bytes]) -> None:
    session.fill()
    last = session.seq
    if session.exchange(frame(session)).status == FrameStatus.OK:
        session.restart()
        not_applicable("the worker accepted this HELLO")
    require_state_kept(session, last)


@rule("dspk.hello.zero-session")
def test_hello_for_session_0(session: Session) -> None:
    try:
        assert session.hello(session=0).status == FrameStatus.MALFORMED
    finally:
        if not session.lost:
            session.restart()  # the next run assumes that session 0 is not the current one


@rule("dspk.hello.limits")
@each("name", {"slots": "max_slots", "rows": "max_rows_per_step", "model-len": "max_model_len"})
@each("value", {"zero": 0, "highest": U32_MAX})
def test_impossible_limit(session: Session, name: str, value: int) -> None:
    expect_refusal(session, FrameStatus.CONFIG_MISMATCH, {name: value})


@rule("dspk.hello.limits")
@each("name", {"slots": "max_slots", "rows": "max_rows_per_step"})
def test_limit_just_above_the_workers(session: Session, name: str) -> None:
    asked = getattr(session.facts.about, name) + 1
    changes: Changes = {name: asked & U32_MAX}
    reply = session.hello(session=session.other_id(), **changes)
    # A worker may report only the limit that it was asked for, so it may rightly accept and grant a higher one.
    if reply.status != FrameStatus.OK or getattr(decode_hello_reply(reply.body), name) < asked:
        assert reply.status == FrameStatus.CONFIG_MISMATCH


@rule("dspk.hello.reply-limits-apply")
def test_limits_in_the_reply_apply(session: Session) -> None:
    session.needs(slots=2)
    session.restart(max_slots=1, max_rows_per_step=1)
    with session.setting_up():
        granted = decode_hello_reply(session.hello(max_slots=1, max_rows_per_step=1).body)
    if min(granted.max_slots, granted.max_rows_per_step) < 2:
        not_applicable("the worker grants no more than it is asked for")
    assert session.send(session.build(entry(slot=0), entry(slot=1))).status == FrameStatus.OK


@rule("dspk.hello.seq")
@each("behind", {"equal": 0, "lower": 1})
def test_hello_with_a_stale_seq(session: Session, behind: int) -> None:
    session.fill()
    assert session.hello(seq=session.seq - behind).status == FrameStatus.STALE_SEQ


@rule("dspk.hello.seq")
@each("start", {"new-id": lambda s: s.restart(seq=50), "current-id": lambda s: s.hello(seq=50)})
def test_hello_uses_up_its_seq(session: Session, start: Callable[[Session], object]) -> None:
    start(session)
    assert session.send(entry(), seq=50).status == FrameStatus.STALE_SEQ
