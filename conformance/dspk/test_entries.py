"""Single entries of a STEP: their generations, what makes one bad, and that one does not affect another."""

from collections.abc import Callable
from typing import Any

from servecheck.conformance.cases import each, each_with_rule, not_applicable, rule
from servecheck.conformance.dspk.entries import FILLED, GENERATION, I64_MAX, I64_MIN, U32_MAX, PlannedEntry, entry
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.messages import APPLIED
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus

OK, PARTIAL_WINDOW, STALE_GENERATION, BAD_ENTRY, _ = EntryStatus
HALF = 1 << 31
Fields = dict[str, Any]


@rule("dspk.generation.stale")
@each(
    "fields",
    {
        "rows": {"first_pos": 1},
        "appending": {"first_pos": FILLED},
        "rollback": {"rows": 0, "anchor_pos": 1},
        "undrafted": {"draft": False},
        "resync": {"flags": EntryFlag.RESYNC},
        "generation-0": {"generation": 0},
    },
)
def test_older_generation_changes_nothing(session: Session, fields: Fields) -> None:
    session.fill()
    fields = {"generation": GENERATION - 1} | fields
    for _ in range(2):  # the second would be accepted if the slot had adopted the generation of the first
        assert session.step(entry(**fields)).entries[0].status == STALE_GENERATION
    assert session.window_rows() == FILLED


@rule("dspk.generation.stale")
@each("fields", {"rollback": {"rows": 0, "anchor_pos": 0}, "bad-entry": {"first_pos": -1}})
def test_emptied_slot_keeps_its_generation(session: Session, fields: Fields) -> None:
    session.fill()
    session.step(entry(**fields))
    assert session.step(entry(generation=GENERATION - 1)).entries[0].status == STALE_GENERATION


@rule("dspk.generation.stale-beats-new-gen")
@each("flags", {"alone": 0, "with-resync": EntryFlag.RESYNC})
def test_new_gen_does_not_revive_an_old_generation(session: Session, flags: int) -> None:
    session.fill(generation=7)
    reply = session.step(entry(generation=6, rows=1, new_gen=True, flags=flags))
    assert reply.entries[0].status == STALE_GENERATION
    assert session.window_rows(generation=7) == FILLED


@rule("dspk.generation.stale-beats-bad-entry")
def test_stale_and_bad_entry(session: Session) -> None:
    session.fill()
    assert session.step(entry(generation=GENERATION - 1, anchor_pos=9)).entries[0].status == STALE_GENERATION
    assert session.window_rows() == FILLED


@rule("dspk.generation.newer")
@each("ahead", {"by-1": 1, "by-256": 1 << 8, "by-65536": 1 << 16, "by-most": HALF - 1})
@each("draft", {"drafted": True, "undrafted": False})
def test_newer_generation_starts_afresh(session: Session, ahead: int, draft: bool) -> None:
    session.fill()
    assert session.step(entry(generation=GENERATION + ahead, first_pos=FILLED, draft=draft)).entries[0].window_rows == 1
    assert session.step(entry(generation=GENERATION)).entries[0].status == STALE_GENERATION
    assert session.window_rows(generation=GENERATION + ahead) == 1


@rule("dspk.generation.newer")
@each("generation", {"0": 0, "1": 1, "half": HALF, "above-half": HALF + 1, "top": U32_MAX})
def test_first_generation_may_be_any(session: Session, generation: int) -> None:
    session.needs(window=2)
    older = entry(generation=generation - 1 & U32_MAX)
    with session.setting_up():  # first check that the worker can compare generations around this value
        session.step(entry(generation=generation + 1 & U32_MAX))
        session.step(older)
        session.restart()
    assert session.step(entry(generation=generation)).entries[0].status == OK
    assert session.step(older).entries[0].status == STALE_GENERATION
    assert session.window_rows(generation=generation) == 1


@rule("dspk.generation.new-gen")
@each("fields", {"drafted": {}, "undrafted": {"draft": False}, "with-resync": {"flags": EntryFlag.RESYNC}})
def test_new_gen_empties_the_window(session: Session, fields: Fields) -> None:
    session.fill()
    assert session.step(entry(first_pos=FILLED, new_gen=True, **fields)).entries[0].window_rows == 1
    assert session.window_rows() == 1


@rule("dspk.generation.serial")
@each(
    "old,new",
    {
        "top-to-0": (U32_MAX, 0),
        "across-0": (U32_MAX - 2, 3),
        "across-half": (HALF - 1, HALF),
        "farthest": (HALF + 9, 8),
    },
)
def test_generations_wrap(session: Session, old: int, new: int) -> None:
    session.fill(generation=old)
    assert session.step(entry(generation=new, first_pos=FILLED)).entries[0].window_rows == 1
    assert session.step(entry(generation=old)).entries[0].status == STALE_GENERATION


@rule("dspk.generation.serial")
@each("generation", {"just-over-half": GENERATION + HALF + 1, "top": U32_MAX})
def test_generation_far_ahead_is_older(session: Session, generation: int) -> None:
    session.fill()
    assert session.step(entry(generation=generation)).entries[0].status == STALE_GENERATION


MakeEntry = Callable[..., PlannedEntry]
BAD_ENTRIES: dict[str, tuple[str, MakeEntry]] = {
    "one-row-too-many": ("dspk.entry.too-many-rows", lambda s, **f: entry(first_pos=FILLED, rows=s.window + 1, **f)),
    "first-pos-minus-1": ("dspk.entry.negative-position", lambda s, **f: entry(first_pos=-1, rows=2, **f)),
    "ending-at-0": ("dspk.entry.negative-position", lambda s, **f: entry(first_pos=-1, **f)),
    "minus-2-to-the-32": ("dspk.entry.negative-position", lambda s, **f: entry(first_pos=-(1 << 32), **f)),
    "lowest-first-pos": ("dspk.entry.negative-position", lambda s, **f: entry(first_pos=I64_MIN, **f)),
    "anchor-one-high": ("dspk.entry.anchor", lambda s, **f: entry(first_pos=FILLED, anchor_pos=FILLED + 2, **f)),
    "anchor-one-low": ("dspk.entry.anchor", lambda s, **f: entry(first_pos=FILLED, anchor_pos=FILLED, **f)),
    "anchor-negative": ("dspk.entry.anchor", lambda s, **f: entry(first_pos=FILLED, anchor_pos=-1, **f)),
    "anchor-2-to-the-32-high": ("dspk.entry.anchor", lambda s, **f: entry(anchor_pos=(1 << 32) + 1, **f)),
    "first-pos-2-to-the-32-high": ("dspk.entry.anchor", lambda s, **f: entry(first_pos=1 << 32, anchor_pos=1, **f)),
    "sum-overflows": ("dspk.entry.anchor", lambda s, **f: entry(first_pos=I64_MAX, anchor_pos=I64_MIN, **f)),
}


@each_with_rule("make", BAD_ENTRIES)
def test_bad_entry(session: Session, make: MakeEntry) -> None:
    assert session.step(make(session)).entries[0].status == BAD_ENTRY
    for fields in ({}, {"draft": False}, {"new_gen": True}):
        session.fill(new_gen=True)
        assert session.step(make(session, **fields)).entries[0].status == BAD_ENTRY


@rule("dspk.entry.bad-rows-not-applied")
@each(
    "make",
    {
        "anchor-high": lambda s, **f: entry(first_pos=FILLED, anchor_pos=FILLED + 2, **f),
        "anchor-low": lambda s, **f: entry(first_pos=1, rows=1, anchor_pos=1, **f),
        "too-many": lambda s, **f: entry(first_pos=FILLED, rows=s.window + 1, **f),
        "negative": lambda s, **f: entry(first_pos=-1, rows=2, **f),
        "anchor-token": lambda s, **f: entry(first_pos=FILLED, anchor_token=-1, **f),
        "forward": lambda s, **f: entry(rows=0, anchor_pos=FILLED + 1, **f),
    },
)
def test_bad_entry_leaves_the_window_or_nothing(session: Session, make: MakeEntry) -> None:
    bad = make(session).wire
    for generation, end in enumerate(sorted({FILLED, bad.anchor_pos, bad.first_pos + bad.n_rows}), GENERATION):
        session.fill(generation=generation)
        if session.step(make(session, generation=generation)).entries[0].status != BAD_ENTRY:
            not_applicable("the worker did not refuse this entry")
        held = session.step(entry(generation=generation, first_pos=end)).entries[0].window_rows
        assert held in (1, end + 1 if end <= FILLED else 1)


@rule("dspk.entry.isolated")
@each(
    "fields",
    {
        "stale": {"generation": GENERATION - 1},
        "bad": {"anchor_pos": 9},
        "bad-rollback": {"rows": 0, "anchor_pos": 9},
        "newer": {"generation": GENERATION + 9},
        "new-gen": {"new_gen": True, "first_pos": 50},
        "rollback": {"rows": 0, "anchor_pos": 1},
    },
)
@each("order", {"first": 1, "last": -1})
def test_entry_leaves_the_others_alone(session: Session, fields: Fields, order: int) -> None:
    session.needs(slots=2)
    for slot in (0, 1):
        session.fill(2, slot=slot)
    reply = session.step(*[entry(slot=0, **fields), entry(slot=1, first_pos=2)][::order])
    assert reply.entries[::order][1].status == OK
    assert reply.entries[::order][1].window_rows == 3
    assert session.window_rows(1) == 3


@rule("dspk.entry.isolated")
def test_every_slot_has_its_own_state(session: Session) -> None:
    if session.slots < 2:
        not_applicable("the worker has one slot")
    session.needs(window=FILLED + 1)
    for slot in range(session.slots):
        assert session.load(1 + slot % FILLED, slot, slot=slot, generation=1000 - slot).entries[0].status in APPLIED
    for slot in range(session.slots):
        assert session.window_rows(slot, 1000 - slot) == 1 + slot % FILLED


@rule("dspk.entry.hints-ignored")
@each(
    "fields",
    {
        "resync": {"flags": EntryFlag.RESYNC},
        "k-window-1": {"k_window": 1},
        "k-window-255": {"k_window": 255},
        "undrafted-anchor-token": {"draft": False, "anchor_token": -1},
        "undrafted-resync-anchor-token": {"draft": False, "anchor_token": -1, "flags": EntryFlag.RESYNC},
    },
)
def test_hints_change_nothing(session: Session, fields: Fields) -> None:
    session.fill()
    result = session.step(entry(first_pos=FILLED, **fields)).entries[0]
    assert result.status == OK
    assert result.window_rows == FILLED + 1


@rule("dspk.window.gap")
@each("offset", {"2-to-the-32": 1 << 32, "highest": I64_MAX - FILLED - 1})
def test_position_is_not_cut_to_32_bits(session: Session, offset: int) -> None:
    session.fill()
    result = session.step(entry(first_pos=FILLED + offset)).entries[0]
    assert result.status not in APPLIED or result.window_rows == 1


@rule("dspk.entry.max-position")
@each("start", {"new-session": lambda s, **c: s.restart(**c), "second-hello": lambda s, **c: s.hello(**c)})
def test_anchor_above_the_sessions_length(session: Session, start: Callable[..., object]) -> None:
    start(session, max_model_len=1000)
    session.step(entry(first_pos=999))
    for draft in (True, False):
        assert session.step(entry(first_pos=1000, draft=draft)).entries[0].status == BAD_ENTRY


@rule("dspk.entry.anchor-token")
def test_anchor_token_outside_the_vocabulary(session: Session) -> None:
    for token in (session.terms.vocab_size, -1, HALF - 1, -HALF):
        assert session.step(entry(anchor_token=token)).entries[0].status == BAD_ENTRY


@rule("dspk.entry.error-rows-zero")
@each("fields", {"stale": {"generation": GENERATION - 1}, "bad": {"anchor_pos": FILLED + 5}})
def test_refused_entry_reports_no_rows(session: Session, fields: Fields) -> None:
    session.fill()
    assert session.step(entry(first_pos=FILLED, **fields)).entries[0].window_rows == 0


@rule("dspk.frame.internal")
def test_odd_entries_are_no_internal_fault(session: Session) -> None:
    for odd in (entry(anchor_token=-HALF), entry(first_pos=I64_MAX - 1), entry(rows=0), entry(k_window=255)):
        assert session.step(odd).entries[0].status != EntryStatus.INTERNAL
