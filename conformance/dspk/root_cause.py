"""Control experiments, so that a fault in what a case leans on is not put down to the case's own rule.

They run only after something has gone wrong.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from servecheck.conformance.cases import Case, Violation, require
from servecheck.conformance.dspk.driver.link import Mishap, is_must
from servecheck.conformance.dspk.entries import GENERATION, HELD, entry
from servecheck.conformance.dspk.judge.slot import SlotState
from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry, EntryResult, generation_distance
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryStatus, FrameStatus

NEW_ID, SURVIVES = "dspk.session.new-id", "dspk.frame.survives"
HARMLESS: dict[str, Callable[[Session], object]] = {
    "dspk.generation.stale": lambda s: s.step(entry(generation=GENERATION - 1)),
    "dspk.session.same-id": lambda s: s.hello(),
    "dspk.hello.refusal-changes-nothing": lambda s: s.hello(session=s.other_id(), markov_identity=b"other"),
    "dspk.session.outlives-connection": lambda s: s.reconnect(),
}
"""Events that cases use in passing, by the rule that says that they leave a slot alone."""
MOST_STATES = 4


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


def find_the_cause(session: Session) -> None:
    """Once a case has ended: put a wrong status down to the plainest conversation that gets it too."""
    case, mishap = session.case, session.mishap
    if mishap and not (session.lost or session.target.gone):
        control = Session(session.target, session.facts, Case(case.id, case.suite, case.rules, case.seed + 1))
        with contextlib.suppress(Violation, pytest.skip.Exception):
            if cause := _leak(session, control, mishap) or next(_recurrences(control, mishap), None):
                _put_down_to(cause, session, mishap)
        if control.lost:
            control.conclude()
            case.findings += [each for each in control.case.findings if each.rule == SURVIVES]
        control.disconnect()
    # A crash is never old news, nor is silence at what the case itself has sent.
    news = {SURVIVES, *case.rules, *["dspk.frame.one-reply"] * (not session.trusting_model)}
    case.in_passing = {each.rule for each in case.findings} - news


def _put_down_to(cause: Finding, session: Session, mishap: Mishap) -> None:
    case = session.case
    earlier, later = case.findings[: mishap.earlier_findings], case.findings[mishap.earlier_findings :]

    def stands_alone(finding: Finding) -> bool:
        if finding.rule in (cause.rule, *session.form_faults):
            return True
        if cause.rule == "dspk.window.partial":  # it leaves the slot as it should be, so it explains nothing later
            return finding.where != mishap.finding.where
        return is_must(finding.rule) and not session.wrong_status

    case.findings = earlier + list(filter(stands_alone, later))
    case.note(cause)


def _recurrences(control: Session, mishap: Mishap) -> Iterator[Finding]:
    """Each plain conversation in which the worker goes wrong in the same way, from the plainest up."""
    for rule_id, experiment in _experiments(mishap):
        control.transcript.clear()
        control.judge, control.trusting_model = WorkerJudge(), True
        control.restart()
        control.wrong_status = control.mishap = None
        try:
            experiment(control)
        except Violation:
            if control.lost:
                return
        if (found := control.wrong_status) and (found.actual == mishap.finding.actual or experiment is _undrafted):
            where = f"{found.where}; in a control, which repeats the case's failure in a plainer conversation"
            yield replace(found, rule=rule_id if rule_id and not control.trusting_model else found.rule, where=where)


def _experiments(mishap: Mishap) -> Iterator[tuple[str, Callable[[Session], object]]]:
    """Each with the rule that it tests, where the model would not know."""
    events = [rule_id for rule_id in HARMLESS if rule_id in mishap.events]
    if mishap.step and mishap.position is not None:
        wire = mishap.step.entries[mishap.position]
        if not wire.req_flags & NEED_DRAFT:
            yield "", _undrafted
        for state in mishap.states[:MOST_STATES]:
            ahead = 0 if state.generation is None else generation_distance(wire.generation, state.generation)
            afresh = ahead > 0 or bool(wire.req_flags & NEW_GEN)
            if not (ahead or afresh) and state.rows > 1 and wire.first_pos == state.end:
                yield "", partial(_plainly, state=state._replace(lo=state.end - 1), wire=wire)
            if ahead >= 0:
                yield "", partial(_plainly, state=state.emptied() if afresh else state, wire=wire)
            if ahead < 0 or (afresh and wire.n_rows):  # without rows, it might be the rollback that is wrong
                sign = (ahead > 0) - (ahead < 0)
                yield "", partial(_plainly, state=state, wire=wire, ahead=sign, new_gen=not ahead)
            for rule_id in events if state.generation is not None and (ahead < 0 or not afresh) else ():
                yield rule_id, partial(_plainly, state=state, wire=wire, ahead=-(ahead < 0), event=HARMLESS[rule_id])
        return
    if {mishap.finding.expected, mishap.finding.actual} & {"STALE_SEQ", "NO_SESSION"}:
        yield "", _seqs
        yield from ((rule_id, partial(_seqs, event=HARMLESS[rule_id])) for rule_id in events)
    elif mishap.step and mishap.finding.expected == "OK":
        entries = [entry(slot=each.slot, rows=each.n_rows) for each in mishap.step.entries]
        yield "", lambda control: control.send(control.build(*entries))
        if extra := len(mishap.step.padding) // ROWS_ALIGNMENT * ROWS_ALIGNMENT:
            yield "", lambda control: control.send(control.build(entry(), extra_padding=extra))


def _undrafted(control: Session) -> None:
    """A worker that gets this wrong, in whatever way, cannot be judged by any entry without NEED_DRAFT."""
    control.step(entry(draft=False))


def _seqs(control: Session, event: Callable[[Session], object] | None = None) -> None:
    """A used seq and then a fresh one."""
    control.step(entry())
    used = control.seq
    if event:
        event(control)
    control.trusting_model = False
    control.send(entry(), seq=used)
    control.send(entry())


def _plainly(
    control: Session,
    state: SlotState,
    wire: Entry,
    ahead: int = 0,
    new_gen: bool = False,
    event: Callable[[Session], object] | None = None,
) -> None:
    """The entry's positions and nothing else of it, alone in slot 0, on a window that came in one piece."""
    if state.rows:
        control.load(state.rows, state.lo)
    elif ahead or event:
        control.step(entry())
        control.step(entry(rows=0, anchor_pos=0))
    if event:
        event(control)
    control.trusting_model = False  # from here on, what goes wrong is the event's fault
    place: dict[str, Any] = {"first_pos": wire.first_pos, "rows": wire.n_rows, "anchor_pos": wire.anchor_pos}
    control.step(
        entry(generation=GENERATION + ahead, draft=bool(wire.req_flags & NEED_DRAFT), new_gen=new_gen, **place)
    )


def _leak(session: Session, control: Session, mishap: Mishap) -> Finding | None:
    """Each case counts on a new session to be empty. Where it is not, an earlier case can fail any later one."""
    slot = mishap.step.entries[mishap.position].slot if mishap.step and mishap.position is not None else 0
    with contextlib.suppress(Violation):
        if (wrong := session.wrong_status) and _leaks(control, wrong, slot):
            return replace(wrong, rule=NEW_ID, where=f"{wrong.where}; an earlier case's session left this behind")
    return None


def _leaks(control: Session, wrong: Finding, slot: int) -> bool:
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
        return control.step(entry(slot=slot, generation=generation, first_pos=first_pos)).entries[0]

    in_a_new_session(10)
    if wrong.actual == "STALE_GENERATION":
        return in_a_new_session(0, GENERATION - 1).status == EntryStatus.STALE_GENERATION and control.target.has_applied
    after_its_neighbour = in_a_new_session(11)
    in_a_new_session(50)
    return after_its_neighbour.window_rows > in_a_new_session(11).window_rows
