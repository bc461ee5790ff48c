"""Whole conversations on the `tiny` profile (W 8, N 5, 4 slots, 32 rows a STEP).

The conversations avoid everything that the spec leaves free, so every worker must give these statuses and window_rows.
"""

from collections.abc import Iterator

from servecheck.reference.dspk import codec
from servecheck.spec.dspk.layouts import EntryFlag, FrameStatus, Op
from servecheck.vectors.dspk.messages import U32, U64
from servecheck.vectors.dspk.script import BAD, PARTIAL, PROFILE, RESTART, STALE, Catalogue, Script, rollback, rows
from servecheck.vectors.store import Vector

MALFORMED, NO_SESSION, STALE_SEQ = FrameStatus.MALFORMED, FrameStatus.NO_SESSION, FrameStatus.STALE_SEQ

CASES = Catalogue()
case = CASES.case


def vectors() -> Iterator[Vector]:
    for each in CASES:
        script = each.played()
        lines = [exchange.to_json() for exchange in script.exchanges]
        replies = [{**stated, "hex": line["reply"]} for stated, line in zip(script.expected, lines, strict=True)]
        requests = [{"connection": line["connection"], "hex": line["request"]} for line in lines]
        given = {"profile": PROFILE, "sampled": each.sampled, "requests": requests}
        yield Vector(each.id, each.rules, each.catches, given, {"replies": replies})


@case("dspk.hello.accept", "dspk.hello.reply", catches="Refusing a HELLO because of an informational field.")
def hello_ignores_name_tp_size_and_unused_tap(s: Script) -> None:
    s.hello(client_name=b"x" * 48, tp_size=8, tap_layer_ids=(*s.profile.tap_layer_ids, 99), proto_min=0, proto_max=9)


@case(
    *("dspk.hello.version", "dspk.hello.identity", "dspk.hello.config", "dspk.hello.length"),
    *("dspk.hello.refusal-body", "dspk.hello.refusal-changes-nothing"),
    catches="A HELLO that takes over the session before it is checked.",
)
def refused_hellos_change_nothing(s: Script) -> None:
    s.step(rows(0, 3, 3))
    s.send(Op.HELLO, s.hello_body(proto_min=2, proto_max=3), FrameStatus.BAD_VERSION, session=99)
    s.send(Op.HELLO, s.hello_body(markov_identity=bytes(32)), FrameStatus.IDENTITY_MISMATCH, session=99)
    s.send(Op.HELLO, s.hello_body(tap_layer_ids=(38, 37, 39, 0)), FrameStatus.CONFIG_MISMATCH, session=99)
    s.send(Op.HELLO, s.hello_body()[:-1], MALFORMED, session=99)
    s.step(rows(3, 4, 4))


@case("dspk.session.new-id", catches="Windows, generations or the last seq that leak into the next session.")
def new_session_drops_everything(s: Script) -> None:
    s.seq = 1000
    s.step(rows(0, 4, 4, generation=9), rows(0, 4, 4, slot=1))
    s.new_session()
    s.step(rows(0, 2, 2, generation=3), rows(4, 5, 1, PARTIAL, slot=1))


@case("dspk.session.same-id", "dspk.session.outlives-connection", catches="State that is tied to a connection.")
def same_session_keeps_everything(s: Script) -> None:
    s.step(rows(0, 4, 4, generation=9))
    s.reconnect()
    s.send(Op.STEP, s.step_body(rows(0, 1, 1, generation=9)), STALE_SEQ, seq=2)
    s.step(rows(4, 5, STALE, generation=8))
    s.step(rows(4, 5, 5, generation=9))


@case("dspk.session.required", catches="A request that is applied whatever its session.")
def other_sessions_are_refused(s: Script) -> None:
    s.step(rows(0, 4, 4))
    s.send(Op.STEP, s.step_body(rows(0, 1, 1)), NO_SESSION, session=s.session + (1 << 31))
    s.send(Op.RESET, codec.encode_reset(1), NO_SESSION, session=s.session + 1)
    s.step(rows(4, 5, 5))


@case(
    "dspk.session.stale-seq",
    "dspk.session.any-higher-seq",
    catches="Reading seq as signed, truncating it, or requiring consecutive values.",
)
def seq_is_a_plain_u64(s: Script) -> None:
    for position, seq in enumerate((7, 1 << 32, 1 << 63, U64)):
        s.seq = seq - 1
        s.step(rows(position, position + 1, position + 1))
        s.send(Op.RESET, codec.encode_reset(1), STALE_SEQ, seq=seq)
        s.send(Op.STEP, s.step_body(rows(0, 8, 8)), STALE_SEQ, seq=seq - 1)


@case("dspk.ping.ok", "dspk.ping.changes-nothing", catches="A PING that needs a session, or uses up its seq.")
def ping_stands_outside_the_session(s: Script) -> None:
    s.send(Op.PING, session=0, seq=0)
    s.send(Op.PING, seq=U64)
    s.step(rows(0, 2, 2))


@case("dspk.stats.json", "dspk.frame.unknown-op", catches="A STATS or an unknown op that disturbs the slots.")
def stats_and_unknown_ops_touch_no_slot(s: Script) -> None:
    s.step(rows(0, 2, 2))
    s.send(Op.STATS)
    s.send(0x102, s.step_body(rows(0, 1, 1)), FrameStatus.UNSUPPORTED_OP)
    s.step(rows(2, 3, 3))


@case("dspk.reset.masked-slots", "dspk.reset.length", catches="A RESET that empties the wrong slots.")
def reset_empties_the_masked_slots(s: Script) -> None:
    s.step(*(rows(0, 3, 3, slot=slot) for slot in range(4)))
    s.send(Op.RESET, codec.encode_reset(0b1111) + b"\0", MALFORMED)
    s.reset(0b1010)
    s.step(rows(3, 4, 4), rows(3, 4, 1, PARTIAL, slot=1), rows(3, 4, 4, slot=2), rows(3, 4, 1, PARTIAL, slot=3))


@case(
    "dspk.step.accept",
    "dspk.step.larger-offset",
    "dspk.reply.echo",
    catches="A limit or an offset that is slightly wrong.",
)
def full_batch_in_any_order(s: Script) -> None:
    s.step(*(rows(0, 8, 8, slot=slot, generation=10 + slot) for slot in (3, 0, 2, 1)))
    s.step(rows(8, 9, 8, slot=3, generation=13), extra_padding=128)


@case(
    *("dspk.step.refusal-applies-nothing", "dspk.step.capacity", "dspk.step.no-entry", "dspk.step.repeated-slot"),
    *("dspk.step.slot-range", "dspk.step.length", "dspk.step.offset", "dspk.step.row-sum", "dspk.step.row-bytes"),
    catches="A STEP whose first entries are applied before a later fault is found.",
)
def refused_steps_apply_nothing(s: Script) -> None:
    s.step(rows(0, 3, 3))
    first = rows(0, 1, 1, generation=2)
    s.refused(FrameStatus.CAPACITY, first, rows(0, 32, BAD, slot=1))
    s.refused(MALFORMED)
    s.refused(MALFORMED, first, first)
    s.refused(MALFORMED, first, rows(0, 1, 1, slot=4))
    s.send(Op.STEP, s.step_body(first) + b"\0", MALFORMED)
    s.refused(MALFORMED, first, extra_padding=32)
    s.send(Op.STEP, s.step_body(first, n_rows=2) + bytes(s.profile.row_bytes), MALFORMED)
    s.send(Op.STEP, s.step_body(first, row_bytes=s.profile.row_bytes + 2) + bytes(2), MALFORMED)
    s.step(rows(3, 4, 4))


@case("dspk.generation.stale", "dspk.generation.stale-beats-new-gen", catches="NEW_GEN revives an old generation.")
def old_generations_stay_dead(s: Script) -> None:
    s.step(rows(0, 4, 4, generation=7))
    s.step(rows(0, 1, STALE, generation=6))
    s.step(rows(0, 1, STALE, generation=6, req_flags=RESTART))
    s.step(rows(4, 5, 5, generation=7))


@case("dspk.generation.newer", "dspk.generation.new-gen", catches="Rows that survive into another generation.")
def new_generations_start_empty(s: Script) -> None:
    s.step(rows(0, 4, 4, generation=0))
    s.step(rows(4, 6, 2, PARTIAL, generation=1))
    s.step(rows(6, 7, 1, PARTIAL, generation=1, req_flags=RESTART))
    s.step(rows(7, 8, STALE, generation=0))


@case("dspk.generation.serial", "dspk.generation.newer", catches="Generations that are compared as plain numbers.")
def generations_wrap(s: Script) -> None:
    s.step(rows(0, 2, 2, generation=U32))
    s.step(rows(0, 3, 3, generation=0))
    s.step(rows(0, 1, STALE, generation=U32))
    s.step(rows(0, 1, STALE, generation=(1 << 31) + 1))
    s.step(rows(0, 4, 4, generation=(1 << 31) - 1))


@case(
    *("dspk.entry.isolated", "dspk.entry.too-many-rows", "dspk.entry.negative-position", "dspk.entry.anchor"),
    "dspk.entry.bad-rows-not-applied",
    catches="A bad entry that is applied, or that spoils the entries after it.",
)
def bad_entries_stand_alone(s: Script) -> None:
    s.step(rows(0, 9, BAD), rows(-1, 2, BAD, slot=1), rows(0, 2, BAD, slot=2, anchor_pos=3), rows(0, 2, 2, slot=3))
    s.step(rollback(8, BAD), rollback(2, BAD, slot=1), rollback(2, BAD, slot=2), rollback(2, 2, slot=3))


@case("dspk.entry.hints-ignored", catches="Treating RESYNC as NEW_GEN, or k_window as a limit.")
def hints_change_nothing(s: Script) -> None:
    s.step(rows(0, 3, 3))
    s.step(rows(3, 4, 4, req_flags=EntryFlag.RESYNC, k_window=1, anchor_token=-1))
    s.step(rows(4, 5, 5, k_window=255))


@case("dspk.window.append", "dspk.window.slide", catches="A window that holds W - 1 or W + 1 rows.")
def window_fills_and_slides(s: Script) -> None:
    for first, anchor, held in ((0, 3, 3), (3, 7, 7), (7, 8, 8), (8, 9, 8), (9, 17, 8)):
        s.step(rows(first, anchor, held))


@case("dspk.window.gap", "dspk.window.partial", catches="Keeping the rows from before a gap in the positions.")
def gap_starts_the_window_again(s: Script) -> None:
    s.step(rows(0, 4, 4))
    s.step(rows(5, 7, 2, PARTIAL))
    s.step(rows(7, 12, 7, PARTIAL))
    s.step(rows(12, 13, 8))


@case("dspk.window.replace", catches="Rows past the new anchor that stay, or a window that cannot grow backwards.")
def rows_replace_what_follows_them(s: Script) -> None:
    s.step(rows(3, 8, 5, PARTIAL))
    s.step(rows(4, 6, 3, PARTIAL))
    s.step(rows(0, 2, 2))
    s.step(rollback(3, BAD))


@case(
    "dspk.window.rollback", "dspk.window.slide", catches="A rollback that brings expired rows back from a ring buffer."
)
def rollback_revives_no_expired_row(s: Script) -> None:
    s.step(rows(0, 8, 8))
    s.step(rows(8, 11, 8))
    s.step(rollback(11, 8, first_pos=-5))
    s.step(rollback(9, 6, PARTIAL))
    s.step(rows(9, 11, 8))


@case("dspk.window.bad-rollback", catches="A rollback that moves the window's end forward.")
def rollback_needs_its_rows(s: Script) -> None:
    s.step(rows(0, 4, 4), rollback(1, BAD, slot=1))
    s.step(rollback(5, BAD))


@case("dspk.reply.unconsumed-zero", "dspk.reply.sections", "dspk.reply.num-spec", catches="Values past n_out.")
def drafts_end_at_n_out(s: Script) -> None:
    s.step(rows(0, 2, 2, n_out=2), rows(0, 2, 2, slot=1, req_flags=0), rows(0, 2, 2, slot=2, n_out=5), want_margin=True)


@case(
    *("pp3q.trailer.present", "pp3q.trailer.mask", "pp3q.q.unused-zero", "pp3q.draw.keyed"),
    catches="A trailer that is left out, or filled in, for entries that are not sampled.",
    sampled=True,
)
def sampled_and_greedy_entries_mix(s: Script) -> None:
    s.step(rows(0, 3, 3), rows(0, 3, 3, slot=1), rows(0, 3, 3, slot=2, req_flags=0), masks=(1, 0, 1))
    s.step(rows(3, 4, STALE, generation=0), rows(5, 6, 1, PARTIAL, slot=1))


@case(
    "pp3q.mode.meta-mask",
    "pp3q.mode.hello",
    "dspk.hello.config",
    catches="Treating every nonzero mask as 1.",
    sampled=True,
)
def sampled_mode_is_strict(s: Script) -> None:
    s.hello(FrameStatus.CONFIG_MISMATCH, sample_mode=1)
    s.step(rows(0, 3, 3))
    s.refused(MALFORMED, rows(0, 1, 1), masks=(2,))
    s.step(rows(3, 4, 4))
