"""A slot's window: how appends, gaps, replacements and rollbacks change it, and when it counts as partial."""

from servecheck.conformance.cases import each, rule
from servecheck.conformance.dspk.entries import FILLED, I64_MAX, I64_MIN, entry
from servecheck.conformance.dspk.session import Session
from servecheck.spec.dspk.layouts import EntryStatus

OK, PARTIAL_WINDOW, _, BAD_ENTRY, _ = EntryStatus
DRAFTED_OR_NOT = {"drafted": True, "undrafted": False}


@rule("dspk.window.append")
@each("first_pos", {"at-0": 0, "at-1": 1, "at-300": 300})
@each("draft", DRAFTED_OR_NOT)
def test_rows_start_and_extend_a_window(session: Session, first_pos: int, draft: bool) -> None:
    session.needs(window=4)
    assert session.step(entry(first_pos=first_pos, rows=1, draft=draft)).entries[0].window_rows == 1
    assert session.step(entry(first_pos=first_pos + 1, rows=2, draft=draft)).entries[0].window_rows == 3
    assert session.step(entry(first_pos=first_pos + 3, rows=1)).entries[0].window_rows == 4


@rule("dspk.window.append")
def test_one_entry_may_fill_the_window(session: Session) -> None:
    assert session.step(entry(rows=session.window)).entries[0].window_rows == session.window


@rule("dspk.window.append")
def test_positions_up_to_the_models_length(session: Session) -> None:
    session.needs(window=2)
    longest = session.terms.max_model_len
    for edge in sorted({1 << 7, 1 << 8, 1 << 15, 1 << 16, 1 << 17, 1 << 18, 1 << 31, longest - 1}):
        if edge < longest:
            session.step(entry(first_pos=edge - 1, new_gen=True))
            assert session.step(entry(first_pos=edge)).entries[0].window_rows == 2


@rule("dspk.window.gap")
@each("draft", DRAFTED_OR_NOT)
def test_rows_after_a_gap_stand_alone(session: Session, draft: bool) -> None:
    for gap in (1, 2, session.window - FILLED, session.window, 1 << 8, 1 << 16):
        if gap > 0 and FILLED + gap + 3 <= session.terms.max_model_len:
            session.fill(new_gen=True)
            assert session.step(entry(first_pos=FILLED + gap, rows=2, draft=draft)).entries[0].window_rows == 2
            assert session.window_rows() == 2


@rule("dspk.window.replace")
@each(
    "first_pos,rows,held",
    {
        "last-row": (12, 1, 3),
        "shorter": (11, 1, 2),
        "longer": (12, 2, 4),
        "all": (10, 1, 1),
        "from-below": (9, 2, 2),
        "touching-below": (8, 2, 2),
        "far-below": (2, 1, 1),
        "from-0": (0, 2, 2),
    },
)
def test_rows_replace_what_follows(session: Session, first_pos: int, rows: int, held: int) -> None:
    session.fill(first_pos=10)
    assert session.step(entry(first_pos=first_pos, rows=rows)).entries[0].window_rows == held


@rule("dspk.window.replace")
def test_replaced_rows_leave_a_gap(session: Session) -> None:
    session.fill()
    session.step(entry(first_pos=1))
    assert session.step(entry(first_pos=FILLED)).entries[0].window_rows == 1


@rule("dspk.window.slide")
def test_window_keeps_the_last_rows(session: Session) -> None:
    session.fill(session.window - 1)
    for rows in (1, 1, 2, session.window - 1, session.window):
        assert session.load(rows, session.ends[0]).entries[0].window_rows == session.window


@rule("dspk.window.slide")
@each("rows", {"rollback": 0, "replace": 1})
@each("draft", DRAFTED_OR_NOT)
def test_expired_rows_do_not_return(session: Session, rows: int, draft: bool) -> None:
    session.fill(session.window)
    session.step(entry(first_pos=session.window, rows=2, draft=draft))
    reply = session.step(entry(first_pos=session.window - rows, rows=rows))
    assert reply.entries[0].window_rows == session.window - 2


@rule("dspk.window.rollback")
@each("anchor_pos", {"none": FILLED, "one-row": FILLED - 1, "to-the-first-row": 1})
@each("draft", DRAFTED_OR_NOT)
def test_rollback(session: Session, anchor_pos: int, draft: bool) -> None:
    session.fill()
    result = session.step(entry(rows=0, anchor_pos=anchor_pos, draft=draft)).entries[0]
    assert result.status == OK
    assert result.window_rows == anchor_pos
    assert session.window_rows() == anchor_pos


@rule("dspk.window.rollback")
def test_rollback_ignores_first_pos(session: Session) -> None:
    session.fill(first_pos=10)
    for first_pos in (0, -1, 11, 12, 500, I64_MIN, I64_MAX):
        assert session.step(entry(first_pos=first_pos, rows=0, anchor_pos=12)).entries[0].window_rows == 2


@rule("dspk.window.rollback")
def test_rolled_back_rows_leave_a_gap(session: Session) -> None:
    for draft in (True, False):
        session.fill()
        session.step(entry(rows=0, anchor_pos=FILLED - 1, draft=draft))
        assert session.step(entry(first_pos=FILLED)).entries[0].window_rows == 1


@rule("dspk.window.rollback")
@each("anchor_pos", {"to-its-start": 10, "below": 9, "to-0": 0, "negative": -1, "lowest": I64_MIN})
def test_rollback_past_the_window(session: Session, anchor_pos: int) -> None:
    """The rules permit several statuses here. The judge checks that the next reply fits the one that was given."""
    session.fill(first_pos=10)
    result = session.step(entry(rows=0, anchor_pos=anchor_pos)).entries[0]
    assert result.status == BAD_ENTRY or result.window_rows == 0
    assert session.step(entry(first_pos=10)).entries[0].window_rows == 1


@rule("dspk.window.bad-rollback")
@each("beyond", {"one": 1, "far": 500, "2-to-the-32": 1 << 32, "highest": I64_MAX - FILLED})
@each("draft", DRAFTED_OR_NOT)
def test_rollback_cannot_go_forward(session: Session, beyond: int, draft: bool) -> None:
    session.fill()
    assert session.step(entry(rows=0, anchor_pos=FILLED + beyond, draft=draft)).entries[0].status == BAD_ENTRY


@rule("dspk.window.bad-rollback")
@each("draft", DRAFTED_OR_NOT)
def test_rollback_of_an_empty_window(session: Session, draft: bool) -> None:
    for anchor_pos in (1, 9, -1):
        assert session.step(entry(rows=0, anchor_pos=anchor_pos, draft=draft)).entries[0].status == BAD_ENTRY


@rule("dspk.window.bad-rollback")
@each("generation,new_gen", {"new-gen": (5, True), "newer": (6, False)})
def test_rollback_of_a_window_just_emptied(session: Session, generation: int, new_gen: bool) -> None:
    session.fill(1, generation=5 if new_gen else 4)
    session.fill(
        first_pos=1, generation=5, new_gen=new_gen
    )  # first check that this change empties the window when rows come with it
    reply = session.step(entry(generation=generation, new_gen=new_gen, rows=0, anchor_pos=FILLED))
    assert reply.entries[0].status == BAD_ENTRY


@rule("dspk.window.bad-rollback")
def test_rolled_back_rows_cannot_be_restored(session: Session) -> None:
    session.fill()
    session.step(entry(rows=0, anchor_pos=1))
    assert session.step(entry(rows=0, anchor_pos=2)).entries[0].status == BAD_ENTRY


@rule("dspk.window.partial")
@each("first_pos,status", {"from-0": (0, OK), "from-1": (1, PARTIAL_WINDOW), "from-300": (300, PARTIAL_WINDOW)})
def test_status_of_a_short_window(session: Session, first_pos: int, status: EntryStatus) -> None:
    session.needs(window=3)
    assert session.step(entry(first_pos=first_pos, rows=2)).entries[0].status == status
    assert session.step(entry(rows=0, anchor_pos=first_pos + 1)).entries[0].status == status


@rule("dspk.window.partial")
def test_window_is_partial_until_its_last_row(session: Session) -> None:
    session.needs(window=2)
    assert session.load(session.window - 1, 300).entries[0].status == PARTIAL_WINDOW
    assert session.load(1, session.ends[0]).entries[0].status == OK
    assert session.load(1, session.ends[0], draft=False).entries[0].status == OK
    assert session.step(entry(rows=0, anchor_pos=session.ends[0] - 1)).entries[0].status == PARTIAL_WINDOW


@rule("dspk.window.partial-undrafted")
def test_undrafted_partial_window_is_ok(session: Session) -> None:
    assert session.step(entry(first_pos=300, draft=False)).entries[0].status == OK
