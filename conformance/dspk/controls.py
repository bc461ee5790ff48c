"""Control experiments, so that a fault in what a case leans on is not put down to the case's own rule.

They run only after something has gone wrong.
"""

import contextlib
from dataclasses import replace

from servecheck.conformance.cases import Case, Violation, require
from servecheck.conformance.dspk.entries import GENERATION, HELD, entry
from servecheck.conformance.dspk.link import is_must
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.messages import EntryResult
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus

NEW_ID = "dspk.session.new-id"


def require_state_kept(session: Session, last_seq: int | None, slot: int = 0) -> None:
    """A filled slot's generation and rows, and any `last_seq` given, have outlasted the case's stimulus."""
    try:
        _probe(session, last_seq, slot)
    except Violation as violation:
        if session.lost:
            raise
        finding = replace(session.case.locate(violation.finding), exchange=tuple(session.evidence()))
        # The same without the stimulus. If that fails too, the model names the rule.
        session.held_back = None
        with session.setting_up():
            session.restart()
            session.fill(slot=slot)
            _probe(session, None if last_seq is None else session.seq, slot)
        raise Violation(finding) from None


def _probe(session: Session, last_seq: int | None, slot: int) -> None:
    if last_seq is not None:
        status = session.reset(seq=last_seq).status
        require(status == FrameStatus.STALE_SEQ, "STALE_SEQ", status.name, field="status")
    older = EntryStatus(session.step(entry(slot=slot, generation=GENERATION - 1)).entries[0].status)
    require(older == EntryStatus.STALE_GENERATION, "STALE_GENERATION", older.name, field="entries[0].status")
    rows = session.window_rows(slot)
    require(rows == HELD, f"window_rows {HELD + 1}", rows + 1, field="entries[0].window_rows")


def blame_a_leak(session: Session) -> None:
    """Each case counts on a new session to be empty. Where it is not, an earlier case can fail any later one."""
    case, wrong = session.case, session.wrong_status
    if wrong is None or session.lost or session.target.gone:
        return
    control = Session(session.target, session.facts, Case(case.id, case.suite, case.rules, case.seed + 1))
    with contextlib.suppress(Violation):
        if _leaks(control, wrong):
            case.findings = [
                each for each in case.findings if each.rule in session.form_faults or not is_must(each.rule)
            ]
            case.note(replace(wrong, rule=NEW_ID, where=f"{wrong.where}; an earlier case's session left this behind"))
    control.disconnect()


def _leaks(control: Session, wrong: Finding) -> bool:
    """Whether one session leaves to the next the state that would explain this wrong status."""
    if wrong.actual == "STALE_SEQ":
        control.restart()
        if control.send(entry()).status != FrameStatus.STALE_SEQ:
            return False
        if not control.target.has_applied:  # a worker that takes no seq at all has another fault
            control.seq = 1 << 20
            control.step(entry())
            control.step(entry())
        return True
    if not wrong.field.startswith("entries["):
        return False

    def in_a_new_session(first_pos: int, generation: int = GENERATION) -> EntryResult:
        control.restart()
        return control.step(entry(generation=generation, first_pos=first_pos)).entries[0]

    in_a_new_session(10)
    if wrong.actual == "STALE_GENERATION":
        return in_a_new_session(0, GENERATION - 1).status == EntryStatus.STALE_GENERATION and control.target.has_applied
    after_its_neighbour = in_a_new_session(11)
    in_a_new_session(50)
    return after_its_neighbour.window_rows > in_a_new_session(11).window_rows
